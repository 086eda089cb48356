//! The library in a rank that is started again when it dies. `docs/replay-checkpoints.md` has the user's side.
//!
//! Such a rank makes the same calls again, and must get the same answers. So each call is one of these:
//!
//! - [`logged`]: a replay gets the answer from the log, and nothing happens again.
//! - [`repeatable`]: it is made again, and gives the same. Only a failure is logged.
//! - [`unrepeatable`]: a replay that comes to it stops the job.
//! - one of those in `writes`, which are logged and also keep the session's counts.

mod checkpoint;
mod engine;
mod own_part;
pub(crate) mod reads;
pub(crate) mod seat;
pub(crate) mod tables;
pub(crate) mod writes;

use std::{
    fmt::Arguments,
    sync::{
        Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::{self, ThreadId},
};

pub use engine::{Engine, inject};
use millpond_log::{fork_generation, lock, warn};
use millpond_model::{Result, StreamChange};
use millpond_protocol::{codec, message::Request, table::call::Ticket};
pub(crate) use own_part::OwnPart;
use serde::{Serialize, de::DeserializeOwned};

use crate::Store;

struct Rank {
    engine: &'static dyn Engine,
    life: u32,
    /// The one that first called the library. Its calls have an order, and no other's have.
    thread: ThreadId,
    generation: u64,
    /// That thread is in a call, whose parts need no answers of their own.
    is_inside: AtomicBool,
    /// It has come to the end of its log.
    is_live: AtomicBool,
    /// Streams' options that it has set since its last logged call, perhaps not for the first time.
    deferred: Mutex<Vec<(millpond_client::Client, Request)>>,
    next_ticket: Mutex<Option<Ticket>>,
    progress: Mutex<checkpoint::Progress>,
}

#[inline]
fn rank() -> Option<&'static Rank> {
    static RANK: OnceLock<Rank> = OnceLock::new();
    let engine = engine::find()?;
    let rank = RANK.get().or_else(|| {
        let life = Some(engine.life()).filter(|&life| life > 0)?;
        Some(RANK.get_or_init(|| Rank {
            engine,
            life,
            thread: thread::current().id(),
            generation: fork_generation(),
            is_inside: false.into(),
            is_live: (life == 1).into(),
            deferred: Mutex::default(),
            next_ticket: Mutex::default(),
            progress: Mutex::default(),
        }))
    });
    rank.filter(|rank| rank.generation == fork_generation())
}

/// One call of the program's, in a protected rank.
pub(crate) struct Call {
    rank: &'static Rank,
    name: String,
}

impl Rank {
    fn enter(&'static self, name: String) -> Option<Call> {
        (!self.is_inside.swap(true, Relaxed)).then(|| {
            self.engine.aside(true);
            Call { rank: self, name }
        })
    }
}

/// `None` outside a protected rank, and within another call.
#[inline]
pub(crate) fn enter(name: Arguments) -> Option<Call> {
    let rank = rank()?;
    if rank.thread != thread::current().id() {
        rank.engine
            .stop(&format!("{name} cannot be replayed, since a second thread of the rank has called it"));
    }
    rank.enter(name.to_string())
}

/// The same for a call that any thread may make, which gives `None` on the others.
#[inline]
pub(crate) fn enter_if_first(name: Arguments) -> Option<Call> {
    rank().filter(|rank| rank.thread == thread::current().id())?.enter(name.to_string())
}

/// For a call that has no answer to log. It keeps the library's own clocks out of the log.
#[inline]
pub(crate) fn aside() -> Option<Call> {
    enter_if_first(format_args!(""))
}

#[inline]
pub(crate) fn logged<T: Serialize + DeserializeOwned>(name: Arguments, make: impl FnOnce() -> T) -> T {
    match enter(name) {
        Some(call) => call.once(make),
        None => make(),
    }
}

/// A replay that does not fail alike then comes to an answer that is not for it, and stops.
#[inline]
pub(crate) fn repeatable<T>(name: Arguments, make: impl FnOnce() -> Result<T>) -> Result<T> {
    let Some(call) = enter_if_first(name) else { return make() };
    make().map_err(|error| call.once(|| error))
}

#[inline]
pub(crate) fn unrepeatable(name: Arguments) -> Option<Call> {
    enter(name).inspect(|call| {
        if !call.mark() {
            call.stop(
                "a restarted rank cannot repeat that call; resume from a checkpoint that comes after it",
            );
        }
    })
}

/// True if storing the options is put off, until the next logged call shows whether an earlier life has done that.
pub(crate) fn defer(call: &Call, store: &Store, stream: &str, change: StreamChange) -> Result<bool> {
    let is_unsure = !call.rank.is_live.load(Relaxed) && store.access.lineage.is_some();
    if is_unsure {
        let request = Request::Configure { stream: stream.to_owned(), change };
        lock(&call.rank.deferred).push((store.writer()?.clone(), request));
    }
    Ok(is_unsure)
}

impl Call {
    /// The logged answer. Without one, all that led here is stable, and [`Self::answer`] must follow.
    pub fn recall<T: DeserializeOwned>(&self) -> Option<T> {
        let bytes = self.recall_bytes()?;
        Some(codec::decode("its logged answer", &bytes).unwrap_or_else(|error| self.stop(error.message())))
    }

    fn recall_bytes(&self) -> Option<Vec<u8>> {
        let (answer, deferred) = (self.rank.engine.recall(), std::mem::take(&mut *lock(&self.rank.deferred)));
        let Some(mut answer) = answer else {
            self.rank.is_live.store(true, Relaxed);
            deferred
                .into_iter()
                .for_each(|(client, request)| client.request(request).map_or_else(warn, drop));
            return None;
        };
        let name_len = answer.iter().position(|&byte| byte == 0).unwrap_or(0);
        if answer[..name_len] != *self.name.as_bytes() {
            let hint = if self.progress().has_jumped {
                "; a checkpoint must be the last call of its iteration"
            } else {
                ""
            };
            let name = String::from_utf8_lossy(&answer[..name_len]);
            let name = if name.is_empty() { "another call" } else { &name };
            self.stop(&format!("the replay has diverged, since the log has {name} there{hint}"));
        }
        answer.drain(..=name_len);
        Some(answer)
    }

    pub fn answer<T: Serialize>(&self, answer: &T) {
        self.answer_bytes(&codec::encode(answer));
    }

    fn answer_bytes(&self, bytes: &[u8]) {
        self.rank.engine.answer(&[self.name.as_bytes(), &[0], bytes].concat());
    }

    pub fn once<T: Serialize + DeserializeOwned>(&self, make: impl FnOnce() -> T) -> T {
        self.recall().unwrap_or_else(|| {
            let answer = make();
            self.answer(&answer);
            answer
        })
    }

    /// The gate before anything that others can see. False if an earlier life has passed it.
    pub fn pass(&self) -> bool {
        let is_first = self.recall_bytes().is_none();
        if is_first {
            self.answer_bytes(&[]);
        }
        is_first
    }

    /// The same, and after true no later life can take itself for the first to get past.
    pub fn mark(&self) -> bool {
        let is_first = self.pass();
        self.pass();
        is_first
    }

    pub fn stop(&self, reason: &str) -> ! {
        self.rank.engine.stop(&format!("cannot go on with {}: {reason}", self.name))
    }

    fn progress(&self) -> MutexGuard<'static, checkpoint::Progress> {
        lock(&self.rank.progress)
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.rank.engine.aside(false);
        self.rank.is_inside.store(false, Relaxed);
    }
}
