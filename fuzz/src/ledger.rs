//! The node-local log: the ledger's file, and the snapshot and entries in its frames.

use std::{fs, panic, sync::LazyLock};

use millpond_log::{Folder, Ledger, crc32c};
use millpond_protocol::node::Buffer;

use crate::{
    MARK, Samples, mend_frames,
    messages::{unversioned, versioned},
    parts, sample_log, scratch,
};

const HEADER_BYTES: usize = 52;

static FOLDER: LazyLock<Folder> = LazyLock::new(|| Folder::create(&scratch("buffer")).unwrap());

pub fn feed(choice: u8, bytes: &[u8]) -> Option<()> {
    let frames = match choice % 2 {
        0 => parts(bytes).into_iter().map(versioned).collect(),
        _ => read(bytes.to_vec())?,
    };
    // It turns its own failed assertions into errors, and libFuzzer's hook would end the process at the first.
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let replayed = Buffer::replay(&frames);
    panic::set_hook(hook);
    let snapshot = replayed.ok()?.snapshot();
    assert_eq!(Buffer::replay(std::slice::from_ref(&snapshot)).unwrap().snapshot(), snapshot);
    Some(())
}

fn read(mut file: Vec<u8>) -> Option<Vec<Vec<u8>>> {
    if let Some((header, frames)) = file.split_at_mut_checked(HEADER_BYTES) {
        let (covered, sum) = header.split_last_chunk_mut()?;
        *sum = crc32c(covered).to_le_bytes();
        mend_frames(frames, |_| {});
    }
    fs::write(FOLDER.path().join("ledger"), file).unwrap();
    Ledger::read(&FOLDER).ok()?
}

pub fn samples() -> Samples {
    let mut file = fs::read(sample_log().join("ledger")).unwrap();
    let frames = read(file.clone()).unwrap();
    file.truncate(HEADER_BYTES + frames.iter().map(|frame| 8 + frame.len()).sum::<usize>());
    // A snapshot at each point, with the next entries.
    let from = |at: usize| {
        let snapshot = Buffer::replay(&frames[..at]).unwrap().snapshot();
        let kept = [&snapshot].into_iter().chain(frames[at..].iter().take(2));
        (0, kept.map(|frame| unversioned(frame)).collect::<Vec<_>>().join(MARK))
    };
    (1..=frames.len()).map(from).chain([(1, file)]).collect()
}
