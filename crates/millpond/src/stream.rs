use std::sync::Arc;

use millpond_model::{ErrorKind, Result, StepKey, StreamOptions, error, names};
use millpond_protocol::message::{Answer, Lane, Opened, Request, Turn};

use crate::{Follow, Follower, Step, Store, Writer, access::unexpected};

/// How often the highest step is looked for again when `keep` removes it from under a reader of the directory.
const LATEST_TRIES_MAX: usize = 100;

/// A numbered series of steps.
///
/// [`Self::write`], [`Self::resume`] and [`Self::rewind`] are collective: every member of the group calls
/// them, in the same order.
#[derive(Clone)]
pub struct Stream {
    store: Store,
    lane: Arc<Lane>,
}

impl Stream {
    pub(crate) fn new(store: Store, lane: Lane) -> Self {
        Self { store, lane: Arc::new(lane) }
    }

    pub fn name(&self) -> &str {
        &self.lane.stream
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn options(&self) -> Result<StreamOptions> {
        Ok(self
            .store
            .access
            .list(Some(self.name()), false)?
            .first()
            .map(|stream| stream.options)
            .unwrap_or_default())
    }

    /// Begins a step, and waits for no other rank. An earlier failure in the background is returned here.
    pub fn write(&self, number: u64) -> Result<Writer> {
        let transaction = self.store.writer()?.begin(&self.lane, number)?;
        Ok(Writer::new(self.clone(), number, transaction))
    }

    /// Begins a step that commits without members that die, if all members begin it so. [`Step::missing`] names
    /// them, and [`Self::resume`] passes over a step that lacks any.
    pub fn write_partial(&self, number: u64) -> Result<Writer> {
        let transaction = self.store.writer()?.begin(&self.lane, number)?;
        transaction.allow_partial()?;
        Ok(Writer::new(self.clone(), number, transaction))
    }

    /// The highest whole step, the same on every rank. It fences an earlier run, and warns of lost steps.
    pub fn resume(&self) -> Result<Option<Step>> {
        if self.store.access.read_only {
            return self.latest();
        }
        let (answer, hold) = self.store.writer()?.turn(&self.lane, Turn::Resume)?;
        let Answer::Turned { step, warnings } = answer else { return Err(unexpected(&answer)) };
        if self.store.rank() == 0 {
            warnings.into_iter().for_each(millpond_log::warn);
        }
        let step = step.map(|opened| Step::open(&self.store.access, opened, Some(hold))).transpose()?;
        step.iter().for_each(|step| self.store.resumed.keep(self.name(), step));
        Ok(step)
    }

    /// Drops the steps above `keep_up_to`, or all of them, from the buffer and the directory.
    pub fn rewind(&self, keep_up_to: Option<u64>) -> Result<()> {
        self.store.writer()?.turn(&self.lane, Turn::Rewind(keep_up_to)).map(drop)
    }

    /// Says that no steps will come after those that this process has committed.
    pub fn finish(&self) -> Result<()> {
        self.store.writer()?.finish(&self.lane)
    }

    /// The committed step numbers, ascending.
    pub fn steps(&self) -> Result<Vec<u64>> {
        let streams = self.store.access.list(Some(self.name()), true)?;
        Ok(streams.iter().flat_map(|stream| &stream.steps).map(|step| step.number).collect())
    }

    pub fn step(&self, number: u64) -> Result<Step> {
        let absent = || {
            error!(NotFound, "there is no step {number} in {:?}; steps() lists them", self.name())
                .at_step(number)
        };
        self.open(Some(number))?.ok_or_else(absent)
    }

    /// The highest step.
    pub fn latest(&self) -> Result<Option<Step>> {
        let removed = |opened: &Result<_>| {
            opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound && error.step().is_some())
        };
        (1..LATEST_TRIES_MAX)
            .map(|_| self.open(None))
            .find(|opened| !removed(opened))
            .unwrap_or_else(|| self.open(None))
    }

    /// Gives every step once, in commit order.
    pub fn follow(&self, options: &Follow) -> Result<Follower> {
        Follower::begin(&self.store.access, self.name(), options)
    }

    /// Forgets a named follower or claimant, which else holds back `keep` even while it is away.
    pub fn unfollow(&self, name: &str) -> Result<()> {
        names::check_label("follower", name)?;
        self.store
            .change(Request::ForgetFollower { stream: self.name().to_owned(), name: name.to_owned() })
            .map(drop)
    }

    fn open(&self, number: Option<u64>) -> Result<Option<Step>> {
        let (access, stream) = (&self.store.access, self.name().to_owned());
        let (opened, hold) =
            match access.client()?.request(Request::Open { stream: stream.clone(), number })? {
                Some((Answer::Step(opened), hold)) => (opened, Some(hold)),
                Some((other, _)) => return Err(unexpected(&other)),
                None => {
                    let key = access.contents(|contents| {
                        let steps = &contents.streams.get(&stream)?.steps;
                        let (&number, entry) = number
                            .map_or_else(|| steps.last_key_value(), |number| steps.get_key_value(&number))?;
                        Some(StepKey { stream, number, serial: entry.serial })
                    })?;
                    (key.map(|key| Opened { key, manifest: None }), None)
                }
            };
        opened.map(|opened| Step::open(access, opened, hold)).transpose()
    }
}
