//! A connection for a thread that does nothing else, with raw bytes between its frames.

use std::{
    fs::File,
    io::{self, ErrorKind},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

use crate::Connection;

/// How often a wait looks at whether it has been cancelled.
const SLICE: Duration = Duration::from_millis(25);

/// Every call fails after `patience` without progress, or once `cancelled` is set. Time in which this process was
/// stopped does not count.
pub struct Blocking {
    connection: Connection,
    pub patience: Duration,
    pub cancelled: Arc<AtomicBool>,
}

impl Blocking {
    pub fn new(connection: Connection, patience: Duration, cancelled: Arc<AtomicBool>) -> Self {
        Self { connection, patience, cancelled }
    }

    fn wait(&self, until: PollFlags) -> io::Result<()> {
        let slice = Timespec::try_from(SLICE).expect("it is short");
        for _ in 0..=self.patience.as_millis() / SLICE.as_millis() {
            if self.cancelled.load(Ordering::Relaxed) {
                return Err(io::Error::other("the transfer was cancelled"));
            }
            match poll(&mut [PollFd::new(&self.connection, until)], Some(&slice)) {
                Ok(0) => {}
                Ok(_) | Err(Errno::INTR) => return Ok(()),
                Err(cause) => return Err(cause.into()),
            }
        }
        Err(io::Error::new(ErrorKind::TimedOut, format!("the peer was silent for {:?}", self.patience)))
    }

    /// Before the handshake is over, the frame only goes out with the next [`Self::receive`].
    pub fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.connection.send(frame);
        loop {
            self.connection.flush()?;
            if !self.connection.wants_write() {
                return Ok(());
            }
            self.wait(PollFlags::OUT)?;
        }
    }

    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        loop {
            self.connection.flush()?;
            if let Some(frame) = self.connection.receive()? {
                return Ok(frame);
            }
            self.wait(if self.connection.wants_write() {
                PollFlags::IN | PollFlags::OUT
            } else {
                PollFlags::IN
            })?;
        }
    }

    /// Sends bytes of a file without copying them. They must not change until the peer has them.
    ///
    /// The calling thread has SIGPIPE blocked.
    pub fn send_file(&mut self, file: &File, mut offset: u64, len: u64) -> io::Result<()> {
        let end = offset + len;
        while offset < end {
            let left = (end - offset) as usize;
            match rustix::fs::sendfile(&self.connection, file, Some(&mut offset), left) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(_) | Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => self.wait(PollFlags::OUT)?,
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }

    pub fn receive_raw(&mut self, out: &mut [u8]) -> io::Result<()> {
        let mut filled = self.connection.take_raw(out);
        while filled < out.len() {
            match rustix::io::read(&self.connection, &mut out[filled..]) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer disconnected")),
                Ok(read) => filled += read,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => self.wait(PollFlags::IN)?,
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }
}
