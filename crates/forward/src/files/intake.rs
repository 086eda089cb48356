//! The receiving end's files on one link.

use std::{
    collections::BTreeMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
        mpsc,
    },
};

use millpond_model::{Result, Serial, StoreId};
use parking_lot::Mutex;

use super::{
    Depot, FileOffer,
    arrival::{Arrival, Outcome},
};
use crate::{message::Reply, peers::is_final};

pub(crate) struct Intake<'a> {
    depot: &'a Depot<'a>,
    source: StoreId,
    reply: mpsc::Sender<Reply>,
    /// Those whose outcome the sender has not been told.
    open: Mutex<BTreeMap<Serial, Arc<Arrival>>>,
    has_ended: AtomicBool,
}

impl<'a> Intake<'a> {
    pub fn new(depot: &'a Depot<'a>, source: StoreId, reply: mpsc::Sender<Reply>) -> Self {
        Self { depot, source, reply, open: Mutex::default(), has_ended: AtomicBool::new(false) }
    }

    pub fn offer(&self, serial: Serial, FileOffer { name, version }: FileOffer) -> Result<()> {
        let admitted = self.depot.admit(self.source, name.into(), version).map(|arrival| {
            let lacking = arrival.lacking();
            self.open.lock().insert(serial, arrival);
            if !lacking.is_empty() {
                let _ = self.reply.send(Reply::WantFile(serial, lacking));
            }
        });
        self.attempt(serial, admitted)
    }

    /// Parts may still come of a file that was withdrawn or declined.
    pub fn put(&self, serial: Serial, part: u32, bytes: Option<&[u8]>) -> Result<()> {
        let arrival = self.open.lock().get(&serial).cloned();
        self.attempt(serial, arrival.map_or(Ok(()), |arrival| arrival.put(part, bytes)))
    }

    pub fn withdraw(&self, serial: Serial) {
        let arrival = self.open.lock().remove(&serial);
        arrival.iter().for_each(|arrival| arrival.give_up());
    }

    /// Tells the sender of the files that have come to an end.
    pub fn report(&self) -> Result<()> {
        let open = self.open.lock().clone();
        for (serial, arrival) in open {
            let reply = match arrival.outcome() {
                Ok(None) => continue,
                Ok(Some(Outcome::Kept)) => Reply::FileKept(serial),
                Ok(Some(Outcome::Dropped)) => Reply::FileLost(serial),
                Err(error) => {
                    self.attempt(serial, Err(error))?;
                    continue;
                }
            };
            if self.open.lock().remove(&serial).is_some() {
                let _ = self.reply.send(reply);
            }
        }
        Ok(())
    }

    /// A failure that another link would not mend costs only that file.
    fn attempt(&self, serial: Serial, done: Result<()>) -> Result<()> {
        let Err(error) = done else { return Ok(()) };
        self.withdraw(serial);
        if !is_final(&error) {
            return Err(error);
        }
        let _ = self.reply.send(Reply::FileDeclined(serial, error));
        Ok(())
    }

    pub fn end(&self) {
        self.depot.clear(self.source);
        self.has_ended.store(true, Ordering::Release);
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }
}
