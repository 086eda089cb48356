//! Following a stream: woken by the server while there is one, and else by polling the directory.

mod options;
mod place;

use std::{
    sync::{
        Arc, Mutex, TryLockError,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use millpond_client::Reply;
use millpond_log::{lock, warn};
use millpond_model::{ErrorKind, Result, Serial, bail, names};
use millpond_protocol::{
    journal::Cursor,
    message::{Answer, Following, Request, Role},
};
pub use options::Follow;
use place::{Found, Place};

use crate::{
    Step,
    access::{Access, unexpected},
    replay,
};

/// A program that comes back this soon gets an answer that was asked for ahead. Any other asks afresh.
const BRISK_TIME: Duration = Duration::from_millis(2);
/// How often the directory is polled, and how soon a waiting follower notices that it has been closed.
const POLL_PERIOD: Duration = Duration::from_millis(50);

/// Gives each step of a stream once, in commit order. After an error it can be asked again.
pub struct Follower {
    place: Mutex<Place>,
    closed: AtomicBool,
    options: Follow,
    access: Arc<Access>,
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
        let own = lock(&self.place).following.clone();
        let cursor = Cursor { position, ..own.cursor };
        let following = Following { id: millpond_log::random_id(), name: None, cursor, ..own };
        let options = Follow { name: None, until_finish, ..self.options.clone() };
        Self::at(Place::new(following), options, &self.access)
    }

    /// It has had the steps up to `position`, and no later ones, by other means.
    pub(crate) fn move_to(&self, position: Serial) -> Result<()> {
        let (client, mut place) = (self.access.client()?, lock(&self.place));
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
        let mut place = lock(&self.place);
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
