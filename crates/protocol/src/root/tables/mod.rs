//! The root's part in tables: it answers the servers' stocks, and the clients' requests for charts.

mod cuts;
mod layout;
mod ranges;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use millpond_model::{
    BufferId, Error, Result, Serial, error,
    names::TABLE_SUFFIX,
    table::{Schema, SchemaChange},
};

use super::{
    Root,
    requests::{Served, or_answer},
};
use crate::{
    catalog::{Command, Fate, Outcome, Table, TableChange, TxKey},
    deal::Deed,
    message::Answer,
    peer::{Peer, ToKeeper},
    table::{
        chart::{Holder, Range, TableId},
        orders::{Book, Brief, Orders, Progress, Shelved, Stock},
    },
};

/// A table that could not be loaded gives the same error for so long, and is then tried again.
const FAILURE_TIME: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Tables {
    era: Serial,
    frozen: bool,
    /// Counts what the servers should hear of soon.
    edition: u64,
    /// The charts should be compared with the members and their stocks, and after a tick the commits too.
    review_due: bool,
    tick_due: bool,
    /// When each server's lease was last renewed.
    granted_at: BTreeMap<BufferId, Duration>,
    /// Servers that have given up their copies of a table, and when the root first and last heard that.
    broken_at: BTreeMap<(TableId, BufferId), std::ops::Range<Duration>>,
    failures: BTreeMap<String, (Error, Duration)>,
    /// The tables whose last load failed.
    retried: BTreeSet<String>,
    cuts: cuts::Cuts,
}

/// What has passed on one line.
#[derive(Default)]
pub(super) struct Trade {
    stock: Option<Box<Stock>>,
    /// If the stock waits for orders: the round that must first show that this root still leads.
    round: Option<u64>,
    edition: u64,
}

impl Tables {
    pub fn new(epoch: u64) -> Self {
        Self { era: Serial { epoch, count: 0 }, edition: 1, ..Self::default() }
    }

    pub fn note_change(&mut self) {
        (self.edition, self.review_due) = (self.edition + 1, true);
    }

    pub fn note_tick(&mut self) {
        (self.review_due, self.tick_due) = (true, true);
    }

    fn begin_era(&mut self) -> Serial {
        self.era.count += 1;
        self.note_change();
        self.era
    }
}

impl Root {
    fn loaded(&self) -> &BTreeMap<String, Table> {
        &self.catalog().tables.all
    }

    fn change_table(&mut self, name: &str, change: TableChange) -> Option<()> {
        self.propose(Command::Table(name.to_owned(), change))
    }

    /// The process that now has a member's log.
    fn holder(&self, buffer: BufferId) -> Option<Holder> {
        let line =
            self.lines.all.get(&buffer).filter(|_| self.catalog().members.all.contains_key(&buffer))?;
        Some(Holder { buffer, server: line.entrant.card.server })
    }

    fn stock(&self, buffer: BufferId) -> Option<&Stock> {
        self.holder(buffer).and_then(|_| self.lines.all[&buffer].trade.stock.as_deref())
    }

    fn shelved(&self, buffer: BufferId, table: TableId) -> Option<&Shelved> {
        self.stock(buffer)?.tables.iter().find(|shelved| shelved.id == table)
    }

    /// What its primary last said of the range's present term.
    fn progress(&self, table: TableId, range: &Range) -> Option<&Progress> {
        let ranges = &self.shelved(range.primary().buffer, table)?.ranges;
        ranges
            .binary_search_by_key(&range.term, |progress| progress.term)
            .ok()
            .map(|position| &ranges[position])
    }

    fn is_open(&self, table: TableId, range: &Range) -> bool {
        self.progress(table, range).is_some_and(|progress| progress.open)
    }

    pub(super) fn take_table_stock(&mut self, from: BufferId, stock: Box<Stock>) {
        let round = self.consensus.next_round();
        let trade = &mut self.line(from).trade;
        (trade.stock, trade.round) = (Some(stock), Some(round));
        self.tables.review_due = true;
    }

    /// It needs no census, so one server's silence does not end the others' leases.
    pub(super) fn give_orders(&mut self) {
        let (edition, has_tables) = (self.tables.edition, !self.loaded().is_empty());
        let is_due = |trade: &Trade| {
            let is_concerned =
                has_tables || trade.stock.as_ref().is_some_and(|stock| !stock.tables.is_empty());
            trade.round.is_some() || (is_concerned && trade.edition != edition)
        };
        let due = self.lines.all.iter().filter(|(_, line)| is_due(&line.trade)).map(|(&keeper, _)| keeper);
        let mut book = None;
        for keeper in due.collect::<Vec<_>>() {
            if !self.consensus.is_settled() || self.holder(keeper).is_none() {
                continue;
            }
            let round = self.lines.all[&keeper].trade.round;
            let orders = match round {
                Some(round) if !self.is_confirmed(round) => continue,
                Some(_) => self
                    .stock(keeper)
                    .map(|stock| Box::new(self.orders_for(stock, book.get_or_insert_with(|| self.book())))),
                None => None,
            };
            self.tables.granted_at.extend(orders.as_ref().map(|_| (keeper, self.now)));
            let trade = &mut self.line(keeper).trade;
            (trade.round, trade.edition) = (None, edition);
            self.tell(keeper, ToKeeper::Orders(orders));
        }
    }

    fn book(&self) -> Book {
        let members = self.catalog().members.all.iter();
        Book::new(members.map(|(&buffer, member)| Peer { buffer, address: member.address }).collect())
    }

    fn orders_for(&self, stock: &Stock, book: &Book) -> Orders {
        let brief = |table: &Table| {
            let id = table.chart.id;
            let shelved = stock.tables.iter().find(|shelved| shelved.id == id);
            let unheard = shelved.map_or(0, |shelved| shelved.heard).saturating_sub(table.settled());
            let owners = shelved.into_iter().flat_map(|shelved| &shelved.owners);
            Brief {
                id,
                chart: shelved
                    .is_none_or(|own| own.version < table.chart.version)
                    .then(|| table.chart.clone()),
                commits: table.commits.iter().skip(unheard as usize).cloned().collect(),
                commits_made: table.commits_made,
                settled: table.settled(),
                void: owners.filter(|tx| self.is_void(table, tx)).cloned().collect(),
                split_bytes: self.split_bytes(&table.chart),
                cutting: self.tables.cuts.needs_snapshots_of(id),
            }
        };
        let tables: Vec<_> = self.loaded().values().map(brief).collect();
        let book = (book.digest != stock.book).then(|| book.clone());
        let Tables { era, frozen, ref cuts, .. } = self.tables;
        Orders { answers: stock.number, era, frozen, cut: cuts.current(), tables, book }
    }

    /// Whether the transaction's intents in the table will never take effect, or have.
    fn is_void(&self, table: &Table, tx: &TxKey) -> bool {
        let in_doubt =
            || self.catalog().in_doubt().flat_map(|shared| &shared.joint.deeds).filter_map(Deed::lodged);
        (self.catalog().outcome(tx) != Outcome::Undecided || self.is_forgotten(tx))
            && table.commits.iter().all(|commit| commit.tx != *tx)
            && in_doubt().all(|lodged| lodged.owner.tx != *tx)
    }

    /// Whether its lane is gone, and only its group of one stays for as long as that one's client does.
    fn is_forgotten(&self, tx: &TxKey) -> bool {
        let group = self.catalog().roster.groups.get(&tx.lane.group);
        group.is_some_and(|group| group.key.is_none() && !group.has(Fate::Present))
            && !self.guests.ailing.contains_key(&tx.lane.group)
    }

    pub(super) fn tend_tables(&mut self) -> Option<()> {
        if self.loaded().is_empty()
            && self.catalog().units.is_empty()
            && self.catalog().tables.removed.is_empty()
        {
            return Some(());
        }
        let frozen = self.is_dissolving() || self.is_left_to_strangers();
        if std::mem::replace(&mut self.tables.frozen, frozen) != frozen {
            self.tables.begin_era();
            self.stirred = true;
        }
        if !self.tables.review_due {
            return Some(());
        }
        for name in self.loaded().keys().cloned().collect::<Vec<_>>() {
            while let Some(change) = self.next_change_of(&name) {
                self.change_table(&name, change)?;
            }
        }
        self.forget_removed_tables()?;
        self.load_for_joints()?;
        if let Some(abort) = self.abort_of_absent_owner() {
            self.propose(abort)?;
        }
        (self.tables.review_due, self.tables.tick_due) = (false, false);
        Some(())
    }

    /// A transaction with another store may commit when its table is only in the directory.
    fn load_for_joints(&mut self) -> Option<()> {
        let names =
            self.catalog().units.values().filter(|unit| unit.joint.is_some()).flat_map(|unit| &unit.tables);
        for name in names.cloned().collect::<Vec<_>>() {
            let entry = self.drain.directory.tables.get(&name);
            if let Some(entry) =
                entry.filter(|_| !self.loaded().contains_key(&name) && self.load_failure(&name).is_none())
            {
                self.load(&name, entry.schema.clone())?;
            }
        }
        Some(())
    }

    fn load_failure(&self, name: &str) -> Option<Error> {
        let failure = self.tables.failures.get(name).filter(|(_, at)| self.now - *at < FAILURE_TIME);
        failure.map(|(error, _)| error.clone())
    }

    fn load(&mut self, name: &str, schema: Schema) -> Option<()> {
        // The file is about to be replaced.
        (!self.drain.is_changing_table(name)).then_some(())?;
        let entry = self.drain.directory.tables.get(name);
        let ranges = self.first_ranges(name, &schema, entry.map_or(&[], |entry| &entry.bounds))?;
        let stored = entry.map(|entry| entry.joints.clone());
        self.change_table(name, TableChange::Load { schema, stored, ranges })
    }

    /// The transactions that have intents in any table.
    pub(super) fn holders_of_keys(&self) -> impl Iterator<Item = &TxKey> {
        let stocks = self.lines.all.values().filter_map(|line| line.trade.stock.as_ref());
        stocks.flat_map(|stock| &stock.tables).flat_map(|shelved| &shelved.owners)
    }

    /// Others need not wait for processes that have left their intents and stopped or died without a vote, nor for
    /// the ranks of their group that may never come.
    fn abort_of_absent_owner(&self) -> Option<Command> {
        (!(self.guests.silent.is_empty() && self.guests.ailing.is_empty())).then_some(())?;
        self.holders_of_keys().find_map(|tx| {
            let group =
                self.catalog().roster.groups.get(&tx.lane.group).filter(|_| !self.is_forgotten(tx))?;
            let absences = group.members.values().map(|member| self.absence_of(member));
            let what = absences.collect::<Option<Vec<_>>>()?.pop()?;
            let is_unheard = *tx == self.next_in(&tx.lane)
                && self.catalog().outcome(tx) == Outcome::Undecided
                && self.transaction(tx).is_none();
            let failure =
                error!(Aborted, "a transaction aborted: it held keys of a table, and {what}").into();
            is_unheard.then(|| Command::Abort { lane: tx.lane.clone(), seq: tx.seq, failure })
        })
    }

    pub(super) fn open_table(&mut self, name: &str, change: &SchemaChange) -> Served {
        let loaded = self.loaded().get(name).map(|table| table.chart.clone());
        if self.catalog().tables.removed.contains(name) || (loaded.is_none() && self.is_dissolving()) {
            return None;
        }
        let stored = self.drain.directory.tables.get(name).map(|entry| &entry.schema);
        let schema =
            or_answer!(change.applied_to(name, loaded.as_ref().map(|chart| &chart.schema).or(stored)));
        let Some(chart) = loaded else {
            or_answer!(self.may_load(name));
            return self.load(name, schema).and(None);
        };
        if schema != chart.schema {
            self.change_table(name, TableChange::Schema(schema))?;
        }
        let chart = &self.loaded()[name].chart;
        let is_laid_out =
            chart.seed.is_none() && chart.schema.splits.iter().all(|split| chart.ranges.contains_key(split));
        let primaries: BTreeSet<_> = chart.ranges.values().map(|range| range.primary().buffer).collect();
        let cards =
            primaries.iter().filter_map(|buffer| Some(self.lines.all.get(buffer)?.entrant.card.clone()));
        is_laid_out.then(|| Ok(Answer::Table(chart.clone(), cards.collect())))
    }

    fn may_load(&self, name: &str) -> Result<()> {
        let file = format!("{name}{TABLE_SUFFIX}");
        let is_taken = self.catalog().streams.get(&file).is_some_and(|stream| stream.exists());
        let taken = is_taken
            .then(|| error!(Exists, "the table {name:?} needs the name {file:?}, which a stream has"));
        taken.or_else(|| self.load_failure(name)).map_or(Ok(()), Err)
    }

    /// A stream's folder must not take the place of a table's file.
    pub(super) fn check_no_table_at(&self, stream: &str) -> Result<()> {
        match stream.strip_suffix(TABLE_SUFFIX).filter(|name| self.has_table(name)) {
            Some(name) => Err(error!(
                Exists,
                "no stream can be named {stream:?}, since that is the file of the table {name:?}"
            )),
            None => Ok(()),
        }
    }

    pub(super) fn has_table(&self, name: &str) -> bool {
        (self.loaded().contains_key(name) || self.drain.directory.tables.contains_key(name))
            && !self.catalog().tables.removed.contains(name)
    }

    pub(super) fn list_tables(&self) -> Answer {
        let names: BTreeSet<_> = self.loaded().keys().chain(self.drain.directory.tables.keys()).collect();
        Answer::Names(names.into_iter().filter(|name| self.has_table(name)).cloned().collect())
    }

    pub(super) fn remove_table(&mut self, position: usize, name: &str) -> Served {
        if !self.waiting[position].proposed {
            if !self.has_table(name) {
                return Some(Err(error!(NotFound, "there is no table {name:?}")));
            } else if self.catalog().is_table_in_use(name) {
                self.waiting[position].wants_drain = true;
                return self.drain_failure(position).map(Err);
            }
            self.propose_once(position, Command::Table(name.to_owned(), TableChange::Remove))?;
        }
        match self.catalog().tables.removed.contains(name) || self.drain.unfinished {
            true => self.drain_failure(position).map(Err),
            false => Some(Ok(Answer::Done)),
        }
    }

    fn forget_removed_tables(&mut self) -> Option<()> {
        let is_shown = |name: &&String| {
            !self.drain.directory.tables.contains_key(*name) && !self.drain.is_changing_table(name)
        };
        let shown: Vec<_> = self.catalog().tables.removed.iter().filter(is_shown).cloned().collect();
        shown.iter().try_for_each(|name| self.change_table(name, TableChange::Removed))
    }

    /// Whether a server that leaves has no part in any table.
    pub(super) fn has_no_range(&self, keeper: BufferId) -> bool {
        let mut ranges = self.loaded().values().flat_map(|table| table.chart.ranges.values());
        ranges.all(|range| range.members().all(|member| member.buffer != keeper))
    }
}
