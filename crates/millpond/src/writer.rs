use std::time::{Duration, Instant};

use millpond_client::{Reserved, Transaction};
use millpond_log::ArrayView;
use millpond_model::{DType, Error, ErrorKind, Json, Result, error};
use millpond_protocol::{
    session::Layout,
    vote::{Likeness, Party},
};

use crate::{Stream, pacing::Meter, replay, transaction::Whole};

/// How far a step has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Until {
    /// The arrays from [`Writer::put_later`] may be changed.
    Copied,
    Committed,
    /// It, or a step that displaces it, is in the directory. Waiting for this forces a drain.
    Drained,
}

/// One rank's part of a step, or of a sub-transaction in one. Dropping it before [`Writer::commit`] aborts that,
/// unless it came from [`crate::Transaction::write`].
pub struct Writer {
    // Before the stream, whose drop may close the store.
    transaction: Transaction,
    stream: Stream,
    number: u64,
    is_sub: bool,
    whole: Option<Whole>,
    meter: Option<Meter>,
}

/// It is written out only if it is used.
struct Title<'a>(&'a Writer);

impl std::fmt::Display for Title<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let sub = if self.0.is_sub { "a sub-transaction of " } else { "" };
        write!(f, "{sub}step {} of {:?}", self.0.number, self.0.stream.name())
    }
}

impl Writer {
    pub(crate) fn new(stream: Stream, number: u64, transaction: Transaction) -> Self {
        stream.store().resumed.release(stream.name());
        let meter = stream.store().access.pacing.begin_step(stream.name(), stream.lane().alone);
        Self { transaction, stream, number, is_sub: false, whole: None, meter }
    }

    pub(crate) fn inside(self, whole: Whole) -> Self {
        Self { whole: Some(whole), ..self }
    }

    pub fn number(&self) -> u64 {
        self.number
    }

    /// Copies an array into the buffer. It may be changed once this returns. After an error the step is
    /// still open, without this block.
    pub fn put(&self, name: &str, array: &ArrayView, layout: Layout) -> Result<()> {
        let _aside = replay::aside();
        self.transaction.put(name, array, layout).map_err(|error| self.own(error))?;
        self.meter.iter().for_each(Meter::note_progress);
        Ok(())
    }

    /// Puts rows, which are joined with the other ranks' along the first axis, in rank order.
    pub fn append(&self, name: &str, array: &ArrayView) -> Result<()> {
        self.put(name, array, Layout::new().append())
    }

    /// Returns at once, and copies in the background. `owner` keeps the array alive, and is dropped on
    /// another thread once it has been copied. A copy that fails aborts the step.
    pub fn put_later(
        &self,
        name: &str,
        array: ArrayView<'static>,
        owner: Box<dyn Send>,
        layout: Layout,
    ) -> Result<()> {
        let _aside = replay::aside();
        self.transaction.put_later(name, array, owner, layout).map_err(|error| self.own(error))
    }

    /// A block of shape `count` inside the buffer, to compute into with no copy. It starts with any contents.
    pub fn reserve(&self, name: &str, dtype: DType, count: &[u64], layout: Layout) -> Result<Reserved> {
        let _aside = replay::aside();
        self.transaction.reserve(name, dtype, count, layout).map_err(|error| self.own(error))
    }

    /// Begins a part of the step that only the ranks of `party` declare and write. It is checked on its own, and
    /// may be aborted and begun again under the same name. If it is `optional` and fails, the rest commits.
    ///
    /// Waiting for [`Until::Committed`] on it gives its own outcome, before the step's.
    pub fn sub(&self, name: &str, party: Party, optional: bool) -> Result<Self> {
        let _aside = replay::aside();
        let transaction = self.transaction.sub(name, party, optional)?;
        let (stream, meter) = (self.stream.clone(), self.meter.clone());
        Ok(Self { transaction, stream, number: self.number, is_sub: true, whole: None, meter })
    }

    /// Where ranks set the same attribute, the lowest rank's wins.
    pub fn set_attr(&self, name: &str, value: Json) -> Result<()> {
        self.transaction.set_attr(name, Some(value)).map_err(|error| self.own(error))
    }

    pub fn remove_attr(&self, name: &str) -> Result<()> {
        self.transaction.set_attr(name, None).map_err(|error| self.own(error))
    }

    /// Votes to commit, and does not wait for the outcome. A second call does nothing.
    pub fn commit(&self) -> Result<()> {
        let call = replay::enter(format_args!("commit() of {}", self.title()));
        match &call {
            Some(call) if self.is_sub || self.whole.is_some() => {
                replay::writes::vote(call, self.stream.store())
            }
            Some(call) => replay::writes::commit(call, &self.stream, &self.transaction),
            None => {}
        }
        let meter = self.meter.as_ref().filter(|_| self.is_open());
        self.transaction.commit().inspect(|()| meter.into_iter().for_each(Meter::note_progress))
    }

    /// Aborts the step on all ranks, which are told `reason`.
    pub fn abort(&self, reason: &str) -> Result<()> {
        let call = replay::enter(format_args!("abort() of {}", self.title()));
        call.iter().for_each(|call| replay::writes::vote(call, self.stream.store()));
        self.transaction.abort(reason)?;
        self.whole.iter().for_each(|whole| whole.abort(reason));
        Ok(())
    }

    /// Whether it has been neither committed nor aborted.
    pub fn is_open(&self) -> bool {
        self.transaction.is_open()
    }

    /// Whether the outcome is known, so that waiting for [`Until::Committed`] would not block.
    pub fn done(&self) -> bool {
        replay::logged(format_args!("done() of {}", self.title()), || self.transaction.is_decided())
    }

    /// Returns the step's failure, or else an earlier one that has not been reported. With no `timeout`,
    /// other ranks get the `timeout` setting, and the drain as long as it takes.
    pub fn wait(&self, until: Until, timeout: Option<Duration>) -> Result<()> {
        replay::writes::wait(
            format_args!("wait() for {}", self.title()),
            (self.stream.store(), (!self.is_sub).then_some(&self.stream)),
            self.is_sub || timeout.is_some(),
            |limit| self.transaction.wait_copied(limit),
            || match &self.meter {
                Some(meter) => meter.time(|| self.await_stage(until, timeout)),
                None => self.await_stage(until, timeout),
            },
        )
    }

    fn await_stage(&self, until: Until, timeout: Option<Duration>) -> Result<()> {
        let began = Instant::now();
        if until == Until::Copied {
            self.transaction.wait_copied(timeout).map_err(|error| self.own(error))?;
            let is_known = self.stream.store().access.lineage.is_none() && self.transaction.is_decided();
            return if is_known { self.await_stage(Until::Committed, timeout) } else { Ok(()) };
        }
        if until == Until::Drained && self.is_sub {
            return Err(self.own(error!(Invalid, "a sub-transaction drains with its step; wait for that")));
        } else if until == Until::Drained {
            self.stream.store().access.client()?.dismiss_trouble();
        }
        self.transaction.wait_decided(timeout).map_err(|error| self.own(error))?;
        if until == Until::Drained {
            let (step, left) = (
                (self.stream.name().to_owned(), self.number),
                timeout.map(|all| all.saturating_sub(began.elapsed())),
            );
            let access = &self.stream.store().access;
            let drained = access.await_drain(Some(step), left);
            // The server takes a step that was lost for a removed one, but has told of the loss before.
            if drained.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
                // Or else the rank has rewound it since, in an earlier life.
                if self.transaction.is_past() {
                    return Ok(());
                }
                access.client()?.report()?;
            }
            drained.map_err(|error| self.own(error))?;
        }
        Ok(())
    }

    pub(crate) fn set_likeness(&self, likeness: Likeness) -> Result<()> {
        self.transaction.set_likeness(likeness)
    }

    fn title(&self) -> Title<'_> {
        Title(self)
    }

    fn own(&self, error: Error) -> Error {
        error.at_step(self.number)
    }
}
