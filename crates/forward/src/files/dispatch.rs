//! The sending end's files on one link: looks for new versions, offers them, and reads their parts.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

use millpond::{File, FileInfo, Store};
use millpond_model::{Error, ErrorKind, Result, Serial, bail};
use parking_lot::Mutex;

use super::{Choice, FileOffer, Version};
use crate::{
    link::{LOOK_PERIOD, LinkState},
    message::{Call, Ending},
    outbox::{Cargo, Outbox, Outgoing},
    peers::is_final,
};

/// A file in the directory is taken for whole when two searches, at least so far apart, find it unchanged.
const SEARCH_PERIOD: Duration = Duration::from_millis(250);
/// After a long search, the pause is so many times as long.
const PAUSE_PER_SEARCH: u32 = 4;

/// A version on its way.
pub(crate) struct Original {
    file: File,
    version: Version,
}

impl Original {
    /// `None` if the file is no longer as it was found.
    fn open(store: &Store, name: &Path, version: Version) -> Result<Option<Self>> {
        let opened = store.file(name, "r").map(|file| Self { file, version });
        match opened {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
            Ok(original) => Ok(original.is_unchanged()?.then_some(original)),
        }
    }

    fn is_unchanged(&self) -> Result<bool> {
        self.file.info().map(|info| !info.writing && Version::of(&info) == self.version)
    }

    /// `None` if the bytes might be another version's. So the receiver can trust each part, and keep it for a later link.
    fn read<'a>(&self, part: u32, buffer: &'a mut Vec<u8>) -> Result<Option<&'a [u8]>> {
        // Only a look before can tell of a writer that dies during the read, and so leaves no trace.
        if !self.is_unchanged()? {
            return Ok(None);
        }
        let span = self.version.part(part);
        let len = (span.end - span.start) as usize;
        buffer.resize(buffer.len().max(len), 0);
        let read = self.file.read_at(&mut buffer[..len], span.start);
        Ok((self.is_unchanged()? && read? == len).then_some(&buffer[..len]))
    }
}

pub(crate) struct Dispatch<'a> {
    pub store: &'a Store,
    pub choices: &'a [Choice],
    pub outbox: &'a Outbox,
    /// The position of the files, after the streams.
    pub lane: usize,
    pub call: &'a mpsc::Sender<Call>,
    pub link: &'a LinkState,
    pub note: fn(&str),
    pub state: Mutex<State>,
}

#[derive(Default)]
pub(crate) struct State {
    offers: u64,
    /// A name has one version on its way at a time.
    offered: BTreeMap<Serial, (PathBuf, Version)>,
    /// The last version of each that was dealt with, and why it did not arrive if it did not.
    settled: BTreeMap<PathBuf, (Version, Option<Error>)>,
}

impl Dispatch<'_> {
    /// Ends at the first search that begins once `may_end`, and finds nothing to send or to wait for.
    pub fn offer_all(&self, may_end: impl Fn() -> bool) -> Result<()> {
        let (mut earlier, mut awaited) = (BTreeMap::<PathBuf, FileInfo>::new(), BTreeSet::new());
        while !self.link.is_cut() {
            let (began, may_end) = (Instant::now(), may_end());
            let mut found = Choice::find(self.store, self.choices)?;
            let pause = SEARCH_PERIOD.max(began.elapsed() * PAUSE_PER_SEARCH);
            let (busy, is_idle) = {
                let State { offered, settled, .. } = &mut *self.state.lock();
                settled.retain(|name, _| found.contains_key(name));
                found.retain(|name, info| {
                    info.writing || settled.get(name).is_none_or(|(version, _)| *version != Version::of(info))
                });
                (BTreeSet::from_iter(offered.values().map(|(name, _)| name.clone())), offered.is_empty())
            };
            if may_end && is_idle && found.is_empty() {
                let _ = self.call.send(Call::End(self.lane, Ending::Closed));
                break;
            }
            for (name, info) in found.iter().filter(|(name, _)| !busy.contains(*name)) {
                let version = Version::of(info);
                let is_steady = info.buffered || earlier.get(name).map(Version::of) == Some(version);
                if is_steady && !info.writing {
                    self.offer(name, version)?;
                } else if may_end && earlier.contains_key(name) && awaited.insert(name.clone()) {
                    (self.note)(&format!("waiting for {name:?}, which is being written"));
                }
            }
            earlier = found;
            let ended = Instant::now();
            while ended.elapsed() < pause && !self.link.is_cut() {
                thread::sleep(LOOK_PERIOD);
            }
        }
        Ok(())
    }

    fn offer(&self, name: &Path, version: Version) -> Result<()> {
        while !self.outbox.await_room(self.lane, LOOK_PERIOD) && !self.link.is_cut() {}
        if self.link.is_cut() {
            return Ok(());
        }
        let serial = {
            let state = &mut *self.state.lock();
            state.offers += 1;
            let serial = Serial { epoch: 0, count: state.offers };
            state.offered.insert(serial, (name.to_owned(), version));
            serial
        };
        match version.parts().and_then(|parts| Ok((parts, Original::open(self.store, name, version)?))) {
            Ok((parts, Some(original))) => {
                let cargo = Cargo::File(original, parts);
                self.outbox.offer(self.lane, Outgoing { serial, bytes: version.size, cargo });
                let _ = self.call.send(Call::OfferFile(serial, FileOffer { name: name.into(), version }));
            }
            Ok((_, None)) => self.forget(serial),
            Err(error) if is_final(&error) => self.settle(serial, Some(error)),
            Err(error) => return Err(error),
        }
        Ok(())
    }

    /// `None` if the file has changed or cannot be read. Its offer is then withdrawn.
    pub fn read<'b>(
        &self,
        serial: Serial,
        original: &Original,
        part: u32,
        buffer: &'b mut Vec<u8>,
    ) -> Result<Option<&'b [u8]>> {
        match original.read(part, buffer) {
            Ok(Some(bytes)) => return Ok(Some(bytes)),
            Ok(None) => {}
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Err(error) if is_final(&error) => self.settle(serial, Some(error)),
            Err(error) => return Err(error),
        }
        // The receiver must hear of this before the name's next offer.
        let _ = self.call.send(Call::WithdrawFile(serial));
        self.forget(serial);
        Ok(None)
    }

    /// A later search will offer the file again.
    pub fn forget(&self, serial: Serial) {
        self.outbox.remove(self.lane, serial);
        self.state.lock().offered.remove(&serial);
    }

    /// The receiver has this version, or will never take it.
    pub fn settle(&self, serial: Serial, failure: Option<Error>) {
        self.outbox.remove(self.lane, serial);
        let state = &mut *self.state.lock();
        if let Some((name, version)) = state.offered.remove(&serial) {
            let failure = failure.map(|error| error.context(format_args!("{name:?} is not forwarded")));
            failure.iter().for_each(|error| (self.note)(&format!("warning: {error}")));
            state.settled.insert(name, (version, failure));
        }
    }

    pub fn outcome(&self) -> Result<()> {
        let state = self.state.lock();
        let failures: Vec<_> = state.settled.values().filter_map(|(_, failure)| failure.as_ref()).collect();
        match failures[..] {
            [] => Ok(()),
            [only] => Err(only.clone()),
            _ => bail!(Invalid, "{} files are not forwarded; the warnings say why", failures.len()),
        }
    }
}
