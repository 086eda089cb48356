//! Shows the checkers each state of the catalog, from the first log that reaches it, and what the logs then hold.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use millpond_model::{BufferId, ClusterId, RecordId, Serial, StepKey, StoredRecord, error};
use millpond_protocol::{
    journal::Flow,
    manifest::Manifest,
    node::{CatalogView, Holdings, Lot},
};

use super::{
    Checked, Commit, Fate,
    Invariant::{CommittedIsKept, LogReplays, NoLeak, Reconfigured, Replicated, WholeOrAbsent},
    watcher::blame,
};
use crate::{Probe, World, machine::Log, pool::read_all};

#[derive(Default)]
pub(crate) struct Catalogs {
    seen: BTreeMap<ClusterId, Seen>,
    /// Every manifest that any log has had.
    manifests: BTreeMap<Lot, Vec<Arc<Manifest>>>,
    /// The buffers that have been members.
    departed: BTreeSet<BufferId>,
    /// What the trace last said of each step's copies.
    traced: BTreeMap<Serial, String>,
    pub(super) charts: super::lives::Charts,
}

#[derive(Clone, Default)]
struct Seen {
    position: (u64, u64),
    members: BTreeSet<BufferId>,
    deaths: u64,
}

fn is_same_edition(a: &Manifest, b: &Manifest) -> bool {
    (&a.meta.missing, a.lives) == (&b.meta.missing, b.lives)
}

impl World {
    /// `own` stands in for the log whose frame is being applied.
    fn with_holdings<T>(
        &self,
        own: Option<(&Log, Holdings)>,
        look: impl Fn(&Rc<Log>, Holdings) -> Option<T>,
    ) -> Vec<T> {
        let look = |log: Rc<Log>| match own.filter(|own| own.0.id == log.id) {
            Some((_, holdings)) => look(&log, holdings),
            None => look(&log, log.shadow.borrow().holdings()),
        };
        self.machines.iter().filter_map(|machine| machine.log()).filter_map(look).collect()
    }

    fn copies_of(&self, own: Option<(&Log, Holdings)>, id: &RecordId) -> Vec<(Rc<Log>, StoredRecord)> {
        self.with_holdings(own, |log, holdings| Some((log.clone(), holdings.record(id)?)))
    }

    /// On how many nodes the rarest part of a step is.
    fn least_copies(&self, own: Option<(&Log, Holdings)>, lot: &Lot, manifest: &Manifest) -> usize {
        let manifests = self
            .with_holdings(own, |_, holdings| {
                holdings.manifest(lot).filter(|own| is_same_edition(own, manifest))
            })
            .len();
        manifest.records.iter().map(|id| self.copies_of(own, id).len()).fold(manifests, usize::min)
    }

    /// A buffer is gone, or counts no more.
    pub(crate) fn watch_loss_of(&self, buffer: BufferId) {
        self.strike_tables(buffer, None);
        self.versions.borrow_mut().struck.insert(buffer);
        let has_files = self.versions.borrow().copies_min.is_some();
        let has_lost_files = has_files && self.may_have_lost_files();
        let (watcher, mut history) = (self.watcher.borrow(), self.history());
        history.has_struck_others |= has_lost_files;
        history
            .commits
            .values_mut()
            .filter(|commit| !watcher.has(&commit.step))
            .for_each(|commit| commit.strike(buffer));
    }

    /// A new cluster goes on without this buffer of an earlier one.
    pub(crate) fn watch_leaving_out(&self, buffer: BufferId) {
        self.versions.borrow_mut().struck.insert(buffer);
    }

    /// The server may have stood still since it decided what is in the frame.
    pub(crate) fn watch_frame(&self, log: &Log, frame: &[u8], decided_at: Duration) {
        self.history().decided_at = decided_at;
        let applied = log.shadow.borrow_mut().apply(frame, |view| self.check(self.watch_catalog(log, &view)));
        self.check(blame(LogReplays, applied));
        let shadow = log.shadow.borrow();
        for (lot, manifest) in shadow.holdings().manifests() {
            let mut catalogs = self.catalogs.borrow_mut();
            let editions = catalogs.manifests.entry(lot).or_default();
            editions.retain(|other| !is_same_edition(other, manifest));
            editions.push(manifest.clone());
        }
        if self.is_traced() {
            self.trace_copies();
        }
        if !self.rng.one_in(4) {
            return;
        }
        self.check(blame(NoLeak, shadow.audit()));
        let (watcher, history) = (self.watcher.borrow(), self.history());
        if watcher.marks(history.cluster) {
            let is_buffered = |step: &StepKey| {
                let commit = &history.commits[&step.serial];
                self.least_copies(None, &commit.lot, &commit.manifest) > 0
            };
            self.check(history.all_exist(|step| watcher.has(step) || is_buffered(step)));
        }
    }

    /// Notes each change in which nodes have a listed step's manifest and records.
    fn trace_copies(&self) {
        let history = self.history();
        for step in &history.listed {
            let Commit { lot, manifest, .. } = &history.commits[&step.serial];
            let nodes = |has: &dyn Fn(Holdings) -> bool| {
                let machines = self.machines.iter();
                let has = |log: Rc<Log>| has(log.shadow.borrow().holdings());
                machines.filter(|own| own.log().is_some_and(has)).map(|own| own.index).collect::<Vec<_>>()
            };
            let keepers = nodes(&|own| own.manifest(lot).is_some_and(|own| is_same_edition(&own, manifest)));
            let holders: Vec<_> =
                manifest.records.iter().map(|id| nodes(&|own| own.record(id).is_some())).collect();
            let text = format!("{step} has its manifest on {keepers:?}, and its records on {holders:?}");
            if self.catalogs.borrow_mut().traced.insert(step.serial, text.clone()).as_ref() != Some(&text) {
                self.note("copies", format_args!("{text}"));
            }
        }
    }

    fn watch_catalog(&self, log: &Log, view: &CatalogView) -> Checked {
        let cluster = view.cluster().expect("a voter has a cluster");
        let now =
            Seen { position: view.position(), members: view.members().collect(), deaths: view.deaths() };
        let before = self.catalogs.borrow().seen.get(&cluster).cloned().unwrap_or_default();
        if now.position <= before.position || self.is_over() {
            return Ok(());
        }
        self.catalogs.borrow_mut().seen.insert(cluster, now.clone());
        let (is_new, recovered) = (before.position.0 == 0, now.position.0 != before.position.0);
        self.watch_members(cluster, &before, &now, recovered);
        // It recovers from a log that has its own death, which the others may have committed.
        if recovered && now.deaths > before.deaths + before.members.difference(&now.members).count() as u64 {
            self.watch_loss_of(log.id);
        }
        let logs = self.machines.iter().filter_map(|machine| machine.log());
        // A new cluster goes on without the buffers of the last.
        let is_left_out = |other: &Rc<Log>| {
            is_new && other.id != log.id && other.shadow.borrow().cluster().is_some_and(|own| own != cluster)
        };
        logs.clone().filter(is_left_out).for_each(|log| self.watch_leaving_out(log.id));
        logs.filter(|log| view.retiring().any(|own| own == log.id)).for_each(|log| log.was_leaving.set(true));

        let listed: BTreeSet<_> = view.steps().collect();
        if recovered && !is_new && self.setup.copies > 2 {
            self.history().take_back_unreported(&listed);
        }
        let mut restored = false;
        for step in listed.iter().chain(view.prepared().map(|(step, _)| step)) {
            let known = self.history().commits.get(&step.serial).map(|commit| commit.fate);
            restored |= known.is_some_and(|fate| fate != Fate::Listed) && self.history().was_listed(step);
            if known.is_none() {
                self.watch_commit(log, view, step, if recovered { &before.members } else { &now.members })?;
            }
        }
        self.probe_if(view.prepared().any(|(_, adopted)| adopted), Probe::JointAdopted);
        let new: Vec<_> = listed.iter().filter(|step| !self.history().was_listed(step)).collect();
        self.history().committed(&new)?;
        new.into_iter().try_for_each(|step| self.watch_listing(step))?;
        let copies = self.staying(&now.members).min(self.setup.copies as usize);
        self.watch_tables(view, copies)?;
        if view.has_files() {
            let least = &mut self.versions.borrow_mut().copies_min;
            *least = Some(least.map_or(copies, |least| least.min(copies)));
        }
        let (watcher, mut history) = (self.watcher.borrow(), self.history());
        let was_open = |name: &str| {
            watcher
                .contents()
                .and_then(|contents| contents.streams.get(name))
                .is_some_and(|stream| stream.state.flow == Flow::Open)
        };
        if is_new && watcher.marks(Some(cluster)) {
            CommittedIsKept.demands(listed == watcher.stored, || {
                format!("a new cluster lists {listed:?}, not {:?}", watcher.stored)
            })?;
            return history.start_afresh(cluster, listed, was_open, view.has_losses());
        }
        // A cluster that has been fenced may go on for a moment, but speaks for the store no more.
        if history.cluster != Some(cluster) {
            return Ok(());
        }
        self.probe_if(recovered, Probe::Recovered);
        // With as many nodes lost as there are copies, the catalog itself may be an old one.
        let lost = before.members.iter().filter(|member| !now.members.contains(member)).count();
        if recovered && lost >= (self.setup.copies as usize).min(before.members.len()).min(2) {
            let is_owed = |step: &StepKey| {
                let commit = &history.commits[&step.serial];
                !commit.damaged && lost < commit.copies && history.transactions[commit.tag].called_committed
            };
            if !history.listed.difference(&listed).any(is_owed) {
                history.regressed = true;
                return history.start_afresh(cluster, listed, |_| false, true);
            }
        }
        history
            .listed
            .difference(&listed)
            .for_each(|step| self.note("catalog", format_args!("{step} leaves")));
        self.probe_if(restored, Probe::Restored);
        for fate in history.lists(listed, view.has_losses())? {
            match fate {
                Fate::Listed => {}
                Fate::Displaced { .. } => self.probe(Probe::Displaced),
                Fate::Removed => self.probe(Probe::Rewound),
                Fate::Consumed => self.probe(Probe::Consumed),
                Fate::Lost => self.probe(Probe::Lost),
            }
        }
        Ok(())
    }

    fn watch_members(&self, cluster: ClusterId, before: &Seen, now: &Seen, recovered: bool) {
        if !before.members.is_empty() && self.leaving(&before.members) == before.members.len() {
            self.weather.transient.set(true);
        }
        for &member in before.members.difference(&now.members) {
            let dead = recovered || now.deaths > before.deaths;
            self.note("catalog", format_args!("{member:?} {}", if dead { "is dead" } else { "leaves" }));
            self.probe(if dead { Probe::DeclaredDead } else { Probe::Left });
            self.catalogs.borrow_mut().departed.insert(member);
            if dead {
                self.watch_loss_of(member);
            }
            let staying = self.staying(&now.members);
            for commit in
                self.history().commits.values_mut().filter(|commit| commit.cluster == cluster && !dead)
            {
                commit.copies = commit.copies.min(staying);
                commit.damaged |= commit.struck.len() >= commit.copies;
            }
        }
        for member in now.members.difference(&before.members) {
            self.note("catalog", format_args!("{member:?} joins"));
            let mut logs = self.machines.iter().filter_map(|machine| machine.log());
            self.check(
                Reconfigured.demands(!logs.any(|log| log.id == *member && log.uninvited.get()), || {
                    format!("the standby {member:?} joins, and no transaction has added it")
                }),
            );
            self.probe_if(self.catalogs.borrow().departed.contains(member), Probe::Rejoined);
        }
    }

    fn leaving(&self, members: &BTreeSet<BufferId>) -> usize {
        let logs = self.machines.iter().filter_map(|machine| machine.log());
        logs.filter(|log| log.was_leaving.get() && members.contains(&log.id)).count()
    }

    fn staying(&self, members: &BTreeSet<BufferId>) -> usize {
        (members.len() - self.leaving(members)).max(1)
    }

    fn watch_commit(
        &self,
        log: &Log,
        view: &CatalogView,
        step: &StepKey,
        members: &BTreeSet<BufferId>,
    ) -> Checked {
        let own = Some((log, view.holdings()));
        let manifest = |lot: &Lot| {
            let seen = self.catalogs.borrow().manifests.get(lot).cloned().unwrap_or_default();
            view.holdings()
                .manifest(lot)
                .into_iter()
                .chain(seen)
                .find(|manifest| view.is_edition_of(step, manifest))
        };
        let Some((manifest, lot)) = view.lot_of(step).and_then(|lot| Some((manifest(&lot)?, lot))) else {
            return WholeOrAbsent.broken(format!("{step} is listed without a manifest"));
        };
        self.note("catalog", format_args!("{step} commits as {}", step.serial));
        let (copies, found) =
            (self.staying(members).min(self.setup.copies as usize), self.least_copies(own, &lot, &manifest));
        let mut history = self.history();
        history.formed(
            view.cluster().expect("a voter has a cluster"),
            step,
            lot,
            manifest.clone(),
            copies,
        )?;
        let commit = history.commits.get_mut(&step.serial).expect("it was just noted");
        let is_there = |member: &BufferId| {
            self.machines.iter().any(|machine| machine.log().is_some_and(|log| log.id == *member))
        };
        members
            .iter()
            .filter(|member| !is_there(member) || !view.members().any(|own| own == **member))
            .for_each(|&member| commit.strike(member));
        Replicated.demands(found + commit.struck.len() >= copies, || {
            format!("{step} commits with {found} of {copies} copies")
        })?;
        if found == 0 {
            return Ok(());
        }
        let load = |position: usize| {
            let mut copies = self.copies_of(own, &manifest.records[position]).into_iter();
            copies
                .find_map(|(log, record)| log.read(&self.disk.borrow(), &record).ok())
                .ok_or_else(|| error!(Corrupt, "{step} is not whole"))
        };
        history.saw(step, &manifest.meta, &blame(WholeOrAbsent, read_all(&manifest, load))?)
    }

    /// A server leaves its log to clients that come by the network, and that may start afresh on another node.
    pub(crate) fn watch_handover(&self, cluster: Option<ClusterId>) {
        if self.weather.is_calm_since(Duration::ZERO) {
            self.watch_directory();
            self.check(self.watch_drained_tables(cluster, self.now()));
            let left = &self.history().listed - &self.watcher.borrow().stored;
            self.check(
                CommittedIsKept
                    .demands(left.is_empty(), || format!("the servers stop without draining {left:?}")),
            );
        }
        self.weather.disturb(self.now() + 4 * crate::FAILURE_TIMEOUT);
    }

    /// The cluster is idle and drained, so the logs have nothing but each stream's highest step.
    pub(crate) fn check_tidy(&self) {
        let history = self.history();
        let is_highest = |step: &&StepKey| super::history::above(step, &history.listed).next().is_none();
        let wanted: BTreeSet<_> =
            history.listed.iter().filter(is_highest).map(|step| &history.commits[&step.serial].lot).collect();
        for server in self.nodes().iter().filter_map(|node| node.server()) {
            let stray = server.log.shadow.borrow().holdings().lots().find(|lot| !wanted.contains(lot));
            self.check(NoLeak.demands(stray.is_none(), || {
                format!("{} still has a part of {stray:?}", server.process.name)
            }));
        }
    }
}
