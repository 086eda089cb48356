//! A client's life: finding a server, asking it things, and closing.

use std::{sync::Arc, task::Poll, time::Duration};

use millpond_model::{ClientId, Error, ErrorKind, Result, Settings, bail, error};
use millpond_protocol::{
    message::{Answer, Following, Join, Lane, Request, Role, Turn},
    session::{DraftId, Session},
};

use crate::{
    Asked, Interrupt, Located, Locator, Reply, Wish, link, reserve,
    shared::{Phase, Shared, State},
    worker::Worker,
};

/// How much of the pool a writer maps before it has a lease. Page tables take 1/512 of it.
const PREMAP_BYTES_MAX: u64 = 4 << 30;
const EXPLANATION_WAIT: Duration = Duration::from_secs(1);

/// One process's connection to a store's servers. Its owner must [`Client::close`] it.
#[derive(Clone)]
pub struct Client {
    pub(crate) shared: Arc<Shared>,
    /// A member of a group joins in its first message, so it is never anything but a writer.
    role_min: Role,
}

impl Client {
    /// It has no thread and no connection until it needs one.
    pub fn new(
        locator: Box<dyn Locator>,
        join: Option<Join>,
        settings: &Settings,
        interrupt: Interrupt,
    ) -> Self {
        let role_min = if join.is_some() { Role::Writer } else { Role::Reader };
        let (id, own_pool_bytes) =
            (ClientId(millpond_log::random_id()), millpond_log::own_pool_bytes(settings.pool));
        let session = Session::new(id, std::process::id(), join, settings, own_pool_bytes);
        Self { shared: Shared::new(session, locator, settings, interrupt, own_pool_bytes), role_min }
    }

    /// From now on, servers without a majority go on without the others for this client.
    pub fn demand_recovery(&self) -> Result<()> {
        self.shared.enter().map(|mut state| state.session.demand_recovery())
    }

    /// An error in a forked child.
    pub fn check_process(&self) -> Result<()> {
        self.shared.enter().map(drop)
    }

    /// Makes sure of a server. A reader that finds none gets `false`; any other role starts one.
    pub fn attach(&self, role: Role) -> Result<bool> {
        let (shared, own_role) = (&self.shared, role.max(self.role_min));
        let mut state = shared.enter()?;
        if own_role == Role::Reader && !state.session.is_attached() {
            drop(state);
            if matches!(shared.locator.locate(Wish::default()), Ok(Located::Nowhere)) {
                return Ok(false);
            }
            state = shared.enter()?;
        }
        if state.phase != Phase::Open {
            bail!(Invalid, "the store is closed");
        }
        if own_role > state.session.role() {
            state.session.promote(own_role);
            if let Some(attachment) = state.attachment.as_ref().filter(|_| state.session.is_resident()) {
                attachment.presence.become_keeper()?;
            }
            shared.flush(&mut state);
        }
        if state.session.is_attached() {
            return Ok(true);
        }
        state.searches_asked += 1;
        let search = state.searches_asked;
        link::wake(shared, &mut state)?;
        drop(state);
        let found = shared.wait(None, shared.interrupt, |state| match &state.search_failure {
            _ if state.searches_done < search => Poll::Pending,
            Some(failure) => Poll::Ready(Err(failure.clone())),
            None => Poll::Ready(Ok(state.session.is_attached())),
        });
        match found {
            // A reader that cannot reach the server has the directory.
            Err(error)
                if role == Role::Reader
                    && !matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::Invalid) =>
            {
                Ok(false)
            }
            found => Ok(found? == Some(true)),
        }
    }

    /// Why a reader that has no server could not use the one that is there.
    pub fn search_failure(&self) -> Option<Error> {
        let state = self.shared.enter().ok()?;
        state.search_failure.clone().or_else(|| self.shared.halt(&state.session))
    }

    /// Maps the pages that the pool has, so that the first step or resume finds them mapped.
    /// A remote client gives its own pool its pages instead, if it was `sized`.
    pub fn map_pool(&self, sized: bool) -> Result<()> {
        let state = self.shared.enter()?;
        if !state.session.is_resident() {
            drop(state);
            return if sized {
                self.shared.own_pool()?.grow((0..self.shared.own_pool_bytes).into())
            } else {
                Ok(())
            };
        }
        let mapping =
            state.attachment.clone().zip(state.session.welcome().map(|welcome| welcome.grown_bytes));
        drop(state);
        if let Some((attachment, grown_bytes)) = mapping {
            attachment.pool.warm((0..grown_bytes.min(PREMAP_BYTES_MAX)).into());
        }
        Ok(())
    }

    /// `None` if there is no server. This never starts one.
    pub fn ask(&self, request: Request) -> Result<Option<Asked>> {
        if !self.attach(Role::Reader)? {
            return Ok(None);
        }
        let mut state = self.shared.enter()?;
        let ticket = state.session.is_attached().then(|| state.session.call(request));
        self.shared.flush(&mut state);
        Ok(ticket.map(|ticket| Asked::new(&self.shared, ticket)))
    }

    /// Asks, and waits for as long as the server lives. The answer's step is held until `Asked` is dropped.
    pub fn request(&self, request: Request) -> Result<Option<(Answer, Asked)>> {
        let Some(mut asked) = self.ask(request)? else { return Ok(None) };
        Ok(match asked.wait(None)? {
            Reply::Answer(answer) => Some((answer, asked)),
            Reply::NoServer | Reply::NotYet => None,
        })
    }

    /// Resumes or rewinds. That may wait for other members, but also reads a whole step, which has no limit.
    pub fn turn(&self, lane: &Lane, turn: Turn) -> Result<(Answer, Asked)> {
        let shared = &self.shared;
        self.attach(Role::Writer)?;
        while let Some(pact) = shared.enter().map(|state| state.session.pact_before_turn(lane))? {
            self.outwait(pact, |state| state.session.pact_before_turn(lane))?;
        }
        let ticket = shared.wait(None, shared.interrupt, |state| state.session.turn(lane, turn))?;
        let mut asked = Asked::new(shared, ticket.expect("there was no limit"));
        let waits_for_members = turn != Turn::Resume || shared.enter()?.session.has_undecided(lane);
        match asked.wait(waits_for_members.then_some(shared.timeout))? {
            Reply::Answer(answer) => Ok((answer, asked)),
            Reply::NoServer => bail!(Unavailable, "the server stopped during {turn} of {:?}", lane.stream),
            Reply::NotYet => bail!(
                Timeout,
                "{turn} of {:?} has waited {:?} for other ranks, and may still take effect; every member must call it",
                lane.stream,
                shared.timeout
            ),
        }
    }

    pub fn finish(&self, lane: &Lane) -> Result<()> {
        self.attach(Role::Writer)?;
        let ticket = self.shared.wait(None, self.shared.interrupt, |state| state.session.finish(lane))?;
        let reply = ticket.flatten().map(|ticket| Asked::new(&self.shared, ticket).wait(None)).transpose()?;
        if matches!(reply, Some(Reply::NoServer)) {
            bail!(Unavailable, "the server stopped during finish() of {:?}", lane.stream);
        }
        Ok(())
    }

    /// Records a follower's place. From now on this client looks out for a server to register it with.
    pub fn track(&self, following: &Following) -> Result<()> {
        let mut state = self.shared.enter()?;
        state.session.track(following.clone());
        if state.link.is_none() && state.phase == Phase::Open {
            link::wake(&self.shared, &mut state)
        } else {
            Ok(())
        }
    }

    pub fn untrack(&self, following: &Following) {
        if let Ok(mut state) = self.shared.enter() {
            state.session.untrack(following.clone());
            self.shared.flush(&mut state);
        }
    }

    /// Waits for the outcome of every transaction that this process has committed so far.
    pub fn settle(&self, alone_only: bool) -> Result<()> {
        let newest = self.shared.enter()?.session.newest();
        let oldest = |state: &mut State| state.session.oldest_undecided(newest, alone_only);
        // The limit is for each one, so that a long queue that moves is no timeout.
        while let Some(id) = self.shared.enter().map(|mut state| oldest(&mut state))? {
            self.outwait(id, oldest)?;
        }
        Ok(())
    }

    /// Waits until `awaited` gives another transaction, or none.
    pub(crate) fn outwait(&self, id: DraftId, awaited: impl Fn(&mut State) -> Option<DraftId>) -> Result<()> {
        let Shared { timeout, interrupt, .. } = *self.shared;
        let moved =
            |state: &mut State| if awaited(state) == Some(id) { Poll::Pending } else { Poll::Ready(Ok(())) };
        self.shared.wait(Some(timeout), interrupt, moved)?.ok_or_else(|| self.undecided(id, timeout))
    }

    /// The error for a transaction that has no outcome after `waited`, with what it waits for.
    pub(crate) fn undecided(&self, id: DraftId, waited: Duration) -> Error {
        let mut state = self.shared.state();
        let asked = state.session.explain(id).map(|ticket| Asked::new(&self.shared, ticket));
        drop(state);
        let reason = match asked.map(|mut asked| asked.wait(Some(EXPLANATION_WAIT))) {
            Some(Ok(Reply::Answer(Answer::Text(reason)))) => reason,
            _ => "the server has not said why".to_owned(),
        };
        error!(Timeout, "no outcome after {waited:?}, and it may still commit: {reason}")
    }

    /// Raises a background failure that the program has not seen.
    pub fn report(&self) -> Result<()> {
        self.shared.enter()?.session.take_failure().map_or(Ok(()), Err)
    }

    /// For a call that has itself reported how the drain stands.
    pub fn dismiss_trouble(&self) {
        if let Ok(mut state) = self.shared.enter() {
            state.session.take_trouble();
        }
    }

    /// With `clean`, waits for this process's transactions first. The threads end whatever the result.
    pub fn close(&self, clean: bool) -> Result<()> {
        let shared = &self.shared;
        let Ok(mut state) = shared.enter() else { return Ok(()) };
        if state.phase != Phase::Open {
            return Ok(());
        }
        state.phase = Phase::Closing;
        self.fail_open(&mut state);
        drop(state);

        let settled = if clean { self.settle(false) } else { Ok(()) };
        shared.state().phase = Phase::Leaving;
        shared.changed.ring();
        shared.copier.stop();
        shared.pager.stop();
        // Ctrl-C, or a server that is stopped, must not be waited out a second time.
        let stuck = settled.as_ref().is_err_and(|error| error.kind() != ErrorKind::Timeout);
        let left = self.leave(clean && settled.is_ok(), stuck.then_some(Duration::ZERO));

        let mut state = shared.state();
        state.phase = Phase::Closed;
        state.satchels.clear();
        state.switchboard = None;
        let (failure, trouble, link) =
            (state.session.take_failure(), state.session.take_trouble(), state.link.take());
        if let Some(attachment) = state.attachment.take() {
            attachment.presence.stop_keeping();
        }
        drop(state);
        shared.changed.ring();
        shared.closed.store(true, std::sync::atomic::Ordering::Relaxed);
        shared.senders.iter().for_each(Worker::stop);
        if let Some((waker, thread)) = link
            && waker.wake().is_ok()
        {
            let _ = thread.join();
        }
        let errors = [settled.err(), failure, left.err().or(trouble)];
        errors
            .into_iter()
            .flatten()
            .reduce(|first, later| first.advise(format_args!("also, {later}")))
            .map_or(Ok(()), Err)
    }

    pub(crate) fn fail_open(&self, state: &mut State) {
        state.session.fail_open(false);
        reserve::seal(&self.shared, state);
        self.shared.publish(state);
    }

    fn leave(&self, clean: bool, limit: Option<Duration>) -> Result<()> {
        let mut state = self.shared.state();
        if !state.session.is_attached() {
            return Ok(());
        }
        let (role, mut asked) = (state.session.role(), Asked::new(&self.shared, state.session.close(clean)));
        drop(state);
        let left = asked.wait(limit).map(drop);
        if role == Role::Reader { Ok(()) } else { left }
    }
}
