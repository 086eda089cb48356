//! The pool's bytes, and reading records and steps from it and from overflow files.

use std::{cell::RefCell, collections::BTreeMap, path::PathBuf};

use millpond_archive::{Fs, model::ModelFs};
use millpond_model::{CHECKSUM_SPAN_BYTES, Error, Extent, Place, Region, Result, StoredRecord, bail};
use millpond_protocol::node::Source;

use crate::check::Uses;

#[derive(Default)]
pub(crate) struct Pool {
    /// As far as it has grown, so that touching more panics where the real one gets SIGBUS.
    bytes: Vec<u8>,
    pub uses: Uses,
}

impl Pool {
    /// Zeroes the pages, as the real one may.
    pub fn grow(&mut self, extent: Extent) {
        let added = (extent.end() as usize).saturating_sub(self.bytes.len());
        self.bytes.extend_from_slice(&vec![0; added]);
        self.at(extent).copy_from_slice(&vec![0; extent.len as usize]);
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
        Place::Overflow { .. } => None,
    };
    records.iter().filter_map(extent).collect()
}

/// Reads records wherever they are.
pub(crate) struct Records<'a> {
    pub pool: &'a RefCell<Pool>,
    pub fs: ModelFs,
    pub overflow_dir: PathBuf,
}

impl Records<'_> {
    pub fn unverified(&self, record: &StoredRecord) -> Result<Vec<u8>> {
        match record.place {
            Place::Memory { offset } => {
                Ok(self.pool.borrow_mut().at(Extent { offset, len: record.len }).to_vec())
            }
            Place::Overflow { file, offset } => {
                let (path, mut bytes) =
                    (self.overflow_dir.join(file.to_string()), vec![0; record.len as usize]);
                match self.fs.open(&path).and_then(|(file, _)| self.fs.read_at(&file, offset, &mut bytes)) {
                    Ok(()) => Ok(bytes),
                    Err(cause) => Err(Error::io(format_args!("cannot read {}", path.display()), cause)),
                }
            }
        }
    }

    pub fn verified(&self, record: &StoredRecord) -> Result<Vec<u8>> {
        let bytes = self.unverified(record)?;
        if checksums(&bytes) != record.checksums {
            bail!(Corrupt, "the record at {:?} does not match its checksum", record.place);
        }
        Ok(bytes)
    }

    /// A box of a variable, in C order.
    pub fn read(&self, source: &Source, variable: usize, region: &Region, out: &mut [u8]) -> Result<()> {
        if let Some(fill) = source.manifest.fill_for(variable, region) {
            out.copy_from_slice(&fill.repeat(region.elements() as usize));
        }
        let mut loaded = BTreeMap::new();
        for position in source.manifest.records_in(variable, region) {
            loaded.insert(position, self.verified(&source.records[position])?);
        }
        source.manifest.plan(variable, region, |fetch| {
            let [from, to, len] = [fetch.from_byte, fetch.to_byte, fetch.len].map(|bytes| bytes as usize);
            out[to..to + len].copy_from_slice(&loaded[&fetch.record][from..from + len]);
            Ok(())
        })
    }

    /// Every variable of a step.
    pub fn read_all(&self, source: &Source) -> Result<Vec<Vec<u8>>> {
        let variables = source.manifest.meta.variables.iter().enumerate();
        let read = variables.map(|(position, variable)| {
            let mut out = vec![0; variable.bytes() as usize];
            self.read(source, position, &Region::whole(&variable.shape), &mut out).map(|()| out)
        });
        read.collect()
    }
}
