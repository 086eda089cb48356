//! One generation of a site, and its supervisors' work: cuts and output.

use std::{cell::Cell, collections::BTreeMap, rc::Rc, sync::atomic::AtomicU64};

use millpond_replay::Progress;

use super::{
    Probe, Sabotage,
    job::Job,
    logs::{Logs, Output, Stored},
    world::{World, pause, until},
};

/// Long enough for a message to pass between two ranks while a cut is between them.
const DAWDLE_TURNS: u64 = 200;

#[derive(Default)]
pub struct Site {
    pub logs: BTreeMap<u32, Rc<Logs>>,
    pub cuts: AtomicU64,
    /// How often a cut has been asked for, and how many of those times have been served.
    asked: Cell<u64>,
    served: Cell<u64>,
}

impl Site {
    pub fn restore(job: &Job, number: usize, store: &[Stored]) -> Self {
        let mut site = Self::default();
        for rank in job.ranks_of(number) {
            let (logs, mark) = (Logs::restore(&store[rank as usize]), store[rank as usize].mark());
            logs.progress.publish(&site.cuts, mark);
            logs.progress.set_stable(mark);
            site.logs.insert(rank, Rc::new(logs));
        }
        site
    }

    /// Before anything leaves the site.
    pub async fn stabilize(&self, world: &World) {
        if world.job.site_count() == 1 || world.sabotage == Some(Sabotage::Stabilization) {
            return;
        }
        for logs in self.logs.values() {
            pause().await;
            if !logs.progress.is_stable() {
                let turn = self.asked.get() + 1;
                self.asked.set(turn);
                return until(|| self.served.get() >= turn).await;
            }
        }
    }

    pub async fn take_cuts(self: Rc<Self>, world: &World) {
        loop {
            until(|| self.asked.get() > self.served.get()).await;
            let (turn, cut, mut ends) = (self.asked.get(), Progress::cut(&self.cuts), Vec::new());
            for logs in self.logs.values() {
                for _ in 0..=if world.rng.one_in(8) { DAWDLE_TURNS } else { 0 } {
                    pause().await;
                }
                let (at, latest) = (logs.progress.at(cut), logs.progress.latest());
                if at != latest {
                    world.reach(Probe::CutBehindARank);
                }
                ends.push(if world.sabotage == Some(Sabotage::Stamps) { latest } else { at });
            }
            pause().await;
            for ((&rank, logs), end) in self.logs.iter().zip(&ends) {
                let stored = &mut world.store.borrow_mut()[rank as usize];
                stored.events.extend(&logs.events.borrow()[stored.events.len()..end.bytes as usize]);
                stored.horizon = end.horizon;
                world.trace(format_args!("rank {rank} is cut at {end:?}"));
            }
            world.require(world.checker.borrow_mut().handle_cut(&world.store.borrow()));
            for (logs, end) in self.logs.values().zip(ends) {
                pause().await;
                logs.progress.set_stable(end);
            }
            self.served.set(turn);
        }
    }

    pub async fn relay(self: Rc<Self>, world: &World, rank: u32) {
        let logs = &self.logs[&rank];
        loop {
            until(|| !logs.pipe.borrow().is_empty()).await;
            let output = logs.pipe.borrow()[0].clone();
            match output {
                Output::GoTo(position) => logs.transcript.borrow_mut().go_to(position),
                Output::Text(text, past) => {
                    let mut shown = logs.transcript.borrow_mut().take(&text, false);
                    if logs.transcript.borrow().holds_text() && world.rng.one_in(4) {
                        shown.extend(logs.transcript.borrow_mut().take(&[], true));
                    }
                    if !shown.is_empty() {
                        self.stabilize(world).await;
                        world.store.borrow_mut()[rank as usize].pieces =
                            logs.transcript.borrow().pieces().into();
                        world.let_out(format_args!("rank {rank}'s output"), &past);
                        world.checker.borrow_mut().handle_shown(rank, &shown);
                    }
                }
            }
            logs.pipe.borrow_mut().pop_front();
        }
    }
}
