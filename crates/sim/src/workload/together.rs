//! All workloads at once, on the same servers.

use std::{cell::Cell, rc::Rc, time::Duration};

use super::{
    Team, draw_jobs,
    office::Office,
    pipeline::run_pipeline,
    restarted::{draw_streams, run_restarted},
    run_jobs,
    scribe::run_scribes,
};
use crate::{World, faults};

pub(crate) async fn drive_together(world: &Rc<World>) {
    let office = Rc::new(Office::draw(world));
    for own in world.all() {
        faults::unleash_on_tables(&own);
        own.start_up().await;
    }
    let (team, scribes) = (Team::default(), Rc::new(Cell::new(Vec::new())));
    let (own_office, own_scribes) = (office.clone(), scribes.clone());
    let results = world.all().pop().expect("there is a store");
    begin(world, &team, async move |world| run_jobs(world, draw_jobs(world, &["b"])).await);
    begin(world, &team, async move |world| run_pipeline(world, results).await);
    begin(world, &team, async move |_| own_office.work(Duration::from_secs(3)).await);
    begin(world, &team, async move |world| own_scribes.set(run_scribes(world).await));
    // Only dedicated servers start ranks again.
    if world.setup.dedicated {
        if world.rng.one_in(2) {
            faults::unleash_on_ranks(world);
        }
        begin(world, &team, async move |world| run_restarted(world, draw_streams(world)).await);
    }
    world.until(|| !team.is_working()).await;
    office.close().await;
    world.check(world.check_joint_bonds().and_then(|()| world.check_workflow()));
    scribes.take().iter().for_each(|scribe| scribe.check_directory());
}

fn begin(world: &Rc<World>, team: &Team, workload: impl AsyncFnOnce(&Rc<World>) + 'static) {
    let own = world.clone();
    team.spawn(world, async move { workload(&own).await });
}
