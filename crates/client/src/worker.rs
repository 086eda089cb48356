use std::{
    sync::{
        Arc, Mutex,
        mpsc::{Sender, channel},
    },
    thread::JoinHandle,
};

use millpond_log::{Pace, lock};
use millpond_model::{Result, bail};

type Task = Box<dyn FnOnce() + Send>;

/// A thread that runs tasks in order, off the caller's time. It starts with its first task.
pub(crate) struct Worker {
    name: &'static str,
    pace: Pace,
    stage: Mutex<Stage>,
    /// Each task has a share in it.
    tasks: Arc<()>,
}

enum Stage {
    Unstarted,
    Running(Sender<Task>, JoinHandle<()>),
    Stopped,
}

impl Worker {
    pub fn new(name: &'static str, pace: Pace) -> Self {
        Self { name, pace, stage: Mutex::new(Stage::Unstarted), tasks: Arc::default() }
    }

    /// After `Ok`, tasks are run until [`Self::stop`].
    pub fn start(&self) -> Result<()> {
        let mut stage = lock(&self.stage);
        match *stage {
            Stage::Unstarted => {
                let (queue, tasks) = channel::<Task>();
                let thread =
                    millpond_log::spawn(self.name, self.pace, || tasks.into_iter().for_each(|task| task()))?;
                *stage = Stage::Running(queue, thread);
            }
            Stage::Running(..) => {}
            Stage::Stopped => bail!(Invalid, "the store is closed"),
        }
        Ok(())
    }

    /// The task is dropped if the worker cannot run.
    pub fn run(&self, task: impl FnOnce() + Send + 'static) {
        let _ = self.start();
        let queue = match &*lock(&self.stage) {
            Stage::Running(queue, _) => queue.clone(),
            _ => return,
        };
        let share = self.tasks.clone();
        let _ = queue.send(Box::new(move || {
            task();
            drop(share);
        }));
    }

    /// How many tasks are running or waiting.
    pub fn backlog(&self) -> usize {
        Arc::strong_count(&self.tasks) - 1
    }

    /// Returns when the tasks so far have run.
    pub fn stop(&self) {
        let stage = std::mem::replace(&mut *lock(&self.stage), Stage::Stopped);
        if let Stage::Running(queue, thread) = stage {
            drop(queue);
            // A task may drop the program's last handle, and so close the store from this very thread.
            if thread.thread().id() != std::thread::current().id() {
                let _ = thread.join();
            }
        }
    }
}
