//! A primary's ordered stream of batches to one follower, over a connection that may lose some.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use millpond_model::{
    BufferId, Error,
    cells::{Bytes, Edit, Span},
};
use serde::{Deserialize, Serialize};

use super::{
    Context,
    kept::{Fact, Local},
};
use crate::table::{call::weight, chart::TableId};

const PROBE_PERIOD: Duration = Duration::from_millis(100);

/// What one server says to another about a range.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Word {
    pub(super) table: TableId,
    pub(super) term: u64,
    pub(super) says: Says,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Says {
    /// It follows the batch of that number.
    Batch {
        after: u64,
        batch: Arc<Batch>,
    },
    /// The primary has sent all up to this batch.
    Probe(u64),
    /// The follower is in this term and has no batch of it. These are the keys that it doubts.
    Hail(Vec<Bytes>),
    Ack(u64),
    /// It has all up to `last`, and lacks the next or room for it.
    Lack {
        last: u64,
        trouble: Option<Error>,
    },
}

/// Its numbers rise within a term, from 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Batch {
    pub number: u64,
    pub edits: Vec<Edit>,
    pub facts: Vec<Fact>,
}

impl Word {
    pub fn is_batch(&self) -> bool {
        matches!(self.says, Says::Batch { .. })
    }
}

impl Batch {
    pub fn bytes(&self) -> usize {
        let of_edit = |edit: &Edit| match edit {
            Edit::Put(key, value) => weight(key, value),
            Edit::Delete(key) | Edit::Clear(Span { start: key, .. }) => weight(key, &[]),
        };
        let of_fact = |fact: &Fact| if let Fact::Intend(_, intention) = fact { intention.bytes() } else { 0 };
        self.edits.iter().map(of_edit).chain(self.facts.iter().map(of_fact)).sum()
    }
}

/// The primary's end.
pub(super) struct Stream {
    pub to: BufferId,
    range: (TableId, u64),
    pub hailed: bool,
    /// What a learner has yet to be sent.
    pub uncopied: Option<Span>,
    acked: u64,
    unacked: VecDeque<(Arc<Batch>, usize)>,
    pub unacked_bytes: usize,
    moved_at: Duration,
    /// A probe is on its way. Only the answer to one has batches sent again.
    probing: bool,
    /// Why the follower cannot keep the next batch.
    pub trouble: Option<Error>,
}

impl Stream {
    pub fn new(context: &mut Context, range: (TableId, u64), to: BufferId, uncopied: Option<Span>) -> Self {
        let (hailed, acked, unacked, unacked_bytes, moved_at, probing, trouble) = Default::default();
        let mut stream =
            Self { to, range, hailed, uncopied, acked, unacked, unacked_bytes, moved_at, probing, trouble };
        stream.probe(context);
        stream
    }

    fn tell(&self, context: &mut Context, says: Says) {
        context.tell(self.to, Word { table: self.range.0, term: self.range.1, says });
    }

    fn sent(&self) -> u64 {
        self.unacked.back().map_or(self.acked, |(batch, _)| batch.number)
    }

    /// The number before which it has every batch that is meant for it.
    pub fn first_unacked(&self) -> Option<u64> {
        self.unacked.front().map(|(batch, _)| batch.number)
    }

    pub fn send(&mut self, context: &mut Context, batch: Arc<Batch>, bytes: usize) {
        self.tell(context, Says::Batch { after: self.sent(), batch: batch.clone() });
        if self.unacked.is_empty() {
            self.moved_at = context.now;
        }
        self.unacked.push_back((batch, bytes));
        self.unacked_bytes += bytes;
    }

    pub fn take_ack(&mut self, now: Duration, last: u64) {
        while self.first_unacked().is_some_and(|number| number <= last) {
            let (batch, bytes) = self.unacked.pop_front().expect("it has a first");
            (self.acked, self.moved_at, self.trouble) = (batch.number, now, None);
            self.unacked_bytes -= bytes;
        }
        self.trouble.take_if(|_| self.unacked.is_empty());
    }

    pub fn resend(&mut self, context: &mut Context) {
        if std::mem::take(&mut self.probing) {
            let mut after = self.acked;
            for (batch, _) in &self.unacked {
                self.tell(context, Says::Batch { after, batch: batch.clone() });
                after = batch.number;
            }
        }
    }

    pub fn tick(&mut self, context: &mut Context) {
        let is_waiting = !self.hailed || !self.unacked.is_empty() || self.trouble.is_some();
        if is_waiting && context.now - self.moved_at >= PROBE_PERIOD {
            self.probe(context);
        }
    }

    fn probe(&mut self, context: &mut Context) {
        (self.moved_at, self.probing) = (context.now, true);
        self.tell(context, Says::Probe(self.sent()));
    }
}

/// The follower's end.
pub(super) struct Follow {
    pub span: Span,
    pub primary: BufferId,
    pub last: u64,
    pub trouble: Option<Error>,
}

impl Follow {
    pub fn hail(&self, local: &Local) -> Says {
        Says::Hail(local.kept.doubts_in(&self.span).cloned().collect())
    }

    pub fn ack(&self, local: &Local) -> Says {
        match local.shelf.check_room() {
            Ok(()) => Says::Ack(self.last),
            Err(error) => Says::Lack { last: self.last, trouble: Some(error) },
        }
    }

    pub fn answer_probe(&self, local: &Local, sent: u64) -> Says {
        match self.last {
            0 if sent == 0 => self.hail(local),
            last if last >= sent => self.ack(local),
            last => Says::Lack { last, trouble: self.trouble.clone() },
        }
    }
}
