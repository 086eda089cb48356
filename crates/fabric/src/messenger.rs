//! Messages between ports, through a fixed number of registered slots.

use std::{
    io,
    os::fd::BorrowedFd,
    ptr::{self, NonNull, null_mut},
};

use crate::{
    Port, Providers,
    abi::{self, Any, Context},
};

const ANY_PEER: u64 = u64::MAX;

/// How many messages may be under way in one direction, and the length of the longest.
#[derive(Clone, Copy)]
pub struct Slots {
    pub count: usize,
    pub bytes: usize,
}

/// A peer, as one messenger knows it.
#[derive(Clone, Copy)]
pub struct Addressee(pub u64);

pub enum Delivery<'a> {
    /// Anybody who can reach the fabric may have sent it.
    Message(&'a [u8]),
    /// The message with this label may not have arrived.
    Failure(usize),
}

/// Nothing here blocks. Messages may overtake each other, and a peer's death may go unreported.
pub struct Messenger {
    /// First, so that it has closed before the memory goes.
    port: Port,
    memory: Mapping,
    incoming: Slots,
    outgoing: Slots,
    /// The incoming slots that the provider does not have.
    unposted: Vec<usize>,
    /// For each outgoing slot, the label of the message that the provider is sending from it.
    labels: Vec<Option<usize>>,
}

/// A context for each slot, and then the slots, the incoming ones first.
struct Mapping(NonNull<[u8]>);

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Mapping {}

impl Mapping {
    fn new(len: usize) -> io::Result<Self> {
        // Were it private, a fork would leave the device with the child's pages.
        let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_ANONYMOUS);
        // SAFETY: a new mapping, at an address of the kernel's choice.
        let base = unsafe { libc::mmap(null_mut(), len, access, kind, -1, 0) };
        let base = NonNull::new(base.cast()).filter(|_| base != libc::MAP_FAILED);
        Ok(Self(NonNull::slice_from_raw_parts(base.ok_or_else(io::Error::last_os_error)?, len)))
    }

    fn at(&self, offset: usize) -> *mut u8 {
        self.0.cast::<u8>().as_ptr().wrapping_add(offset)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and the port that used it has closed.
        unsafe { libc::munmap(self.0.as_ptr().cast(), self.0.len()) };
    }
}

impl Messenger {
    pub fn open(
        ip: std::net::IpAddr,
        providers: Providers,
        incoming: Slots,
        outgoing: Slots,
    ) -> io::Result<Self> {
        let bytes = |slots: Slots| slots.count * (size_of::<Context>() + slots.bytes);
        let memory = Mapping::new(bytes(incoming) + bytes(outgoing))?;
        let mut port = Port::open_for(abi::MSG | abi::TRANSMIT | abi::RECV, ip, providers)?;
        if port.wait_fd.is_none() || port.message_bytes_max < incoming.bytes.max(outgoing.bytes) {
            return Err(io::Error::other("the provider's messages are too short, or cannot be waited for"));
        }
        if port.mr_mode & abi::MR_LOCAL != 0 {
            // SAFETY: the memory outlives the port, here and in the messenger.
            unsafe { port.register(memory.0, abi::TRANSMIT | abi::RECV, 0) }?;
        }
        let (unposted, labels) = ((0..incoming.count).collect(), vec![None; outgoing.count]);
        let mut messenger = Self { port, memory, incoming, outgoing, unposted, labels };
        messenger.post().map(|()| messenger)
    }

    pub fn provider(&self) -> &str {
        self.port.provider()
    }

    /// What a peer gives to [`Self::meet`].
    pub fn name(&self) -> &[u8] {
        &self.port.name
    }

    pub fn meet(&mut self, name: &[u8]) -> io::Result<Addressee> {
        self.port.peer(name).map(Addressee)
    }

    /// Whether it has met as many peers as it should.
    pub fn is_worn_out(&self) -> bool {
        self.port.is_worn_out()
    }

    /// The labels of the messages that are under way.
    pub fn labels(&self) -> impl Iterator<Item = usize> {
        self.labels.iter().flatten().copied()
    }

    /// After [`Self::may_sleep`], it can be read when [`Self::receive`] has work.
    pub fn bell(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is the queue's, which is open for as long as the port is.
        unsafe { BorrowedFd::borrow_raw(self.port.wait_fd.expect("it was opened with one")) }
    }

    pub fn may_sleep(&mut self) -> bool {
        self.port.may_sleep()
    }

    /// A slot's bytes and its context.
    fn slot(&self, slot: usize) -> (*mut u8, Any) {
        let (Self { incoming, outgoing, memory, .. }, before) = (self, slot.min(self.incoming.count));
        let contexts = (incoming.count + outgoing.count) * size_of::<Context>();
        let offset = contexts + before * incoming.bytes + (slot - before) * outgoing.bytes;
        (memory.at(offset), memory.at(slot * size_of::<Context>()).cast())
    }

    fn post(&mut self) -> io::Result<()> {
        while let Some(&slot) = self.unposted.last() {
            let ((bytes, context), port) = (self.slot(slot), &self.port);
            // SAFETY: the endpoint is open, and nothing touches the slot or its context until the provider is done.
            let status = unsafe {
                let receive = (*(*port.endpoint).own.messages).receive;
                receive(port.endpoint, bytes, self.incoming.bytes, port.descriptor(), ANY_PEER, context)
            };
            if status == -libc::EAGAIN as isize {
                break;
            }
            port.library.check("wait for a message", status)?;
            self.unposted.pop();
        }
        Ok(())
    }

    /// Sends the parts as one message. False if nothing was sent: it is too long, no slot is free, or the peer cannot be
    /// reached just now.
    pub fn send<'a>(&mut self, to: Addressee, label: usize, parts: impl Iterator<Item = &'a [u8]>) -> bool {
        let Some(free) = self.labels.iter().position(Option::is_none) else { return false };
        let ((bytes, context), port, mut len) = (self.slot(self.incoming.count + free), &self.port, 0);
        for part in parts {
            if part.len() > self.outgoing.bytes - len {
                return false;
            }
            // SAFETY: the part fits what is left of the slot, which the provider does not have.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), bytes.add(len), part.len()) };
            len += part.len();
        }
        // SAFETY: the endpoint is open, and nothing touches the slot or its context until the provider is done.
        let status = unsafe {
            let send = (*(*port.endpoint).own.messages).send;
            send(port.endpoint, bytes, len, port.descriptor(), to.0, context)
        };
        self.labels[free] = (status == 0).then_some(label);
        status == 0
    }

    /// Lets the provider work, and hands over what has come of that. After an error it must be dropped.
    pub fn receive(&mut self, mut take: impl FnMut(Delivery)) -> io::Result<()> {
        let mut ended = [abi::CqEntry::default(); 16];
        let (count, failure) = self.port.completions(&mut ended)?;
        // Some providers report a peer's trouble with no operation of ours.
        for entry in ended[..count].iter().filter(|entry| entry.context != 0) {
            let slot = entry.context.wrapping_sub(self.memory.at(0).addr()) / size_of::<Context>();
            if slot < self.incoming.count {
                let (bytes, len) = (self.slot(slot).0, entry.len.min(self.incoming.bytes));
                if failure.is_none() {
                    // SAFETY: the bytes are in the slot, which the provider has given back.
                    take(Delivery::Message(unsafe { std::slice::from_raw_parts(bytes, len) }));
                }
                self.unposted.push(slot);
            } else if let Some(label) = self.labels.get_mut(slot - self.incoming.count).and_then(Option::take)
                && failure.is_some()
            {
                take(Delivery::Failure(label));
            }
        }
        self.post()
    }
}
