//! A fabric that opens and reaches nobody. A process has one medium, so this is a program of its own.

mod support;

use std::{
    io,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    time::Duration,
};

use millpond_carrier::{Addressee, Delivery, Fabric, Inlets, Medium, MessageLog, Outlets};
use support::{Rng, folder, messages, send, until};

/// Whether it takes a message and then reports its failure, or never takes one.
static TAKES: AtomicBool = AtomicBool::new(false);
static TRIES: AtomicU32 = AtomicU32::new(0);

struct DeadEnd(Vec<usize>);

impl Medium for DeadEnd {
    fn provider(&self) -> &str {
        "a dead end"
    }

    fn name(&self) -> &[u8] {
        &[]
    }

    fn meet(&mut self, _: &[u8]) -> io::Result<Addressee> {
        Ok(Addressee(0))
    }

    fn is_worn_out(&self) -> bool {
        false
    }

    fn under_way(&self, is_counted: &dyn Fn(usize) -> bool) -> usize {
        self.0.iter().filter(|&&label| is_counted(label)).count()
    }

    fn send(&mut self, _: Addressee, label: usize, _: [&[u8]; 2]) -> bool {
        TRIES.fetch_add(1, Relaxed);
        self.0.extend(TAKES.load(Relaxed).then_some(label));
        TAKES.load(Relaxed)
    }

    fn receive(&mut self, take: &mut dyn FnMut(Delivery)) -> io::Result<()> {
        self.0.drain(..).for_each(|label| take(Delivery::Failure(label)));
        Ok(())
    }
}

#[test]
fn messages_that_the_fabric_refuses_or_fails_arrive_over_tcp() {
    Fabric::install(Box::new(DeadEnd(Vec::new())));
    // A sender would dial the port of a receiver that has gone.
    let mut kept = Vec::new();
    for takes in [false, true] {
        TAKES.store(takes, Relaxed);
        let folder =
            folder(|plan| (plan.sites, plan.failure_timeout) = (vec![0, 1, 1], Duration::from_millis(200)));
        let (mut inlets, address) = Inlets::bind(&folder.site.plan, 1).unwrap();
        let outlets =
            Outlets::start(folder.site.clone(), 0, move |_| Some(address), |error| panic!("{error}"))
                .unwrap();
        let sent = messages(&mut Rng(0), &[(1, 8)]);
        send(&mut MessageLog::open(&folder.site, 0).unwrap(), &sent);
        outlets.push(1).unwrap();
        until(|| {
            inlets.accept(|_| 0).unwrap();
            inlets.poll(0).unwrap() == Some(sent[0].envelope)
        });
        assert!(TRIES.swap(0, Relaxed) > 0, "the fabric was never tried");
        kept.push((inlets, folder));
    }
}
