//! The virtual clock, and the threads of all processes as futures.
//!
//! The archive's code is not async. Other threads run between two of its file operations because the
//! model file system's hook calls [`World::run_until`] again, further down the stack. So no `RefCell` that
//! another thread uses may be borrowed across a file operation.

use std::{
    cell::{Cell, RefCell},
    future::poll_fn,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use crate::{Process, World};

/// How long a woken thread may take to run.
const WAKE_DELAY_MAX: Duration = Duration::from_millis(2);

type Body = Pin<Box<dyn Future<Output = ()>>>;

/// A condition variable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bell(u64);

struct Task {
    id: u64,
    /// `None` for the simulator's own, which no fault touches.
    process: Option<Rc<Process>>,
    /// `None` while it is on the stack.
    future: Option<Body>,
    wake_at: Duration,
    bell: Option<Bell>,
}

#[derive(Default)]
pub(crate) struct Tasks {
    now: Cell<Duration>,
    /// In the order of their ids.
    all: RefCell<Vec<Task>>,
    made: Cell<u64>,
    /// What the task that has just returned `Pending` waits for.
    wish: Cell<(Duration, Option<Bell>)>,
}

impl Tasks {
    fn number(&self) -> u64 {
        self.made.replace(self.made.get() + 1)
    }

    pub fn clear(&self) {
        drop(self.all.take());
    }
}

impl World {
    pub fn now(&self) -> Duration {
        self.tasks.now.get()
    }

    pub fn spawn(&self, process: Option<&Rc<Process>>, future: impl Future<Output = ()> + 'static) {
        let (id, future) = (self.tasks.number(), Some(Box::pin(future) as Body));
        let task = Task { id, process: process.cloned(), future, wake_at: self.now(), bell: None };
        self.tasks.all.borrow_mut().push(task);
    }

    /// Runs what is due by `limit`, and moves the clock there.
    pub(crate) fn run_until(&self, limit: Duration) {
        while !self.is_over()
            && let Some((id, mut future)) = self.take_due(limit)
        {
            self.mix(self.now().as_micros() as u64 ^ id << 40);
            let polled = future.as_mut().poll(&mut Context::from_waker(Waker::noop()));
            let mut all = self.tasks.all.borrow_mut();
            let at = all.partition_point(|task| task.id < id);
            if polled.is_pending() {
                (all[at].wake_at, all[at].bell) = self.tasks.wish.get();
                all[at].future = Some(future);
            } else {
                all.remove(at);
            }
        }
        if !self.is_over() {
            self.tasks.now.set(self.now().max(limit));
        }
    }

    fn take_due(&self, limit: Duration) -> Option<(u64, Body)> {
        let mut all = self.tasks.all.borrow_mut();
        loop {
            let mut first = (Duration::MAX, 0);
            for (position, task) in all.iter().enumerate() {
                if task.wake_at < first.0 {
                    let paused = task.process.as_ref().map_or(Duration::ZERO, |own| own.paused_until());
                    first = first.min((paused.max(task.wake_at), position));
                }
            }
            if first.0 > limit {
                return None;
            }
            let task = &mut all[first.1];
            if !task.process.as_ref().is_some_and(|process| process.is_dead()) {
                self.tasks.now.set(self.now().max(first.0));
                (task.wake_at, task.bell) = (Duration::MAX, None);
                return Some((task.id, task.future.take()?));
            }
            all.remove(first.1);
        }
    }

    async fn suspend(&self, at_most: Duration, bell: Option<Bell>) {
        let mut wish = Some((self.now() + at_most, bell));
        poll_fn(|_| {
            let Some(wish) = wish.take() else { return Poll::Ready(()) };
            self.tasks.wish.set(wish);
            Poll::Pending
        })
        .await
    }

    pub async fn sleep(&self, time: Duration) {
        self.suspend(time, None).await
    }

    /// Sleeps for a random time.
    pub async fn dawdle(&self, at_most: Duration) {
        self.sleep(self.rng.delay(at_most)).await
    }

    /// Lets others run. A thread whose process has been killed does not come back.
    pub(crate) async fn breathe(&self) {
        self.dawdle(Duration::from_micros(300)).await
    }

    /// Polls for something that rings no bell.
    pub async fn until(&self, mut condition: impl FnMut() -> bool) {
        while !condition() {
            self.sleep(Duration::from_millis(40)).await;
        }
    }

    pub(crate) fn bell(&self) -> Bell {
        Bell(self.tasks.number())
    }

    pub(crate) async fn listen(&self, bell: Bell, at_most: Duration) {
        self.suspend(at_most, Some(bell)).await
    }

    pub(crate) fn ring(&self, bell: Bell) {
        for task in self.tasks.all.borrow_mut().iter_mut().filter(|task| task.bell == Some(bell)) {
            task.wake_at = task.wake_at.min(self.now() + self.rng.delay(WAKE_DELAY_MAX));
            task.bell = None;
        }
    }
}
