//! The part of the catalog's leader that decides: outcomes, where copies go, the drain, and who is a member.
//!
//! All that it must not forget is in the catalog or in the keepers' logs. The rest it learns from the keepers'
//! lines, and it decides nothing while a member has yet to report.

mod balance;
mod cache;
mod claims;
mod commit;
mod copies;
mod drain;
mod files;
mod followers;
mod joints;
mod lineages;
mod lines;
mod lots;
mod manifests;
mod members;
mod plan;
mod reads;
mod requests;
mod resources;
mod roster;
mod rulings;
mod stop;
mod subs;
mod tables;
mod tree;
mod turns;
mod units;
mod votes;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use millpond_model::{ClientId, Result, StepKey};

use crate::{
    catalog::{Catalog, Command, Effect, TxKey, consensus::Consensus},
    journal::Waiter,
    message::{Answer, ToClient},
    node::{Config, JobId, Opening, Outbox, Output, Report, Sabotage},
    peer::ToKeeper,
};

/// Work that stirs itself up for ever would keep out the very message or tick that it waits for.
const PASSES_MAX: usize = 10_000;

/// What a running job is for.
#[derive(Debug)]
enum Purpose {
    /// With the manifest's edition.
    Digest(TxKey, u64),
    /// With the joint transaction, if the answer matters.
    Consult(Option<u64>),
    Verify(StepKey),
    Drain,
}

pub(crate) struct Root {
    config: Config,
    pub consensus: Consensus,
    pub outbox: Outbox,
    pub epoch: u64,
    pub term: u64,
    cluster: millpond_model::ClusterId,
    now: Duration,
    began_at: Duration,
    /// Something happened that may have made more work due.
    stirred: bool,
    has_spun: bool,
    /// Until the catalog shows this epoch, which proves that this server led after it had won that.
    waiters: Option<Vec<Waiter>>,
    /// To be proposed before anything else is decided.
    chores: VecDeque<Command>,
    jobs: BTreeMap<JobId, Purpose>,
    waiting: Vec<requests::Waiting>,
    lines: lines::Lines,
    guests: roster::Guests,
    lineages: lineages::Lineages,
    lots: lots::Lots,
    commits: votes::Commits,
    tries: subs::Tries,
    consultations: joints::Consultations,
    checks: turns::Checks,
    balance: balance::Balance,
    cache: cache::Cache,
    drain: drain::Drain,
    stop: stop::Stop,
    tables: tables::Tables,
    files: files::Files,
    sabotage: Option<Sabotage>,
}

impl Root {
    pub fn new(
        config: Config,
        mut consensus: Consensus,
        opening: Opening,
        now: Duration,
        sabotage: Option<Sabotage>,
    ) -> Self {
        let Opening { epoch, cluster, contents, waiters, unfinished } = opening;
        consensus.propose(&Command::Epoch(epoch));
        Self {
            config,
            term: consensus.term(),
            consensus,
            outbox: Outbox::new(epoch),
            epoch,
            cluster,
            now,
            began_at: now,
            stirred: true,
            has_spun: false,
            waiters: Some(waiters),
            chores: VecDeque::new(),
            jobs: BTreeMap::new(),
            waiting: Vec::new(),
            lines: lines::Lines::default(),
            guests: roster::Guests::default(),
            lineages: lineages::Lineages::default(),
            lots: lots::Lots::default(),
            commits: votes::Commits::default(),
            tries: BTreeMap::new(),
            consultations: BTreeMap::new(),
            checks: turns::Checks::default(),
            balance: balance::Balance::default(),
            cache: cache::Cache::default(),
            drain: drain::Drain::new(contents, unfinished),
            stop: stop::Stop::default(),
            tables: tables::Tables::new(epoch),
            files: files::Files::default(),
            sabotage,
        }
    }

    /// A report for an earlier root is passed over.
    pub fn handle_report(&mut self, id: JobId, report: Report) {
        match (self.jobs.remove(&id), report) {
            (None, _) => {}
            (Some(Purpose::Digest(tx, edition)), Report::Digests(digests)) => {
                self.digested(&tx, edition, digests)
            }
            (Some(Purpose::Consult(Some(joint))), Report::Consulted(verdict)) => {
                self.consulted(joint, verdict)
            }
            (Some(Purpose::Consult(None)), _) => {}
            (Some(Purpose::Verify(step)), Report::Finished(result)) => self.verified(&step, result),
            (Some(Purpose::Drain), Report::Drained(drained)) => self.drained(drained),
            (purpose, report) => unreachable!("{report:?} is no answer to {purpose:?}"),
        }
    }

    pub fn handle_time(&mut self, now: Duration) {
        self.now = now;
        (self.cache.review_due, self.cache.search_for_losses_due) = (true, true);
        self.lineages.review_due = true;
        self.tables.note_tick();
        self.watch_gaps();
        self.watch_members();
    }

    pub fn is_in_haste(&self) -> bool {
        self.is_consulting() || (self.waiters.is_none() && !self.has_census())
    }

    pub fn advance(&mut self) {
        self.stirred = true;
        for _ in 0..PASSES_MAX {
            if !std::mem::take(&mut self.stirred) || self.stop.is_final {
                return;
            }
            self.take_effects();
            if self.consensus.is_applied() {
                self.pass();
            }
        }
        if !std::mem::replace(&mut self.has_spun, true) {
            self.outbox
                .output(Output::Warn("an internal error slows the server: its work comes to no rest".into()));
        }
    }

    /// Each part reads the catalog, so the pass ends at a proposal that is still undecided.
    fn pass(&mut self) -> Option<()> {
        if let Some(waiters) = self.waiters.take() {
            self.take_stock();
            self.admit_waiters(waiters);
            self.watch_members();
        }
        self.govern()?;
        self.give_orders();
        (self.has_census() && self.consensus.is_settled()).then_some(())?;
        self.place_copies();
        while let Some(chore) = self.chores.pop_front() {
            self.propose(chore)?;
        }
        self.check_inherited();
        self.receive_guests()?;
        self.forsake_overdue()?;
        self.settle_joints()?;
        self.decide()?;
        self.free_claims()?;
        self.disband()?;
        self.drop_absent_followers()?;
        self.reconcile()?;
        self.tend_tables()?;
        self.tend_files()?;
        self.serve_waiting();
        self.propose_demands()?;
        self.consensus.is_settled().then_some(())?;
        self.judge_subs();
        self.evict()?;
        self.place_copies();
        // The drain and the stop are planned from a state in which all else has come to rest.
        if !self.stirred {
            self.start_drain();
            self.relieve_keepers();
            self.balance();
            self.wind_down()?;
        }
        Some(())
    }

    fn catalog(&self) -> &Catalog {
        &self.consensus.replica.catalog
    }

    fn breaks(&self, rule: Sabotage) -> bool {
        self.sabotage == Some(rule)
    }

    /// `None` while the command may not be reported. The caller then returns, and looks again later.
    fn propose(&mut self, command: Command) -> Option<()> {
        self.consensus.propose(&command);
        self.stirred = true;
        self.take_effects();
        self.consensus.is_settled().then_some(())
    }

    fn take_effects(&mut self) {
        for effect in std::mem::take(&mut self.consensus.effects) {
            self.cache.review_due = true;
            match effect {
                _ if self.waiters.is_some() => {}
                Effect::Buffered(serial, tx) => _ = self.lots.steps.insert(tx, serial),
                Effect::Committed(step) if self.drain.directory.has(&step) => {
                    _ = self.cache.spare.insert(step.serial)
                }
                Effect::Committed(step) => self.drain.expect(&step),
                Effect::Removed(step) => {
                    self.drain.forget(&step);
                    self.cache.spare.insert(step.serial);
                }
                Effect::Dropped(tx) => {
                    self.lots.steps.remove(&tx).into_iter().for_each(|serial| self.checks.forget(serial));
                    self.lots.touch(&tx);
                }
                Effect::Ailing(group) => drop(self.guests.ailing.insert(group, self.now)),
                Effect::Changed(stream) => drop(self.drain.changed.insert(stream)),
                Effect::Tables => self.tables.note_change(),
                Effect::Unused(patch) => _ = self.cache.spare.insert(patch),
                Effect::Notice(text) => self.outbox.output(Output::Warn(text)),
                Effect::Moved(stream) => drop(self.drain.moved.insert(stream)),
            }
        }
    }

    fn send(&mut self, client: ClientId, message: ToClient) {
        if let Some(home) = self.guests.home_of(client) {
            self.tell(home, ToKeeper::Client(client, message));
        }
    }

    fn reply(&mut self, client: ClientId, id: u64, result: Result<Answer>) {
        self.send(client, ToClient::Reply { id, result });
    }

    fn run(&mut self, job: crate::node::Job, purpose: Purpose) -> JobId {
        let id = self.outbox.run(job);
        self.jobs.insert(id, purpose);
        id
    }
}
