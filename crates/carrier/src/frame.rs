//! Frames, and how those for one rank are found in a sender's log, which has all that it sent in one sequence.

use std::sync::Arc;

use millpond_model::{Result, bail};
use millpond_replay::{Envelope, Kind};

use crate::{Board, Reader, Site, Track, mailbox::COPY_BYTES_MAX, mapping::Mapping};

pub const HEADER_BYTES: usize = 56;
/// In a log. A frame with one number is then one cache line.
const ALIGN_BYTES: u64 = 64;
/// A longer message can be read while it is written.
pub const WHOLE_BYTES_MAX: u64 = 8 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// 1 more than the offset of the frame before it to the same rank, or 0.
    pub(crate) previous: u64,
    /// How many messages its sender had sent before, to any rank.
    pub(crate) ordinal: u64,
    pub(crate) to: u32,
    pub envelope: Envelope,
}

impl Frame {
    #[inline]
    pub(crate) fn encode(&self) -> [u8; HEADER_BYTES] {
        let Envelope { kind, number, context, tag, bytes, history } = self.envelope;
        let pair = |low: u32, high: u32| u64::from(high) << 32 | u64::from(low);
        let (label, address) = (pair(tag as u32, history), pair(self.to, kind as u32));
        let words = [self.previous, self.ordinal, number, context, bytes, label, address];
        words.map(u64::to_le_bytes).as_flattened().try_into().expect("it has seven words")
    }

    #[inline]
    pub(crate) fn decode(header: &[u8; HEADER_BYTES]) -> Result<Self> {
        let [previous, ordinal, number, context, bytes, label, address] =
            std::array::from_fn(|at| u64::from_le_bytes(header.as_chunks().0[at]));
        let kind = match address >> 32 {
            0 => Kind::Message,
            1 => Kind::Synchronous,
            2 => Kind::Acknowledgement,
            other => bail!(Corrupt, "a frame has the unknown kind {other}"),
        };
        // What passes can be added to an offset.
        if (ordinal | bytes) >> 62 != 0 || kind == Kind::Acknowledgement && bytes != 0 {
            bail!(Corrupt, "a frame has an impossible length or place");
        }
        let envelope =
            Envelope { kind, number, context, tag: label as i32, bytes, history: (label >> 32) as u32 };
        Ok(Self { previous, ordinal, to: address as u32, envelope })
    }

    /// `None` if it has been trimmed.
    #[inline]
    pub(crate) fn read(log: &mut Reader, offset: u64) -> Result<Option<Self>> {
        let mut header = [0; HEADER_BYTES];
        if !log.read(offset, &mut header)? {
            return Ok(None);
        }
        let frame = Self::decode(&header)?;
        if frame.previous > offset {
            bail!(Corrupt, "the frame at {offset} in a rank's log does not link to an earlier one");
        }
        Ok(Some(frame))
    }

    pub(crate) fn is_message(&self) -> bool {
        self.envelope.kind != Kind::Acknowledgement
    }

    #[inline]
    pub(crate) fn logged_bytes(&self) -> u64 {
        (HEADER_BYTES as u64 + self.envelope.bytes).next_multiple_of(ALIGN_BYTES)
    }
}

/// Those that one rank's log has for another, in order. The sender need not be alive.
pub struct Frames {
    log: Reader,
    board: Arc<Mapping<Board>>,
    to: u32,
    /// The sender's link for this receiver, as it was last seen.
    seen: u64,
    /// Offsets, the next last.
    found: Vec<u64>,
    /// The bytes of the last frame that came through the mailbox, and their offset.
    short: (u64, [u8; COPY_BYTES_MAX]),
}

impl Frames {
    pub fn open(site: &Site, from: u32, to: u32) -> Result<Self> {
        Ok(Self::new(Reader::new(site.tape(from, Track::Messages)?), site.board_of(from)?, to))
    }

    pub(crate) fn new(log: Reader, board: Arc<Mapping<Board>>, to: u32) -> Self {
        Self { log, board, to, seen: 0, found: Vec::new(), short: Default::default() }
    }

    pub fn populate(&self) {
        self.log.tape().populate(false);
    }

    pub fn rewind(&mut self) {
        self.seen = 0;
        self.found.clear();
    }

    /// The next frame, and the offset of its bytes.
    #[inline]
    pub fn poll(&mut self) -> Result<Option<(Frame, u64)>> {
        if self.found.is_empty() {
            let mailbox = self.board.mailbox(self.to);
            let latest = mailbox.link();
            if latest == self.seen {
                return Ok(None);
            }
            let seen = std::mem::replace(&mut self.seen, latest);
            if let Some((envelope, bytes)) = mailbox.copy(latest, seen) {
                self.short = (latest - 1 + HEADER_BYTES as u64, bytes);
                return Ok(Some((Frame { previous: seen, ordinal: 0, to: self.to, envelope }, self.short.0)));
            }
            match Frame::read(&mut self.log, latest - 1)? {
                Some(frame) if frame.previous == seen => {
                    return Ok(Some((frame, latest - 1 + HEADER_BYTES as u64)));
                }
                _ => self.find(seen, latest)?,
            }
        }
        while let Some(offset) = self.found.pop() {
            if let Some(frame) = Frame::read(&mut self.log, offset)? {
                return Ok(Some((frame, offset + HEADER_BYTES as u64)));
            }
        }
        Ok(None)
    }

    /// Follows the links back. Where they end in the hole, what lies before that is searched.
    fn find(&mut self, seen: u64, mut link: u64) -> Result<()> {
        while link > seen
            && let Some(frame) = Frame::read(&mut self.log, link - 1)?
        {
            self.found.push(link - 1);
            link = frame.previous;
        }
        let (mut offset, later, hole) = (0, self.found.len(), self.log.tape().hole());
        while link > seen
            && seen <= hole.start
            && let Some(frame) = Frame::read(&mut self.log, offset)?
        {
            if frame.to == self.to && offset >= seen {
                self.found.push(offset);
            }
            offset += frame.logged_bytes();
        }
        self.found[later..].reverse();
        Ok(())
    }

    /// Copies as much as has been written of the bytes at `offset`, of a message of `total_bytes`. Returns how many.
    #[inline]
    pub fn copy(&mut self, offset: u64, total_bytes: u64, out: &mut [u8]) -> Result<usize> {
        let (bytes, is_kept) = self.copy_if_kept(offset, total_bytes, out)?;
        if !is_kept {
            bail!(NotFound, "a message for rank {} has been trimmed from its sender's log", self.to);
        }
        Ok(bytes)
    }

    /// The same, and whether they are the message's own bytes.
    #[inline]
    pub(crate) fn copy_if_kept(
        &mut self,
        offset: u64,
        total_bytes: u64,
        out: &mut [u8],
    ) -> Result<(usize, bool)> {
        if offset == self.short.0 {
            let bytes = out.len().min(total_bytes as usize);
            out[..bytes].copy_from_slice(&self.short.1[..bytes]);
            return Ok((bytes, true));
        }
        let there = if total_bytes <= WHOLE_BYTES_MAX {
            total_bytes
        } else {
            self.log.tape().written().saturating_sub(offset)
        };
        let bytes = out.len().min(there as usize);
        Ok((bytes, bytes == 0 || self.log.read(offset, &mut out[..bytes])?))
    }
}
