//! Logs in shared memory have no checksums, so a wrong header must be an error, and no panic or endless loop.

mod support;

use std::sync::atomic::Ordering::Relaxed;

use millpond_carrier::{Frames, MessageLog, Track, Writer};
use millpond_model::{ErrorKind, Result};
use support::folder;

const PREVIOUS: usize = 0;
const ORDINAL: usize = 1;
const BYTES: usize = 4;
/// The receiver, and above it the kind.
const ADDRESS: usize = 6;

/// Of 8 bytes for rank 1, with one word changed.
fn frame(word: usize, value: u64) -> Vec<u8> {
    let mut words = [0, 0, 0, 0, 8, 0, 1, 0];
    words[word] = value;
    words.map(u64::to_le_bytes).concat()
}

#[test]
fn a_log_with_a_wrong_header_is_damaged() {
    let read = |bytes: &[u8]| -> Result<bool> {
        let site = &folder(|_| {}).site;
        Writer::new(site.tape(0, Track::Messages)?).append(bytes)?;
        site.board_of(0)?.last_frame.store(1, Relaxed);
        let mut log = MessageLog::open(site, 0)?;
        Ok(log.has_more()? && Frames::open(site, 0, 1)?.poll()?.is_some())
    };
    assert_eq!(read(&frame(BYTES, 8)), Ok(true));
    let cut = frame(BYTES, 8)[..55].to_vec();
    for bytes in [frame(PREVIOUS, 1), frame(BYTES, u64::MAX), frame(ADDRESS, 3), frame(ADDRESS, 2 << 32), cut]
    {
        assert_eq!(read(&bytes).unwrap_err().kind(), ErrorKind::Corrupt, "{bytes:?}");
    }
}

#[test]
fn a_checkpoint_with_a_wrong_header_is_damaged() {
    let jump = |untrimmed: &[u8]| {
        let folder = folder(|_| {});
        MessageLog::open(&folder.site, 0)?.jump(1, untrimmed)
    };
    assert_eq!(jump(&frame(BYTES, 8)), Ok(()));
    for bytes in [frame(BYTES, 9), frame(BYTES, 1 << 32), frame(ORDINAL, u64::MAX), frame(ADDRESS, 3)] {
        assert_eq!(jump(&bytes).unwrap_err().kind(), ErrorKind::Corrupt, "{bytes:?}");
    }
}
