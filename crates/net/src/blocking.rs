//! A connection for a thread that does nothing else, with raw bytes between its frames.
#![allow(unsafe_code)]

use std::{
    fs::File,
    io::{self, ErrorKind},
    net::IpAddr,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};

use crate::Connection;

/// How often a wait looks at whether it has been cancelled.
const SLICE: Duration = Duration::from_millis(25);
/// A reader of raw bytes sleeps until it has this many, since waking it costs the sender more than a packet does.
const WAKING_BYTES: u64 = 1 << 20;

/// Every call fails after `patience` without progress, or once `cancelled` is set. Time in which this process was
/// stopped does not count.
pub struct Blocking {
    connection: Connection,
    pub patience: Duration,
    pub cancelled: Arc<AtomicBool>,
}

impl AsFd for Blocking {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.as_fd()
    }
}

impl Blocking {
    pub fn new(connection: Connection, patience: Duration, cancelled: Arc<AtomicBool>) -> Self {
        Self { connection, patience, cancelled }
    }

    pub fn into_connection(self) -> Connection {
        self.connection
    }

    pub fn check_cancelled(&self) -> io::Result<()> {
        if self.cancelled.load(Ordering::Relaxed) {
            return Err(io::Error::other("the transfer was cancelled"));
        }
        Ok(())
    }

    /// This end's address.
    pub fn local_ip(&self) -> io::Result<IpAddr> {
        self.connection.local_ip()
    }

    /// Waits for nothing.
    pub fn try_receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        self.connection.receive()
    }

    fn wait(&self, until: PollFlags) -> io::Result<()> {
        let slice = Timespec::try_from(SLICE).expect("it is short");
        let mut waited = Duration::ZERO;
        while waited <= self.patience {
            self.check_cancelled()?;
            let began = Instant::now();
            match poll(&mut [PollFd::new(&self.connection, until)], Some(&slice)) {
                // A profiler's timer may cut every slice short.
                Ok(0) | Err(Errno::INTR) => waited += began.elapsed().min(SLICE),
                Ok(_) => return Ok(()),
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

    /// Returns when the peer has proven who it is.
    pub fn await_trust(&mut self) -> io::Result<()> {
        loop {
            self.connection.flush()?;
            self.connection.receive()?;
            if self.connection.is_trusted() {
                return Ok(());
            }
            self.wait_for_peer()?;
        }
    }

    fn wait_for_peer(&self) -> io::Result<()> {
        self.wait(if self.connection.wants_write() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN })
    }

    pub fn receive(&mut self) -> io::Result<Vec<u8>> {
        loop {
            self.connection.flush()?;
            if let Some(frame) = self.connection.receive()? {
                return Ok(frame);
            }
            self.wait_for_peer()?;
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

    /// At least `more_bytes` will follow those for `out`.
    pub fn receive_raw(&mut self, out: &mut [u8], more_bytes: u64) -> io::Result<()> {
        let mut filled = self.connection.take_raw(out);
        while filled < out.len() {
            match rustix::io::read(&self.connection, &mut out[filled..]) {
                Ok(0) => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the peer disconnected")),
                Ok(read) => filled += read,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => self.wait_for_bytes((out.len() - filled) as u64 + more_bytes)?,
                Err(cause) => return Err(cause.into()),
            }
        }
        Ok(())
    }

    /// On a slow link any byte will do, after one slice.
    fn wait_for_bytes(&self, bytes: u64) -> io::Result<()> {
        self.set_low_water(bytes.min(WAKING_BYTES) as libc::c_int)?;
        let slice = Timespec::try_from(SLICE).expect("it is short");
        let woken = poll(&mut [PollFd::new(&self.connection, PollFlags::IN)], Some(&slice));
        self.set_low_water(1)?;
        if woken == Ok(1) { Ok(()) } else { self.wait(PollFlags::IN) }
    }

    fn set_low_water(&self, bytes: libc::c_int) -> io::Result<()> {
        let (socket, len) = (self.connection.as_fd().as_raw_fd(), size_of_val(&bytes) as libc::socklen_t);
        // SAFETY: the call reads `len` bytes at the pointer, which is to a live integer of that size.
        let status = unsafe {
            libc::setsockopt(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT, (&raw const bytes).cast(), len)
        };
        if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::{net::UnixStream, thread::JoinHandleExt};

    use super::*;

    #[test]
    fn signals_do_not_make_a_silent_peer_seem_alive() {
        extern "C" fn ignore(_: libc::c_int) {}
        // SAFETY: the handler does nothing.
        unsafe { libc::signal(libc::SIGUSR1, ignore as *const () as libc::sighandler_t) };
        let (own, _silent) = UnixStream::pair().unwrap();
        own.set_nonblocking(true).unwrap();
        let mut stream = Blocking::new(Connection::new(own.into(), None), 4 * SLICE, Arc::default());
        let (waiter, began) = (std::thread::spawn(move || stream.receive()), Instant::now());
        while !waiter.is_finished() {
            assert!(began.elapsed() < Duration::from_secs(30), "it still waits");
            // SAFETY: the thread has not been joined.
            unsafe { libc::pthread_kill(waiter.as_pthread_t(), libc::SIGUSR1) };
            std::thread::sleep(SLICE / 25);
        }
        assert_eq!(waiter.join().unwrap().unwrap_err().kind(), ErrorKind::TimedOut);
    }
}
