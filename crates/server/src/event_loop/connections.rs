//! Taking connections, hearing what they bring, and telling when their clients are gone.

use std::{collections::BTreeSet, ops::Bound};

use millpond_model::{ClientId, Error, Result};
use millpond_net::{Connection, Listener};
use millpond_protocol::{
    bulk::Purpose,
    codec,
    message::{ToClient, ToServer},
    peer::PeerMessage,
};
use mio::Token;

use super::{EventLoop, PROBES_MAX};
use crate::{
    sockets::{Kind, Socket},
    tables::Input,
};

impl EventLoop {
    /// A connection that it fails to take goes on waiting.
    pub(super) fn accept(&mut self) -> Result<()> {
        self.accept_local().and(self.accept_remote())
    }

    fn accept_local(&mut self) -> Result<()> {
        while let Some(connection) = self.local.accept()? {
            self.sockets.add(connection, Kind::Client { client: None, local: true });
        }
        Ok(())
    }

    fn accept_remote(&mut self) -> Result<()> {
        loop {
            let limit = self.storage.site.settings.failure_timeout();
            self.sockets.overdue(limit).into_iter().for_each(|token| self.hang_up(token));
            let Some(connection) = self.network.as_ref().map_or(Ok(None), Listener::accept)? else {
                return Ok(());
            };
            self.sockets.add(connection, Kind::Stranger).into_iter().for_each(|token| self.read(token));
        }
    }

    /// Once. The client that waits cannot know the reason.
    pub(super) fn warn_of_waiting(&mut self, error: Error) {
        if !std::mem::replace(&mut self.has_failed_to_accept, true) {
            let root = self.storage.site.directory.root().display();
            self.storage.logbook.warn(format_args!("the server of {root} {error}"));
        }
    }

    pub(super) fn read(&mut self, token: Token) {
        if self.receive(token).is_none() {
            self.hang_up(token);
        }
    }

    /// Handles all that has arrived. `None` if the connection is over.
    fn receive(&mut self, token: Token) -> Option<()> {
        self.sockets.unflushed.insert(token);
        loop {
            let socket = self.sockets.all.get_mut(&token)?;
            let Some(frame) = socket.connection.receive().ok()? else { return Some(()) };
            match socket.kind {
                Kind::Stranger => self.introduce(token, codec::decode("a greeting", &frame).ok()?)?,
                Kind::Client { client, local } => self.hear_client(token, client, local, &frame)?,
                Kind::From(peer) => self.node.handle_peer(peer, PeerMessage::decode(&frame).ok()?),
                Kind::To(_) => return None,
                Kind::Bulk => {
                    self.bulk.serve(self.sockets.remove(token)?.connection, frame);
                    return None;
                }
            }
        }
    }

    fn introduce(&mut self, token: Token, purpose: Purpose) -> Option<()> {
        self.sockets.all.get_mut(&token)?.kind = match purpose {
            Purpose::Client => Kind::Client { client: None, local: false },
            Purpose::Link { from, to } if to == self.storage.card.buffer => {
                if let Some(&old) = self.sockets.links_from.get(&from.buffer) {
                    self.sockets.remove(old);
                }
                self.sockets.links_from.insert(from.buffer, token);
                Kind::From(from)
            }
            Purpose::Tables { from, to } if to == self.storage.card.buffer => {
                return self.hand_to_tables(token, |connection| Input::Remote(connection, from));
            }
            Purpose::Link { .. } | Purpose::Tables { .. } => return None,
            Purpose::Bulk => Kind::Bulk,
        };
        Some(())
    }

    /// It is then over for this thread.
    fn hand_to_tables(&mut self, token: Token, input: impl FnOnce(Connection) -> Input) -> Option<()> {
        let handed = self.tables.hand(input(self.sockets.remove(token)?.connection));
        handed.unwrap_or_else(|error| self.storage.logbook.warn(error));
        None
    }

    fn hear_client(
        &mut self,
        token: Token,
        client: Option<ClientId>,
        local: bool,
        frame: &[u8],
    ) -> Option<()> {
        let mut answer = |message: ToClient| {
            let Socket { connection, .. } = self.sockets.all.get_mut(&token)?;
            connection.send(&message.encode());
            connection.flush().ok()
        };
        match (ToServer::decode(frame), client) {
            (Ok(ToServer::Status), _) => {
                let mut status = self.node.status();
                status.paths.extend(self.seat.folder().spill_folder());
                status.counters = self.meter.read(&self.storage.bytes_written);
                let ports = &self.storage.dialler.ports;
                status.transport = ports.describe(&self.storage.provider);
                status.fabric_bytes = ports.bytes_read();
                status.fabric_calls = ports.calls_heard();
                answer(ToClient::Status(Box::new(status)))?;
            }
            (Ok(ToServer::Tables), None) if local => return self.hand_to_tables(token, Input::Local),
            (Ok(ToServer::Hello(hello)), None) => {
                let client = hello.client;
                if let Some(&earlier) = self.sockets.clients.get(&client) {
                    self.hang_up(earlier);
                }
                self.sockets.all.get_mut(&token)?.kind = Kind::Client { client: Some(client), local };
                self.sockets.clients.insert(client, token);
                self.node.handle_message(client, local, ToServer::Hello(hello));
            }
            (Ok(ToServer::Hello(_) | ToServer::Tables), Some(_)) | (Ok(_), None) => return None,
            (Ok(message), Some(client)) => self.node.handle_message(client, local, message),
            (Err(error), _) => return answer(ToClient::Refused(error)).and(None),
        }
        Some(())
    }

    pub(super) fn hang_up(&mut self, token: Token) {
        // A vote that a client sent before it died counts.
        self.receive(token);
        match self.sockets.remove(token).map(|socket| socket.kind) {
            Some(Kind::Client { client: Some(client), local }) => {
                self.advance();
                self.node.handle_disconnect(client);
                if local && !self.seat.folder().is_present(client) {
                    self.node.handle_gone(client);
                }
            }
            Some(Kind::From(peer) | Kind::To(peer)) => self.node.handle_link_down(peer.buffer),
            _ => {}
        }
    }

    /// Only a free lock proves a process gone: its forked child may keep its socket open.
    pub(super) fn probe(&mut self, most: usize) {
        let after = self.probed_to.filter(|_| most == PROBES_MAX).map_or(Bound::Unbounded, Bound::Excluded);
        let all: BTreeSet<_> = self.node.clients().collect();
        let round: Vec<_> = all.range((after, Bound::Unbounded)).copied().take(most).collect();
        self.probed_to = round.last().copied().filter(|last| Some(last) != all.last());
        for client in round {
            if !self.seat.folder().is_present(client) {
                if let Some(token) = self.sockets.clients.get(&client).copied() {
                    self.hang_up(token);
                }
                self.node.handle_gone(client);
            }
        }
    }
}
