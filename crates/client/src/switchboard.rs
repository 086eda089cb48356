//! Small calls to tables' servers across the network. All threads share one *trunk* to each server, and one libfabric
//! endpoint.
//!
//! There is no thread of its own. A caller first gives the other threads a few *turns* on its core, so that their calls go
//! out in one write with its own, and nobody has to be woken. Then it sleeps: one of the callers that wait reads for all,
//! and wakes those that are answered. Calls are held back while any of those has yet to run, again to share a write.

use std::{
    collections::BTreeMap,
    io,
    sync::{Mutex, MutexGuard},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use millpond_log::lock;
use millpond_model::{Address, Result};
use millpond_net::Spin;
use millpond_protocol::table::{
    call::{Call, Told},
    chart::Holder,
};
use millpond_transfer::Dialler;
use mio::{Events, Poll};

use crate::{
    Interrupt,
    courier::{SILENCE_MAX, SLICE},
    trunks::{Seat, Trunks},
};

/// The server can work on so many calls while the next are made.
const HELD_MAX: usize = 8;
/// Turns are counted and not timed, so a thread that has its core to itself is soon done with them.
const TURNS_MAX: usize = 16;
/// A long turn with few calls in it went to a thread that computes, which only a sleeper gets ahead of. Nobody then takes
/// turns for a multiple of that time.
const LONG_TURN: Duration = Duration::from_millis(1);
const SPARSE_CALL_PERIOD: Duration = Duration::from_micros(40);
const REST_FACTOR: u32 = 24;
const REST_MAX: Duration = Duration::from_millis(500);

pub(crate) struct Switchboard {
    board: Mutex<Board>,
}

struct Board {
    trunks: Trunks,
    /// The caller that reads has it.
    poll: Option<(Poll, Events)>,
    waiters: BTreeMap<u64, Waiter>,
    waiters_made: u64,
    /// How many have been woken and have not run yet, and how many calls wait for that.
    waking: usize,
    held: usize,
    turns_from: Instant,
    /// They are woken once the lock is free.
    due: Vec<Thread>,
}

struct Waiter {
    answers: Vec<(u32, Result<Told>)>,
    left: usize,
    state: Sleep,
}

enum Sleep {
    Awake,
    Parked(Thread),
    Woken,
}

/// Calls that are under way. To drop it early ends their trunks, so that no server keeps them waiting.
pub(crate) struct Pending<'a> {
    switchboard: &'a Switchboard,
    dialler: &'a Dialler,
    waiter: u64,
    takes_turns: bool,
    is_over: bool,
}

type Guard<'a> = MutexGuard<'a, Board>;

impl Switchboard {
    pub fn new() -> io::Result<Self> {
        let (poll, (waiters, waiters_made, waking, held, due)) = (Poll::new()?, Default::default());
        let (trunks, poll) =
            (Trunks::new(poll.registry().try_clone()?), Some((poll, Events::with_capacity(64))));
        Ok(Self {
            board: Mutex::new(Board {
                trunks,
                poll,
                waiters,
                waiters_made,
                waking,
                held,
                turns_from: Instant::now(),
                due,
            }),
        })
    }

    fn board(&self) -> Guard<'_> {
        lock(&self.board)
    }

    /// A holder of the lock may need this very core, and to sleep on it costs more than a call does.
    fn board_in_turns(&self) -> Guard<'_> {
        let attempt = |_| self.board.try_lock().map_err(|_| thread::yield_now()).ok();
        (0..2).find_map(attempt).unwrap_or_else(|| self.board())
    }

    /// With `is_urgent` the calls wait for no other thread's.
    pub fn send<'a>(
        &'a self,
        dialler: &'a Dialler,
        calls: Vec<(Holder, Address, Call)>,
        is_urgent: bool,
    ) -> Pending<'a> {
        let mut board = self.board_in_turns();
        let takes_turns = !is_urgent && Instant::now() >= board.turns_from;
        board.waiters_made += 1;
        let (waiter, mut left) = (board.waiters_made, 0);
        for (holder, address, call) in calls {
            let seat = Seat { waiter, position: call.id };
            left += usize::from(board.trunks.queue(dialler, (holder, address), seat, call));
        }
        board.waiters.insert(waiter, Waiter { answers: Vec::with_capacity(left), left, state: Sleep::Awake });
        board.held += left;
        if is_urgent || board.held >= HELD_MAX || !takes_turns && board.waking == 0 {
            board.flush();
        }
        release(board);
        Pending { switchboard: self, dialler, waiter, takes_turns, is_over: false }
    }
}

fn release(mut board: Guard) {
    let due = std::mem::take(&mut board.due);
    drop(board);
    due.iter().for_each(Thread::unpark);
}

impl Board {
    fn waiter(&mut self, waiter: u64) -> &mut Waiter {
        self.waiters.get_mut(&waiter).expect("only its own thread removes it")
    }

    fn flush(&mut self) {
        self.held = 0;
        self.trunks.flush();
        self.deliver();
    }

    fn deliver(&mut self) {
        while let Some((Seat { waiter, position }, told)) = self.trunks.answered.pop_front() {
            let Some(own) = self.waiters.get_mut(&waiter) else { continue };
            own.answers.push((position, told));
            own.left -= 1;
            if own.left == 0 {
                self.wake(waiter);
            }
        }
    }

    fn wake(&mut self, waiter: u64) {
        let state = &mut self.waiter(waiter).state;
        match std::mem::replace(state, Sleep::Woken) {
            Sleep::Parked(thread) => {
                self.due.push(thread);
                self.waking += 1;
            }
            other => *state = other,
        }
    }

    /// For a caller that stops waiting. If nobody else is about to read, one that is parked must.
    fn hand_over(&mut self) {
        if self.waking == 0 && self.poll.is_some() {
            let parked = self.waiters.iter().rev().find(|(_, own)| matches!(own.state, Sleep::Parked(_)));
            parked.map(|(&waiter, _)| waiter).into_iter().for_each(|waiter| self.wake(waiter));
        }
    }
}

impl<'a> Pending<'a> {
    /// Returns answers with their calls' ids. A call that gets none is missing, or has [`Told::Stale`].
    pub fn wait(
        mut self,
        mut spin: Option<&mut Spin>,
        interrupt: &mut Interrupt,
    ) -> Result<Vec<(u32, Result<Told>)>> {
        let mut board = if self.takes_turns { self.take_turns() } else { self.switchboard.board() };
        let mut looked_at = Instant::now();
        let (mut silence, mut trickles) = (Duration::ZERO, None);
        while board.waiter(self.waiter).left > 0 && silence < SILENCE_MAX {
            if looked_at.elapsed() < SLICE {
                board = match board.poll.take() {
                    Some(poll) => self.read(board, poll, spin.take()),
                    None => self.park(board),
                };
                continue;
            }
            let now = Some(board.trunks.trickles_for(self.waiter));
            let is_silent = std::mem::replace(&mut trickles, now) == now;
            silence = if is_silent { silence + looked_at.elapsed().min(2 * SLICE) } else { Duration::ZERO };
            board.hand_over();
            release(board);
            interrupt.check()?;
            (board, looked_at) = (self.switchboard.board(), Instant::now());
        }
        Ok(self.end(board, true))
    }

    fn take_turns(&self) -> Guard<'a> {
        let (mut turns, mut made) = (0, self.waiter);
        loop {
            let began = Instant::now();
            thread::yield_now();
            let (mut board, took) = (self.switchboard.board_in_turns(), began.elapsed());
            if board.waiter(self.waiter).left > 0 {
                if board.held > 0 {
                    board.flush();
                } else if board.poll.is_some() {
                    board.trunks.look(self.dialler, self.waiter);
                    board.deliver();
                }
            }
            turns += 1;
            let calls = board.waiters_made - std::mem::replace(&mut made, board.waiters_made);
            if took > LONG_TURN && took > SPARSE_CALL_PERIOD * calls as u32 {
                board.turns_from = began + (took * REST_FACTOR).min(REST_MAX);
            }
            if board.waiter(self.waiter).left == 0 || turns == TURNS_MAX || began < board.turns_from {
                return board;
            }
            release(board);
        }
    }

    fn read(
        &self,
        mut board: Guard<'a>,
        (mut poll, mut events): (Poll, Events),
        spin: Option<&mut Spin>,
    ) -> Guard<'a> {
        if let Some(spin) = spin {
            spin.for_answer(|| {
                board.trunks.look(self.dialler, self.waiter);
                board.deliver();
                board.waiter(self.waiter).left == 0
            });
        } else {
            let patience = board.trunks.patience().unwrap_or(SLICE);
            release(board);
            events.clear();
            // After a signal the caller comes back.
            let _ = poll.poll(&mut events, Some(patience));
            board = self.switchboard.board();
            board.trunks.read(self.dialler, &events);
            board.deliver();
        }
        board.poll = Some((poll, events));
        board
    }

    fn park(&self, mut board: Guard<'a>) -> Guard<'a> {
        board.waiter(self.waiter).state = Sleep::Parked(thread::current());
        release(board);
        thread::park_timeout(SLICE);
        let mut board = self.switchboard.board();
        if matches!(std::mem::replace(&mut board.waiter(self.waiter).state, Sleep::Awake), Sleep::Woken) {
            board.waking -= 1;
            if board.waking == 0 {
                board.flush();
            }
        }
        board
    }

    fn end(&mut self, mut board: Guard, has_waited: bool) -> Vec<(u32, Result<Told>)> {
        self.is_over = true;
        let own = board.waiters.remove(&self.waiter).expect("it ends once");
        if own.left > 0 {
            board.trunks.abandon(self.waiter, has_waited);
            board.deliver();
        }
        board.hand_over();
        release(board);
        own.answers
    }
}

impl Drop for Pending<'_> {
    fn drop(&mut self) {
        if !self.is_over {
            self.end(self.switchboard.board(), false);
        }
    }
}
