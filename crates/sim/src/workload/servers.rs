//! What comes before and after every workload: starting the servers, letting them settle, and a clean stop.

use std::{path::PathBuf, rc::Rc, time::Duration};

use millpond_protocol::message::{Request, Role};

use crate::{
    World,
    check::{Invariant, nothing_left},
    client::Client,
    world::TIMEOUT,
};

/// A run whose ranks died may have taken most embedded servers with it, which then fails the next.
async fn excuse_lost_majorities(world: Rc<World>) {
    if world.setup.nodes == 1 || world.setup.dedicated {
        return;
    }
    loop {
        let has_no_root = |server: Rc<crate::server::Shared>| {
            !server.node.borrow().has_root()
                || server.node.borrow_mut().status().root && !server.node.borrow_mut().status().steady
        };
        if !world.weather.is_calm_since(Duration::ZERO)
            && world.nodes().iter().any(|node| node.log().is_some() && node.seat.get().is_none())
            && world.nodes().iter().filter_map(|node| node.server()).any(has_no_root)
        {
            world.weather.disturb(world.now() + crate::FAILURE_TIMEOUT);
        }
        world.sleep(Duration::from_millis(100)).await;
    }
}

impl World {
    pub(super) async fn start_up(self: &Rc<Self>) {
        if self.setup.dedicated && (self.setup.nodes > 1 || self.rng.one_in(3)) {
            self.mend().await;
        }
        self.spawn(None, excuse_lost_majorities(self.clone()));
    }

    /// Gives every log a server, once all programs have ended.
    pub(super) async fn steady(self: &Rc<Self>) {
        self.until(|| {
            self.weather.outages.get() == 0
                && self.living().iter().all(|process| process.name.starts_with("server"))
        })
        .await;
        self.weather.transient.set(true);
        let deadline = self.now() + TIMEOUT;
        while !self.is_steady() && self.now() < deadline {
            self.mend().await;
        }
        self.check(
            Invariant::NoHang.demands(self.now() < deadline, || "the cluster never becomes steady".into()),
        );
    }

    /// The same for all stores, which then settle what they have in doubt.
    pub(super) async fn settle_all(&self) {
        for world in self.all() {
            world.steady().await;
        }
        self.await_joints().await;
    }

    pub(super) async fn await_joints(&self) {
        let (all, deadline) = (self.all(), self.now() + TIMEOUT);
        let in_doubt = || {
            let servers = all.iter().flat_map(|world| world.nodes()).filter_map(|node| node.server());
            servers.flat_map(|server| server.node.borrow_mut().status().in_doubt).next()
        };
        self.until(|| in_doubt().is_none() || self.now() > deadline).await;
        self.check(in_doubt().map_or(Ok(()), |doubt| Invariant::NoHang.broken(doubt)));
    }

    /// Stops all servers, and checks that nothing is left.
    pub(super) async fn stop(self: &Rc<Self>, drains_first: bool) {
        let (admin, deadline) = (self.process("admin"), self.now() + TIMEOUT);
        let stopped = async {
            let client = Client::open(&admin, None).await?;
            client.attach(Role::Reader).await?;
            if drains_first {
                client.call(Request::Drain { step: None }).await?;
            }
            if drains_first && !self.weather.latecomers.get() && self.weather.is_calm_since(Duration::ZERO) {
                self.sleep(Duration::from_millis(400)).await;
                self.check_tidy();
            }
            // Its home may stop before it can answer.
            let _ = client.call(Request::Stop).await;
            client.close().await
        };
        if let Err(error) = stopped.await {
            let checked = self.history().failed(&error, true, true);
            self.check(checked);
        }
        self.until(|| {
            self.nodes().iter().all(|node| node.seat.get().is_none()) || self.now() > deadline + TIMEOUT
        })
        .await;
        admin.kill();
        self.reread_directory();
        self.check(nothing_left(&self.leftovers()));
        self.check(Invariant::NoLeak.demands(self.nodes().iter().all(|node| node.log().is_none()), || {
            "a clean stop left a log".into()
        }));
    }

    /// What is in the directory that should not be.
    fn leftovers(&self) -> Vec<PathBuf> {
        let (root, watcher) = (self.root(), self.watcher.borrow());
        let newest = watcher.newest_epoch();
        // The server that stops cannot tell whether the claimant of a later epoch still lives.
        let is_later = |name: &str| name.split_once('-').and_then(|(epoch, _)| epoch.parse().ok()) > newest;
        let is_left = |path: &PathBuf| {
            let parts: Vec<_> =
                path.strip_prefix(root).into_iter().flatten().filter_map(|part| part.to_str()).collect();
            match parts[..] {
                [".millpond", "staging", name] if is_later(name) => false,
                [".millpond", "staging" | "servers" | "prepared" | "joint", _] => true,
                [".millpond", ..] | [_, "zarr.json"] => false,
                [stream, number] => !watcher
                    .stored
                    .iter()
                    .any(|step| step.stream == stream && step.number.to_string() == number),
                _ => false,
            }
        };
        let mut left: Vec<_> = self.disk.borrow().dump().into_keys().filter(is_left).collect();
        left.extend(
            watcher.contents().and_then(|contents| Some(contents.mark.as_ref()?.card.folder.clone())),
        );
        left
    }
}
