//! A transaction's part in one store.

use std::sync::{Arc, Mutex};

use millpond_log::lock;
use millpond_model::{Result, bail};
use millpond_protocol::{deal::Deed, message::Claiming, session::Pact};

use crate::{access::Access, file::TransactedFiles, table::Transacted};

pub(super) struct Branch {
    // Before `access`, whose drop may close the store.
    pub part: millpond_client::Transaction,
    pub last_claim: Mutex<Option<Claiming>>,
    pub removals: Mutex<Vec<Deed>>,
    pub tables: Mutex<Vec<Arc<Transacted>>>,
    pub files: Mutex<Option<Arc<TransactedFiles>>>,
    pub access: Arc<Access>,
}

impl Branch {
    pub fn begin(access: &Arc<Access>, pact: Pact) -> Result<Arc<Self>> {
        let part = access.writer()?.begin_pact(pact)?;
        Ok(Arc::new(Self {
            part,
            last_claim: Mutex::default(),
            removals: Mutex::default(),
            tables: Mutex::default(),
            files: Mutex::default(),
            access: access.clone(),
        }))
    }

    /// Puts its files in its vote, and leaves its intents at its tables' servers.
    pub fn lodge(&self, is_joint: bool) -> Result<()> {
        if let Some(files) = lock(&self.files).clone().filter(|_| self.part.is_open()) {
            if is_joint {
                bail!(Invalid, "a transaction with files cannot use a second store");
            }
            files.lodge(&self.access, &self.part)?;
        }
        let tables = lock(&self.tables).clone();
        tables.iter().filter(|_| self.part.is_open()).try_for_each(|table| table.lodge(&self.part, is_joint))
    }

    pub fn commit(&self) -> Result<()> {
        self.part.commit()?;
        if lock(&self.tables).is_empty() { Ok(()) } else { self.part.note_tables() }
    }

    pub fn abort(&self, reason: &str) -> Result<()> {
        self.end_tables();
        self.part.abort(reason)
    }

    pub fn end_tables(&self) {
        if !self.access.is_inherited() {
            lock(&self.tables).iter().for_each(|table| drop(table.end()));
        }
    }

    /// Whether the journal still has a transaction with other stores that removes what this one does.
    pub fn is_removing(&self) -> Result<bool> {
        let removals = lock(&self.removals);
        self.access.contents(|contents| {
            contents.joints.values().any(|joint| removals.iter().any(|deed| joint.deeds.contains(deed)))
        })
    }
}
