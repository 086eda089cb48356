//! What goes wrong. No fault knows of any workload: it picks among the processes and steps that are there.

use std::{cell::Cell, rc::Rc, time::Duration};

use millpond_model::{Extent, StepKey};
use millpond_protocol::message::{Request, Role};

use crate::{
    Blow, FAILURE_TIMEOUT, Point, Probe, Process, World, client::Client, pool::in_memory, wire::End,
    workload::Job,
};

/// How long after a fault its effects may still fail a call: a drain is tried again within this.
const AFTERMATH: Duration = Duration::from_millis(3500);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Kill,
    KillServer,
    Trap,
    ShortPause,
    LongPause,
    FullDirectory,
    FullMemory,
    Blackout,
    Rival,
    Damage,
    Removal,
    FullSpill,
    Wipe,
    Partition,
    Delay,
    Leave,
    Replacement,
    TableTrap,
    ShelfDamage,
}

/// Draws a few kinds of fault for this seed, and lets them loose for its first seconds.
pub(crate) fn unleash(world: &Rc<World>) {
    use Fault::*;
    let all = [
        Kill,
        KillServer,
        Trap,
        Trap,
        Trap,
        ShortPause,
        LongPause,
        FullDirectory,
        FullMemory,
        Blackout,
        Rival,
        Damage,
        Removal,
        FullSpill,
        Wipe,
    ];
    let of_nodes =
        [KillServer, Wipe, Wipe, Partition, Partition, Partition, Delay, Leave, Replacement, LongPause];
    let all = [&all[..], &of_nodes[..if world.setup.nodes > 1 { of_nodes.len() } else { 0 }]].concat();
    for world in world.all().into_iter().filter(|_| world.store > 0 && world.rng.one_in(2)) {
        world.clone().brew(async move {
            for _ in 0..3 {
                world.lay_trap(Point::Consulting, 12).await;
            }
        });
    }
    for _ in 0..world.rng.pick(&[0, 1, 1, 2, 2, 3, 4]) {
        let (fault, world) = (world.rng.pick(&all), world.clone());
        world.clone().brew(async move {
            let gap_max = world.rng.pick(&[300, 1000, 2000]);
            for _ in 0..world.rng.within(1..=4).min(4000 / gap_max) {
                if !matches!(fault, Trap | FullMemory) {
                    world.sleep(Duration::from_millis(world.rng.within(0..=gap_max))).await;
                }
                world.inflict(fault).await;
            }
        });
    }
}

/// Many more kills, and the loss of whole nodes, for processes that are started again.
pub(crate) fn unleash_on_ranks(world: &Rc<World>) {
    let own = world.clone();
    world.brew(async move {
        for _ in 0..own.rng.within(2..=16) {
            own.sleep(Duration::from_millis(own.rng.within(0..=500))).await;
            let programs: Vec<_> =
                own.living().into_iter().filter(|own| !own.name.starts_with("server")).collect();
            if programs.is_empty() {
                continue;
            }
            let victim = own.rng.pick(&programs);
            if own.setup.nodes >= 3 && own.weather.outages.get() == 0 && own.rng.one_in(4) {
                own.wipe_node(&victim.machine, true);
            } else {
                own.strike(&victim, Blow::Kill);
            }
        }
    });
}

/// The usual faults, and then those that try tables hardest.
pub(crate) fn unleash_on_tables(world: &Rc<World>) {
    use Fault::*;
    let all = [KillServer, Wipe, LongPause, Partition, Partition, Leave, FullSpill, Damage];
    let (rng, all) = (&world.rng, [&all[..], &[TableTrap, TableTrap, TableTrap, ShelfDamage]].concat());
    unleash(world);
    world.weather.resets.set(rng.pick(&[None, Some(30), Some(300)]));
    if crate::has_local_readers(world.seed) {
        let own = world.clone();
        world.brew(async move {
            own.sleep(Duration::from_millis(own.rng.within(300..=1200))).await;
            own.partition(3 * FAILURE_TIMEOUT).await;
        });
    }
    for _ in 0..rng.pick(&[0, 2, 4, 6]) {
        let (fault, own) = (rng.pick(&all), world.clone());
        world.brew(async move {
            own.sleep(Duration::from_millis(own.rng.within(0..=3500))).await;
            own.inflict(fault).await;
        });
    }
}

impl World {
    /// True if the connection breaks, with what is on its way.
    pub(crate) fn may_reset(&self, end: &End) -> bool {
        let breaks = self.weather.resets.get().is_some_and(|odds| self.rng.one_in(odds));
        if breaks {
            self.probe(Probe::ConnectionReset);
            end.sever(self);
        }
        breaks
    }

    fn damage_a_shelf(&self) {
        let Some(log) = self.machines[self.any_node()].log() else { return };
        let shelves: Vec<_> = log.shelves.borrow().clone().into_iter().collect();
        if !shelves.is_empty() {
            let (table, shelf) = self.rng.pick(&shelves);
            shelf.damaged.set(true);
            self.strike_tables(log.id, Some((self.store, table)));
            self.note("fault", format_args!("{table:?} is damaged in {:?}", log.id));
        }
    }

    pub(crate) fn brew(self: &Rc<Self>, fault: impl Future<Output = ()> + 'static) {
        let world = self.clone();
        world.weather.brewing.set(world.weather.brewing.get() + 1);
        self.spawn(None, async move {
            fault.await;
            world.weather.brewing.set(world.weather.brewing.get() - 1);
        });
    }

    /// The process of some node's server, often the root's.
    pub fn host(&self) -> Option<Rc<Process>> {
        let root = self
            .nodes()
            .iter()
            .filter_map(|node| node.server())
            .find(|server| server.node.borrow_mut().status().root);
        let any =
            || Some(self.processes.borrow()[self.machines[self.any_node()].seat.get()? as usize].clone());
        root.filter(|_| self.rng.one_in(3)).map(|root| root.process.clone()).or_else(any)
    }

    fn victim(&self) -> Option<Rc<Process>> {
        let living = self.living();
        self.host()
            .filter(|_| self.rng.one_in(3))
            .or_else(|| (!living.is_empty()).then(|| self.rng.pick(&living)))
    }

    async fn inflict(self: &Rc<Self>, fault: Fault) {
        let (rng, weather) = (&self.rng, &self.weather);
        let long = FAILURE_TIMEOUT + Duration::from_millis(rng.within(0..=2000));
        let strike =
            |victim: Option<Rc<Process>>, blow| victim.iter().for_each(|victim| self.strike(victim, blow));
        self.note("fault", format_args!("{fault:?}"));
        match fault {
            Fault::Kill => strike(self.victim(), Blow::Kill),
            Fault::KillServer => strike(self.host(), Blow::Kill),
            Fault::ShortPause => strike(self.victim(), Blow::Pause(rng.delay(FAILURE_TIMEOUT / 16))),
            Fault::LongPause => strike(self.victim(), Blow::Pause(long)),
            Fault::Blackout => strike(self.victim(), Blow::Blackout),
            Fault::Rival => strike(self.host(), Blow::Usurp),
            Fault::Trap => {
                let points = [
                    (Point::Starting, 40),
                    (Point::Draining, 150),
                    (Point::Stopping, 15),
                    (Point::Unlogged, 30),
                    (Point::Unsent, 30),
                ];
                let (point, passes) = rng.pick(&points);
                self.lay_trap(point, passes).await;
            }
            Fault::TableTrap => {
                let (point, passes) =
                    rng.pick(&[(Point::Sharing, 10), (Point::Sharing, 10), (Point::Draining, 40)]);
                self.lay_trap(point, passes).await;
            }
            Fault::ShelfDamage => self.damage_a_shelf(),
            Fault::FullDirectory => self.during(&weather.directory_full, rng.pick(&[1, 1, 8, 30])).await,
            Fault::FullMemory => self.during(&weather.memory_room, self.setup.capacity / 2).await,
            Fault::Damage => {
                let (end, undrained) = (self.now() + 2 * FAILURE_TIMEOUT, || {
                    &self.history().listed - &self.watcher.borrow().stored
                });
                while undrained().is_empty() && self.now() < end {
                    self.sleep(Duration::from_millis(10)).await;
                }
                let listed = self.history().listed.clone();
                undrained()
                    .iter()
                    .chain(listed.iter().rev())
                    .filter(|_| !rng.one_in(4))
                    .any(|step| self.damage(step));
            }
            Fault::FullSpill => self.during(&weather.spill_full, 1).await,
            Fault::Wipe => strike(self.host(), Blow::Wipe),
            Fault::Partition => self.partition(long * rng.within(1..=4) as u32 / 4).await,
            Fault::Delay => {
                for _ in 0..8 {
                    self.partition(rng.delay(FAILURE_TIMEOUT / 16)).await;
                    self.sleep(FAILURE_TIMEOUT / 8).await;
                }
            }
            Fault::Leave => {
                if let Some(server) =
                    self.machines[self.any_node()].server().filter(|server| !server.card.embedded)
                {
                    self.expect_outage(long, true);
                    server.node.borrow_mut().handle_leave();
                }
            }
            Fault::Replacement => self.replace_a_server().await,
            Fault::Removal => self.remove_a_step().await,
        }
    }

    /// Strikes the process that passes `point` after up to `passes` others have.
    async fn lay_trap(&self, point: Point, passes: u64) {
        use Blow::*;
        let long = FAILURE_TIMEOUT + Duration::from_millis(self.rng.within(0..=2000));
        let blow = self.rng.pick(&[Kill, Kill, Kill, Kill, Pause(long), Usurp, Wipe, Blackout]);
        let (trap, end) = (&self.weather.trap, self.now() + Duration::from_millis(1500));
        trap.set(Some((point, self.rng.within(0..=passes), blow)));
        self.until(|| trap.get().is_none() || self.now() > end).await;
        trap.set(None);
    }

    async fn during(&self, condition: &Cell<Option<u64>>, severity: u64) {
        let time = Duration::from_millis(self.rng.within(10..=1000));
        self.weather.disturb(self.now() + time + AFTERMATH);
        condition.set(Some(severity));
        self.sleep(time).await;
        condition.set(None);
        self.note("fault", format_args!("there is room again"));
    }

    pub fn strike(self: &Rc<Self>, process: &Rc<Process>, blow: Blow) {
        if let Some(twin) = process.twin().filter(|_| matches!(blow, Blow::Kill | Blow::Pause(_))) {
            twin.world.note_outage(&twin, blow);
            if let Blow::Pause(time) = blow {
                twin.pause(time);
            }
        }
        self.note_outage(process, blow);
        self.deal(process, blow);
    }

    fn note_outage(self: &Rc<Self>, process: &Process, blow: Blow) {
        let is_member = self.setup.nodes > 1
            && process.machine.index < self.setup.nodes
            && process.machine.seat.get() == Some(process.pid);
        match blow {
            Blow::Kill if is_member => self.expect_outage(self.rng.delay(4 * FAILURE_TIMEOUT), false),
            Blow::Pause(time) if is_member && time > FAILURE_TIMEOUT / 8 => self.expect_outage(time, false),
            _ => {}
        }
    }

    fn deal(self: &Rc<Self>, process: &Rc<Process>, blow: Blow) {
        match blow {
            Blow::Wipe => self.wipe_node(&process.machine, !self.setup.dedicated || self.rng.one_in(3)),
            Blow::Kill => {
                // The death of a server or a reader must cost a run nothing.
                if process.vital.get() {
                    self.weather.disturb(self.now() + FAILURE_TIMEOUT);
                }
                process.kill();
            }
            Blow::Pause(time) => {
                if time > FAILURE_TIMEOUT / 8 {
                    self.weather.disturb(self.now() + time + FAILURE_TIMEOUT);
                }
                process.pause(time);
            }
            Blow::Usurp if self.living().iter().any(|other| other.machine.index == self.setup.nodes) => {}
            Blow::Usurp => {
                self.strike(
                    process,
                    Blow::Pause(
                        FAILURE_TIMEOUT * self.rng.within(2..=5) as u32 + self.rng.delay(FAILURE_TIMEOUT),
                    ),
                );
                let (world, done) = (self.clone(), Rc::new(Cell::new(false)));
                let (streams, own_done) =
                    (self.weather.streams.borrow().iter().take(2).cloned().collect::<Vec<_>>(), done.clone());
                if streams.is_empty() {
                    return;
                }
                self.brew(async move {
                    Job::intrude(&world, streams).await;
                    own_done.set(true);
                });
                let world = self.clone();
                self.brew(async move {
                    let disturb = || world.weather.disturb(world.now() + 6 * FAILURE_TIMEOUT);
                    world.until(|| (disturb(), done.get()).1).await;
                });
            }
            Blow::Blackout => self.black_out(),
        }
    }

    /// Loses every node, and whatever the directory had not synced.
    pub fn black_out(self: &Rc<Self>) {
        self.probe(Probe::Blackout);
        self.note("fault", format_args!("the power fails"));
        self.weather.disturb(self.now() + 6 * FAILURE_TIMEOUT);
        let mut lost = Vec::new();
        for world in self.all() {
            world.expect_outage(FAILURE_TIMEOUT, false);
            world.watch_directory();
            world.living().iter().for_each(|process| process.kill());
            lost.push(
                world.machines.iter().filter_map(|machine| Some(machine.log()?.id)).collect::<Vec<_>>(),
            );
            world.machines.iter().for_each(|machine| machine.wipe());
        }
        let odds = self.rng.pick(&[1, 2, u64::MAX]);
        self.disk.replace_with(|disk| disk.lose_power(|| self.rng.one_in(odds)));
        for (world, buffers) in self.all().iter().zip(lost) {
            world.reread_directory();
            buffers.into_iter().for_each(|buffer| world.watch_loss_of(buffer));
        }
    }

    /// Flips a bit of a step in some node's memory. False if none of it is there.
    pub fn damage(&self, step: &StepKey) -> bool {
        let Some(log) = self.machines[self.any_node()].log() else { return false };
        let manifest = self.history().commits[&step.serial].manifest.clone();
        let records: Vec<_> =
            manifest.records.iter().filter_map(|id| log.shadow.borrow().holdings().record(id)).collect();
        let extents = in_memory(&records);
        if !extents.is_empty() {
            let Extent { offset, len } = self.rng.pick(&extents);
            log.pool.borrow_mut().at(Extent { offset: offset + self.rng.within(0..=len - 1), len: 1 })[0] ^=
                4;
            // A server that is leaving may have had the copies that stay read through already.
            let leaving =
                self.machines.iter().filter_map(|own| own.log()).filter(|own| own.was_leaving.get());
            for struck in leaving.map(|own| own.id).chain([log.id]) {
                self.history().commits.get_mut(&step.serial).expect("it was committed").strike(struck);
            }
            self.note("fault", format_args!("{step} is damaged in {:?}", log.id));
        }
        !extents.is_empty()
    }

    /// `millpond rm`, by an operator who does not look at what is running.
    async fn remove_a_step(self: &Rc<Self>) {
        let listed: Vec<_> = self.history().listed.iter().cloned().collect();
        if listed.is_empty() {
            return;
        }
        let (StepKey { stream, number, .. }, process) = (self.rng.pick(&listed), self.process("operator"));
        let (own, number) = (process.clone(), (!self.rng.one_in(4)).then_some(number));
        self.launch(&process, async move {
            let Ok(client) = Client::open(&own, None).await else { return };
            if client.attach(Role::Keeper).await.is_ok() {
                let _ = client.call(Request::Remove { stream, number }).await;
                let _ = client.close().await;
            }
        });
        self.until(|| {
            self.weather.disturb(self.now() + Duration::from_millis(100));
            process.is_dead()
        })
        .await;
    }
}
