//! All connections between a sender and a receiver. Each carries frames one way, and if one fails, all are cut.

use std::{
    net::{Shutdown, SocketAddr, TcpStream, ToSocketAddrs},
    sync::{
        Arc, OnceLock,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::{Duration, Instant},
};

use millpond_model::{Error, ErrorKind, Result, error};
use serde::Serialize;

use crate::{
    message::{Greeting, Role},
    tls::{Tls, explain},
    wire::Wire,
};

/// For parts.
pub const CONNECTIONS_MAX: usize = 64;
/// For the calls, and for the replies.
pub(crate) const CONTROL_CONNECTIONS: usize = 2;
/// How soon a waiting thread notices that it should end.
pub(crate) const LOOK_PERIOD: Duration = Duration::from_millis(50);

pub(crate) struct Link {
    pub calls: Wire,
    pub replies: Wire,
    pub parts: Vec<Wire>,
    pub state: Arc<LinkState>,
}

pub(crate) struct LinkState {
    sockets: Vec<TcpStream>,
    /// An idle connection sends a heartbeat so often.
    pub beat: Duration,
    /// The first reason that was given for cutting it.
    outcome: OnceLock<Result<()>>,
}

impl LinkState {
    pub fn cut(&self, outcome: Result<()>) {
        if self.outcome.set(outcome).is_ok() {
            self.sockets.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
        }
    }

    pub fn outcome(&self) -> Option<&Result<()>> {
        self.outcome.get()
    }

    pub fn is_cut(&self) -> bool {
        self.outcome().is_some()
    }

    /// Runs `work` on a thread of its own, and cuts the link if that fails.
    pub fn spawn<'s>(
        &'s self,
        scope: &'s thread::Scope<'s, '_>,
        work: impl FnOnce() -> Result<()> + Send + 's,
    ) {
        self.start(scope, move || work().unwrap_or_else(|error| self.cut(Err(error))));
    }

    /// The same for work that sees to its own failure.
    pub fn start<'s>(&self, scope: &'s thread::Scope<'s, '_>, work: impl FnOnce() + Send + 's) {
        if let Err(cause) = thread::Builder::new().name("millpond-link".into()).spawn_scoped(scope, work) {
            self.cut(Err(error!(Unavailable, "cannot start a thread: {cause}")));
        }
    }

    /// Sends the messages, and heartbeats between them, until the link is cut.
    pub fn pump(&self, wire: &mut Wire, messages: mpsc::Receiver<impl Serialize>) -> Result<()> {
        let mut sent_at = Instant::now();
        while !self.is_cut() {
            match messages.recv_timeout(LOOK_PERIOD.min(self.beat)) {
                Ok(message) => wire.send(&message)?,
                Err(RecvTimeoutError::Timeout) if sent_at.elapsed() < self.beat => continue,
                Err(RecvTimeoutError::Timeout) => wire.send_frames(&[&[]])?,
                Err(RecvTimeoutError::Disconnected) => break,
            }
            sent_at = Instant::now();
        }
        Ok(())
    }
}

impl Link {
    /// `patience` is the shorter of the two ends'.
    pub fn new(wires: Vec<Wire>, patience: Duration) -> Result<Self> {
        let sockets =
            wires.iter().map(|wire| wire.socket().try_clone().map_err(explain)).collect::<Result<_>>()?;
        let state = Arc::new(LinkState { sockets, beat: patience / 4, outcome: OnceLock::new() });
        let mut wires = wires.into_iter();
        let (calls, replies) = wires.next().zip(wires.next()).expect("it has its control connections");
        Ok(Self { calls, replies, parts: wires.collect(), state })
    }

    /// Tries each address that `host` has. An error lists them.
    pub fn dial(host: &str, tls: &Tls, role: Role, connections: usize, patience: Duration) -> Result<Self> {
        let (link, connections) = (millpond_log::random_id(), CONTROL_CONNECTIONS + connections);
        let greet = |address: SocketAddr, position| {
            let socket = TcpStream::connect_timeout(&address, patience / 2).map_err(explain)?;
            let (mut wire, _) = Wire::secure(socket, tls, true, patience)?;
            // An end that has refused this key says so in its answer, and may not take the greeting.
            let sent = wire.send(&Greeting { role, link, position, connections, patience });
            let theirs = wire.receive::<Result<Duration>>()??;
            sent.map(|()| (wire, theirs.min(patience)))
        };
        let mut failures = Vec::new();
        for address in host.to_socket_addrs().map_err(explain)? {
            match greet(address, 0) {
                Ok((first, patience)) => {
                    let others = thread::scope(|scope| {
                        let start = |position| {
                            thread::Builder::new().spawn_scoped(scope, move || greet(address, position))
                        };
                        let threads: Vec<_> = (1..connections).map(start).collect();
                        let join = |thread: thread::ScopedJoinHandle<Result<(Wire, _)>>| {
                            thread.join().expect("it does not panic")
                        };
                        threads
                            .into_iter()
                            .map(|thread| Ok(join(thread.map_err(explain)?)?.0))
                            .collect::<Result<Vec<_>>>()
                    });
                    return Self::new([first].into_iter().chain(others?).collect(), patience);
                }
                Err(error) if error.kind() == ErrorKind::Unavailable => {
                    failures.push(format!("{address}: {error}"))
                }
                Err(error) => return Err(error),
            }
        }
        Err(Error::new(ErrorKind::Unavailable, format!("tried {}", failures.join("; "))))
    }
}
