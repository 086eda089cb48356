//! A member's files in a transaction. They share one patch, and the catalog learns of them at the commit.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use millpond_client::Transaction;
use millpond_log::lock;
use millpond_model::{FilePath, Result, bail};
use millpond_protocol::{
    deal::Deed,
    file::{Seen, Target, Written, key_of, variable_of},
};

use super::{
    File, FileOptions, Inner,
    options::{new_mode, now},
    outbox::end_of,
    resolve,
};
use crate::access::Access;

pub(crate) struct TransactedFiles {
    patch: Transaction,
    /// Where each file's last range ends. `None` once they are in the vote.
    ends: Mutex<Option<BTreeMap<FilePath, u64>>>,
}

fn seen_at(access: &Access, path: &FilePath) -> Result<Seen> {
    Ok(access.find(path, |_| true)??.seen)
}

impl TransactedFiles {
    pub fn begin(pact: &Transaction) -> Result<Arc<Self>> {
        Ok(Arc::new(Self { patch: pact.begin_patch()?, ends: Mutex::new(Some(BTreeMap::new())) }))
    }

    pub fn open(self: &Arc<Self>, access: &Arc<Access>, name: &std::path::Path) -> Result<File> {
        let path = resolve(access, name, true)?;
        seen_at(access, &path)?;
        self.patch.check_open()?;
        lock(&self.ends).iter_mut().for_each(|ends| _ = ends.entry(path.clone()).or_default());
        Ok(File::new(access, name, &FileOptions::new().write(true), Inner::Transacted(self.clone(), path)))
    }

    pub(super) fn len(&self, path: &FilePath) -> Result<u64> {
        match &*lock(&self.ends) {
            Some(ends) => Ok(ends[path]),
            None => bail!(Invalid, "its transaction has ended"),
        }
    }

    pub(super) fn write(&self, path: &FilePath, bytes: &[u8], at: u64) -> Result<()> {
        let (end, mut ends) = (end_of(at, bytes.len())?, lock(&self.ends));
        let Some(longest) = ends.as_mut().and_then(|ends| ends.get_mut(path)) else {
            bail!(Invalid, "its transaction has ended");
        };
        *longest = end.max(*longest);
        let put = self.patch.put_range(&variable_of(key_of(path)), at, bytes, || drop(ends));
        put.inspect_err(|error| self.abort(error.message()))
    }

    pub(super) fn abort(&self, reason: &str) {
        let _ = self.patch.abort(reason);
    }

    /// Just before the commit.
    pub fn lodge(&self, access: &Access, pact: &Transaction) -> Result<()> {
        let (ends, mode, time) = (lock(&self.ends).take().unwrap_or_default(), new_mode(None), now());
        ends.into_iter().try_for_each(|(path, end)| {
            let target = Target::Anew { seen: seen_at(access, &path)?, mode };
            pact.add_deed(Deed::File(Box::new(Written { target, end, time })))
        })
    }
}
