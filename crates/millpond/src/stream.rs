use std::sync::Arc;

use millpond_model::{Error, ErrorKind, Result, StepKey, StreamOptions, error, names};
use millpond_protocol::{
    message::{Answer, Lane, Opened, Request, Turn},
    ruling::Question,
};

use crate::{Follow, Follower, Step, Store, Writer, access::unexpected, replay};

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

    pub(crate) fn lane(&self) -> &Lane {
        &self.lane
    }

    pub fn options(&self) -> Result<StreamOptions> {
        replay::logged(format_args!("options of {:?}", self.name()), || self.stored_options())
    }

    pub(crate) fn stored_options(&self) -> Result<StreamOptions> {
        Ok(self
            .store
            .access
            .list(Some(self.name()), false)?
            .first()
            .map(|stream| stream.options)
            .unwrap_or_default())
    }

    /// Whether to write a checkpoint now, by what the last ones cost and the setting `mtbf`. It is true until one has
    /// been measured. It is collective as [`Store::should_stop`] is.
    pub fn due(&self) -> Result<bool> {
        let question = Question::Due(self.name().to_owned());
        self.store.access.pacing.ask(&self.store, question, format_args!("due() of {:?}", self.name()))
    }

    /// Begins a step, and waits for no other rank. An earlier failure in the background is returned here.
    pub fn write(&self, number: u64) -> Result<Writer> {
        Ok(Writer::new(self.clone(), number, self.begin(number)?))
    }

    fn begin(&self, number: u64) -> Result<millpond_client::Transaction> {
        match replay::enter(format_args!("write({number}) of {:?}", self.name())) {
            Some(call) => replay::writes::begin(&call, self, number),
            None => self.store.writer()?.begin(&self.lane, number),
        }
    }

    /// Begins a step that commits without members that die, if all members begin it so. [`Step::missing`] names
    /// them, and [`Self::resume`] passes over a step that lacks any.
    pub fn write_partial(&self, number: u64) -> Result<Writer> {
        let transaction = self.begin(number)?;
        transaction.allow_partial()?;
        Ok(Writer::new(self.clone(), number, transaction))
    }

    /// The highest whole step, the same on every rank. It fences an earlier run, and warns of lost steps.
    ///
    /// In a read-only store it only passes over steps that lack a rank, and each process looks for itself.
    pub fn resume(&self) -> Result<Option<Step>> {
        if self.store.access.read_only {
            let name = format_args!("resume() of {:?}", self.name());
            return self.logged(name, || past_removals(|| self.open_whole()));
        }
        let step = self.turn(Turn::Resume)?;
        step.iter().for_each(|step| self.store.resumed.keep(self.name(), step));
        Ok(step)
    }

    fn turn(&self, turn: Turn) -> Result<Option<Step>> {
        match replay::enter(format_args!("{turn} of {:?}", self.name())) {
            Some(call) => replay::writes::turn(&call, self, turn, || self.ask_turn(turn)),
            None => self.ask_turn(turn),
        }
    }

    fn ask_turn(&self, turn: Turn) -> Result<Option<Step>> {
        let (answer, hold) = self.store.writer()?.turn(&self.lane, turn)?;
        let Answer::Turned { step, warnings } = answer else { return Err(unexpected(&answer)) };
        if self.store.rank() == 0 {
            warnings.into_iter().for_each(millpond_log::warn);
        }
        step.map(|opened| Step::open(&self.store.access, opened, Some(hold))).transpose()
    }

    /// Drops the steps above `keep_up_to`, or all of them, from the buffer and the directory.
    pub fn rewind(&self, keep_up_to: Option<u64>) -> Result<()> {
        self.turn(Turn::Rewind(keep_up_to)).map(drop)
    }

    /// Says that no steps will come after those that this process has committed.
    pub fn finish(&self) -> Result<()> {
        match replay::enter(format_args!("finish() of {:?}", self.name())) {
            Some(call) => replay::writes::finish(&call, self),
            None => self.store.writer()?.finish(&self.lane),
        }
    }

    /// The committed step numbers, ascending.
    pub fn steps(&self) -> Result<Vec<u64>> {
        replay::logged(format_args!("steps() of {:?}", self.name()), || {
            let streams = self.store.access.list(Some(self.name()), true)?;
            Ok(streams.iter().flat_map(|stream| &stream.steps).map(|step| step.number).collect())
        })
    }

    pub fn step(&self, number: u64) -> Result<Step> {
        let name = format_args!("the opening of step {number} of {:?}", self.name());
        self.logged(name, || self.open(Some(number)))?.ok_or_else(|| self.absent(number))
    }

    fn absent(&self, number: u64) -> Error {
        error!(NotFound, "there is no step {number} in {:?}; steps() lists them", self.name()).at_step(number)
    }

    /// The highest step.
    pub fn latest(&self) -> Result<Option<Step>> {
        self.logged(format_args!("latest() of {:?}", self.name()), || past_removals(|| self.open(None)))
    }

    /// The highest step that lacks no rank.
    fn open_whole(&self) -> Result<Option<Step>> {
        let streams = self.store.access.list(Some(self.name()), true)?;
        let whole = streams.iter().flat_map(|stream| &stream.steps).rfind(|step| !step.partial);
        whole.map(|step| self.open(Some(step.number))?.ok_or_else(|| self.absent(step.number))).transpose()
    }

    fn logged(
        &self,
        name: std::fmt::Arguments,
        open: impl FnOnce() -> Result<Option<Step>>,
    ) -> Result<Option<Step>> {
        match replay::enter(name) {
            Some(call) => replay::reads::open(&call, &self.store.access, open),
            None => open(),
        }
    }

    /// Gives every step once, in commit order.
    pub fn follow(&self, options: &Follow) -> Result<Follower> {
        let begin = || Follower::begin(&self.store.access, self.name(), options);
        replay::repeatable(format_args!("follow() of {:?}", self.name()), begin)
    }

    /// Forgets a named follower or claimant, which else holds back `keep` even while it is away.
    pub fn unfollow(&self, name: &str) -> Result<()> {
        names::check_label("follower", name)?;
        let request = Request::ForgetFollower { stream: self.name().to_owned(), name: name.to_owned() };
        replay::logged(format_args!("unfollow() of {:?}", self.name()), || {
            self.store.change(request).map(drop)
        })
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
                    (key.map(Opened::stored), None)
                }
            };
        opened.map(|opened| Step::open(access, opened, hold)).transpose()
    }
}

/// Looks again while the step that `open` has found is removed before it is open.
fn past_removals(open: impl Fn() -> Result<Option<Step>>) -> Result<Option<Step>> {
    let removed = |opened: &Result<_>| {
        opened.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound && error.step().is_some())
    };
    (1..LATEST_TRIES_MAX).map(|_| open()).find(|opened| !removed(opened)).unwrap_or_else(&open)
}
