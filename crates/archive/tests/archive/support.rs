//! Steps whose every byte can be worked out from their key, and ways to look at a store.

use std::{collections::BTreeSet, path::Path, sync::Arc};

use millpond_archive::{Depth, Directory, Epoch, Fs, StepSource, StoredStep, model::ModelFs};
use millpond_model::{
    BlockMeta, BufferId, DType, Json, Region, Result, Serial, ServerId, StepKey, StepMeta, StoreId,
    VariableMeta,
};
use millpond_protocol::journal::{Card, Change, Contact, Contents, Reign, StreamState};

pub const ROOT: &str = "/work/out";

pub fn key(stream: &str, number: u64, count: u64) -> StepKey {
    StepKey { stream: stream.into(), number, serial: Serial { epoch: 1, count } }
}

pub fn stream(name: &str) -> Change {
    Change::Stream { name: name.into(), state: StreamState::default() }
}

pub fn publish(stream: &str, number: u64, count: u64) -> Change {
    Change::Publish { step: key(stream, number, count), bytes: 0, partial: false, prepared: false }
}

pub fn retract(stream: &str, number: u64, count: u64) -> Change {
    Change::Retract { step: key(stream, number, count), damaged: false }
}

pub fn remove(name: &str) -> Change {
    Change::RemoveStream { name: name.into() }
}

pub fn contact(epoch: u64, server: u64) -> Contact {
    let card = Card {
        buffer: BufferId(server),
        server: ServerId(server),
        node: "n01".into(),
        slot: 0,
        host: "n01".into(),
        pid: 1,
        uid: 0,
        path_hash: 0,
        folder: "/dev/shm/x".into(),
        address: None,
        embedded: true,
        standby: false,
    };
    Contact { epoch, reign: Reign::default(), card }
}

pub fn create<F: Fs>(fs: F, root: impl AsRef<Path>) -> Directory<F> {
    Directory::create(fs, root.as_ref(), StoreId(1)).unwrap()
}

pub fn open(fs: &ModelFs) -> Directory<ModelFs> {
    Directory::open(fs.clone(), Path::new(ROOT)).unwrap().unwrap()
}

pub fn try_begin<F: Fs>(directory: &Directory<F>, server: u64) -> Result<Option<Epoch<F>>> {
    let newest = directory.newest_epoch()?.map_or(0, |epoch| epoch.number);
    directory.begin_epoch(&contact(newest + 1, server))
}

pub fn begin<F: Fs>(directory: &Directory<F>, server: u64) -> Epoch<F> {
    try_begin(directory, server).unwrap().unwrap()
}

/// Commits steps of [`Source::small`].
pub fn commit<F: Fs>(epoch: &mut Epoch<F>, changes: &[Change]) {
    epoch.commit(changes, &mut Source::small()).unwrap();
    assert!(!epoch.has_unfinished(), "{:?}", epoch.commit(&[], &mut Source::small()));
}

pub fn variable(name: &str, dtype: DType, shape: &[u64]) -> VariableMeta {
    let dims = (0..shape.len()).map(|axis| format!("{}_{axis}", name.replace('/', "_"))).collect();
    let blocks = vec![BlockMeta { rank: 0, region: Region::whole(shape) }];
    VariableMeta { name: name.into(), dtype, shape: shape.into(), dims, fill: None, blocks }
}

pub fn sparse(mut variable: VariableMeta, fill: &[u8], blocks: &[Region]) -> VariableMeta {
    variable.fill = Some(fill.into());
    variable.blocks = blocks.iter().map(|region| BlockMeta { rank: 0, region: region.clone() }).collect();
    variable
}

pub struct Source(pub Arc<StepMeta>);

impl Source {
    pub fn new(mut variables: Vec<VariableMeta>) -> Self {
        variables.sort_by(|a, b| a.name.cmp(&b.name));
        let attrs = [("loss".to_owned(), Json::from(f64::NAN))].into();
        Self(Arc::new(StepMeta { ranks: 1, attrs, variables, missing: Default::default(), original: None }))
    }

    pub fn small() -> Self {
        Self::new(vec![variable("T", DType::Int16, &[2, 3])])
    }

    pub fn expected(&self, step: &StepKey, variable: usize, region: &Region) -> Vec<u8> {
        let meta = &self.0.variables[variable];
        let size = meta.dtype.size();
        let zero = vec![0; size];
        let mut out = meta.fill.as_ref().unwrap_or(&zero).repeat(region.elements() as usize);
        // A prime period shows up a byte that is out of place by any number of rows or spans.
        let cycle: Vec<u8> = (0..251).cycle().take(251 * 64).collect();
        let whole = Region::whole(&meta.shape);
        for part in meta.blocks.iter().filter_map(|block| block.region.intersect(region)) {
            let mut dense = Vec::new();
            for run in part.runs(&whole) {
                let mut phase = ((run.to * size as u64 + step.serial.count) % 251) as usize;
                let end = dense.len() + run.len as usize * size;
                while dense.len() < end {
                    let len = (end - dense.len()).min(cycle.len() - phase);
                    dense.extend_from_slice(&cycle[phase..phase + len]);
                    phase = 0;
                }
            }
            for run in part.runs(region) {
                let [from, to, len] = [run.from, run.to, run.len].map(|n| n as usize * size);
                out[to..to + len].copy_from_slice(&dense[from..from + len]);
            }
        }
        out
    }
}

impl StepSource for Source {
    fn meta(&mut self, _: &StepKey) -> Result<Arc<StepMeta>> {
        Ok(self.0.clone())
    }

    fn read(&mut self, step: &StepKey, variable: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        out.copy_from_slice(&self.expected(step, variable, region));
        Ok(())
    }
}

pub fn read<F: Fs>(step: &StoredStep<F>, variable: usize, region: &Region) -> Result<Vec<u8>> {
    let mut out = vec![255; region.elements() as usize * step.meta().variables[variable].dtype.size()];
    let mut given = 0;
    step.read(variable, region, &mut |at, bytes| {
        out[at as usize..][..bytes.len()].copy_from_slice(bytes);
        given += bytes.len();
    })?;
    assert_eq!(given, out.len());
    Ok(out)
}

pub fn steps_of(contents: &Contents) -> Vec<StepKey> {
    let streams = contents.streams.iter();
    let steps = streams.flat_map(|(name, stream)| stream.steps.iter().map(move |step| (name, step)));
    steps
        .map(|(name, (&number, entry))| StepKey { stream: name.clone(), number, serial: entry.serial })
        .collect()
}

/// Reads the journal, and checks that each step in it is whole.
pub fn read_all<F: Fs>(directory: &Directory<F>) -> Contents {
    let contents = directory.journal().unwrap().contents().clone();
    for key in steps_of(&contents) {
        let (step, whole) = (directory.open_step(&key).unwrap(), Region::whole(&[2, 3]));
        assert_eq!(step.check(Depth::Contents), []);
        assert_eq!(read(&step, 0, &whole).unwrap(), Source::small().expected(&key, 0, &whole));
    }
    contents
}

/// The paths below a folder of the model, relative to it.
pub fn below(fs: &ModelFs, folder: &str) -> BTreeSet<String> {
    let folder = Path::new(ROOT).join(folder);
    let relative = |path: &Path| Some(path.strip_prefix(&folder).ok()?.to_str()?.to_owned());
    fs.dump().keys().filter_map(|path| relative(path)).filter(|path| !path.is_empty()).collect()
}
