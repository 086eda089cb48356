//! The receiving end: writes the steps and files that are offered, and tells the sender how far they have come.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
    thread,
    time::Instant,
};

use millpond::{OpenOptions, Store, StreamChange, admin::copying};
use millpond_model::{Error, Result, Serial, StoreId, bail, error};
use parking_lot::{Condvar, Mutex};

use crate::{
    Site,
    files::{Depot, Intake},
    inbox::Inbox,
    link::{LOOK_PERIOD, Link, LinkState},
    message::{Call, Label, Reply, Role},
    wire::Wire,
};

/// Runs until it is stopped. `store` was opened with `options`, and each stream that arrives gets `change`.
pub fn receive(store: &Store, options: &OpenOptions, change: StreamChange, site: &Site) -> Result<()> {
    site.check()?;
    let (slots, vacated) = Default::default();
    let receiver = Receiver { store, options, change, slots, vacated, depot: Depot::new(store) };
    site.run(Role::Receiver, copying::failure_timeout(store), |_, link| receiver.serve(link))
}

struct Receiver<'a> {
    store: &'a Store,
    options: &'a OpenOptions,
    change: StreamChange,
    slots: Mutex<BTreeMap<(StoreId, String), Slot>>,
    vacated: Condvar,
    depot: Depot<'a>,
}

enum Slot {
    Idle(Box<Inbox>),
    Taken(Arc<LinkState>),
}

/// The work on one link.
struct Visit<'a> {
    link: &'a LinkState,
    reply: mpsc::Sender<Reply>,
    refusal: OnceLock<Error>,
    /// With whether each has ended.
    inboxes: Vec<(Inbox, AtomicBool)>,
    intake: Option<Intake<'a>>,
}

impl Receiver<'_> {
    fn serve(&self, Link { mut calls, mut replies, parts, state }: Link) {
        let (reply, queued) = mpsc::channel();
        let mut visit =
            Visit { link: &state, reply, refusal: OnceLock::new(), inboxes: Vec::new(), intake: None };
        let (mut taken, link) = (Vec::new(), &*state);
        thread::scope(|scope| {
            link.spawn(scope, move || link.pump(&mut replies, queued));
            let greeted = calls.receive().and_then(|hello| {
                let Call::Hello { store, streams, has_files } = hello else {
                    bail!(Invalid, "it does not call as a sender does")
                };
                if store == copying::store_id(self.store) || !streams.is_sorted_by(|a, b| a < b) {
                    bail!(Invalid, "a store cannot forward to itself, or to a copy of its directory");
                }
                visit.intake = has_files.then(|| Intake::new(&self.depot, store, visit.reply.clone()));
                for name in streams {
                    let idle = self.take(&(store, name.clone()), &state)?;
                    taken.push((store, name.clone()));
                    let inbox = idle.map_or_else(|| self.open(store, &name), Ok)?;
                    visit.inboxes.push((inbox, AtomicBool::new(false)));
                }
                Ok(visit.inboxes.iter().map(|(inbox, _)| inbox.restart()).collect())
            });
            visit.attempt(greeted.map(|places| visit.tell(Reply::Places(places))));
            visit.work(scope, &mut calls, parts);
        });
        let is_sound = visit.refusal.get().is_none();
        let mut inboxes = visit
            .inboxes
            .into_iter()
            .map(|(inbox, ended)| (is_sound && !ended.into_inner()).then_some(inbox));
        for key in taken {
            let _ = match inboxes.next().flatten() {
                Some(inbox) => self.slots.lock().insert(key, Slot::Idle(Box::new(inbox))),
                None => self.slots.lock().remove(&key),
            };
        }
        self.vacated.notify_all();
    }

    /// The stream's last link may not know yet that it has failed.
    fn take(&self, key: &(StoreId, String), link: &Arc<LinkState>) -> Result<Option<Inbox>> {
        let mut slots = self.slots.lock();
        while let Some(Slot::Taken(earlier)) = slots.get(key) {
            link.outcome().cloned().unwrap_or(Ok(()))?;
            earlier.cut(Err(error!(Interrupted, "its sender has made a new link")));
            self.vacated.wait_for(&mut slots, LOOK_PERIOD);
        }
        Ok(match slots.insert(key.clone(), Slot::Taken(link.clone())) {
            Some(Slot::Idle(inbox)) => Some(*inbox),
            _ => None,
        })
    }

    fn open(&self, source: StoreId, name: &str) -> Result<Inbox> {
        Inbox::open(self.options.open(self.store.path())?.stream_with(name, self.change)?, source)
    }
}

impl Visit<'_> {
    fn tell(&self, reply: Reply) {
        let _ = self.reply.send(reply);
    }

    /// After a failure here, the link stays up until the sender has heard why.
    fn attempt(&self, done: Result<()>) {
        if let Err(error) = done
            && self.link.outcome().is_none_or(|outcome| *outcome != Err(error.clone()))
            && self.refusal.set(error.clone()).is_ok()
        {
            self.tell(Reply::Refused(error));
        }
    }

    /// Does nothing once the link has been refused.
    fn with_inbox(&self, stream: usize, work: impl FnOnce(&Inbox) -> Result<()>) {
        if self.refusal.get().is_none() {
            let inbox = self.inboxes.get(stream).ok_or_else(|| error!(Invalid, "it names an unknown stream"));
            self.attempt(inbox.and_then(|(inbox, _)| work(inbox)));
        }
    }

    fn with_intake(&self, work: impl FnOnce(&Intake) -> Result<()>) {
        if self.refusal.get().is_none() {
            let intake = self.intake.as_ref().ok_or_else(|| error!(Invalid, "it has announced no files"));
            self.attempt(intake.and_then(work));
        }
    }

    /// A link that breaks after a refusal, or after the last stream's end, has done its work.
    fn conclude(&self, broken: Result<()>) {
        let has_ended = self.inboxes.iter().all(|(_, ended)| ended.load(Ordering::Acquire))
            && self.intake.iter().all(Intake::has_ended);
        self.link.cut(self.refusal.get().cloned().map_or(if has_ended { Ok(()) } else { broken }, Err));
    }

    fn work<'s>(&'s self, scope: &'s thread::Scope<'s, '_>, calls: &mut Wire, parts: Vec<Wire>) {
        for mut wire in parts {
            self.link.start(scope, move || self.conclude(self.take_parts(&mut wire)));
        }
        for stream in 0..self.inboxes.len() {
            self.link.start(scope, move || self.with_inbox(stream, |inbox| self.report(stream, inbox)));
        }
        if self.intake.is_some() {
            self.link.start(scope, move || {
                while !self.link.is_cut() {
                    self.with_intake(|intake| intake.report());
                    thread::sleep(LOOK_PERIOD);
                }
            });
        }
        self.conclude(self.take_calls(calls));
    }

    fn take_calls(&self, calls: &mut Wire) -> Result<()> {
        loop {
            match calls.receive()? {
                Call::Offer(stream, offer) => self.with_inbox(stream, |inbox| {
                    let serial = offer.serial;
                    let lacking = inbox.offer(offer, self.link)?;
                    // A step that lacks nothing may have committed already.
                    if !lacking.is_empty() {
                        self.tell(Reply::Want(stream, serial, lacking));
                    }
                    Ok(())
                }),
                Call::OfferFile(serial, offer) => self.with_intake(|intake| intake.offer(serial, offer)),
                Call::WithdrawFile(serial) => self.intake.iter().for_each(|intake| intake.withdraw(serial)),
                Call::End(lane, _) if lane == self.inboxes.len() => self.with_intake(|intake| {
                    intake.end();
                    self.tell(Reply::Ended(lane));
                    Ok(())
                }),
                Call::End(stream, ending) => self.with_inbox(stream, |inbox| inbox.end(ending)),
                Call::Hello { .. } => bail!(Invalid, "it does not call as a sender does"),
            }
        }
    }

    fn take_parts(&self, wire: &mut Wire) -> Result<()> {
        let mut buffer = Vec::new();
        loop {
            match wire.receive()? {
                Label::Step { stream, serial, part } => {
                    let bytes = wire.receive_frame(&mut buffer)?;
                    self.with_inbox(stream, |inbox| inbox.put(serial, part, bytes));
                }
                Label::File { serial, part, is_zeros } => {
                    let bytes = if is_zeros { None } else { Some(wire.receive_frame(&mut buffer)?) };
                    self.with_intake(|intake| intake.put(serial, part, bytes));
                }
            }
        }
    }

    fn report(&self, stream: usize, inbox: &Inbox) -> Result<()> {
        let (mut told, mut kept, mut looked_at) = (Serial::default(), Serial::default(), Instant::now());
        while !self.link.is_cut() && self.refusal.get().is_none() {
            let (committed, ending) = inbox.settle()?;
            if std::mem::replace(&mut told, committed) != committed {
                self.tell(Reply::Committed(stream, committed));
            }
            if kept < committed && looked_at.elapsed() >= LOOK_PERIOD {
                (looked_at, kept) = (Instant::now(), self.report_kept(stream, kept, inbox.kept(committed)?));
            }
            if let Some(ending) = ending.filter(|_| kept == committed) {
                inbox.close(ending)?;
                self.inboxes[stream].1.store(true, Ordering::Release);
                self.tell(Reply::Ended(stream));
                break;
            }
        }
        Ok(())
    }

    fn report_kept(&self, stream: usize, told: Serial, kept: Serial) -> Serial {
        if kept != told {
            self.tell(Reply::Kept(stream, kept));
        }
        kept
    }
}
