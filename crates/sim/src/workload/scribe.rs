//! Programs that each write, change, append to, rename and remove a few files of their own, and are run again after
//! each failure.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
    time::Duration,
};

use millpond_model::{ClientId, ErrorKind, Result};
use millpond_protocol::{
    file::{Opening, Use},
    message::{Attempt, Request, Role},
};

use crate::{
    FAILURE_TIMEOUT, Probe, Process, World,
    check::{CHECKPOINT, Invariant, Tree, tree_in},
    client::Client,
};

pub(super) struct Scribe {
    world: Rc<World>,
    /// All its files' names begin with this.
    prefix: String,
    bytes_max: u64,
    /// Its files, and what they may be instead if a call's outcome is not known.
    possible: RefCell<Vec<Tree>>,
    /// The client that made that call, which may yet take effect.
    caller: Cell<Option<ClientId>>,
}

pub(crate) async fn drive_files(world: &Rc<World>) {
    world.start_up().await;
    let scribes = run_scribes(world).await;
    world.steady().await;
    world.stop(world.rng.one_in(2)).await;
    scribes.iter().for_each(|scribe| scribe.check_directory());
}

pub(super) async fn run_scribes(world: &Rc<World>) -> Vec<Rc<Scribe>> {
    world.versions.borrow_mut().whole = Some([Vec::new()].into());
    let draw = |position| Scribe {
        world: world.clone(),
        prefix: format!("f{position}"),
        bytes_max: (world.setup.capacity / world.rng.pick(&[2, 16, 64])).min(64 << 10),
        possible: RefCell::new(vec![Tree::new()]),
        caller: Cell::new(None),
    };
    let scribes: Vec<_> = (0..world.rng.within(1..=world.at_most(1, 3))).map(draw).map(Rc::new).collect();
    let team = super::Team::default();
    for scribe in &scribes {
        let scribe = scribe.clone();
        team.spawn(world, async move {
            let world = &scribe.world;
            while world.now() < Duration::from_secs(4) {
                scribe.run(world.rng.within(2..=world.at_most(6, 12))).await;
                world.rest(FAILURE_TIMEOUT).await;
            }
            world.until(|| world.weather.has_cleared(world.now())).await;
            while !scribe.run(2).await {}
        });
    }
    world.until(|| !team.is_working()).await;
    scribes
}

impl Scribe {
    /// The servers have stopped.
    pub(super) fn check_directory(&self) {
        let world = &self.world;
        let tree = tree_in(&world.disk.borrow().duplicate().lose_power(|| false), world.root(), &self.prefix);
        world.check(world.check_tree("the stopped store", &tree, &self.possible.borrow()));
    }

    /// True if it ended well.
    async fn run(self: &Rc<Self>, calls: u64) -> bool {
        let world = &self.world;
        let is_vacant = world.nodes().iter().any(|node| node.seat.get().is_none());
        if world.setup.dedicated && world.weather.outages.get() == 0 && is_vacant {
            world.mend().await;
        }
        let (process, succeeded) =
            (world.process(format!("{}.{:02x}", self.prefix, world.id() & 0xff)), Rc::new(Cell::new(false)));
        let (scribe, own, own_success) = (self.clone(), process.clone(), succeeded.clone());
        process.vital.set(true);
        world.launch(&process, async move {
            let (world, began_at) = (&scribe.world, scribe.world.now());
            let worked = scribe.work(&own, calls).await;
            if let Err(error) = &worked {
                // The last embedded server may stop under a writer that is not on its node.
                let is_guest = world.setup.over_tcp && !world.setup.dedicated;
                let is_loss = error.kind() == ErrorKind::Corrupt && world.history().may_have_losses();
                let is_calm = !is_guest
                    && !is_loss
                    && world.weather.is_calm_since(began_at)
                    && !world.may_have_lost_files();
                // A server that stood still as it started finds itself fenced.
                let is_odd = matches!(error.kind(), ErrorKind::Conflict | ErrorKind::NotFound)
                    && !error.message().contains("another has taken over")
                    && !world.may_have_lost_files();
                let invariant = if error.kind() == ErrorKind::Timeout {
                    Invariant::NoHang
                } else {
                    Invariant::NoNeedlessFailure
                };
                world
                    .check(invariant.demands(!is_calm && !is_odd && invariant != Invariant::NoHang, || {
                        error.to_string()
                    }));
            }
            own_success.set(worked.is_ok());
        });
        world.until(|| process.is_dead()).await;
        succeeded.get()
    }

    async fn work(&self, process: &Rc<Process>, calls: u64) -> Result<()> {
        let (world, client) = (&self.world, Client::open(process, None).await?);
        client.attach(Role::Writer).await?;
        let knows = |caller| {
            let servers = world.nodes().iter().filter_map(|node| node.server());
            let mut roots = servers.filter(|server| server.node.borrow_mut().status().root).peekable();
            roots.peek().is_none()
                || roots
                    .any(|root| root.log.shadow.borrow().catalog().is_some_and(|own| own.has_client(caller)))
        };
        let deadline = world.now() + 8 * FAILURE_TIMEOUT;
        while self.caller.get().is_some_and(knows) && world.now() < deadline {
            world.sleep(FAILURE_TIMEOUT / 8).await;
        }
        client.call(Request::Attempt(Attempt::Last, None)).await?;
        self.audit(&client).await?;
        for _ in 0..calls {
            world.dawdle(super::THINK_TIME_MAX).await;
            self.call(&client).await?;
        }
        client.close().await
    }

    async fn audit(&self, client: &Client) -> Result<()> {
        let mut tree = Tree::new();
        for name in client.list_files(&self.prefix).await? {
            let handle = client.open_file(&name, Opening::default()).await?;
            tree.insert(name, client.read_file(&handle).await?);
            client.close_file(handle, true).await?;
        }
        self.world.check(self.world.check_tree("a reader", &tree, &self.possible.borrow()));
        self.possible.replace(vec![tree]);
        self.caller.set(None);
        Ok(())
    }

    fn tree(&self) -> Tree {
        self.possible.borrow()[0].clone()
    }

    /// `call` makes this change, or fails and may yet have made it.
    async fn change(
        &self,
        client: &Client,
        change: impl FnOnce(&mut Tree),
        call: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let mut tree = self.tree();
        change(&mut tree);
        self.world.versions.borrow_mut().whole.iter_mut().for_each(|all| all.extend(tree.values().cloned()));
        self.possible.borrow_mut().push(tree.clone());
        self.caller.set(Some(client.id));
        call.await?;
        self.possible.replace(vec![tree]);
        self.caller.set(None);
        Ok(())
    }

    async fn call(&self, client: &Client) -> Result<()> {
        let (world, rng, tree) = (&self.world, &self.world.rng, self.tree());
        let name = || format!("{}{}", self.prefix, rng.pick(&["a", "b", "c"]));
        let (one, other) = (name(), name());
        match rng.within(0..=11) {
            0 | 1 if tree.contains_key(&one) => self.rename(client, &one, &other).await,
            2 if tree.contains_key(&one) => self.remove(client, &one).await,
            3 => self.audit(client).await,
            4 | 5 => self.append(client, &one).await,
            6 => {
                client.drain().await?;
                let durable = tree_in(
                    &world.disk.borrow().duplicate().lose_power(|| false),
                    world.root(),
                    &self.prefix,
                );
                world.check(world.check_tree("the directory after a drain", &durable, &[tree]));
                Ok(())
            }
            7 | 8 => {
                let new = format!("{}{CHECKPOINT}{:x}", self.prefix, world.id());
                self.write(client, &one, true).await?;
                self.rename(client, &one, &new).await?;
                for old in tree.keys().filter(|name| name.contains(CHECKPOINT)) {
                    self.remove(client, old).await?;
                }
                Ok(())
            }
            _ => self.write(client, &one, rng.one_in(2)).await,
        }
    }

    async fn rename(&self, client: &Client, from: &str, to: &str) -> Result<()> {
        let rename = |tree: &mut Tree| drop(tree.remove(from).map(|bytes| tree.insert(to.to_owned(), bytes)));
        self.change(client, rename, client.rename_file(from, to)).await
    }

    async fn remove(&self, client: &Client, name: &str) -> Result<()> {
        self.change(client, |tree| drop(tree.remove(name)), client.remove_file(name)).await
    }

    fn noise(&self) -> Vec<u8> {
        let (len, seed) = (self.world.rng.within(8..=self.bytes_max.max(32) / 4), self.world.rng.bits());
        seed.to_le_bytes().into_iter().cycle().take(len as usize).collect()
    }

    fn opening(&self) -> Opening {
        Opening { purpose: Use::Write, create: Some(0), lazy: self.world.rng.one_in(3), ..Opening::default() }
    }

    /// In several patches, of which the last must not show without the first.
    async fn write(&self, client: &Client, name: &str, truncate: bool) -> Result<()> {
        let (world, mut handle) =
            (&self.world, client.open_file(name, Opening { truncate, ..self.opening() }).await?);
        let mut bytes = client.read_file(&handle).await?;
        for _ in 0..world.rng.within(1..=3) {
            let noise = [self.noise(), self.noise()];
            let ranges =
                noise.each_ref().map(|own| (world.rng.within(0..=self.bytes_max / 2) as usize, &own[..]));
            for (at, own) in ranges {
                bytes.resize(bytes.len().max(at + own.len()), 0);
                bytes[at..at + own.len()].copy_from_slice(own);
            }
            client.write_file(&mut handle, &ranges).await?;
            world.dawdle(super::THINK_TIME_MAX).await;
        }
        if !truncate && world.rng.one_in(6) {
            world.probe(Probe::FileAbandoned);
            return client.close_file(handle, false).await;
        }
        self.change(client, |tree| drop(tree.insert(name.to_owned(), bytes)), client.close_file(handle, true))
            .await
    }

    async fn append(&self, client: &Client, name: &str) -> Result<()> {
        let mut handle = None;
        let open = async {
            client
                .open_file(name, Opening { append: true, ..self.opening() })
                .await
                .map(|own| handle = Some(own))
        };
        self.change(client, |tree| _ = tree.entry(name.to_owned()).or_default(), open).await?;
        let mut handle = handle.expect("it has been opened");
        let mut bytes = client.read_file(&handle).await?;
        for _ in 0..self.world.rng.within(1..=3) {
            let noise = self.noise();
            bytes.extend(&noise);
            let (ranges, grown) =
                ([(0, &noise[..])], |tree: &mut Tree| drop(tree.insert(name.to_owned(), bytes.clone())));
            self.change(client, grown, client.write_file(&mut handle, &ranges)).await?;
            self.world.dawdle(2 * super::THINK_TIME_MAX).await;
        }
        client.close_file(handle, true).await
    }
}
