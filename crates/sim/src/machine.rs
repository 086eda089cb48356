//! A node's memory folder: the log, the locks and the server's socket. It outlives processes.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    path::PathBuf,
    rc::Rc,
};

use millpond_model::{BufferId, ClientId};
use millpond_protocol::{node::Buffer, peer::Peer, table::chart::TableId};

use crate::{
    Process,
    pool::Pool,
    server::Shared,
    shelves::Stored,
    tasks::Bell,
    wire::{self, End},
};

pub(crate) struct Log {
    pub id: BufferId,
    pub frames: RefCell<Vec<Vec<u8>>>,
    /// The sum of all frames that were ever appended, for the checkers.
    pub shadow: RefCell<Buffer>,
    pub pool: RefCell<Pool>,
    pub spilled: RefCell<BTreeMap<u64, Vec<u8>>>,
    pub shelves: RefCell<BTreeMap<TableId, Rc<Stored>>>,
    pub overflow_dir: PathBuf,
    /// Its server stands by, and no transaction that may commit has added it.
    pub uninvited: Cell<bool>,
    /// Its last server was embedded.
    pub embedded: Cell<bool>,
    /// Some server of it has asked to leave, or a transaction has retired it.
    pub was_leaving: Cell<bool>,
}

pub(crate) struct Listener {
    pub bell: Bell,
    pub backlog: Vec<(End, Caller)>,
    pub server: Rc<Shared>,
}

/// Who has connected.
#[derive(Clone, Copy)]
pub(crate) enum Caller {
    Client { local: bool },
    Server(Peer),
}

pub(crate) struct Lock {
    pub pid: u32,
    pub keeper: bool,
}

#[derive(Default)]
pub(crate) struct Machine {
    pub index: usize,
    pub log: RefCell<Option<Rc<Log>>>,
    /// The process whose server has the folder.
    pub seat: Cell<Option<u32>>,
    pub listener: RefCell<Option<Listener>>,
    pub locks: RefCell<BTreeMap<ClientId, Lock>>,
}

impl Machine {
    pub fn new(index: usize) -> Self {
        Self { index, ..Self::default() }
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
    pub fn connect(&self, process: &Process, bell: Bell, caller: Caller) -> Option<End> {
        let mut listener = self.listener.borrow_mut();
        let listener = listener.as_mut()?;
        let [own, theirs] = wire::pair([(bell, process.machine.index), (listener.bell, self.index)]);
        process.own(&own);
        listener.backlog.push((theirs, caller));
        Some(own)
    }

    pub fn stop_listening(&self, process: &Process) {
        self.listener
            .take()
            .iter()
            .flat_map(|listener| &listener.backlog)
            .for_each(|(end, _)| end.close(&process.world));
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

    pub fn server(&self) -> Option<Rc<Shared>> {
        self.listener.borrow().as_ref().map(|listener| listener.server.clone())
    }

    /// At the end of a run, since these hold the world.
    pub fn clear(&self) {
        self.listener.take();
        self.wipe();
    }

    pub fn wipe(&self) {
        self.log.take();
    }
}
