//! The log of all that a rank has sent. A replay compares what it sends with it, and adds to it from its end on.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use millpond_model::{Result, bail, error};
use millpond_replay::{Envelope, Needs, diverged};

use crate::{
    Board, Frame, Reader, Site, Spiller, Track, Writer,
    frame::{HEADER_BYTES, WHOLE_BYTES_MAX},
    mapping::Mapping,
    tape::APPEND_BYTES_MAX,
};

/// A receiver on the node copies one piece of a long message out while the next goes in.
const PIECE_BYTES: usize = 16 << 10;

pub struct MessageLog {
    writer: Writer,
    reader: Reader,
    board: Arc<Mapping<Board>>,
    size: u32,
    compares_bytes: bool,
    /// Where this life's next frame is, or goes.
    cursor: u64,
    ordinal: u64,
    /// Where this life's last message ends. The cursor may have passed acknowledgements since.
    message_end: u64,
    start_up_end: u64,
    /// Acknowledgements wait until a replay has reached the end, where a frame may be unfinished. It gets there
    /// without them, since it did before.
    deferred: Vec<(u32, Envelope)>,
    /// The ranks that have new frames.
    touched: Vec<u32>,
}

impl MessageLog {
    pub fn open(site: &Site, rank: u32) -> Result<Self> {
        let tape = site.tape(rank, Track::Messages)?;
        tape.populate(true);
        let mut log = Self {
            writer: Writer::new(tape.clone()),
            reader: Reader::new(tape),
            board: site.board_of(rank)?,
            size: site.plan.size(),
            compares_bytes: site.plan.compares_bytes,
            cursor: 0,
            ordinal: 0,
            message_end: 0,
            start_up_end: 0,
            deferred: Vec::new(),
            touched: Vec::new(),
        };
        // The last life may have died between a frame and its announcement.
        let last = log.board.last_frame.load(Relaxed);
        if (1..=log.writer.written()).contains(&last)
            && let Some(frame) = Frame::read(&mut log.reader, last - 1)?
        {
            log.check_receiver(&frame)?;
            log.board.mailbox(frame.to).announce(last);
        }
        Ok(log)
    }

    fn check_receiver(&self, frame: &Frame) -> Result<()> {
        if frame.to >= self.size {
            bail!(Corrupt, "a logged message is for rank {}, and the job has {}", frame.to, self.size);
        }
        Ok(())
    }

    pub fn spiller(&self) -> Spiller {
        self.writer.spiller()
    }

    /// Whether an earlier life sent more.
    #[inline]
    pub fn is_ahead(&self) -> bool {
        self.cursor < self.writer.written()
    }

    /// The same, but acknowledgements do not count.
    pub fn has_more(&mut self) -> Result<bool> {
        Ok(self.next_message()?.is_some())
    }

    /// How many messages the rank has sent.
    pub fn ordinal(&self) -> u64 {
        self.ordinal
    }

    /// A rank for which there is something new.
    #[inline]
    pub fn poll_touched(&mut self) -> Option<u32> {
        self.touched.pop()
    }

    /// The ranks for which it has any frame.
    pub fn receivers(&self, size: u32) -> impl Iterator<Item = u32> {
        (0..size).filter(|&to| self.board.mailbox(to).link() != 0)
    }

    #[inline]
    pub fn send(&mut self, to: u32, envelope: Envelope, data: &[u8]) -> Result<()> {
        let frame = Frame { previous: 0, ordinal: self.ordinal, to, envelope };
        self.ordinal += u64::from(frame.is_message());
        if self.is_ahead() { self.send_again(frame, data) } else { self.append(frame, data) }
    }

    #[inline]
    fn append(&mut self, mut frame: Frame, data: &[u8]) -> Result<()> {
        let link = self.cursor + 1;
        self.pass(&frame);
        let mailbox = self.board.mailbox(frame.to);
        frame.previous = mailbox.link();
        self.board.last_frame.store(link, Relaxed);
        if frame.envelope.bytes <= WHOLE_BYTES_MAX {
            self.writer.append_whole(&frame.encode(), data, frame.logged_bytes() as usize)?;
            mailbox.announce_whole(link, &frame, data);
            self.writer.prefetch();
            self.touched.push(frame.to);
            return Ok(());
        }
        self.writer.append(&frame.encode())?;
        mailbox.announce(link);
        self.finish(frame.to, data)
    }

    #[inline]
    fn pass(&mut self, frame: &Frame) {
        self.cursor += frame.logged_bytes();
        if frame.is_message() {
            self.message_end = self.cursor;
        }
    }

    /// Appends the rest of the frame that ends at the cursor.
    fn finish(&mut self, to: u32, rest: &[u8]) -> Result<()> {
        rest.chunks(PIECE_BYTES).try_for_each(|piece| self.writer.append(piece))?;
        self.touched.push(to);
        self.writer.append_whole(&[], &[], (self.cursor - self.writer.written()) as usize)
    }

    #[cold]
    fn send_again(&mut self, frame: Frame, data: &[u8]) -> Result<()> {
        if !frame.is_message() {
            self.deferred.push((frame.to, frame.envelope));
        } else if let Some(logged) = self.next_message()? {
            let start = self.cursor + HEADER_BYTES as u64;
            let there = data.len().min((self.writer.written() - start) as usize);
            self.compare(&frame, &logged, start, &data[..there])?;
            self.pass(&frame);
            if self.cursor > self.writer.written() {
                self.finish(frame.to, &data[there..])?;
            }
        } else {
            self.append(frame, data)?;
        }
        if self.next_message()?.is_none() {
            for (to, envelope) in std::mem::take(&mut self.deferred) {
                self.send(to, envelope, &[])?;
            }
        }
        Ok(())
    }

    fn frame_at(&mut self, offset: u64) -> Result<Frame> {
        Frame::read(&mut self.reader, offset)?.ok_or_else(|| {
            error!(NotFound, "its log has been trimmed to a checkpoint from which it did not resume")
        })
    }

    /// Moves the cursor past acknowledgements. At the hole the next message is not known.
    fn next_message(&mut self) -> Result<Option<Frame>> {
        while self.is_ahead() {
            match Frame::read(&mut self.reader, self.cursor)? {
                Some(_) if self.cursor + HEADER_BYTES as u64 > self.writer.written() => {
                    bail!(Corrupt, "its log of messages ends inside a frame's header")
                }
                Some(frame) if !frame.is_message() => self.cursor += frame.logged_bytes(),
                Some(frame) => return Ok(Some(frame)),
                None => return Ok(Some(TRIMMED)),
            }
        }
        Ok(None)
    }

    fn compare(&mut self, frame: &Frame, logged: &Frame, mut offset: u64, data: &[u8]) -> Result<()> {
        let describe = |Frame { to, envelope, .. }: &Frame| {
            format!("{} bytes with tag {} to rank {to}", envelope.bytes, envelope.tag)
        };
        let what = format_args!("its message {} is {}", frame.ordinal + 1, describe(frame));
        if *logged == TRIMMED {
            return self.frame_at(self.cursor).map(drop);
        }
        if (Frame { previous: 0, ..*logged }) != *frame {
            let same = describe(frame) == describe(logged);
            let was = if same { "in another communicator or mode".into() } else { describe(logged) };
            return Err(diverged(format_args!("{what}, and was {was}")));
        }
        let mut before = Vec::new();
        for piece in data.chunks(APPEND_BYTES_MAX).filter(|_| self.compares_bytes) {
            before.resize(piece.len(), 0);
            self.reader.read(offset, &mut before)?;
            if before != piece {
                return Err(diverged(format_args!("{what}, as it was, but with other contents"))
                    .advise("if it sends memory that it never set, give --compare=envelopes"));
            }
            offset += piece.len() as u64;
        }
        Ok(())
    }

    /// Every life sends what came before again, so that is never trimmed.
    pub fn end_start_up(&mut self) {
        self.start_up_end = self.message_end;
        // They are in the log, before the later message. A second copy behind the hole could never be trimmed.
        if self.is_ahead() {
            self.deferred.clear();
        }
    }

    /// The frames that a rank which resumes here with no log could not make again.
    pub fn untrimmed(&mut self) -> Result<Vec<u8>> {
        self.reader.read_kept(self.start_up_end..self.cursor)
    }

    /// Goes to a checkpoint at which the rank had sent `ordinal` messages, and adds what the log lacks of `untrimmed`.
    pub fn jump(&mut self, ordinal: u64, mut untrimmed: &[u8]) -> Result<()> {
        let hole = self.writer.tape().hole();
        self.cursor = self.cursor.max(hole.end);
        let mut is_whole = !hole.is_empty();
        while let Some(frame) = self.next_message()? {
            is_whole |= frame.ordinal >= ordinal;
            if frame.ordinal >= ordinal || self.cursor + frame.logged_bytes() > self.writer.written() {
                break;
            }
            (self.cursor, self.ordinal) = (self.cursor + frame.logged_bytes(), frame.ordinal + 1);
        }
        while !is_whole && let Some((header, rest)) = untrimmed.split_first_chunk() {
            let frame = Frame::decode(header)?;
            self.check_receiver(&frame)?;
            if frame.logged_bytes() > untrimmed.len() as u64 {
                bail!(Corrupt, "the messages in its checkpoint are cut short");
            }
            if !frame.is_message() || frame.ordinal >= self.ordinal {
                self.ordinal = if frame.is_message() { frame.ordinal } else { self.ordinal };
                self.send(frame.to, frame.envelope, &rest[..frame.envelope.bytes as usize])?;
            }
            untrimmed = &untrimmed[frame.logged_bytes() as usize..];
        }
        self.ordinal = ordinal;
        Ok(())
    }

    /// Trims what no receiver `needs`, and this rank sent before `ordinal`. A rank with no checkpoint needs all.
    pub fn trim(&mut self, ordinal: u64, needs: impl Fn(u32) -> Option<Needs>) -> Result<()> {
        let mut hole = self.writer.tape().hole();
        if hole.is_empty() {
            let (mut offset, mut start) = (self.start_up_end, self.start_up_end);
            while offset < self.cursor {
                let frame = self.frame_at(offset)?;
                let Some(needs) = needs(frame.to) else { return Ok(()) };
                offset += frame.logged_bytes();
                start = if needs.is_start_up(&frame.envelope) { offset } else { start };
            }
            hole = start..start;
        }
        while hole.end < self.cursor {
            let frame = self.frame_at(hole.end)?;
            if frame.ordinal >= ordinal || needs(frame.to).is_none_or(|needs| needs.includes(&frame.envelope))
            {
                break;
            }
            hole.end += frame.logged_bytes();
        }
        self.writer.trim(hole);
        Ok(())
    }
}

/// Stands for the message at the start of the hole.
const TRIMMED: Frame =
    Frame { previous: 0, ordinal: u64::MAX, to: u32::MAX, envelope: Envelope::acknowledging(0) };
