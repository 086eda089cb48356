//! The network between the nodes, what befalls a whole node, and the operator who mends the cluster.

use std::{cell::Cell, rc::Rc, time::Duration};

use millpond_protocol::{message::Role, peer::Peer};

use crate::{
    FAILURE_TIMEOUT, Probe, Process, World,
    client::Client,
    machine::Machine,
    server::{Kind, Shared},
};

impl World {
    pub(crate) fn nodes(&self) -> &[Rc<Machine>] {
        &self.machines[..self.setup.nodes]
    }

    pub(crate) fn any_node(&self) -> usize {
        self.rng.within(0..=self.setup.nodes as u64 - 1) as usize
    }

    pub(crate) fn is_cut(&self, (from, to): (usize, usize)) -> bool {
        from != to && (from.max(to) == self.setup.nodes || self.weather.cuts.borrow().contains(&(from, to)))
    }

    pub(crate) fn is_apart(&self, a: usize, b: usize) -> bool {
        self.is_cut((a, b)) || self.is_cut((b, a))
    }

    /// The server that listens at a peer's address, which has its process as the port.
    pub(crate) fn listening_at(&self, peer: Peer) -> Option<Rc<Shared>> {
        let process = self.processes.borrow().get(usize::from(peer.address?.port()))?.clone();
        process.machine.server().filter(|server| server.card.peer() == peer)
    }

    /// The same, if it would answer a machine now.
    pub(crate) fn reach(&self, machine: usize, peer: Peer) -> Option<Rc<Shared>> {
        let answers = |server: &Rc<Shared>| {
            !self.is_apart(machine, server.process.machine.index)
                && server.process.paused_until() <= self.now()
        };
        self.listening_at(peer).filter(answers)
    }

    /// Whether every node has a server, and the root has nothing left to mend.
    pub(crate) fn is_steady(&self) -> bool {
        let servers: Vec<_> = self.nodes().iter().filter_map(|node| node.server()).collect();
        let statuses: Vec<_> = servers.iter().map(|server| server.node.borrow_mut().status()).collect();
        statuses.len() == self.setup.nodes
            && servers.iter().all(|server| server.process.paused_until() <= self.now())
            && statuses.iter().all(|status| status.state == "up")
            && statuses.iter().any(|status| status.steady)
    }

    /// Called just before a node's server is killed or cut off. A steady cluster of three must carry its writers
    /// through that, unless it keeps only one copy.
    pub(crate) fn expect_outage(self: &Rc<Self>, time: Duration, graceful: bool) {
        let setup = &self.setup;
        let is_robust = setup.dedicated && (graceful || (setup.nodes >= 3 && setup.copies >= 2));
        let first = self.weather.outages.replace(self.weather.outages.get() + 1) == 0;
        let (harmless, world) = (is_robust && first && self.is_steady(), self.clone());
        let disturb = move |world: &World| {
            (!harmless).then(|| world.weather.disturb(world.now() + 4 * FAILURE_TIMEOUT))
        };
        disturb(self);
        self.brew(async move {
            let (end, mended) = (world.now() + time, Rc::new(Cell::new(false)));
            let (own, own_mended) = (world.clone(), mended.clone());
            world.spawn(None, async move {
                own.until(|| own.now() > end).await;
                if own.setup.dedicated {
                    own.mend().await;
                    own.sleep(FAILURE_TIMEOUT).await;
                }
                own_mended.set(true);
            });
            world.until(|| (disturb(&world), mended.get()).1).await;
            world.weather.outages.set(world.weather.outages.get() - 1);
        });
    }

    pub(crate) fn start_server(self: &Rc<Self>, node: usize, kind: Kind) -> Rc<Process> {
        let process = self.process_on(node, format!("server{node}"));
        let own = process.clone();
        self.launch(&process, async move {
            let (world, started) = (&own.world, own.serve(kind).await == Ok(true));
            world.until(|| !started || world.machines[node].seat.get() != Some(own.pid)).await;
        });
        process
    }

    /// Gives every node a server, and recovers if need be, as `millpond run` does between attempts.
    pub(crate) async fn mend(self: &Rc<Self>) {
        for node in self.nodes().iter().filter(|node| node.seat.get().is_none()) {
            self.start_server(node.index, Kind::Dedicated);
        }
        self.until(|| self.nodes().iter().all(|node| node.seat.get().is_none() || node.server().is_some()))
            .await;
        self.sleep(Duration::from_millis(20)).await;
        if self.setup.nodes > 1 {
            let process = self.process("recoverer");
            let own = process.clone();
            self.launch(&process, async move {
                let Ok(client) = Client::open(&own, None).await else { return };
                client.with(|session| session.demand_recovery());
                if client.attach(Role::Reader).await.is_ok() {
                    let _ = client.close().await;
                }
            });
            self.until(|| process.is_dead()).await;
        }
    }

    /// Cuts some routes for a while: those round one node, or between two, in one direction or both.
    pub(crate) async fn partition(self: &Rc<Self>, time: Duration) {
        let (one, other, whole) = (self.any_node(), self.any_node(), !self.rng.one_in(3));
        let (out, back) = self.rng.pick(&[(true, true), (true, true), (true, false), (false, true)]);
        let others = (0..self.setup.nodes).filter(|&node| node != one && (whole || node == other));
        let routes =
            others.flat_map(|node| [out.then_some((one, node)), back.then_some((node, one))]).flatten();
        let routes: Vec<_> = routes.collect();
        self.note("fault", format_args!("{routes:?} are cut for {time:?}"));
        if time > FAILURE_TIMEOUT / 4 && !routes.is_empty() {
            self.probe(Probe::Partitioned);
            // Ranks on the far side are lost to their group.
            self.weather.disturb(self.now() + time + 4 * FAILURE_TIMEOUT);
            self.expect_outage(time, false);
        }
        self.weather.cuts.borrow_mut().extend(&routes);
        self.sleep(time).await;
        self.weather.cuts.borrow_mut().retain(|route| !routes.contains(route));
    }

    /// Loses a node's log. Its ranks go too, or else they go on with the pages that they have mapped.
    pub(crate) fn wipe_node(self: &Rc<Self>, node: &Machine, with_ranks: bool) {
        self.probe(Probe::NodeWiped);
        self.note("fault", format_args!("node {} is lost", node.index));
        if self.setup.nodes == 1 || !self.setup.dedicated {
            self.weather.disturb(self.now() + 4 * FAILURE_TIMEOUT);
        }
        let (host, log) = (node.seat.get(), node.log());
        for process in self.living().iter().filter(|process| process.machine.index == node.index) {
            if with_ranks || host == Some(process.pid) {
                self.strike(process, crate::Blow::Kill);
            }
        }
        node.wipe();
        log.into_iter().for_each(|log| self.watch_loss_of(log.id));
    }
}
