//! The steps of one stream that are arriving from one store. It outlasts a link, so the next sends only what is lacking.

use std::{collections::VecDeque, ops::Range, sync::Arc, time::Duration};

use millpond::{
    ArrayView, DrainMode, Keep, Layout, Stream, Until, Writer,
    admin::copying::{self, Delivery},
};
use millpond_model::{ErrorKind, Region, Result, Serial, StepMeta, StoreId, VariableMeta, bail, error};
use parking_lot::{Condvar, Mutex, MutexGuard};
use rangemap::RangeSet;

use crate::{
    link::{LOOK_PERIOD, LinkState},
    message::{Ending, Offer},
    parts::{self, Part},
};

const OUTCOME_WAIT: Duration = Duration::from_secs(1);

pub(crate) struct Inbox {
    /// Its store is opened for it alone, so that closing that ends just this stream.
    stream: Stream,
    source: StoreId,
    /// Steps count as kept once they have drained, unless they would wait for that.
    drains: bool,
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    /// In order. Only the first `offered` are known to be coming on the present link.
    arriving: VecDeque<Arc<Arrival>>,
    offered: usize,
    /// Whole, and waiting for their outcome.
    voted: VecDeque<Arc<Arrival>>,
    committed: Serial,
    highest: Option<u64>,
    ending: Option<Ending>,
}

struct Arrival {
    serial: Serial,
    writer: Writer,
    meta: Arc<StepMeta>,
    parts: Vec<Part>,
    lacking: Mutex<RangeSet<u32>>,
}

impl State {
    /// The last step that needs nothing more from the sender.
    fn place(&self) -> Serial {
        self.voted.back().map_or(self.committed, |last| last.serial)
    }

    fn drop_unoffered(&mut self) -> Result<()> {
        self.arriving
            .drain(self.offered..)
            .try_for_each(|stale| stale.writer.abort("its sender no longer has it"))
    }

    fn is_quiet(&self) -> bool {
        self.arriving.is_empty() && self.voted.is_empty()
    }
}

impl Arrival {
    fn put(&self, variable: &VariableMeta, region: &Region, bytes: &[u8]) -> Result<()> {
        let VariableMeta { name, dtype, shape, dims, fill, .. } = variable;
        let mut layout = Layout::new().shape(shape).start(&region.start);
        if let Some(fill) = fill {
            layout = layout.fill(fill);
        }
        let named: Vec<_> = dims.iter().map(String::as_str).collect();
        if *dims != VariableMeta::default_dims(name, shape.len()) {
            layout = layout.dims(&named);
        }
        self.writer.put(name, &ArrayView::from_bytes(bytes, *dtype, &region.count)?, layout)
    }
}

impl Inbox {
    pub fn open(stream: Stream, source: StoreId) -> Result<Self> {
        copying::enter(&stream)?;
        let (committed, drains) =
            (copying::received(&stream, source)?, stream.options()?.drain == DrainMode::Eager);
        let (arriving, voted) = Default::default();
        let state = Mutex::new(State { arriving, offered: 0, voted, committed, highest: None, ending: None });
        Ok(Self { stream, source, drains, state, changed: Condvar::new() })
    }

    /// Returns the step after which a new link is to begin.
    pub fn restart(&self) -> Serial {
        let mut state = self.state.lock();
        (state.offered, state.ending) = (0, None);
        state.place()
    }

    /// Returns the parts that it lacks.
    pub fn offer(&self, offer: Offer, link: &LinkState) -> Result<Vec<Range<u32>>> {
        let mut state = self.state.lock();
        if state.arriving.get(state.offered).is_none_or(|known| known.serial != offer.serial) {
            state.drop_unoffered()?;
            // What is in its way may still be arriving.
            if state.highest >= Some(offer.number) {
                self.await_quiet(&mut state, link)?;
            }
            let after = state.arriving.back().map_or(state.place(), |last| last.serial);
            state.highest = state.highest.max(Some(offer.number));
            let arrival = MutexGuard::unlocked(&mut state, || self.begin(offer, after, link))?;
            state.arriving.push_back(Arc::new(arrival));
        }
        let lacking = state.arriving[state.offered].lacking.lock().iter().cloned().collect();
        state.offered += 1;
        self.vote(&mut state).map(|()| lacking)
    }

    fn await_quiet(&self, state: &mut MutexGuard<State>, link: &LinkState) -> Result<()> {
        while !state.is_quiet() {
            link.outcome().cloned().unwrap_or(Ok(()))?;
            self.changed.wait_for(state, LOOK_PERIOD);
        }
        Ok(())
    }

    fn begin(&self, offer: Offer, after: Serial, link: &LinkState) -> Result<Arrival> {
        let Offer { number, serial, ref meta, .. } = offer;
        meta.check()?;
        let parts = parts::cut(meta)?;
        let begin =
            || copying::begin(&self.stream, number, meta, Delivery { store: self.source, after, serial });
        let writer = match begin() {
            Err(error) if error.kind() == ErrorKind::Exists => {
                self.await_quiet(&mut self.state.lock(), link)?;
                self.make_way(&offer, after).and_then(|()| begin())
            }
            begun => begun,
        }?;
        let lacking =
            Mutex::new(std::iter::once(0..parts.len() as u32).filter(|all| !all.is_empty()).collect());
        let arrival = Arrival { serial, writer, meta: offer.meta, parts, lacking };
        for (position, variable) in arrival.meta.variables.iter().enumerate() {
            if arrival.parts.binary_search_by_key(&position, |part| part.variable).is_err() {
                arrival.put(variable, &Region::whole(&vec![0; variable.shape.len()]), &[])?;
            }
        }
        Ok(arrival)
    }

    /// Removes the steps that the sending store has written anew, and no others.
    fn make_way(&self, offer: &Offer, after: Serial) -> Result<()> {
        let (name, number) = (self.stream.name(), offer.number);
        if copying::received(&self.stream, self.source)? != after {
            bail!(Conflict, "another receiver has had steps of {name:?} from the same store meanwhile");
        }
        let last = if self.stream.options()?.keep == Keep::All { number } else { u64::MAX };
        let mut in_the_way = self.stream.steps()?;
        in_the_way.retain(|other| (number..=last).contains(other));
        for &other in &in_the_way {
            if copying::source(&self.stream.step(other)?) != Some(self.source) {
                bail!(
                    Exists,
                    "step {number} of {name:?} cannot be received: the receiving store has a step {other} from elsewhere; remove that, or receive into another store"
                );
            } else if other != number && !offer.ascending {
                bail!(
                    Exists,
                    "step {number} of {name:?} came after step {other}, and a stream with keep only goes upward; receive with --keep all"
                );
            }
        }
        in_the_way.into_iter().rev().try_for_each(|other| copying::remove(&self.stream, other))
    }

    pub fn put(&self, serial: Serial, part: u32, bytes: &[u8]) -> Result<()> {
        let arrival = self.state.lock().arriving.iter().find(|arrival| arrival.serial == serial).cloned();
        let arrival = arrival.filter(|arrival| arrival.lacking.lock().contains(&part));
        let arrival = arrival.ok_or_else(|| error!(Invalid, "a part came that was not wanted"))?;
        let Part { variable, region } = &arrival.parts[part as usize];
        arrival.put(&arrival.meta.variables[*variable], region, bytes)?;
        arrival.lacking.lock().remove(part..part + 1);
        self.vote(&mut self.state.lock())
    }

    fn vote(&self, state: &mut State) -> Result<()> {
        while state.offered > 0 && state.arriving[0].lacking.lock().is_empty() {
            state.arriving[0].writer.commit()?;
            state.voted.extend(state.arriving.pop_front());
            state.offered -= 1;
            self.changed.notify_all();
        }
        Ok(())
    }

    pub fn end(&self, ending: Ending) -> Result<()> {
        let mut state = self.state.lock();
        state.ending = Some(ending);
        self.changed.notify_all();
        state.drop_unoffered()
    }

    /// Waits a moment for an outcome. Returns the last step that has committed and, if none will follow, why.
    pub fn settle(&self) -> Result<(Serial, Option<Ending>)> {
        let mut state = self.state.lock();
        if state.voted.is_empty() {
            self.changed.wait_for(&mut state, LOOK_PERIOD);
        }
        if let Some(oldest) = state.voted.front().cloned() {
            let wait = || oldest.writer.wait(Until::Committed, Some(OUTCOME_WAIT));
            match MutexGuard::unlocked(&mut state, wait) {
                Err(error) if error.kind() == ErrorKind::Timeout => {}
                outcome => {
                    outcome?;
                    state.voted.pop_front();
                    state.committed = oldest.serial;
                    self.changed.notify_all();
                }
            }
        }
        Ok((state.committed, state.ending.filter(|_| state.is_quiet())))
    }

    /// How far the steps up to `committed` are as safe as they will get.
    pub fn kept(&self, committed: Serial) -> Result<Serial> {
        Ok(if self.drains { copying::drained(&self.stream, self.source)?.min(committed) } else { committed })
    }

    /// The stream's followers here end as those in the sending store do.
    pub fn close(&self, ending: Ending) -> Result<()> {
        match ending {
            Ending::Finished => self.stream.finish()?,
            Ending::Closed => {}
            Ending::WriterLost => self.stream.store().abandon(),
        }
        self.stream.store().close()
    }
}

impl Drop for Inbox {
    fn drop(&mut self) {
        self.stream.store().abandon();
    }
}
