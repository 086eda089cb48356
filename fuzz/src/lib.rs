//! No input may panic, hang or take much memory, and what is read must read the same when it is written again.
//!
//! `scripts/fuzz` sets the variables. An input's first byte chooses a decoder of the family. Checksums in it are
//! mended first, since they would else turn away all but the samples.

mod carrier;
mod directory;
mod forward;
mod ledger;
mod messages;
mod net;
mod replay;
mod shelf;
mod table_file;
mod text;

use std::{
    env, fs,
    path::{Path, PathBuf},
};

/// Each with its first byte.
type Samples = Vec<(u8, Vec<u8>)>;

pub struct Family {
    /// `Some` if the decoder took the input.
    feed: fn(u8, &[u8]) -> Option<()>,
    samples: fn() -> Samples,
}

impl Family {
    pub fn from_environment() -> Self {
        let family = |feed, samples| Self { feed, samples };
        match env::var("FUZZ").as_deref() {
            Ok("carrier") => family(carrier::feed as fn(u8, &[u8]) -> _, carrier::samples as fn() -> _),
            Ok("directory") => family(directory::feed, directory::samples),
            Ok("forward") => family(forward::feed, forward::samples),
            Ok("hosts") => family(text::host_lists, text::host_list_samples),
            Ok("keys") => family(text::keys, Vec::new),
            Ok("log") => family(ledger::feed, ledger::samples),
            Ok("manifests") => family(messages::manifests, Vec::new),
            Ok("messages") => family(messages::messages, Vec::new),
            Ok("net") => family(net::feed, net::samples),
            Ok("replay") => family(replay::feed, replay::samples),
            Ok("shelf") => family(shelf::feed, shelf::samples),
            Ok("table") => family(table_file::feed, table_file::samples),
            Ok("text") => family(text::settings, text::setting_samples),
            other => panic!("FUZZ is {other:?}"),
        }
    }

    /// Adds the samples to the corpus. One that is refused would leave its decoder all but unvisited.
    pub fn sow(&self) {
        let corpus = PathBuf::from(env::var_os("FUZZ_CORPUS").expect("FUZZ_CORPUS is not set"));
        for (number, (choice, bytes)) in (self.samples)().into_iter().enumerate() {
            assert!((self.feed)(choice, &bytes).is_some(), "sample {number} is refused");
            fs::write(corpus.join(format!("sample-{number}")), [&[choice], &bytes[..]].concat()).unwrap();
        }
    }

    pub fn feed(&self, input: &[u8]) {
        if let Some((&choice, bytes)) = input.split_first() {
            (self.feed)(choice, bytes);
        }
    }
}

/// In a folder that is this process's to change. It begins with a killed job's store in `out`, and its log in `memory`.
fn scratch(name: impl AsRef<Path>) -> PathBuf {
    Path::new(&env::var_os("FUZZ_SCRATCH").expect("FUZZ_SCRATCH is not set")).join(name)
}

/// The one in `folder` whose name ends so.
fn find(folder: &Path, ending: &str) -> PathBuf {
    let mut paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.find(|path| path.to_str().unwrap().ends_with(ending)).unwrap()
}

fn sample_log() -> PathBuf {
    find(&scratch("memory"), "")
}

/// Cuts an input at a mark, so that one part can grow with no length to mend.
fn parts(mut bytes: &[u8]) -> Vec<&[u8]> {
    let mut parts = Vec::new();
    while let Some(at) = bytes.windows(MARK.len()).position(|window| window == MARK) {
        parts.push(&bytes[..at]);
        bytes = &bytes[at + MARK.len()..];
    }
    parts.push(bytes);
    parts
}

const MARK: &[u8] = b"<cut>";

/// The ledger and shelves both have frames of a checksum, a length and a body.
fn mend_frames(mut bytes: &mut [u8], mend_body: fn(&mut [u8])) {
    while let Some((sum, rest)) = bytes.split_first_chunk_mut::<4>()
        && let Some(&len) = rest.first_chunk()
        && let Some((covered, rest)) = rest.split_at_mut_checked(4 + u32::from_le_bytes(len) as usize)
    {
        mend_body(&mut covered[4..]);
        *sum = millpond_log::crc32c(covered).to_le_bytes();
        bytes = rest;
    }
}
