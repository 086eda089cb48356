//! Shared memory for one small call and its reply at a time, beside a local connection.
//!
//! A side that is spinning says so, and otherwise has to be woken through the connection. Each side stores its own word
//! before it loads the other's, so one of them always sees the other.
#![allow(unsafe_code)]

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, OwnedFd},
    ptr,
    sync::atomic::{
        AtomicU32,
        Ordering::{Relaxed, SeqCst},
    },
};

use rustix::{
    fs::{MemfdFlags, fstat, ftruncate, memfd_create},
    io::Errno,
    mm::{MapFlags, ProtFlags, mmap, munmap},
    net::{
        RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
        SendFlags, recvmsg, sendmsg,
    },
};

use crate::Connection;

const BYTES: usize = 128 << 10;
/// Each side has a cache line for the length of what it was sent and the sender's core, and one for whether it is awake.
const LINE_BYTES: usize = 64;
const HEADER_BYTES: usize = 4 * LINE_BYTES;

/// One side's end. The sides take turns, the client first.
pub struct Mailbox {
    base: *mut u8,
    side: usize,
    /// Where it last sent from.
    core: u32,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mailbox {}

impl Mailbox {
    pub const CAPACITY: usize = BYTES - HEADER_BYTES;

    /// For the server, before it sends anything else. If it cannot make one, it tells the client that.
    pub fn offer(connection: &Connection) -> io::Result<Option<Self>> {
        let file = memfd_create("millpond-mailbox", MemfdFlags::CLOEXEC)
            .and_then(|file| ftruncate(&file, BYTES as u64).map(|()| file));
        let made = file.ok().and_then(|file| Some((Self::map(&file, 0).ok()?, file)));
        let files: Vec<_> = made.iter().map(|(_, file)| file.as_fd()).collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !files.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&files));
        }
        sendmsg(connection, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
        Ok(made.map(|(mailbox, _)| mailbox))
    }

    /// For the client, before it receives anything else. `WouldBlock` if the offer has not arrived.
    pub fn accept(connection: &Connection) -> io::Result<Option<Self>> {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        if recvmsg(connection, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes
            == 0
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        Ok(file.map(|file| Self::map(&file, 1)).transpose()?)
    }

    fn map(file: &OwnedFd, side: usize) -> rustix::io::Result<Self> {
        if fstat(file)?.st_size != BYTES as i64 {
            return Err(Errno::INVAL);
        }
        // SAFETY: a new mapping, at an address of the kernel's choice, of a file that is as long.
        let base = unsafe {
            mmap(ptr::null_mut(), BYTES, ProtFlags::READ | ProtFlags::WRITE, MapFlags::SHARED, file, 0)
        }?;
        Ok(Self { base: base.cast(), side, core: 0 })
    }

    fn line(&self, line: usize) -> &[AtomicU32; 2] {
        // SAFETY: the lines of the header are aligned, live as long as `self`, and are only accessed so.
        unsafe { &*self.base.add(line * LINE_BYTES).cast() }
    }

    fn word(&self, line: usize) -> &AtomicU32 {
        &self.line(line)[0]
    }

    /// Whether the other side last sent from the core that this thread is on, so that to spin would hold it up.
    pub fn shares_core(&self) -> bool {
        self.line(self.side)[1].load(Relaxed) == core()
    }

    /// `write` gives its message's length. `None` if it has none that fits, and else whether the other side is awake.
    pub fn send(&mut self, write: impl FnOnce(&mut [u8]) -> Option<usize>) -> Option<bool> {
        // SAFETY: the bytes are in the mapping, and the other side leaves them alone until it sees their length.
        let len =
            write(unsafe { std::slice::from_raw_parts_mut(self.base.add(HEADER_BYTES), Self::CAPACITY) });
        // The other side is reading that line, so each store to it costs a transfer between the cores.
        if std::mem::replace(&mut self.core, core()) != self.core {
            self.line(1 - self.side)[1].store(self.core, Relaxed);
        }
        self.word(1 - self.side).store(len.filter(|len| (1..=Self::CAPACITY).contains(len))? as u32, SeqCst);
        Some(self.word(3 - self.side).load(SeqCst) != 0)
    }

    pub fn has_message(&self) -> bool {
        self.word(self.side).load(SeqCst) != 0
    }

    pub fn receive(&mut self) -> Option<&[u8]> {
        self.has_message().then_some(())?;
        let len = (self.word(self.side).swap(0, SeqCst) as usize).min(Self::CAPACITY);
        // SAFETY: the bytes are in the mapping, and the other side leaves them alone until it is answered.
        Some(unsafe { std::slice::from_raw_parts(self.base.add(HEADER_BYTES), len) })
    }

    /// After saying that it is not awake, a side looks once more before it sleeps.
    pub fn set_awake(&self, awake: bool) {
        let word = self.word(2 + self.side);
        if word.load(SeqCst) != u32::from(awake) {
            word.store(awake.into(), SeqCst);
        }
    }
}

/// Never 0, which a new mailbox has.
fn core() -> u32 {
    rustix::thread::sched_getcpu() as u32 + 1
}

impl Drop for Mailbox {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping any more.
        let _ = unsafe { munmap(self.base.cast(), BYTES) };
    }
}
