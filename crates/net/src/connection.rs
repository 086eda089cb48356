use std::{
    collections::VecDeque,
    io,
    net::{IpAddr, SocketAddr},
    os::fd::OwnedFd,
    path::Path,
};

use millpond_model::{Error, Result, bail};
use mio::{Interest, Registry, Token};
use rustix::{
    buffer::spare_capacity,
    io::Errno,
    net::{self, SendFlags, SocketAddrUnix},
};

use crate::{Key, handshake::Handshake, peer_is_this_user, pollable, socket, tcp_socket};

pub const FRAME_BYTES_MAX: usize = 256 << 20;

/// A frame's length, little-endian.
const PREFIX_BYTES: usize = 4;
const READ_BYTES_MIN: usize = 4 << 10;
/// What a buffer may keep once it is empty.
const IDLE_BYTES_MAX: usize = 64 << 10;

/// One end of a stream of frames.
///
/// Events are edge-triggered: after one, call [`flush`](Self::flush), and [`receive`](Self::receive) until
/// it gives `None`. Dropping only closes the descriptor, so a forked child cannot cut its parent off.
#[derive(Debug)]
pub struct Connection {
    socket: OwnedFd,
    /// Until it is over, no frame is sent or received.
    handshake: Option<Box<Handshake>>,
    outgoing: VecDeque<u8>,
    /// The length of a frame that was too long to send. Later frames must not overtake it.
    refused: Option<usize>,
    incoming: Vec<u8>,
    /// How much of `incoming` has been handed out.
    consumed: usize,
    /// The last read left room, so the socket had no more.
    was_emptied: bool,
    watches_writes: bool,
    idle_bytes_max: usize,
}

pollable!(Connection);

impl Connection {
    pub(crate) fn new(socket: OwnedFd, handshake: Option<Handshake>) -> Self {
        Self {
            socket,
            handshake: handshake.map(Box::new),
            outgoing: VecDeque::new(),
            refused: None,
            incoming: Vec::new(),
            consumed: 0,
            was_emptied: false,
            watches_writes: true,
            idle_bytes_max: IDLE_BYTES_MAX,
        }
    }

    /// `None` if nobody listens, or too many others wait to be accepted.
    pub fn connect(path: &Path) -> Result<Option<Self>> {
        let failed = |cause| Error::io(format_args!("cannot connect to {}", path.display()), cause);
        let socket = socket().map_err(failed)?;
        match net::connect(&socket, &SocketAddrUnix::new(path).map_err(failed)?) {
            Ok(()) if peer_is_this_user(&socket) => Ok(Some(Self::new(socket, None))),
            Ok(()) => bail!(Denied, "the server at {} belongs to another user", path.display()),
            Err(Errno::NOENT | Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(cause) => Err(failed(cause)),
        }
    }

    /// Begins to connect over TCP. A refusal may show only later, as the end of the stream.
    pub fn dial(address: SocketAddr, key: &Key) -> io::Result<Self> {
        let socket = tcp_socket(address)?;
        match net::connect(&socket, &address) {
            Ok(()) | Err(Errno::INPROGRESS | Errno::INTR) => {
                Ok(Self::new(socket, Some(Handshake::new(key, true)?)))
            }
            Err(cause) => Err(cause.into()),
        }
    }

    /// Ends a TCP connection whose bytes go unacknowledged for so long, rather than back off for minutes.
    pub fn limit_silence(&self, limit: std::time::Duration) {
        let _ =
            net::sockopt::set_tcp_user_timeout(&self.socket, limit.as_millis().min(i32::MAX as u128) as u32);
    }

    /// Lets its buffers stay so large while they are empty, which spares a busy connection reads and copies.
    pub fn keep_buffers(&mut self, bytes: usize) {
        self.idle_bytes_max = bytes;
    }

    /// This end's address.
    pub fn local_ip(&self) -> io::Result<IpAddr> {
        Ok(SocketAddr::try_from(net::getsockname(&self.socket)?)?.ip())
    }

    /// Whether the peer has proven who it is.
    pub fn is_trusted(&self) -> bool {
        self.handshake.as_ref().is_none_or(|handshake| handshake.done)
    }

    /// Whether [`Self::flush`] has anything that it could write.
    pub fn wants_write(&self) -> bool {
        self.handshake.as_ref().map_or(!self.outgoing.is_empty(), |handshake| !handshake.outgoing.is_empty())
    }

    /// Watches it for reading and writing.
    pub fn watch(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        self.watches_writes = true;
        registry.register(self, token, Interest::READABLE | Interest::WRITABLE)
    }

    /// It has bytes to write, and no event would say when it can.
    pub fn needs_rewatch(&self) -> bool {
        self.wants_write() && !self.watches_writes
    }

    /// After [`Self::watch`] and a flush. It is watched for writing only while it has
    /// something left, since each read of the peer's would else be an event.
    pub fn rewatch(&mut self, registry: &Registry, token: Token) -> io::Result<()> {
        let writes = self.wants_write();
        if std::mem::replace(&mut self.watches_writes, writes) == writes {
            return Ok(());
        }
        registry.reregister(
            self,
            token,
            if writes { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE },
        )
    }

    /// Hands out bytes that arrived after the last frame and belong to none.
    pub(crate) fn take_raw(&mut self, out: &mut [u8]) -> usize {
        let len = out.len().min(self.incoming.len() - self.consumed);
        out[..len].copy_from_slice(&self.incoming[self.consumed..][..len]);
        self.consumed += len;
        len
    }

    /// Queues a frame. The caller bounds the queue by [`queued_bytes`](Self::queued_bytes).
    /// A frame above [`FRAME_BYTES_MAX`] makes [`flush`](Self::flush) fail.
    pub fn send(&mut self, frame: &[u8]) {
        if frame.len() > FRAME_BYTES_MAX {
            self.refused = Some(frame.len());
        } else if self.refused.is_none() {
            self.outgoing.extend(&(frame.len() as u32).to_le_bytes());
            self.outgoing.extend(frame);
        }
    }

    /// Writes as much of the queue as the socket takes.
    pub fn flush(&mut self) -> io::Result<()> {
        while let Some(handshake) = &mut self.handshake {
            if handshake.outgoing.is_empty() {
                if self.handshake.take_if(|handshake| handshake.done).is_none() {
                    return Ok(());
                }
                break;
            }
            match net::send(&self.socket, &handshake.outgoing, SendFlags::NOSIGNAL) {
                Ok(sent) => drop(handshake.outgoing.drain(..sent)),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(()),
                Err(cause) => return Err(cause.into()),
            }
        }
        while !self.outgoing.is_empty() {
            match net::send(&self.socket, self.outgoing.as_slices().0, SendFlags::NOSIGNAL) {
                Ok(sent) => drop(self.outgoing.drain(..sent)),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(()),
                Err(cause) => return Err(cause.into()),
            }
        }
        self.outgoing.clear();
        self.outgoing.shrink_to(self.idle_bytes_max);
        self.refused.map_or(Ok(()), |len| Err(too_long(len)))
    }

    pub fn queued_bytes(&self) -> usize {
        self.outgoing.len()
    }

    /// The next whole frame, or `None` if it has not all arrived. The stream's end is an error, which
    /// comes after every frame that the peer sent.
    pub fn receive(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut was_reset = false;
        loop {
            if let Some(handshake) = self.handshake.as_mut().filter(|handshake| !handshake.done) {
                let taken = handshake.take(&self.incoming[self.consumed..]);
                // Even a peer that is refused hears which version this is.
                let flushed = self.flush();
                self.consumed += taken?;
                flushed?;
            }
            if self.is_trusted()
                && let Some(frame) = self.take_frame()?
            {
                return Ok(Some(frame));
            }
            self.incoming.drain(..self.consumed);
            self.consumed = 0;
            self.incoming.reserve(READ_BYTES_MIN);
            match rustix::io::read(&self.socket, spare_capacity(&mut self.incoming)) {
                Ok(0) => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer disconnected")),
                Ok(_) => self.was_emptied = self.incoming.len() < self.incoming.capacity(),
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => return Ok(None),
                // A peer that closes with unread input causes one reset. Its last frames still count.
                Err(Errno::CONNRESET) if !was_reset => was_reset = true,
                Err(cause) => return Err(cause.into()),
            }
        }
    }

    /// Makes the frame that was last received the next again. It brings no event.
    pub fn put_back(&mut self, frame: Vec<u8>) {
        let prefix = (frame.len() as u32).to_le_bytes();
        self.incoming.splice(self.consumed..self.consumed, prefix.into_iter().chain(frame));
    }

    /// After a frame: whether another event will come before any other frame does. It says nothing of the stream's end.
    pub fn is_spent(&self) -> bool {
        self.was_emptied && self.consumed == self.incoming.len()
    }

    fn take_frame(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Some((prefix, rest)) = self.incoming[self.consumed..].split_first_chunk::<PREFIX_BYTES>() else {
            return Ok(None);
        };
        let len = u32::from_le_bytes(*prefix) as usize;
        if len > FRAME_BYTES_MAX {
            return Err(too_long(len));
        }
        let Some((frame, rest)) = rest.split_at_checked(len) else { return Ok(None) };
        let frame = frame.to_vec();
        self.consumed += PREFIX_BYTES + len;
        if self.incoming.capacity() > self.idle_bytes_max && rest.len() <= IDLE_BYTES_MAX / 2 {
            self.incoming = rest.to_vec();
            self.consumed = 0;
        }
        Ok(Some(frame))
    }
}

fn too_long(len: usize) -> io::Error {
    let message = format!("a message has {len} bytes; the limit is {FRAME_BYTES_MAX}");
    io::Error::new(io::ErrorKind::InvalidData, message)
}

#[cfg(test)]
mod tests {
    use std::{os::unix::fs::PermissionsExt, time::Duration};

    use mio::{Events, Poll};

    use super::*;
    use crate::Listener;

    fn pair() -> (Connection, Connection) {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("socket");
        let listener = Listener::bind(&path).unwrap();
        (Connection::connect(&path).unwrap().unwrap(), listener.accept().unwrap().unwrap())
    }

    #[test]
    fn the_socket_is_private_and_absence_is_no_error() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("socket");
        assert!(Connection::connect(&path).unwrap().is_none());
        let listener = Listener::bind(&path).unwrap();
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600);
        assert!(listener.accept().unwrap().is_none());
        drop(listener);
        assert!(Connection::connect(&path).unwrap().is_none());
    }

    #[test]
    fn a_client_in_a_container_trusts_a_server_whose_process_it_cannot_see() {
        const SOCKET: &str = "NET_TEST_SOCKET";
        if let Some(path) = std::env::var_os(SOCKET) {
            return assert!(Connection::connect(path.as_ref()).unwrap().is_some());
        }
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("socket");
        let listener = Listener::bind(&path).unwrap();
        let mut client = std::process::Command::new("unshare");
        client.args(["--map-current-user", "--pid", "--fork"]).arg(std::env::current_exe().unwrap());
        let ran =
            client.args(["--exact", std::thread::current().name().unwrap()]).env(SOCKET, &path).output();
        assert!(ran.as_ref().unwrap().status.success(), "{ran:?}");
        assert!(listener.accept().unwrap().is_some());
    }

    #[test]
    fn frames_of_any_size_arrive_in_order_on_edge_events_and_buffers_shrink() {
        let (mut a, mut b) = pair();
        let mut poll = Poll::new().unwrap();
        poll.registry().register(&mut a, Token(0), Interest::WRITABLE).unwrap();
        poll.registry().register(&mut b, Token(1), Interest::READABLE).unwrap();
        let sizes = [0, 1, 4091, 4092, 4093, 3 << 20, 0, 70_000, 5];
        let frames: Vec<Vec<u8>> = sizes.map(|len| (0..len).map(|i| (i % 251) as u8).collect()).into();
        frames.iter().for_each(|frame| a.send(frame));
        let (mut got, mut events) = (Vec::new(), Events::with_capacity(4));
        while got.len() < frames.len() {
            poll.poll(&mut events, Some(Duration::from_secs(30))).unwrap();
            assert!(!events.is_empty(), "an event was lost");
            for event in &events {
                match event.token() {
                    Token(0) => a.flush().unwrap(),
                    _ => got.extend(std::iter::from_fn(|| b.receive().unwrap())),
                }
            }
        }
        assert!(got == frames);
        assert_eq!(a.queued_bytes(), 0);
        assert!(a.outgoing.capacity() <= IDLE_BYTES_MAX && b.incoming.capacity() <= IDLE_BYTES_MAX);
    }

    #[test]
    fn the_last_frames_of_a_peer_that_left_unread_input_arrive() {
        let (mut a, mut b) = pair();
        b.send(b"never read");
        b.flush().unwrap();
        a.send(b"vote");
        a.send(b"bye");
        a.flush().unwrap();
        drop(a);
        b.send(b"too late");
        assert!(b.flush().is_err());
        assert_eq!(b.receive().unwrap().unwrap(), b"vote");
        assert_eq!(b.receive().unwrap().unwrap(), b"bye");
        assert_eq!(b.receive().unwrap_err().kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn a_frame_that_is_put_back_comes_before_the_rest() {
        for first in [vec![], vec![1; 9], vec![2; 2 * IDLE_BYTES_MAX]] {
            let (mut a, mut b) = pair();
            a.send(&first);
            a.send(b"second");
            let frame =
                std::iter::repeat_with(|| a.flush().and_then(|()| b.receive()).unwrap()).flatten().next();
            b.put_back(frame.unwrap());
            a.flush().unwrap();
            assert_eq!(
                std::iter::from_fn(|| b.receive().unwrap()).collect::<Vec<_>>(),
                [first, b"second".into()]
            );
        }
    }

    #[test]
    fn a_claimed_length_costs_no_memory_and_has_a_limit() {
        for (len, allowed) in [(FRAME_BYTES_MAX, true), (FRAME_BYTES_MAX + 1, false)] {
            let (a, mut b) = pair();
            rustix::io::write(&a, &(len as u32).to_le_bytes()).unwrap();
            assert_eq!(b.receive().ok(), allowed.then_some(None));
            assert!(b.incoming.capacity() <= IDLE_BYTES_MAX);
        }
    }

    #[test]
    fn nothing_overtakes_a_frame_that_is_too_long() {
        let (mut a, mut b) = pair();
        a.send(&vec![0; FRAME_BYTES_MAX + 1]);
        a.send(b"later");
        assert_eq!(a.flush().unwrap_err().kind(), io::ErrorKind::InvalidData);
        assert_eq!(b.receive().unwrap(), None);
    }
}
