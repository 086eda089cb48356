//! Follows each table from the directory into the buffer and back: only faults may cost it a write.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use millpond_model::{BufferId, ClusterId};
use millpond_protocol::{
    node::CatalogView,
    table::chart::{Chart, Range},
};

use super::{
    Checked,
    Invariant::Replicated,
    records::{Call, Life, LifeKey, Rows},
};
use crate::{Probe, World, shelves::Cells};

/// The last chart of each life.
pub(crate) type Charts = BTreeMap<LifeKey, Arc<Chart>>;

impl World {
    /// A catalog has changed, whose members can hold so many `copies`.
    pub(super) fn watch_tables(&self, view: &CatalogView, copies: usize) -> Checked {
        let cluster = view.cluster().expect("a voter has a cluster");
        view.charts().for_each(|chart| self.watch_chart(cluster, chart, copies));
        let is_current = self.watcher.borrow().marks(Some(cluster));
        let is_over = |key: &LifeKey, life: &Life| match life.cluster == cluster {
            true => view.charts().all(|chart| chart.id != key.1),
            false => is_current,
        };
        let ended: Vec<_> = self
            .living_tables()
            .into_iter()
            .filter(|key| is_over(key, &self.records.borrow().lives[key]))
            .collect();
        for key in &ended {
            let mut records = self.records.borrow_mut();
            let life = records.lives.get_mut(key).expect("it has begun");
            let is_left_behind =
                (life.cluster != cluster || !is_current) && !self.history().retired.contains(&life.cluster);
            (life.ended_at, life.forfeit) = (Some(self.now()), life.is_damaged() || is_left_behind);
        }
        while self.spread_losses(&ended) {}
        for key in ended {
            let is_forfeit = self.records.borrow().lives[&key].forfeit;
            self.note("catalog", format_args!("{:?} ends, and is forfeit: {is_forfeit}", key.1));
            self.probe(if is_forfeit { Probe::TableLost } else { Probe::TableUnloaded });
            if !is_forfeit {
                self.expect_in_directory(key, "the file that it leaves", Duration::MAX, Duration::MAX)?;
            }
        }
        Ok(())
    }

    fn living_tables(&self) -> Vec<LifeKey> {
        let records = self.records.borrow();
        let lives = records.lives.iter().filter(|(key, life)| key.0 == self.store && life.ended_at.is_none());
        lives.map(|(key, _)| *key).collect()
    }

    fn watch_chart(&self, cluster: ClusterId, chart: &Arc<Chart>, copies: usize) {
        let key = (self.store, chart.id);
        let last = self.catalogs.borrow_mut().charts.insert(key, chart.clone());
        if last.is_none() {
            self.watch_directory();
        }
        let mut records = self.records.borrow_mut();
        let life = records.lives.entry(key).or_insert_with(|| Life {
            name: chart.name.clone(),
            cluster,
            initial: self
                .watcher
                .borrow()
                .tables
                .get(&chart.name)
                .map(|file| file.rows.clone())
                .unwrap_or_default(),
            copies,
            struck: Default::default(),
            ended_at: None,
            forfeit: false,
        });
        life.copies = life.copies.min(copies);
        let is_whole = |range: &Range| {
            range.holders.len() >= copies && range.members().all(|own| !life.struck.contains(&own.buffer))
        };
        if chart.ranges.values().all(is_whole) {
            (life.copies, life.struck) = (copies, Default::default());
        }
        for (start, range) in &chart.ranges {
            let old = last.as_ref().map(|last| last.range_of(start));
            if old.is_some_and(|old| old.term == range.term) {
                continue;
            }
            let [holders, learners] = [&range.holders, &range.learners]
                .map(|own| own.iter().map(|own| own.buffer).collect::<Vec<_>>());
            self.note(
                "catalog",
                format_args!(
                    "{} {:?} from {start:?} has term {}: {holders:?} {learners:?}",
                    chart.name, chart.id, range.term
                ),
            );
            let Some((last, old)) = last.as_ref().zip(old) else { continue };
            self.probe_if(!last.ranges.contains_key(start), Probe::RangeSplit);
            self.probe_if(old.learners.iter().any(|own| range.holders.contains(own)), Probe::RangeCopied);
            if old.primary().buffer != range.primary().buffer {
                self.probe(if range.holders.contains(&old.primary()) {
                    Probe::RangeMoved
                } else {
                    Probe::RangeFailedOver
                });
            }
        }
    }

    /// An undrained transaction is taken back as a whole, and takes its tables with it. True if that is news.
    fn spread_losses(&self, ended: &[LifeKey]) -> bool {
        let (records, mut history, mut is_news) = (&mut *self.records.borrow_mut(), self.history(), false);
        for (position, bond) in
            records.bonds.iter().enumerate().filter(|(_, bond)| !bond.is_joint && !bond.drained)
        {
            let calls =
                records.calls.iter().filter(|call| call.bond == Some(position) && ended.contains(&call.life));
            let lives: Vec<_> = calls.map(|call| call.life).collect();
            let serial = bond
                .step
                .filter(|_| !lives.is_empty())
                .and_then(|(_, tag)| Some(history.commit_of(tag)?.step.serial));
            let step = serial.and_then(|serial| history.commits.get_mut(&serial));
            if step.as_ref().is_some_and(|step| step.damaged)
                || lives.iter().any(|key| records.lives[key].forfeit)
            {
                self.probe_if(step.is_some(), Probe::StepLostWithTable);
                step.into_iter().for_each(|step| step.damaged = true);
                for key in lives {
                    is_news |= !std::mem::replace(
                        &mut records.lives.get_mut(&key).expect("it has ended").forfeit,
                        true,
                    );
                }
            }
        }
        is_news
    }

    /// A buffer is gone or counts no more, or its shelf of `only` one life is damaged.
    pub(crate) fn strike_tables(&self, buffer: BufferId, only: Option<LifeKey>) {
        for key in self.living_tables().into_iter().filter(|key| only.is_none_or(|only| only == *key)) {
            let mut records = self.records.borrow_mut();
            let life = records.lives.get_mut(&key).expect("it lives");
            life.struck.insert(buffer);
            self.history().has_struck_others |= life.is_damaged();
        }
    }

    /// A server says that all is drained that was written before `asked_at`.
    pub(crate) fn watch_drained_tables(&self, cluster: Option<ClusterId>, asked_at: Duration) -> Checked {
        let is_own = |key: &LifeKey| Some(self.records.borrow().lives[key].cluster) == cluster;
        let mut lives = self.living_tables().into_iter().filter(is_own);
        lives
            .try_for_each(|key| self.expect_in_directory(key, "the file after a drain", asked_at, self.now()))
    }

    /// What a power loss would leave of each record is as that was at some time from `start` to `end`.
    fn expect_in_directory(&self, life: LifeKey, who: &str, start: Duration, end: Duration) -> Checked {
        let name = self.records.borrow().lives[&life].name.clone();
        self.watch_file(life, who, &self.durable_rows(&name)?, start, end);
        Ok(())
    }

    pub(super) fn watch_file(&self, life: LifeKey, who: &str, rows: &Rows, start: Duration, end: Duration) {
        let mut records = self.records.borrow_mut();
        let accesses = records.sights(|_| true, rows);
        records.calls.push(Call { who: who.to_owned(), life, start, end: Some(end), accesses, bond: None });
    }

    /// The cluster is idle and steady, so each range has its copies, and they are alike.
    pub(crate) fn check_copies(&self) -> Checked {
        for key in self.living_tables() {
            let chart = self.catalogs.borrow().charts[&key].clone();
            for (span, range) in chart.spans() {
                let copy = |buffer| {
                    let log =
                        self.machines.iter().filter_map(|own| own.log()).find(|log| log.id == buffer)?;
                    let shelf = log.shelves.borrow().get(&chart.id).filter(|own| !own.damaged.get())?.clone();
                    let mut cells: Cells = shelf.cells.borrow().clone();
                    cells.retain(|key, _| span.contains(key));
                    Some(cells)
                };
                let copies: Vec<_> = range.holders.iter().filter_map(|holder| copy(holder.buffer)).collect();
                Replicated.demands(copies.iter().all(|own| *own == copies[0]), || {
                    format!("the copies of {span:?} of {:?} differ", chart.name)
                })?;
            }
        }
        Ok(())
    }
}
