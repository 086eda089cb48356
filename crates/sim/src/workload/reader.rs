//! A process that opens steps, holds them for a while and reads them slowly.

use std::{rc::Rc, time::Duration};

use super::{Stream, Team};
use crate::{
    Process, World,
    check::Invariant,
    client::{Client, Step},
};

const HOLD_TIME_MAX: Duration = Duration::from_millis(600);

/// It ends with the `jobs`.
pub(super) fn launch(world: &Rc<World>, position: u32, streams: Vec<Stream>, jobs: Rc<Team>) -> Rc<Process> {
    let process = world.process(format!("reader{position}"));
    let own = process.clone();
    world.launch(&process, async move {
        let (world, rng) = (&own.world, &own.world.rng);
        let Ok(client) = Client::open(&own, None).await else { return };
        // As from another node.
        let remote = rng.one_in(4);
        let mut held = Vec::new();
        while jobs.is_working() {
            world.sleep(HOLD_TIME_MAX / 8 + rng.delay(HOLD_TIME_MAX)).await;
            let (name, number) = (rng.pick(&streams).name, rng.one_in(3).then(|| rng.within(0..=8)));
            let opened = if remote {
                client.stored_step(&name, number).await
            } else {
                client.step(&name, number).await
            };
            match opened {
                Ok(step) => held.extend(step),
                Err(error) => world.check(
                    Invariant::NoHang
                        .demands(error.kind() != millpond_model::ErrorKind::Timeout, || error.to_string()),
                ),
            }
            if !held.is_empty() && (held.len() > 2 || rng.one_in(2)) {
                let step = held.remove(rng.within(0..=held.len() as u64 - 1) as usize);
                let _ = step.read(HOLD_TIME_MAX).await;
                step.close();
            }
        }
        held.into_iter().for_each(Step::close);
        leave(&client).await;
    });
    process
}

/// Closes a client that has closed all its steps and followers.
pub(super) async fn leave(client: &Client) {
    let stale = client.stale_claims().await;
    let name = &client.process.name;
    client.world().check(
        Invariant::NoLeak.demands(stale == 0, || format!("{stale} of {name}'s holds or followers stay")),
    );
    let _ = client.close().await;
}
