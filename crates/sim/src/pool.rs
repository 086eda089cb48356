//! The pool's bytes, and reading records and steps from a log or from other servers.

use std::collections::BTreeMap;

use millpond_archive::{Fs, model::ModelFs};
use millpond_model::{
    CHECKSUM_SPAN_BYTES, Error, ErrorKind, Extent, Place, Region, Result, StoredRecord, Tier, bail, error,
};
use millpond_protocol::{manifest::Manifest, node::Located};

use crate::{Probe, World, check::Uses, machine::Log};

#[derive(Default)]
pub(crate) struct Pool {
    /// As far as it has grown, so that touching more panics where the real one gets SIGBUS.
    bytes: Vec<u8>,
    pub uses: Uses,
}

impl Pool {
    /// Zeroes the pages, as the real one may.
    pub fn grow(&mut self, extent: Extent) {
        self.extend_to(extent.end());
        self.at(extent).copy_from_slice(&vec![0; extent.len as usize]);
    }

    pub fn extend_to(&mut self, end: u64) {
        self.bytes.extend_from_slice(&vec![0; (end as usize).saturating_sub(self.bytes.len())]);
    }

    pub fn at(&mut self, extent: Extent) -> &mut [u8] {
        &mut self.bytes[extent.offset as usize..extent.end() as usize]
    }
}

pub(crate) fn checksums(bytes: &[u8]) -> Vec<u32> {
    bytes.chunks(CHECKSUM_SPAN_BYTES as usize).map(crc_fast::crc32_iscsi).collect()
}

pub(crate) fn in_memory(records: &[StoredRecord]) -> Vec<Extent> {
    let extent = |record: &StoredRecord| match record.place {
        Place::Memory { offset } => Some(Extent { offset, len: record.len }),
        Place::File { .. } => None,
    };
    records.iter().filter_map(extent).collect()
}

impl Log {
    pub fn read(&self, fs: &ModelFs, record: &StoredRecord) -> Result<Vec<u8>> {
        let len = record.len as usize;
        let bytes = match record.place {
            Place::Memory { offset } => {
                self.pool.borrow_mut().at(Extent { offset, len: record.len }).to_vec()
            }
            Place::File { tier: Tier::Spill, file, offset } => match self.spilled.borrow().get(&file) {
                Some(file) => file[offset as usize..][..len].to_vec(),
                None => bail!(NotFound, "spill file {file} is missing"),
            },
            Place::File { tier: Tier::Overflow, file, offset } => {
                let (path, mut bytes) = (self.overflow_dir.join(file.to_string()), vec![0; len]);
                let read = fs.open(&path).and_then(|(file, _)| fs.read_at(&file, offset, &mut bytes));
                read.map(|()| bytes)
                    .map_err(|cause| Error::io(format_args!("cannot read {}", path.display()), cause))?
            }
        };
        if checksums(&bytes) != record.checksums {
            bail!(Corrupt, "the record at {:?} does not match its checksum", record.place);
        }
        Ok(bytes)
    }
}

impl World {
    /// A record from the first holder that gives it whole to a machine. `damage` is set if one gives it damaged.
    pub(crate) fn fetch(&self, machine: usize, record: &Located, damage: &mut bool) -> Result<Vec<u8>> {
        let mut failure = error!(Unavailable, "no server that can be reached has {:?}", record.id);
        for server in record.holders.iter().filter_map(|&holder| self.reach(machine, holder)) {
            let stored = server.log.shadow.borrow().holdings().record(&record.id);
            match stored.map(|stored| server.log.read(&self.disk.borrow(), &stored)) {
                Some(Ok(bytes)) => return Ok(bytes),
                Some(Err(error)) if error.kind() == ErrorKind::Corrupt => {
                    self.probe(Probe::BadCopyRefused);
                    (failure, *damage) = (error, true);
                }
                _ => {}
            }
        }
        Err(failure)
    }
}

/// A box of a variable, in C order. `load` is given a record's position in the manifest.
pub(crate) fn read_box(
    manifest: &Manifest,
    variable: usize,
    region: &Region,
    out: &mut [u8],
    mut load: impl FnMut(usize) -> Result<Vec<u8>>,
) -> Result<()> {
    if let Some(fill) = manifest.fill_for(variable, region) {
        out.copy_from_slice(&fill.repeat(region.elements() as usize));
    }
    let mut loaded = BTreeMap::new();
    for position in manifest.records_in(variable, region) {
        loaded.insert(position, load(position)?);
    }
    manifest.plan(variable, region, |fetch| {
        let [from, to, len] = [fetch.from_byte, fetch.to_byte, fetch.len].map(|bytes| bytes as usize);
        out[to..to + len].copy_from_slice(&loaded[&fetch.record][from..from + len]);
        Ok(())
    })
}

/// Every variable of a step.
pub(crate) fn read_all(
    manifest: &Manifest,
    mut load: impl FnMut(usize) -> Result<Vec<u8>>,
) -> Result<Vec<Vec<u8>>> {
    let read = manifest.meta.variables.iter().enumerate().map(|(position, variable)| {
        let mut out = vec![0; variable.bytes() as usize];
        read_box(manifest, position, &Region::whole(&variable.shape), &mut out, &mut load).map(|()| out)
    });
    read.collect()
}
