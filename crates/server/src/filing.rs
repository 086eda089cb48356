//! A drain's reading of files' patches, on the root and on the servers that share the work.

use std::{
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use millpond_archive::{Domains, FileSource};
use millpond_model::{ErrorKind, Result, bail};
use millpond_protocol::{
    bulk::{self, Errand},
    file::FileMap,
    peer::Peer,
};
use millpond_transfer::{Reader, Wire};

use crate::jobs::Storage;

pub(crate) struct Patches<'a> {
    storage: &'a Storage,
    reader: Reader<'a>,
    /// Those that have not failed, this one first.
    servers: Vec<Peer>,
    cancelled: &'a Arc<AtomicBool>,
    /// With the files that each has a part of. There is no wire to one that did not answer.
    at_work: Vec<(Peer, Vec<PathBuf>, Option<Wire>)>,
    /// Called before each part.
    progress: &'a mut dyn FnMut() -> Result<()>,
    pub is_unreadable: bool,
}

impl<'a> Patches<'a> {
    pub fn new(
        storage: &'a Storage,
        servers: Vec<Peer>,
        cancelled: &'a Arc<AtomicBool>,
        progress: &'a mut dyn FnMut() -> Result<()>,
    ) -> Self {
        let reader = storage.reader(cancelled);
        Self { storage, reader, servers, cancelled, at_work: Vec::new(), progress, is_unreadable: false }
    }
}

impl FileSource for Patches<'_> {
    fn read(&mut self, map: &FileMap, out: &mut [u8]) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) {
            bail!(Interrupted, "the drain of files was cancelled");
        }
        (self.progress)()?;
        self.storage.bytes_written.fetch_add(map.run_bytes(), Ordering::Relaxed);
        let (origins, _loan) = self.storage.origins(map.records.iter())?;
        self.reader.read_runs(&map.runs, &origins, map.runs[0].at, out).inspect_err(|error| {
            self.is_unreadable = matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Unavailable)
        })
    }

    fn share_out(&mut self, domains: Domains) -> Domains {
        let pieces: Vec<_> = domains.iter().map(|(_, map)| (map.run_bytes(), map.records.first())).collect();
        if self.servers.len() < 2 || !bulk::is_worth_dividing(pieces.iter().map(|piece| piece.0).sum()) {
            return domains;
        }
        let mut shares = vec![Domains::new(); self.servers.len()];
        bulk::assign(&pieces, &self.servers)
            .into_iter()
            .zip(domains)
            .for_each(|(at, own)| shares[at].push(own));
        for (&server, share) in
            self.servers[1..].iter().zip(shares.split_off(1)).filter(|own| !own.1.is_empty())
        {
            let files = share.iter().map(|(path, _)| path.clone()).collect();
            let asked = self.storage.dialler.ask(server, &Errand::Fill(share), self.cancelled);
            self.at_work.push((server, files, asked.ok().map(|(wire, _)| wire)));
        }
        shares.swap_remove(0)
    }

    fn gather(&mut self) -> Vec<PathBuf> {
        let mut unfinished = Vec::new();
        for (server, files, wire) in std::mem::take(&mut self.at_work) {
            if wire.and_then(|wire| self.storage.await_share::<()>(wire)).is_none() {
                self.servers.retain(|other| *other != server);
                unfinished.extend(files);
            }
        }
        unfinished
    }

    fn tag(&mut self) -> u64 {
        millpond_log::random_id()
    }
}
