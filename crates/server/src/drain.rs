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
use millpond_log::{ArrayViewMut, lock};
use millpond_model::{
    ErrorKind, Region, Result, Serial, StepKey, StepMeta, bail, cells::Span, error, table::Schema,
};
use millpond_protocol::{
    bulk::{Domain, Errand, Share},
    codec,
    file::{Order, Placed},
    journal::Change,
    node::{Drained, Source},
    peer::Peer,
    table::{call::Page, orders::Part},
};
use millpond_table::file::TableWriter;
use millpond_transfer::{Reader, Wire, unseal};
use serde::de::DeserializeOwned;

use crate::{filing::Patches, jobs::Storage};

struct Steps<'a> {
    storage: &'a Storage,
    reader: Reader<'a>,
    sources: &'a BTreeMap<Serial, Source>,
    tables: &'a BTreeMap<String, Vec<Part>>,
    files: &'a [Order],
    /// Those that have not failed in this drain.
    servers: Vec<Peer>,
    cancelled: &'a Arc<AtomicBool>,
    at_work: Vec<(Peer, Share, Wire)>,
    /// Called before each chunk.
    progress: &'a mut dyn FnMut() -> Result<()>,
    /// The step that could not be read, or `None` for a table or a file.
    unreadable: Option<Option<Serial>>,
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
        let tables = const { &BTreeMap::new() };
        Steps {
            storage: self,
            reader,
            sources,
            tables,
            files: &[],
            servers,
            cancelled,
            at_work,
            progress,
            unreadable,
            doubted,
        }
    }

    pub fn drain(
        &self,
        changes: &[Change],
        sources: &BTreeMap<Serial, Source>,
        tables: &BTreeMap<String, Vec<Part>>,
        files: &[Order],
        servers: &[Peer],
        cancelled: &Arc<AtomicBool>,
    ) -> Drained {
        let mut progress = || Ok(());
        let mut steps = Steps {
            servers: servers.to_vec(),
            tables,
            files,
            ..self.steps(sources, cancelled, &mut progress)
        };
        let mut epoch = lock(&self.epoch);
        let epoch = epoch.as_mut().expect("only a root drains");
        match epoch.commit(changes, &mut steps) {
            Ok(()) => Drained::Journaled {
                unfinished: epoch.has_unfinished(),
                doubted: steps.doubted.into_iter().collect(),
                filing: (!files.is_empty()).then(|| epoch.contents().filing.clone()),
            },
            Err(error) => {
                let fenced = || (epoch.heart().beat() == Ok(false)).then(|| epoch.number());
                Drained::failure(error, cancelled.load(Ordering::Relaxed), fenced, steps.unreadable)
            }
        }
    }

    /// What another server says once it has written its share. `None` if it has not.
    pub fn await_share<T: DeserializeOwned>(&self, mut wire: Wire) -> Option<T> {
        // Its last sync is one long silence.
        wire.stream.patience = self.site.settings.failure_timeout();
        let answer = std::iter::from_fn(|| wire.stream.receive().ok()).find(|frame| !frame.is_empty())?;
        let done = codec::decode::<Result<T>>("a server's share", &answer).ok()?.ok()?;
        self.dialler.keep(wire);
        Some(done)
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

impl Steps<'_> {
    fn page(&self, Part { server, snapshot, .. }: &Part, span: &Span) -> Result<Page> {
        let Storage { card, dialler, snapshots, .. } = self.storage;
        if self.cancelled.load(Ordering::Relaxed) {
            bail!(Interrupted, "its drain was cancelled");
        } else if server.buffer == card.buffer {
            return snapshots.page(*snapshot, span);
        }
        let asked = dialler.ask(*server, &Errand::Page(*snapshot, span.clone()), self.cancelled);
        let (wire, answer) =
            asked.map_err(|cause| error!(Unavailable, "one of its servers does not answer: {cause}"))?;
        dialler.keep(wire);
        unseal(&answer)?
    }
}

impl StepSource for Steps<'_> {
    fn write_table(&mut self, name: &str, schema: &Schema, path: &Path) -> Result<()> {
        let mut write = || {
            let mut writer = TableWriter::create(path, schema)?;
            for part in &self.tables[name] {
                let mut rest = Some(part.span.clone());
                while let Some(span) = rest {
                    let page = self.page(part, &span).inspect_err(|_| self.unreadable = Some(None))?;
                    rest = page.rest_of(&span, false);
                    page.into_cells().try_for_each(|(key, cell)| writer.push(&key, &cell))?;
                }
            }
            writer.finish()
        };
        write().map(drop).map_err(|error| error.context(format_args!("cannot write the table {name:?}")))
    }

    fn write_files(&mut self, batch: &Path) -> Result<Vec<Placed>> {
        let mut patches = Patches::new(self.storage, self.servers.clone(), self.cancelled, self.progress);
        let placed = self.storage.site.directory.stage_files(batch, self.files, &mut patches);
        self.unreadable = patches.is_unreadable.then_some(None);
        placed
    }

    fn meta(&mut self, step: &StepKey) -> Result<Arc<StepMeta>> {
        Ok(self.sources[&step.serial].manifest.meta.clone())
    }

    /// Records are borrowed for one chunk at a time, so that the rest can be spilled meanwhile.
    fn read(&mut self, step: &StepKey, variable: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        if self.cancelled.load(Ordering::Relaxed) {
            bail!(Interrupted, "the drain of {step} was cancelled");
        }
        (self.progress)()?;
        self.storage.bytes_written.fetch_add(out.len() as u64, Ordering::Relaxed);
        let Source { manifest, records } = &self.sources[&step.serial];
        let mut out = ArrayViewMut::from_bytes(out, manifest.meta.variables[variable].dtype, &region.count)?;
        let wanted = manifest.records_in(variable, region);
        let (origins, _loan) = self.storage.origins(wanted.iter().map(|&position| &records[position]))?;
        let read = self.reader.read((manifest, variable, region), (&wanted, &origins), &mut out, |_| Ok(()));
        self.doubted.extend(std::mem::take(&mut self.reader.found_damage).then_some(step.serial));
        read.inspect_err(|error| {
            self.unreadable = matches!(error.kind(), ErrorKind::Corrupt | ErrorKind::Unavailable)
                .then_some(Some(step.serial))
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
        for (server, share, wire) in std::mem::take(&mut self.at_work) {
            match self.storage.await_share(wire) {
                Some(chunks) => done.push((share, chunks)),
                None => self.servers.retain(|other| *other != server),
            }
        }
        done
    }
}
