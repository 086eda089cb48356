//! A drain's reading of the buffer, on the root and on the servers that share the work.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use millpond_archive::{ChunkSum, StepSource};
use millpond_log::ArrayViewMut;
use millpond_model::{ErrorKind, Region, Result, Serial, StepKey, StepMeta, bail};
use millpond_protocol::{
    bulk::{Domain, Errand, Share},
    codec,
    journal::Change,
    node::{Drained, Source},
    peer::Peer,
};
use millpond_transfer::{Reader, Wire};

use crate::jobs::{Storage, lock};

struct Steps<'a> {
    storage: &'a Storage,
    reader: Reader<'a>,
    sources: &'a BTreeMap<Serial, Source>,
    /// Those that have not failed in this drain.
    servers: Vec<Peer>,
    cancelled: &'a Arc<AtomicBool>,
    at_work: Vec<(Peer, Share, Wire)>,
    /// Called before each chunk.
    progress: &'a mut dyn FnMut() -> Result<()>,
    unreadable: Option<Serial>,
    doubted: BTreeSet<Serial>,
}

impl Storage {
    fn steps<'a>(
        &'a self,
        sources: &'a BTreeMap<Serial, Source>,
        cancelled: &'a Arc<AtomicBool>,
        progress: &'a mut dyn FnMut() -> Result<()>,
    ) -> Steps<'a> {
        let (reader, (servers, at_work, unreadable, doubted)) = (self.reader(cancelled), Default::default());
        Steps { storage: self, reader, sources, servers, cancelled, at_work, progress, unreadable, doubted }
    }

    pub fn drain(
        &self,
        changes: &[Change],
        sources: &BTreeMap<Serial, Source>,
        servers: &[Peer],
        cancelled: &Arc<AtomicBool>,
    ) -> Drained {
        let mut progress = || Ok(());
        let mut steps = Steps { servers: servers.to_vec(), ..self.steps(sources, cancelled, &mut progress) };
        let mut epoch = lock(&self.epoch);
        let epoch = epoch.as_mut().expect("only a root drains");
        match (epoch.commit(changes, &mut steps), steps.unreadable) {
            (Ok(()), _) => Drained::Journaled {
                unfinished: epoch.has_unfinished(),
                doubted: steps.doubted.into_iter().collect(),
            },
            (Err(_), _) if cancelled.load(Ordering::Relaxed) => Drained::Cancelled,
            (Err(error), Some(step)) => Drained::Unreadable(step, error),
            (Err(error), None) => Drained::Failed(error),
        }
    }

    pub fn stage(
        &self,
        share: &Share,
        cancelled: &Arc<AtomicBool>,
        progress: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Vec<ChunkSum>> {
        let sources = BTreeMap::from([(share.step.serial, share.source.clone())]);
        self.site.directory.stage_share(share, &mut self.steps(&sources, cancelled, progress))
    }
}

impl StepSource for Steps<'_> {
    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>> {
        Ok(self.sources[&step.serial].manifest.meta.clone())
    }

    /// Records are borrowed for one chunk at a time, so that the rest can be spilled meanwhile.
    fn read(&mut self, step: &StepKey, variable: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) {
            bail!(Interrupted, "the drain of {step} was cancelled");
        }
        (self.progress)()?;
        let Source { manifest, records } = &self.sources[&step.serial];
        let mut out = ArrayViewMut::from_bytes(out, manifest.meta.variables[variable].dtype, &region.count)?;
        let wanted = manifest.records_in(variable, region);
        let (origins, _loan) = self.storage.origins(wanted.iter().map(|&position| &records[position]))?;
        let read = self.reader.read((manifest, variable, region), (&wanted, &origins), &mut out, |_| Ok(()));
        self.doubted.extend(std::mem::take(&mut self.reader.found_damage).then_some(step.serial));
        read.inspect_err(|error| {
            self.unreadable =
                matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Unavailable).then_some(step.serial)
        })
    }

    fn share_out(&mut self, step: &StepKey, batch: &Path, domains: &[(Domain, Region)]) -> BTreeSet<Domain> {
        let source = &self.sources[&step.serial];
        for (server, share) in source
            .divide(step, batch, domains, &self.servers)
            .into_iter()
            .filter(|_| source.is_worth_dividing())
        {
            match self.storage.dialler.ask(server, &Errand::Stage(Box::new(share.clone())), self.cancelled) {
                Ok((wire, _)) => self.at_work.push((server, share, wire)),
                Err(_) => self.servers.retain(|other| *other != server),
            }
        }
        self.at_work.iter().flat_map(|(_, share, _)| share.domains.iter().copied()).collect()
    }

    fn gather(&mut self) -> Vec<(Share, Vec<ChunkSum>)> {
        let mut done = Vec::new();
        for (server, share, mut wire) in std::mem::take(&mut self.at_work) {
            // Its last sync is one long silence.
            wire.stream.patience = self.storage.site.settings.failure_timeout();
            let answer = std::iter::from_fn(|| wire.stream.receive().ok()).find(|frame| !frame.is_empty());
            match answer.map(|frame| codec::decode::<Result<Vec<ChunkSum>>>("a server's share", &frame)) {
                Some(Ok(Ok(chunks))) => {
                    self.storage.dialler.keep(wire);
                    done.push((share, chunks));
                }
                _ => self.servers.retain(|other| *other != server),
            }
        }
        done
    }
}
