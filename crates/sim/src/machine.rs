//! A node's memory folder: the log, the locks and the server's socket. It outlives processes.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    rc::Rc,
};

use millpond_model::{BufferId, ClientId};
use millpond_protocol::node::Buffer;

use crate::{
    Process,
    pool::Pool,
    tasks::Bell,
    wire::{self, End},
};

pub(crate) struct Log {
    pub id: BufferId,
    pub frames: RefCell<Vec<Vec<u8>>>,
    /// The sum of all frames that were ever appended, for the checkers.
    pub shadow: RefCell<Buffer>,
    pub pool: RefCell<Pool>,
}

pub(crate) struct Listener {
    pub bell: Bell,
    pub backlog: Vec<End>,
}

pub(crate) struct Lock {
    pub pid: u32,
    pub keeper: bool,
}

#[derive(Default)]
pub(crate) struct Machine {
    pub name: &'static str,
    pub log: RefCell<Option<Rc<Log>>>,
    /// The process whose server has the folder.
    pub seat: Cell<Option<u32>>,
    pub listener: RefCell<Option<Listener>>,
    pub locks: RefCell<BTreeMap<ClientId, Lock>>,
}

impl Machine {
    pub fn new(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn log(&self) -> Option<Rc<Log>> {
        self.log.borrow().clone()
    }

    pub fn is_present(&self, client: ClientId) -> bool {
        self.locks.borrow().contains_key(&client)
    }

    pub fn has_keeper(&self) -> bool {
        self.locks.borrow().values().any(|lock| lock.keeper)
    }

    /// `None` if nobody listens.
    pub fn connect(&self, process: &Process, bell: Bell) -> Option<End> {
        let mut listener = self.listener.borrow_mut();
        let listener = listener.as_mut()?;
        let [own, theirs] = wire::pair([bell, listener.bell]);
        process.own(&own);
        listener.backlog.push(theirs);
        Some(own)
    }

    pub fn stop_listening(&self, process: &Process) {
        self.listener
            .take()
            .iter()
            .flat_map(|listener| &listener.backlog)
            .for_each(|end| end.close(&process.world));
    }

    /// The client can touch the pool no more.
    pub fn leave(&self, client: ClientId) {
        self.locks.borrow_mut().remove(&client);
        if let Some(log) = self.log() {
            log.pool.borrow_mut().uses.forget_client(client);
        }
    }

    /// Releases what a dead process held.
    pub fn release(&self, process: &Process) {
        let own = |(&client, lock): (&ClientId, &Lock)| (lock.pid == process.pid).then_some(client);
        let clients: Vec<_> = self.locks.borrow().iter().filter_map(own).collect();
        clients.into_iter().for_each(|client| self.leave(client));
        if self.seat.get() == Some(process.pid) {
            self.seat.set(None);
            self.stop_listening(process);
        }
    }

    pub fn wipe(&self) {
        self.log.take();
    }
}
