//! How other threads borrow records from the node, which only the event loop may touch.

use std::sync::{
    Arc,
    mpsc::{Receiver, Sender, channel},
};

use millpond_model::{RecordId, Result, StoredRecord, error};
use millpond_net::Connection;
use millpond_protocol::{
    node::{JobId, Loan, Report},
    table::orders::Stock,
};
use mio::Waker;

/// What other threads ask of the event loop, or tell it.
pub(crate) enum Call {
    Lend(Vec<RecordId>, Sender<(Vec<Option<StoredRecord>>, Loan)>),
    Return(Loan),
    Report(JobId, Box<Report>),
    Stock(Box<Stock>),
    Panicked,
    /// A connection for bulk that has no errand just now.
    Park(Connection),
    Leave,
}

#[derive(Clone)]
pub(crate) struct Caller {
    calls: Sender<Call>,
    waker: Arc<Waker>,
}

/// The records stay where they are until this is dropped.
pub(crate) struct Borrowed<'a> {
    pub places: Vec<Option<StoredRecord>>,
    loan: Option<Loan>,
    caller: &'a Caller,
}

impl Caller {
    pub fn new(waker: Waker) -> (Self, Receiver<Call>) {
        let (calls, receiver) = channel();
        (Self { calls, waker: Arc::new(waker) }, receiver)
    }

    /// It is lost if the server has stopped.
    pub fn call(&self, call: Call) {
        if self.calls.send(call).is_ok() {
            let _ = self.waker.wake();
        }
    }

    pub fn borrow(&self, records: Vec<RecordId>) -> Result<Borrowed<'_>> {
        let (reply, answer) = channel();
        self.call(Call::Lend(records, reply));
        let (places, loan) = answer.recv().map_err(|_| error!(Interrupted, "the server is stopping"))?;
        Ok(Borrowed { places, loan: Some(loan), caller: self })
    }
}

impl Drop for Borrowed<'_> {
    fn drop(&mut self) {
        self.loan.take().into_iter().for_each(|loan| self.caller.call(Call::Return(loan)));
    }
}
