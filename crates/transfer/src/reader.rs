//! Reads records wherever they are: in this node's log, or from the first holder that gives them whole.

use std::{
    collections::BTreeSet,
    sync::{Arc, atomic::AtomicBool},
};

use millpond_log::{ArrayViewMut, Records};
use millpond_model::{CHECKSUM_SPAN_BYTES, Error, ErrorKind, RecordId, Region, Result, StoredRecord, error};
use millpond_protocol::{bulk::Errand, codec, file::Run, manifest::Manifest, node::Located, peer::Peer};

use crate::{Dialler, Parcel, Source, parcel::broken, send_parcel};

/// What one round trip fetches at most. It bounds a reader's memory.
const WINDOW_BYTES_MAX: u64 = 4 << 20;

/// Where one record can be had.
pub struct Origin {
    pub here: Option<StoredRecord>,
    pub located: Located,
}

pub struct Reader<'a> {
    local: Option<Records<'a>>,
    dialler: Option<&'a Dialler>,
    cancelled: Arc<AtomicBool>,
    /// The last bytes that were fetched, with their record and their place in it.
    window: (Option<(RecordId, u64)>, Vec<u8>),
    /// Servers that have failed, and are now asked last.
    failing: BTreeSet<Peer>,
    /// Some copy has failed its checksum.
    pub found_damage: bool,
}

impl<'a> Reader<'a> {
    pub fn new(local: Option<Records<'a>>, dialler: Option<&'a Dialler>, cancelled: Arc<AtomicBool>) -> Self {
        Self {
            local,
            dialler,
            cancelled,
            window: Default::default(),
            failing: BTreeSet::new(),
            found_damage: false,
        }
    }

    /// Reads a box. `origins` are of the records at the positions `wanted`, and `progress` is told of each copy.
    pub fn read(
        &mut self,
        (manifest, variable, region): (&Manifest, usize, &Region),
        (wanted, origins): (&[usize], &[Origin]),
        out: &mut ArrayViewMut,
        mut progress: impl FnMut(u64) -> Result<()>,
    ) -> Result<()> {
        if let Some(fill) = manifest.fill_for(variable, region) {
            out.fill(fill);
        }
        manifest.plan(variable, region, |fetch| {
            progress(fetch.len)?;
            let (origin, mut to_byte) =
                (&origins[wanted.binary_search(&fetch.record).expect("it is wanted")], fetch.to_byte);
            let copied = self
                .local
                .as_mut()
                .zip(origin.here.as_ref())
                .map(|(local, here)| local.copy(here, fetch.from_byte, fetch.len, out, to_byte));
            self.or_fetch(copied, &origin.located, fetch.from_byte, fetch.len, &mut |bytes| {
                out.store(to_byte, bytes);
                to_byte += bytes.len() as u64;
            })
        })
    }

    /// Reads runs of a file into `out`, which begins at its byte `start`. `origins` are of the runs' records.
    pub fn read_runs(&mut self, runs: &[Run], origins: &[Origin], start: u64, out: &mut [u8]) -> Result<()> {
        let mut runs = runs.to_vec();
        runs.sort_unstable_by_key(|run| (run.record, run.from_byte));
        // Runs that interleave in the file are neighbours in their records, and so are fetched together.
        let is_near = |a: &Run, b: &Run| {
            a.record == b.record && b.from_byte <= a.from_byte + a.len + CHECKSUM_SPAN_BYTES
        };
        for mut group in runs.chunk_by(is_near) {
            let (first, last) = (group[0], group[group.len() - 1]);
            let mut from = first.from_byte;
            self.visit(&origins[first.record], from, last.from_byte + last.len - from, &mut |bytes| {
                let end = from + bytes.len() as u64;
                for run in group.iter().take_while(|run| run.from_byte < end) {
                    let (low, high) = (run.from_byte.max(from), (run.from_byte + run.len).min(end));
                    let part = &bytes[(low - from) as usize..(high - from) as usize];
                    out[(run.at - start + low - run.from_byte) as usize..][..part.len()]
                        .copy_from_slice(part);
                }
                group = &group[group.partition_point(|run| run.from_byte + run.len <= end)..];
                from = end;
            })?;
        }
        Ok(())
    }

    /// Shows `f` some bytes of a record, in order and verified.
    pub fn visit(
        &mut self,
        origin: &Origin,
        from_byte: u64,
        len: u64,
        f: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        let mut seen = 0;
        let visited = self.local.as_mut().zip(origin.here.as_ref()).map(|(local, here)| {
            local.visit(here, from_byte, len, &mut |bytes| {
                seen += bytes.len() as u64;
                f(bytes)
            })
        });
        self.or_fetch(visited, &origin.located, from_byte + seen, len - seen, f)
    }

    /// Reads all of a record, trusting nothing that it has read before.
    pub fn visit_afresh(&mut self, origin: &Origin) -> Result<()> {
        self.window.0 = None;
        self.visit(origin, 0, origin.located.len, &mut |_| {})
    }

    fn or_fetch(
        &mut self,
        local: Option<Result<()>>,
        record: &Located,
        mut from_byte: u64,
        len: u64,
        f: &mut dyn FnMut(&[u8]),
    ) -> Result<()> {
        let local_error = match local {
            Some(Ok(())) => return Ok(()),
            other => other.and_then(Result::err),
        };
        self.found_damage |= local_error.as_ref().is_some_and(|error| error.kind() == ErrorKind::Corrupt);
        let end = from_byte + len;
        while from_byte < end {
            let inside = |&(id, start): &(RecordId, u64)| {
                id == record.id && (start..start + self.window.1.len() as u64).contains(&from_byte)
            };
            let start = match self.window.0.filter(inside) {
                Some((_, start)) => start,
                None => self
                    .fetch(record, from_byte, end)
                    .map_err(|error| local_error.clone().unwrap_or(error))?,
            };
            let bytes = &self.window.1[(from_byte - start) as usize..];
            let bytes = &bytes[..bytes.len().min((end - from_byte) as usize)];
            f(bytes);
            from_byte += bytes.len() as u64;
        }
        Ok(())
    }

    /// Fills the window, and returns where in the record it starts.
    fn fetch(&mut self, record: &Located, from_byte: u64, end: u64) -> Result<u64> {
        let start = from_byte / CHECKSUM_SPAN_BYTES * CHECKSUM_SPAN_BYTES;
        let len = end
            .next_multiple_of(CHECKSUM_SPAN_BYTES)
            .min(record.len)
            .saturating_sub(start)
            .min(WINDOW_BYTES_MAX);
        self.window.0 = None;
        self.window.1.resize(len as usize, 0);
        let (mut holders, mut failure) = (record.holders.clone(), None::<Error>);
        holders.sort_by_key(|holder| self.failing.contains(holder));
        for (holder, dialler) in
            holders.into_iter().zip(self.dialler.iter().cycle()).filter(|_| start + len > from_byte)
        {
            match dialler.read(holder, record.id, start, len, &self.cancelled, |parcel| {
                parcel.read(&mut self.window.1)
            }) {
                Ok(_) => {
                    self.window.0 = Some((record.id, start));
                    return Ok(start);
                }
                Err(error) => {
                    self.found_damage |= error.kind() == ErrorKind::Corrupt;
                    self.failing.insert(holder);
                    failure = failure.filter(|earlier| earlier.kind() == ErrorKind::Corrupt).or(Some(error));
                }
            }
        }
        Err(failure.unwrap_or_else(|| error!(Unavailable, "no server that can be reached has a part of it")))
    }
}

impl Dialler {
    /// Has `take` read all of a parcel from one server, and returns its checksums.
    pub fn read(
        &self,
        holder: Peer,
        record: RecordId,
        from_byte: u64,
        len: u64,
        cancelled: &Arc<AtomicBool>,
        take: impl FnOnce(&mut Parcel) -> Result<()>,
    ) -> Result<Vec<u32>> {
        let read = || {
            let (mut wire, header) =
                self.ask(holder, &Errand::Read { record, from_byte, len }, cancelled).map_err(broken)?;
            let mut parcel = Parcel::new(&mut wire.stream, &self.ports, &header, len)?;
            take(&mut parcel)?;
            parcel.finish().inspect(|_| self.keep(wire))
        };
        let address = holder.address.map_or("no address".to_owned(), |address| address.to_string());
        read().map_err(|error| error.context(format_args!("the server at {address}")))
    }

    /// Sends a client's record, if that server still waits for it.
    pub fn push(
        &self,
        to: Peer,
        record: RecordId,
        pool: &millpond_log::Pool,
        extent: millpond_model::Extent,
        cancelled: &Arc<AtomicBool>,
    ) -> std::io::Result<()> {
        let (mut wire, answer) = self.ask(to, &Errand::Push(record), cancelled)?;
        if codec::decode("an answer", &answer) == Ok(true) {
            send_parcel(&mut wire.stream, &self.ports, pool.checksums(extent), Source::Pool(pool), extent)?;
        }
        self.keep(wire);
        Ok(())
    }
}
