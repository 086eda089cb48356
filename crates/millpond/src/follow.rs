//! Following a stream: woken by the server while there is one, and else by polling the directory.

use std::{
    sync::{
        Arc, Mutex, PoisonError, TryLockError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use millpond_client::{Asked, Reply};
use millpond_log::warn;
use millpond_model::{ErrorKind, Result, Serial, StepKey, bail, names};
use millpond_protocol::{
    journal::{Cursor, Flow, Waiter},
    message::{Answer, Following, Opened, Request, Role},
};
use millpond_server::Watch;

use crate::{
    Step,
    access::{Access, unexpected},
    replay,
    transaction::lock,
};

/// A program that comes back this soon gets an answer that was asked for ahead. Any other asks afresh.
const BRISK_TIME: Duration = Duration::from_millis(2);
/// How often the directory is polled, and how soon a waiting follower notices that it has been closed.
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// How to follow a stream.
#[derive(Clone, Debug, Default)]
pub struct Follow {
    after: Option<u64>,
    name: Option<String>,
    skip: bool,
    until_finish: bool,
    timeout: Option<Duration>,
}

impl Follow {
    pub fn new() -> Self {
        Self::default()
    }

    /// Gives only steps with a higher number.
    pub fn after(self, number: u64) -> Self {
        Self { after: Some(number), ..self }
    }

    /// Keeps the follower's place across restarts. A step counts as had when the next is asked for, or when
    /// the follower is closed.
    pub fn name(self, name: &str) -> Self {
        Self { name: Some(name.to_owned()), ..self }
    }

    /// Lets `keep` displace steps that the follower has not had, and passes over them.
    pub fn skip(self, skip: bool) -> Self {
        Self { skip, ..self }
    }

    /// Goes on past the writers' close, until the stream is finished.
    pub fn until_finish(self, until_finish: bool) -> Self {
        Self { until_finish, ..self }
    }

    /// The longest wait for each step.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

/// Gives each step of a stream once, in commit order. After an error it can be asked again.
pub struct Follower {
    place: Mutex<Place>,
    closed: AtomicBool,
    options: Follow,
    access: Arc<Access>,
}

struct Place {
    /// Its position is past the step last given, which the server learns with the next request.
    following: Following,
    /// It has left word in the directory for the next server.
    waiting: bool,
    was_live: bool,
    released: bool,
    watch: Watch,
    /// The next step, asked for when the last was given.
    ahead: Option<Asked>,
    given_at: Option<Instant>,
}

enum Found {
    Step(Opened, Option<Asked>),
    End,
    Nothing,
}

impl Follower {
    pub(crate) fn begin(access: &Arc<Access>, stream: &str, options: &Follow) -> Result<Self> {
        let Follow { after, name, skip, .. } = options.clone();
        let client = access.client()?;
        if let Some(name) = &name {
            names::check_label("follower", name)?;
            // Only a server can store its place.
            if !client.attach(if access.writer().is_ok() { Role::Keeper } else { Role::Reader })? {
                warn(format_args!(
                    "follower {name:?} cannot save its place: the store is read-only and has no server"
                ));
            }
        }
        let cursor = Cursor { after, skip, ..Cursor::default() };
        let following =
            Following { id: millpond_log::random_id(), stream: stream.to_owned(), name, cursor, fresh: true };
        let mut place = Place::new(following);
        let following = &mut place.following;
        following.cursor = match client.request(Request::Follow(following.clone()))? {
            Some((Answer::Cursor(cursor), _)) => {
                place.was_live = true;
                cursor
            }
            Some((other, _)) => return Err(unexpected(&other)),
            None => access.contents(|contents| {
                let state =
                    contents.streams.get(stream).map(|stream| stream.state.clone()).unwrap_or_default();
                Cursor::begin(&state, following.name.as_deref(), after, skip)
            })?,
        };
        following.fresh = false;
        client.track(following)?;
        if !place.was_live {
            place.leave_word(access);
            // A server that started before the word was there has not seen it.
            client.request(Request::Follow(place.following.clone()))?;
        }
        Ok(Self::at(place, options.clone(), access))
    }

    fn at(place: Place, options: Follow, access: &Arc<Access>) -> Self {
        Self { place: Mutex::new(place), closed: AtomicBool::new(false), options, access: access.clone() }
    }

    /// Another follower like this one, without a name, that has had the steps up to `position`.
    pub(crate) fn branch(&self, position: Serial, until_finish: bool) -> Self {
        let own = self.place.lock().unwrap_or_else(PoisonError::into_inner).following.clone();
        let cursor = Cursor { position, ..own.cursor };
        let following = Following { id: millpond_log::random_id(), name: None, cursor, ..own };
        let options = Follow { name: None, until_finish, ..self.options.clone() };
        Self::at(Place::new(following), options, &self.access)
    }

    /// It has had the steps up to `position`, and no later ones, by other means.
    pub(crate) fn move_to(&self, position: Serial) -> Result<()> {
        let (client, mut place) =
            (self.access.client()?, self.place.lock().unwrap_or_else(PoisonError::into_inner));
        place.following.cursor.position = position;
        client.track(&place.following)?;
        client.request(Request::Follow(place.following.clone())).map(drop)
    }

    /// Waits for the next step. `None` when the stream has ended, or the follower has been closed.
    pub fn next_step(&self) -> Result<Option<Step>> {
        let next = match replay::enter(format_args!("the next step of a follower")) {
            Some(call) => {
                let following = |cursor: Option<Cursor>| {
                    let following = &mut lock(&self.place).following;
                    following.cursor = cursor.unwrap_or(following.cursor);
                    following.clone()
                };
                replay::reads::next_step(&call, &self.access, following, || self.wait_for_step())
            }
            None => self.wait_for_step(),
        };
        if matches!(next, Ok(None)) || self.closed.load(Ordering::SeqCst) {
            self.close();
        }
        next
    }

    fn wait_for_step(&self) -> Result<Option<Step>> {
        let (client, began, mut interrupt) = (self.access.client()?, Instant::now(), self.access.interrupt);
        let mut place = self.place.lock().unwrap_or_else(PoisonError::into_inner);
        let is_brisk = place.given_at.is_some_and(|at| at.elapsed() < BRISK_TIME);
        let mut asked = place.ahead.take().filter(|_| is_brisk);
        let mut is_early = asked.is_some();
        while !self.closed.load(Ordering::Acquire) {
            client.track(&place.following)?;
            if asked.is_none() {
                asked = client.ask(self.request_after(&place))?;
            }
            let reply = asked.as_mut().map(|asked| asked.wait(Some(POLL_PERIOD))).transpose();
            if is_early && may_be_outdated(&reply) {
                (asked, is_early) = (None, false);
                continue;
            }
            let found = match reply? {
                Some(Reply::Answer(answer)) => place.take(answer, asked.take())?,
                Some(Reply::NotYet) => Found::Nothing,
                Some(Reply::NoServer) | None => {
                    asked = None;
                    place.poll_directory(&self.access, self.options.until_finish)?
                }
            };
            if asked.is_some() || matches!(found, Found::Step(_, Some(_))) {
                (place.was_live, place.waiting) = (true, false);
            }
            match found {
                Found::Step(opened, hold) => {
                    place.following.cursor.position = opened.key.serial;
                    client.track(&place.following)?;
                    // Asking moves the place that a name keeps, and with `skip` the answer would hold a step back.
                    if is_brisk && hold.is_some() && place.following.name.is_none() && !self.options.skip {
                        place.ahead = client.ask(self.request_after(&place))?;
                    }
                    place.given_at = Some(Instant::now());
                    match Step::open(&self.access, opened, hold) {
                        Err(error) if error.kind() == ErrorKind::NotFound && self.options.skip => continue,
                        step => return step.map(Some),
                    }
                }
                Found::End => break,
                Found::Nothing if asked.is_none() => std::thread::sleep(POLL_PERIOD),
                Found::Nothing => {}
            }
            if let Some(timeout) = self.options.timeout.filter(|&timeout| began.elapsed() >= timeout) {
                bail!(Timeout, "no step of {:?} came within {timeout:?}", place.following.stream);
            }
            interrupt.check()?;
        }
        Ok(None)
    }

    fn request_after(&self, place: &Place) -> Request {
        Request::Next { following: place.following.clone(), until_finish: self.options.until_finish }
    }

    /// Stops holding back `keep`, and saves a named follower's place.
    ///
    /// This never waits, so a signal handler may call it. A [`Self::next_step`] that is under way does the
    /// work as it ends.
    pub fn close(&self) {
        let Ok(client) = self.access.client() else { return };
        let _aside = replay::aside();
        self.closed.store(true, Ordering::SeqCst);
        let mut place = match self.place.try_lock() {
            Ok(place) => place,
            Err(TryLockError::Poisoned(poisoned)) => poisoned.into_inner(),
            Err(TryLockError::WouldBlock) => return,
        };
        if !std::mem::replace(&mut place.released, true) {
            place.ahead = None;
            client.untrack(&place.following);
            if !self.access.read_only {
                self.access.directory().remove_waiter(place.following.id);
            }
        }
    }
}

/// The stream may have ended when it was asked ahead, and have gone on since.
fn may_be_outdated(reply: &Result<Option<Reply>>) -> bool {
    match reply {
        Ok(reply) => matches!(reply, Some(Reply::Answer(Answer::Step(None)))),
        Err(error) => error.kind() == ErrorKind::WriterLost,
    }
}

impl Place {
    fn new(following: Following) -> Self {
        Self {
            following,
            waiting: false,
            was_live: false,
            released: false,
            watch: Watch::default(),
            ahead: None,
            given_at: None,
        }
    }

    fn take(&mut self, answer: Answer, hold: Option<Asked>) -> Result<Found> {
        match answer {
            Answer::Step(Some(opened)) => Ok(Found::Step(opened, hold)),
            Answer::Step(None) => Ok(Found::End),
            Answer::Missed { error, cursor } => {
                self.following.cursor = cursor;
                Err(error)
            }
            other => Err(unexpected(&other)),
        }
    }

    fn leave_word(&mut self, access: &Access) {
        let Following { id, stream, cursor, .. } = &self.following;
        if !std::mem::replace(&mut self.waiting, true)
            && !cursor.skip
            && access.writer().is_ok()
            && !access.host.site.is_afar()
        {
            // In a directory that cannot be written, a missed step is still reported.
            let _ =
                access.directory().leave_waiter(&Waiter { id: *id, stream: stream.clone(), cursor: *cursor });
        }
    }

    fn poll_directory(&mut self, access: &Access, until_finish: bool) -> Result<Found> {
        // Committed steps come before the news that their writer died.
        if access.host.has_leftover()?
            && access.writer().is_ok_and(|client| client.attach(Role::Keeper).is_ok())
        {
            return Ok(Found::Nothing);
        }
        self.leave_word(access);
        // The servers are looked at first: once they are dead, the journal is final.
        let site = &access.host.site;
        let local = site.roll().is_ok_and(|roll| roll.has_local_server() || roll.has_keeper());
        let (dead, epoch) = (!local && self.watch.look(site)? == Some(false), site.directory.newest_epoch()?);
        let Following { stream: name, cursor, .. } = &mut self.following;
        let (next, state, marked) = access.contents(|contents| {
            let stream = contents.streams.get(name);
            let steps = stream.into_iter().flat_map(|stream| &stream.steps);
            let next = steps
                .map(|(&number, entry)| (entry.serial, number))
                .filter(|&(serial, number)| cursor.wants(number, serial))
                .min();
            (next, stream.map(|stream| stream.state.clone()).unwrap_or_default(), contents.mark.is_some())
        })?;
        if let Some(missed) = cursor.take_miss(name, &state) {
            return Err(missed);
        }
        if let Some((serial, number)) = next {
            let key = StepKey { stream: name.clone(), number, serial };
            return Ok(Found::Step(Opened { key, manifest: None }, None));
        }
        let cut_short =
            state.flow == Flow::Open || (state.flow == Flow::Unwritten && self.was_live && marked);
        let lost =
            cut_short && dead && site.directory.newest_epoch()? == epoch && !site.roll()?.has_local_server();
        let flow = if lost { Flow::Lost } else { state.flow };
        flow.ending(name, until_finish).map_or(Ok(Found::Nothing), |ending| ending.map(|()| Found::End))
    }
}

impl Iterator for Follower {
    type Item = Result<Step>;

    fn next(&mut self) -> Option<Self::Item> {
        self.next_step().transpose()
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        self.close();
    }
}
