//! The clients that call this server home. It answers what is about its pool, and passes on the rest.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use millpond_model::{ClientId, Error, RecordId, Result, bail, error};

use super::{Entry, Keeper, State};
use crate::{
    catalog::TxKey,
    message::{Answer, Hello, Lane, Request, Role, ToClient, ToServer, Visit, Welcome},
    node::Output,
    peer::{Admission, ToRoot},
    vote::{Seq, Vote},
};

pub(super) struct Guests {
    pub connected: BTreeMap<ClientId, Guest>,
    heard_at: BTreeMap<ClientId, Duration>,
    /// Not heard from for `failure_timeout`. Nobody waits for them.
    silent: BTreeSet<ClientId>,
    pub had_keeper: bool,
    /// Answers to `Close` and `Stop` that wait for this server's end.
    partings: Vec<(ClientId, u64, Result<Answer>)>,
}

/// What lasts only as long as a connection: the client sends its open requests again on the next.
#[derive(Default)]
pub(super) struct Guest {
    local: bool,
    welcomed: bool,
    /// Passed on to the root, and again to the next.
    open: BTreeMap<u64, Arc<Request>>,
    /// The request that each outcome answers.
    pub votes: BTreeMap<TxKey, u64>,
    /// Requests that are done, and whose answers go with the next message, since they are not worth waking it for.
    pub unanswered: Vec<u64>,
}

impl Guests {
    pub fn new(state: &State) -> Self {
        Self {
            connected: BTreeMap::new(),
            heard_at: state.clients.keys().map(|&client| (client, Duration::ZERO)).collect(),
            silent: BTreeSet::new(),
            had_keeper: false,
            partings: Vec::new(),
        }
    }
}

impl Keeper {
    pub fn handle_message(&mut self, client: ClientId, local: bool, message: ToServer) {
        self.stirred = true;
        if let ToServer::Hello(hello) = message {
            return self.greet(hello, local);
        }
        let Some(&Guest { welcomed, .. }) = self.guests.connected.get(&client) else { return };
        self.hear_from(client);
        match message {
            ToServer::Ping => self.send(client, ToClient::Pong),
            ToServer::Request { id, request } if welcomed => self.accept(client, id, request),
            _ => {}
        }
    }

    pub fn handle_disconnect(&mut self, client: ClientId) {
        if self.disconnect(client) {
            match self.state.clients[&client].local {
                true => self.attach(client),
                false => self.handle_gone(client),
            }
        }
    }

    pub fn handle_gone(&mut self, client: ClientId) {
        if self.state.clients.contains_key(&client) {
            self.disconnect(client);
            self.log(Entry::Gone(client));
            self.guests.heard_at.remove(&client);
            self.guests.silent.remove(&client);
            self.space.forget(client);
            self.tell_root(ToRoot::Detach(client));
        }
    }

    fn disconnect(&mut self, client: ClientId) -> bool {
        self.space.withdraw(client, None);
        self.guests.partings.retain(|parting| parting.0 != client);
        self.guests.connected.remove(&client).is_some()
    }

    pub fn local_clients(&self) -> impl Iterator<Item = ClientId> {
        self.state.clients.iter().filter(|(_, client)| client.local).map(|(&id, _)| id)
    }

    /// The hellos that wait for a root.
    pub fn greetings(&self) -> impl Iterator<Item = &Hello> {
        let waiting = self.guests.connected.iter().filter(|(_, guest)| !guest.welcomed);
        waiting.map(|(client, _)| &self.state.clients[client].hello)
    }

    /// No root will come.
    pub fn refuse_greetings(&mut self, error: &Error) {
        for client in self.greetings().map(|hello| hello.client).collect::<Vec<_>>() {
            self.send(client, ToClient::Refused(error.clone()));
        }
    }

    fn greet(&mut self, hello: Hello, local: bool) {
        let client = hello.client;
        self.disconnect(client);
        self.log(Entry::Greeted { hello: Box::new(hello), local });
        self.note_keeper(client);
        self.guests.connected.insert(client, Guest { local, ..Guest::default() });
        self.attach(client);
        self.hear_from(client);
        if let Some(error) = self.link.adrift.clone() {
            self.send(client, ToClient::Adrift(Some(error)));
        }
    }

    /// One that has closed counts too: it may have taken over in its `close`, and exits once that returns.
    fn note_keeper(&mut self, client: ClientId) {
        self.guests.had_keeper |= self.state.clients[&client].is_keeper(self.config.card.pid);
    }

    /// Tells the root all about a client but its votes.
    pub(super) fn attach(&mut self, client: ClientId) {
        let (known, guest) = (&self.state.clients[&client], self.guests.connected.get(&client));
        if known.disowned {
            return;
        }
        let holds = known.holds.iter().map(|(&id, step)| (id, step.clone())).collect();
        let (hello, greeting) =
            (Box::new(Hello { holds, ..known.hello.clone() }), guest.is_some_and(|own| !own.welcomed));
        let mut messages = vec![ToRoot::Attach { hello, local: known.local, greeting }];
        messages
            .extend(self.guests.silent.contains(&client).then_some(ToRoot::Silent { client, silent: true }));
        let open = guest.into_iter().flat_map(|guest| &guest.open);
        messages.extend(open.map(|(&id, request)| ToRoot::Request { client, id, request: request.clone() }));
        messages.into_iter().for_each(|message| self.tell_root(message));
    }

    pub(super) fn admitted(&mut self, client: ClientId, visit: Visit, result: Result<Admission>) {
        let Some(guest) = self.guests.connected.get_mut(&client).filter(|guest| !guest.welcomed) else {
            return;
        };
        if self.state.clients[&client].hello.visit != visit {
            return;
        }
        let admission = match result {
            Ok(admission) => admission,
            Err(error) => {
                self.send(client, ToClient::Refused(error));
                return self.disown(client, visit);
            }
        };
        guest.welcomed = true;
        let welcome = Welcome {
            buffer: self.state.buffer,
            tenure: admission.seats.alone,
            group: admission.seats.group.map(|(group, _)| group),
            lasting: admission.seats.lasting,
            local: guest.local,
            company: self.link.view.company,
            capacity: self.state.capacity,
            spill_bytes: self.config.spill_bytes,
            grown_bytes: self.state.grown_bytes,
            losses: admission.losses,
            failure_timeout: self.config.failure_timeout,
        };
        self.log(Entry::Admitted(client, admission));
        self.send(client, ToClient::Welcome(welcome));
    }

    pub(super) fn disown(&mut self, client: ClientId, visit: Visit) {
        if self.state.clients.get(&client).is_some_and(|known| known.hello.visit <= visit) {
            self.log(Entry::Disowned(client));
            self.hang_up(client);
        }
    }

    fn hang_up(&mut self, client: ClientId) {
        if self.guests.connected.contains_key(&client) {
            self.outbox.output(Output::HangUp(client));
            self.handle_disconnect(client);
        }
    }

    fn hear_from(&mut self, client: ClientId) {
        self.guests.heard_at.insert(client, self.now);
        if self.guests.silent.remove(&client) {
            self.tell_root(ToRoot::Silent { client, silent: false });
        }
    }

    pub(super) fn notice_silence(&mut self) {
        let limit = self.config.failure_timeout;
        let quiet = self.guests.heard_at.iter().map(|(&client, &at)| (client, self.now - at));
        for (client, silence) in quiet.filter(|quiet| quiet.1 > limit).collect::<Vec<_>>() {
            if self.guests.silent.insert(client) {
                self.tell_root(ToRoot::Silent { client, silent: true });
            }
            // No lock will ever show it dead.
            if silence / 2 > limit && !self.state.clients[&client].local {
                self.hang_up(client);
            }
        }
    }

    pub(super) fn tell_guests(&mut self, message: &ToClient) {
        for &client in self.guests.connected.keys() {
            self.outbox.output(Output::Send(client, message.clone()));
        }
    }

    pub(super) fn reply(&mut self, client: ClientId, id: u64, result: Result<Answer>) {
        self.send(client, ToClient::Reply { id, result });
    }

    fn answer(&mut self, client: ClientId, id: u64, request: &Request, result: Result<Answer>) {
        let is_awaited = !matches!(request, Request::Hand { .. } | Request::GiveBack(_) | Request::Unview(_));
        match is_awaited || result.is_err() || self.space.short {
            true => self.reply(client, id, result),
            false => self.guest(client).unanswered.push(id),
        }
    }

    pub(super) fn catch_up(&mut self, client: ClientId) {
        let guest = self.guests.connected.get_mut(&client);
        for id in guest.map(|guest| std::mem::take(&mut guest.unanswered)).unwrap_or_default() {
            self.outbox.output(Output::Send(client, ToClient::Reply { id, result: Ok(Answer::Done) }));
        }
    }

    fn accept(&mut self, client: ClientId, id: u64, request: Arc<Request>) {
        match self.handle_request(client, id, &request).transpose() {
            Some(result) => self.answer(client, id, &request, result),
            None if matches!(*request, Request::Lease(_) | Request::Vote { .. }) => {}
            None => {
                self.guest(client).open.insert(id, request.clone());
                self.tell_root(ToRoot::Request { client, id, request });
            }
        }
    }

    /// `None` if the answer comes later.
    fn handle_request(&mut self, client: ClientId, id: u64, request: &Request) -> Result<Option<Answer>> {
        let repeated = id <= self.state.clients[&client].applied;
        if !repeated && matches!(request, Request::Hand { .. } | Request::GiveBack(_)) {
            self.log(Entry::Applied { client, id });
        }
        match request {
            Request::Lease(_) | Request::Pin(_) if !self.guest(client).local => {
                bail!(Invalid, "only a client on the server's node can use its pool")
            }
            &Request::Lease(need) => return self.ask_lease(client, id, need).map(|()| None),
            Request::Hand { batch, retained } => {
                if !repeated {
                    self.take_records(client, batch, *retained)?;
                }
                return Ok((!retained).then_some(Answer::Done));
            }
            Request::GiveBack(_) if repeated => {}
            Request::GiveBack(extents) => {
                self.check_leased(client, extents.iter().copied())?;
                self.log(Entry::GivenBack { client, extents: extents.clone() });
            }
            Request::Unview(numbers) => {
                numbers.iter().for_each(|&number| self.unview(RecordId { client, number }))
            }
            Request::Vote { lane, seq, vote } => {
                return self.take_vote(client, id, lane, *seq, vote).map(|()| None);
            }
            Request::Pin(wanted) => {
                let places: Vec<_> = wanted.iter().map(|record| self.state.stored(record)).collect();
                let found = wanted.iter().zip(&places).filter(|(_, place)| place.is_some());
                self.log(Entry::Pinned { client, id, records: found.map(|(&record, _)| record).collect() });
                return Ok(Some(Answer::Pinned(places)));
            }
            &Request::Release { id } if self.state.clients[&client].pins.contains_key(&id) => {
                self.log(Entry::Released { client, id })
            }
            &Request::Release { id } if self.space.withdraw(client, Some(id)) => {
                self.reply(client, id, Err(error!(Interrupted, "the request was withdrawn")))
            }
            &Request::Become(role) => {
                if role > self.state.clients[&client].hello.role {
                    self.log(Entry::Became(client, role));
                }
                self.note_keeper(client);
                return Ok(None);
            }
            _ => return Ok(None),
        }
        Ok(Some(Answer::Done))
    }

    fn guest(&mut self, client: ClientId) -> &mut Guest {
        self.guests.connected.get_mut(&client).expect("it is connected")
    }

    pub(super) fn admission(&self, client: ClientId) -> Admission {
        self.state.clients[&client].admission.expect("it has been welcomed")
    }

    /// The log keeps the vote until its outcome, so its client may die now.
    fn take_vote(
        &mut self,
        client: ClientId,
        id: u64,
        lane: &Lane,
        seq: Seq,
        vote: &Arc<Vote>,
    ) -> Result<()> {
        if self.state.clients[&client].closed {
            bail!(Invalid, "the store is closed");
        }
        vote.check(lane)?;
        let (lane, rank) = self.admission(client).seats.in_lane(lane);
        let tx = TxKey::new(lane, seq);
        if !self.state.votes.contains_key(&(tx.clone(), client)) {
            self.log(Entry::Voted { tx: tx.clone(), rank, client, vote: vote.clone() });
        }
        self.guest(client).votes.insert(tx.clone(), id);
        self.tell_root(ToRoot::Vote { tx, rank, client, vote: vote.clone(), spoken: true });
        Ok(())
    }

    pub(super) fn decided(&mut self, tx: TxKey, client: ClientId, result: Result<Answer>) {
        if let Some(id) = self.guests.connected.get_mut(&client).and_then(|guest| guest.votes.remove(&tx)) {
            self.reply(client, id, result);
        }
        if self.state.votes.contains_key(&(tx.clone(), client)) {
            self.log(Entry::Settled { tx, client });
        }
    }

    /// Passes on what the root says to a client, and takes note of what a successor must know.
    pub(super) fn relay(&mut self, client: ClientId, message: ToClient) {
        let Some(guest) = self.guests.connected.get_mut(&client).filter(|guest| guest.welcomed) else {
            return;
        };
        let ToClient::Reply { id, result } = message else { return self.send(client, message) };
        let Some(request) = guest.open.remove(&id) else { return };
        if let Some(step) = result.as_ref().ok().and_then(Answer::held) {
            self.log(Entry::Held { client, id, step: step.clone() });
        }
        let known = &self.state.clients[&client];
        let parts = match *request {
            // Not before, since the answer that begins the hold may cross its release.
            Request::Release { id } if known.holds.contains_key(&id) => {
                self.log(Entry::Released { client, id });
                false
            }
            Request::Close { .. } => {
                let is_keeper = known.hello.role >= Role::Keeper;
                self.log(Entry::Closed(client));
                is_keeper && self.config.card.embedded
            }
            Request::Stop => result.is_ok() && self.dismissed,
            _ => false,
        };
        if parts {
            self.guests.partings.push((client, id, result))
        } else {
            self.answer(client, id, &request, result)
        }
    }

    pub(super) fn answer_partings(&mut self, ending: Result<()>) {
        for (client, id, result) in std::mem::take(&mut self.guests.partings) {
            self.reply(client, id, ending.clone().and(result));
        }
    }
}
