//! The thread that keeps a client connected, and the one that sends what servers pull.

use std::{rc::Rc, time::Duration};

use millpond_model::{Error, GroupId, RecordId, error};
use millpond_protocol::{
    message::{Role, ToClient},
    peer::Peer,
    session::Residence,
};

use super::{Client, brief};
use crate::{
    Probe,
    machine::Caller,
    server::{Kind, Shared},
    world::TIMEOUT,
};

const RECONNECT_PERIOD: Duration = Duration::from_millis(20);

/// What the link's thread remembers.
#[derive(Default)]
struct Link {
    server: Option<Rc<Shared>>,
    connected_at: Duration,
    /// Its last home was silent or adrift.
    restless: bool,
    /// It came to another node's server only to read.
    visiting: bool,
    tenure: Option<GroupId>,
    /// The server that it has been told to move to.
    bound_for: Option<Peer>,
}

impl Client {
    pub(super) async fn keep_link(self: Rc<Self>) {
        let (world, mut ticked_at, mut link) = (self.world(), self.world().now(), Link::default());
        while !self.closed.get() {
            let elapsed = world.now() - std::mem::replace(&mut ticked_at, world.now());
            self.session.borrow_mut().handle_elapsed(elapsed);
            let connection = self.link.borrow().clone();
            let Some(end) = connection else {
                if (!self.seeking.get() && !self.session().is_attached()) || self.session().has_left() {
                    world.listen(self.link_bell, TIMEOUT).await;
                } else if !self.connect(&mut link).await {
                    world.dawdle(RECONNECT_PERIOD).await;
                    world.sleep(RECONNECT_PERIOD / 4).await;
                }
                continue;
            };
            while self.link.borrow().is_some()
                && let Some(frame) = end.receive(world)
            {
                self.handle(&mut link, ToClient::decode(&frame).expect("it was encoded"));
                if world.rng.one_in(8) {
                    world.breathe().await;
                }
            }
            link.restless = self.session().wants_other_home(world.now() - link.connected_at);
            if end.is_hung_up(world)
                || link.restless
                || (link.visiting && self.session().role() >= Role::Keeper)
            {
                self.hang_up();
                continue;
            }
            self.flush();
            let period = self.session().tick_period();
            world.listen(self.link_bell, period).await;
        }
    }

    fn handle(&self, link: &mut Link, message: ToClient) {
        match &message {
            ToClient::Pong => return self.session.borrow_mut().handle_message(message),
            ToClient::Reply { id, result: Ok(answer) } => {
                trace!(self.process, "  <- {id} {}", brief(answer));
                self.world().history().removals.remove(&(self.id, *id));
            }
            other => trace!(self.process, "  <- {other:?}"),
        }
        match &message {
            ToClient::Refused(cause) => {
                self.hang_up();
                return self.go_without(cause.clone());
            }
            ToClient::Move(card) => {
                self.world().probe(Probe::Moved);
                link.bound_for = Some(card.peer());
                return self.hang_up();
            }
            ToClient::Welcome(welcome) => {
                let log = &link.server.as_ref().expect("it is connected").log;
                if self.session().residence() == Residence::Free {
                    self.log.replace(welcome.local.then(|| log.clone()));
                }
                let is_stranger = link.tenure.replace(welcome.tenure) != Some(welcome.tenure);
                self.tenure.set(self.tenure.get() + u64::from(is_stranger));
                self.buffers_met.set(self.buffers_met.get() + u64::from(is_stranger));
                self.cluster.set(log.shadow.borrow().cluster());
                self.absence.take();
                self.seeking.set(false);
            }
            _ => {}
        }
        let was_local = matches!(self.session().residence(), Residence::Local(_));
        self.with(|session| session.handle_message(message));
        self.world()
            .probe_if(was_local && self.session().residence() == Residence::Remote, Probe::WentRemote);
    }

    pub(super) fn hang_up(&self) {
        self.link.take().into_iter().for_each(|end| end.close(self.world()));
        self.session.borrow_mut().handle_disconnect();
    }

    /// False if there is nothing to do but to look again soon.
    async fn connect(&self, link: &mut Link) -> bool {
        let (world, machine) = (self.world(), &self.process.machine);
        let (residence, keeps) = (self.session().residence(), self.session().role() >= Role::Keeper);
        let mapped = self.log.borrow().as_ref().map(|log| log.id).filter(|_| residence != Residence::Remote);
        let home = machine.log().filter(|log| Some(log.id) == mapped);
        let awaits_successor = machine.server().is_none()
            && home.as_ref().is_some_and(|home| home.embedded.get() || !self.session().has_company())
            && (keeps || machine.has_keeper());
        // A real writer would start a second server beside a standby.
        let brings_own =
            keeps && residence == Residence::Free && !machine.server().is_some_and(|own| own.is_standby());
        let is_fit = |server: &Rc<Shared>| {
            let index = server.process.machine.index;
            !world.is_apart(machine.index, index)
                && !server.is_standby()
                && (!server.card.embedded || !brings_own || index == machine.index)
        };
        let servers: Vec<_> =
            world.machines.iter().filter_map(|other| other.server()).filter(is_fit).collect();
        let any = || (!servers.is_empty()).then(|| world.rng.pick(&servers));
        if let Some(server) = (link.bound_for.take().and_then(|peer| world.listening_at(peer)).filter(is_fit))
            .or_else(|| machine.server().filter(|own| !link.restless && !own.is_standby()))
            .or_else(any)
            .filter(|_| !awaits_successor)
        {
            let is_near = server.process.machine.index == machine.index;
            let local =
                is_near && (home.is_some() || (residence == Residence::Free && !world.setup.over_tcp));
            let end = server
                .process
                .machine
                .connect(&self.process, self.link_bell, Caller::Client { local })
                .expect("it listens");
            end.send(world, self.session.borrow_mut().hello(!is_near).encode());
            self.link.replace(Some(end));
            (link.server, link.connected_at, link.visiting) = (Some(server), world.now(), !is_near && !keeps);
        } else if keeps {
            match self.process.serve(Kind::Embedded).await {
                Ok(started) => return started,
                Err(cause) => self.go_without(error!(Unavailable, "{cause}")),
            }
        } else if machine.seat.get().is_some() || awaits_successor {
            return false;
        } else {
            self.go_without(error!(Unavailable, "no server runs"));
        }
        true
    }

    fn go_without(&self, cause: Error) {
        self.process.machine.locks.borrow_mut().entry(self.id).and_modify(|lock| lock.keeper = false);
        self.tenure.set(self.tenure.get() + 1);
        self.absence.replace(Some(cause.clone()));
        self.seeking.set(false);
        self.with(|session| session.handle_no_server(cause));
    }

    pub(super) async fn push(self: Rc<Self>, number: u64, to: Peer) {
        let Some(extent) = self.with(|session| session.begin_send(number)) else { return };
        self.world().dawdle(Duration::from_millis(5)).await;
        if let Some(server) =
            self.world().reach(self.process.machine.index, to).filter(|_| !self.closed.get())
        {
            let bytes = self.with_bytes(extent, |bytes| bytes.to_vec());
            server
                .expected
                .borrow_mut()
                .entry(RecordId { client: self.id, number })
                .and_modify(|slot| _ = slot.get_or_insert(bytes));
        }
        self.with(|session| session.end_send(number));
    }
}
