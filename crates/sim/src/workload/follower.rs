//! A process that follows a stream again and again, through a server when one runs and else in the directory.

use std::{cell::Cell, rc::Rc, task::Poll, time::Duration};

use millpond_model::{ErrorKind, Serial, StepKey};
use millpond_protocol::{
    journal::{Cursor, Flow, Waiter},
    message::{Answer, Following, Request, Role},
};

use super::{Stream, THINK_TIME_MAX, Team, reader};
use crate::{
    FAILURE_TIMEOUT, Probe, Process, World,
    check::{Invariant, Trail},
    client::{Client, Step},
};

const POLL_PERIOD: Duration = Duration::from_millis(150);

struct Follower<'a> {
    client: &'a Rc<Client>,
    following: Following,
    trail: Trail,
    /// The tenure in which a server registered it, and when.
    registered: Option<(u64, Duration)>,
    /// The newest step that any follower of its name has had.
    had: &'a Cell<Serial>,
    left_word: bool,
}

enum Next {
    Step(Step),
    Later,
    End,
}

/// It ends with the `jobs`.
pub(super) fn launch(world: &Rc<World>, position: u32, stream: Stream, jobs: Rc<Team>) -> Rc<Process> {
    let process = world.process(format!("follower{position}"));
    let own = process.clone();
    world.launch(&process, async move {
        let (world, rng) = (&own.world, &own.world.rng);
        let Ok(client) = Client::open(&own, None).await else { return };
        let (name, skip, had) = (rng.one_in(2).then(|| own.name.clone()), rng.one_in(4), Cell::default());
        while jobs.is_working() {
            let (id, stream, cursor) =
                (world.id(), stream.name.clone(), Cursor { skip, ..Cursor::default() });
            let trail = Trail {
                stream: stream.clone(),
                skip,
                began_at: world.now(),
                position: Serial::default(),
                missed_at: None,
            };
            let following = Following { id, stream, name: name.clone(), cursor, fresh: true };
            let follower =
                Follower { client: &client, following, trail, registered: None, had: &had, left_word: false };
            follower.run(rng.pick(&[2, 100, 100]), &jobs).await;
            world.sleep(3 * POLL_PERIOD + rng.delay(FAILURE_TIMEOUT)).await;
        }
        reader::leave(&client).await;
    });
    process
}

impl Follower<'_> {
    async fn run(mut self, mut steps_left: u64, jobs: &Team) {
        let (client, world) = (self.client, self.client.world());
        let pace = world.rng.delay(2 * THINK_TIME_MAX);
        while steps_left > 0 {
            let live = client.attach(Role::Reader).await.is_ok();
            match if live { self.ask(jobs).await } else { self.look().await } {
                Next::Step(step) => {
                    let checked = self.trail.got(&world.history(), &step.key);
                    world.check(checked);
                    self.had.set(self.had.get().max(step.key.serial));
                    let _ = step.read(pace).await;
                    self.move_to(Cursor { position: step.key.serial, ..self.following.cursor });
                    step.close();
                    steps_left -= 1;
                }
                Next::Later if jobs.is_working() => world.sleep(POLL_PERIOD).await,
                Next::Later | Next::End => break,
            }
        }
        if !self.following.fresh {
            client.with(|session| session.untrack(self.following.clone()));
        }
        if self.left_word {
            client.process.io(|| client.directory.remove_waiter(self.following.id)).await;
        }
    }

    fn move_to(&mut self, cursor: Cursor) {
        let world = self.client.world();
        if std::mem::take(&mut self.following.fresh) {
            (self.trail.position, self.trail.began_at) = (cursor.position, world.now());
            world.probe_if(cursor.position > Serial::default(), Probe::FollowerWentOnByName);
            world.check(Invariant::FollowedInOrder.demands(cursor.position <= self.had.get(), || {
                format!("a follower that had {} goes on from {}", self.had.get(), cursor.position)
            }));
        }
        self.following.cursor = cursor;
        self.client.with(|session| session.track(self.following.clone()));
    }

    fn miss(&mut self, cursor: Cursor) {
        let (world, tenure) = (self.client.world(), self.client.tenure.get());
        let held_since = self.registered.filter(|registered| registered.0 == tenure).map(|(_, since)| since);
        world.probe(Probe::FollowerMissed);
        let checked = self.trail.missed(&world.history(), cursor.excused, held_since);
        world.check(checked);
        self.move_to(cursor);
    }

    async fn ask(&mut self, jobs: &Team) -> Next {
        let (client, world) = (self.client, self.client.world());
        if self.registered.is_none_or(|(tenure, _)| tenure != client.tenure.get()) {
            match client.call(Request::Follow(self.following.clone())).await {
                Ok(Answer::Cursor(cursor)) => self.move_to(cursor),
                // No server can start in a full directory.
                Err(error) if matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::Full) => {
                    return Next::Later;
                }
                // A catalog that has gone back in time may have the last follower of this name again.
                Err(error) if error.kind() == ErrorKind::Conflict && world.history().regressed => {
                    return Next::End;
                }
                other => {
                    world.check(
                        Invariant::NoNeedlessFailure.broken(format!("a follower is refused: {other:?}")),
                    );
                    return Next::End;
                }
            }
            self.registered = Some((client.tenure.get(), world.now()));
        }
        if !client.session().is_attached() {
            return Next::Later;
        }
        let request = Request::Next { following: self.following.clone(), until_finish: false };
        let (ticket, tenure) = (client.with(|session| session.call(request)), client.tenure.get());
        let answer = loop {
            let idle = !jobs.is_working();
            let polled =
                |session: &mut millpond_protocol::session::Session| session.poll_answer(ticket).map(Ok);
            match client.wait_for("a step", 2 * FAILURE_TIMEOUT, polled).await {
                Ok(answer) => break Poll::Ready(answer),
                Err(error) if error.kind() != ErrorKind::Timeout => {
                    client.release(Some(ticket));
                    return Next::Later;
                }
                Err(_) if idle => break Poll::Pending,
                Err(_) => {}
            }
        };
        match answer {
            Poll::Ready(Ok(Answer::Step(Some(opened)))) => {
                Next::Step(Step::held(client, opened, ticket, tenure))
            }
            Poll::Ready(Ok(Answer::Missed { cursor, .. })) => {
                self.miss(cursor);
                Next::Later
            }
            Poll::Ready(Err(error)) if error.kind() == ErrorKind::Unavailable => Next::Later,
            Poll::Ready(ended) => {
                world.probe_if(
                    ended.is_err_and(|error| error.kind() == ErrorKind::WriterLost),
                    Probe::WriterLost,
                );
                Next::End
            }
            Poll::Pending => {
                client.release(Some(ticket));
                let stream = Some(self.following.stream.clone());
                if let Ok(Answer::Listing(listed)) = client.call(Request::List { stream, steps: false }).await
                {
                    let unwritten = listed.iter().all(|stream| stream.flow == Flow::Unwritten);
                    world.check(
                        Invariant::NoHang.demands(unwritten || world.weather.latecomers.get(), || {
                            format!("a follower waits for dead writers: {listed:?}")
                        }),
                    );
                }
                Next::End
            }
        }
    }

    async fn look(&mut self) -> Next {
        let (client, Following { id, stream, name, .. }) = (self.client, self.following.clone());
        let Ok(stored) = client.stored(&stream).await else { return Next::Later };
        if self.following.fresh {
            self.move_to(Cursor::begin(&stored.state, name.as_deref(), None, self.following.cursor.skip));
        }
        let mut cursor = self.following.cursor;
        if cursor.take_miss(&stream, &stored.state).is_some() {
            self.miss(cursor);
        }
        let wanted = stored.steps.iter().filter(|&(&number, entry)| cursor.wants(number, entry.serial));
        if let Some((&number, entry)) = wanted.min_by_key(|(_, entry)| entry.serial) {
            client.world().probe(Probe::FollowedInDirectory);
            return Next::Step(Step::stored(client, StepKey { stream, number, serial: entry.serial }));
        }
        if stored.state.flow.ending(&stream, false).is_some() {
            return Next::End;
        }
        if !std::mem::replace(&mut self.left_word, true) {
            let _ = client.process.io(|| client.directory.leave_waiter(&Waiter { id, stream, cursor })).await;
        }
        Next::Later
    }
}
