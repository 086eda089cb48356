//! The server's tables. They have a thread of their own, which starts when it is first needed, so that no vote or
//! heartbeat waits for an engine.

mod driver;
mod room;

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Arc,
        mpsc::{Sender, channel},
    },
    thread::JoinHandle,
};

use millpond_model::{BufferId, Error, Result};
use millpond_net::Connection;
use millpond_protocol::table::orders::Orders;
use mio::{Poll, Waker};
pub(crate) use room::shelves_in;

use crate::{jobs::Storage, lender::Call};

/// What the event loop hands over.
pub(crate) enum Input {
    Orders(Option<Box<Orders>>),
    /// A client's on the node's own socket.
    Local(Connection),
    /// A client's, or that server's.
    Remote(Connection, Option<BufferId>),
}

pub(crate) struct TableThread {
    storage: Arc<Storage>,
    running: Option<(Sender<Input>, Waker, JoinHandle<()>)>,
}

impl TableThread {
    pub fn new(storage: Arc<Storage>) -> Self {
        Self { storage, running: None }
    }

    pub fn hand(&mut self, input: Input) -> Result<()> {
        let (inputs, waker, _) = match self.running.take() {
            Some(running) => self.running.insert(running),
            None => self.running.insert(start(self.storage.clone())?),
        };
        // If the thread has ended, it has told the event loop.
        let _ = (inputs.send(input), waker.wake());
        Ok(())
    }
}

fn start(storage: Arc<Storage>) -> Result<(Sender<Input>, Waker, JoinHandle<()>)> {
    let failed = |cause| Error::io("cannot start the thread for tables", cause);
    let (poll, (sender, inputs)) = (Poll::new().map_err(failed)?, channel());
    let waker = Waker::new(poll.registry(), driver::WAKER).map_err(failed)?;
    let run = move || {
        if catch_unwind(AssertUnwindSafe(|| driver::Driver::new(&storage, poll).run(&inputs))).is_err() {
            storage.caller.call(Call::Panicked);
        }
    };
    Ok((sender, waker, millpond_log::spawn("millpond-tables", millpond_log::Pace::Prompt, run)?))
}

/// No shelf outlives the server, since a successor opens it.
impl Drop for TableThread {
    fn drop(&mut self) {
        if let Some((inputs, waker, thread)) = self.running.take() {
            drop(inputs);
            if waker.wake().is_ok() {
                let _ = thread.join();
            }
        }
        self.storage.snapshots.keep(None);
    }
}
