//! One cache line in which a sender announces its last frame to one receiver. A short frame is copied there, so that
//! a receiver which is waiting for it need not fetch a second line from the log.

use std::sync::atomic::{
    AtomicU64,
    Ordering::{Acquire, Relaxed, Release},
    fence,
};

use millpond_replay::{Envelope, Kind};

use crate::Frame;

/// Set beside the link while the copy is of that frame.
const HAS_COPY: u64 = 1 << 63;
pub const COPY_BYTES_MAX: usize = 24;

#[repr(C, align(64))]
pub struct Mailbox {
    link: AtomicU64,
    /// The number, the context, the tag and history, and the distance to the frame before above the length.
    envelope: [AtomicU64; 4],
    bytes: [AtomicU64; COPY_BYTES_MAX / 8],
}

impl Mailbox {
    /// 1 more than the offset of the last frame, or 0.
    #[inline]
    pub fn link(&self) -> u64 {
        self.link.load(Acquire) & !HAS_COPY
    }

    /// By the sender alone, once the frame's header is in the log.
    #[inline]
    pub fn announce(&self, link: u64) {
        self.link.store(link, Release);
    }

    /// The same, for a frame that is whole there.
    #[inline]
    pub fn announce_whole(&self, link: u64, frame: &Frame, data: &[u8]) {
        let Envelope { kind, number, context, tag, history, bytes } = frame.envelope;
        if kind != Kind::Message || data.len() > COPY_BYTES_MAX {
            return self.announce(link);
        }
        let mut padded = [0; COPY_BYTES_MAX];
        padded[..data.len()].copy_from_slice(data);
        let label = u64::from(history) << 32 | u64::from(tag as u32);
        self.link.store(frame.previous, Release);
        fence(Release);
        for (word, value) in
            self.envelope.iter().zip([number, context, label, (link - frame.previous) << 8 | bytes])
        {
            word.store(value, Relaxed);
        }
        for (word, &value) in self.bytes.iter().zip(padded.as_chunks().0) {
            word.store(u64::from_le_bytes(value), Relaxed);
        }
        self.link.store(link | HAS_COPY, Release);
    }

    /// The frame at `link`, if its copy is still here and it follows the one at `seen`.
    #[inline]
    pub fn copy(&self, link: u64, seen: u64) -> Option<(Envelope, [u8; COPY_BYTES_MAX])> {
        let [number, context, label, lengths] = self.envelope.each_ref().map(|word| word.load(Relaxed));
        let bytes = self.bytes.each_ref().map(|word| word.load(Relaxed).to_le_bytes());
        fence(Acquire);
        if self.link.load(Relaxed) != link | HAS_COPY || lengths >> 8 != link - seen {
            return None;
        }
        let (kind, tag, history) = (Kind::Message, label as i32, (label >> 32) as u32);
        let envelope = Envelope { kind, number, context, tag, history, bytes: lengths & 0xff };
        Some((envelope, bytes.as_flattened().try_into().expect("it is as long")))
    }
}
