//! What carries a flow's messages: libfabric, or the MPI's own transport.

use std::io;

use millpond_fabric::Messenger;
pub use millpond_fabric::{Addressee, Delivery};

/// The longest message. Each costs both ends system calls, so a long frame is several times slower in short ones.
pub const MESSAGE_BYTES_MAX: usize = 128 << 10;

/// Nothing blocks. Messages may overtake each other, and a peer's death may go unreported.
pub trait Medium: Send {
    /// Only ends that have the same one can meet.
    fn provider(&self) -> &str;
    /// What a peer gives to [`Self::meet`].
    fn name(&self) -> &[u8];
    fn meet(&mut self, name: &[u8]) -> io::Result<Addressee>;
    fn is_worn_out(&self) -> bool;
    /// How many messages with such a label are under way.
    fn under_way(&self, is_counted: &dyn Fn(usize) -> bool) -> usize;
    /// Sends the parts as one message. False if it cannot just now.
    fn send(&mut self, to: Addressee, label: usize, parts: [&[u8]; 2]) -> bool;
    /// Lets it work, and hands over what has come of that. After an error it is not called again.
    fn receive(&mut self, take: &mut dyn FnMut(Delivery)) -> io::Result<()>;
}

impl Medium for Messenger {
    fn provider(&self) -> &str {
        self.provider()
    }

    fn name(&self) -> &[u8] {
        self.name()
    }

    fn meet(&mut self, name: &[u8]) -> io::Result<Addressee> {
        self.meet(name)
    }

    fn is_worn_out(&self) -> bool {
        self.is_worn_out()
    }

    fn under_way(&self, is_counted: &dyn Fn(usize) -> bool) -> usize {
        self.labels().filter(|&label| is_counted(label)).count()
    }

    fn send(&mut self, to: Addressee, label: usize, parts: [&[u8]; 2]) -> bool {
        self.send(to, label, parts.into_iter())
    }

    fn receive(&mut self, take: &mut dyn FnMut(Delivery)) -> io::Result<()> {
        self.receive(take)
    }
}
