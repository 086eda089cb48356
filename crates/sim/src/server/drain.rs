//! A drain, with its chunks shared out among the servers.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    path::Path,
    sync::Arc,
};

use millpond_archive::{ChunkSum, StepSource};
use millpond_model::{Region, Result, Serial, StepKey, StepMeta, bail, error, table::Schema};
use millpond_protocol::{
    bulk::{Domain, Share},
    file::{Order, Placed},
    journal::Change,
    node::{Drained, Source},
    peer::Peer,
    table::orders::Part,
};

use super::Shared;
use crate::{Point, Probe, pool::read_box, shelves::TableFile};

struct Steps<'a> {
    server: &'a Shared,
    sources: &'a BTreeMap<Serial, Source>,
    tables: &'a BTreeMap<String, Vec<Part>>,
    files: &'a [Order],
    servers: &'a [Peer],
    cancelled: &'a Cell<bool>,
    shares: Vec<(Peer, Share)>,
    /// The step that could not be read, or `None` for a table or a file.
    unreadable: Option<Option<Serial>>,
    doubted: Vec<Serial>,
}

impl StepSource for Steps<'_> {
    fn write_table(&mut self, name: &str, _: &Schema, path: &Path) -> Result<()> {
        let (process, parts, mut records) = (&self.server.process, &self.tables[name], Vec::new());
        for Part { server, snapshot, span } in parts {
            let mut rest = Some(span.clone());
            while let Some(span) = rest {
                if self.cancelled.get() {
                    bail!(Interrupted, "the drain was cancelled");
                }
                let page = match process.world.reach(process.machine.index, *server) {
                    _ if server.buffer == self.server.card.buffer => {
                        self.server.tables.snapshots.page(*snapshot, &span)
                    }
                    Some(server) => server.tables.snapshots.page(*snapshot, &span),
                    None => Err(error!(Unavailable, "a server of the table {name:?} does not answer")),
                };
                let page = page.inspect_err(|_| self.unreadable = Some(None))?;
                rest = page.rest_of(&span, false);
                records.extend(page.into_cells());
            }
        }
        let file = TableFile { life: parts[0].snapshot.table, cut: parts[0].snapshot.cut, records };
        file.write(&process.fs(|| Some(Point::Draining)), path)
    }

    fn write_files(&mut self, batch: &Path) -> Result<Vec<Placed>> {
        let mut unreadable = false;
        let placed = self.server.write_files(batch, self.files, &mut unreadable);
        self.unreadable = unreadable.then_some(None);
        placed
    }

    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>> {
        Ok(self.sources[&step.serial].manifest.meta.clone())
    }

    fn read(&mut self, step: &StepKey, variable: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        if self.cancelled.get() {
            bail!(Interrupted, "the drain was cancelled");
        }
        let (Source { manifest, records }, process, mut damage) =
            (&self.sources[&step.serial], &self.server.process, false);
        let read = read_box(manifest, variable, region, out, |position| {
            process.world.fetch(process.machine.index, &records[position], &mut damage)
        });
        process.world.probe_if(damage, Probe::DrainFoundDamage);
        self.doubted.extend(damage.then_some(step.serial));
        read.inspect_err(|_| self.unreadable = Some(Some(step.serial)))
    }

    fn share_out(&mut self, step: &StepKey, batch: &Path, domains: &[(Domain, Region)]) -> BTreeSet<Domain> {
        self.shares = self.sources[&step.serial].divide(step, batch, domains, self.servers);
        self.shares.iter().flat_map(|(_, share)| share.domains.iter().copied()).collect()
    }

    fn gather(&mut self) -> Vec<(Share, Vec<ChunkSum>)> {
        let (process, sources) = (&self.server.process, self.sources);
        let stage = |(peer, share): (Peer, Share)| {
            let staged = process.world.reach(process.machine.index, peer).and_then(|server| {
                let directory = server.process.directory(server.process.fs(|| Some(Point::Draining))).ok()?;
                directory.stage_share(&share, &mut server.steps(sources, &[], &Cell::new(false))).ok()
            });
            process.world.probe(if staged.is_some() { Probe::DrainShared } else { Probe::ShareTakenOver });
            Some((share, staged?))
        };
        std::mem::take(&mut self.shares).into_iter().filter_map(stage).collect()
    }
}

impl Shared {
    fn steps<'a>(
        &'a self,
        sources: &'a BTreeMap<Serial, Source>,
        servers: &'a [Peer],
        cancelled: &'a Cell<bool>,
    ) -> Steps<'a> {
        Steps {
            server: self,
            sources,
            tables: const { &BTreeMap::new() },
            files: &[],
            servers,
            cancelled,
            shares: Vec::new(),
            unreadable: None,
            doubted: Vec::new(),
        }
    }

    pub(super) fn drain(
        &self,
        changes: &[Change],
        sources: &BTreeMap<Serial, Source>,
        tables: &BTreeMap<String, Vec<Part>>,
        files: &[Order],
        servers: &[Peer],
        cancelled: &Cell<bool>,
    ) -> Drained {
        let (mut steps, mut epoch) =
            (Steps { tables, files, ..self.steps(sources, servers, cancelled) }, self.epoch.borrow_mut());
        let epoch = epoch.as_mut().expect("only a root drains");
        let drained = match epoch.commit(changes, &mut steps) {
            Ok(()) => Drained::Journaled {
                unfinished: epoch.has_unfinished(),
                doubted: steps.doubted,
                filing: (!files.is_empty()).then(|| epoch.contents().filing.clone()),
            },
            Err(error) => {
                let fenced = || self.is_over(&epoch.heart()).then(|| epoch.number());
                Drained::failure(error, cancelled.get(), fenced, steps.unreadable)
            }
        };
        let probe = match drained {
            Drained::Journaled { unfinished, .. } => unfinished.then_some(Probe::DrainUnfinished),
            Drained::Cancelled => Some(Probe::DrainCancelled),
            Drained::Failed(_) => Some(Probe::DrainFailed),
            Drained::Fenced(_) | Drained::Unreadable(..) => None,
        };
        probe.into_iter().for_each(|probe| self.process.world.probe(probe));
        drained
    }
}
