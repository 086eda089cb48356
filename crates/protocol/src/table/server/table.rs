//! A server's share of one table, which follows the chart.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use millpond_model::{
    BufferId, Error, ErrorKind, Result,
    cells::{Edit, Span},
    error,
};

use super::{
    Context, Output,
    kept::{Fact, Local},
    lead::{Gated, Lead},
    stream::{Follow, Says, Word},
};
use crate::{
    catalog::TxKey,
    table::{
        chart::{Chart, Range},
        orders::{Brief, Commit, Progress, Shelved, SnapshotKey},
    },
};

pub(super) struct Table {
    pub chart: Arc<Chart>,
    /// `None` while it has no part in the table, or is broken.
    pub local: Option<Local>,
    broken: Option<Error>,
    /// By term.
    pub leads: BTreeMap<u64, Lead>,
    follows: BTreeMap<u64, Follow>,
    /// The terms that have work to do, or an acknowledgement to send.
    pub busy: BTreeSet<u64>,
    /// Spans that it no longer has a part in, and may have cells of.
    given_up: Vec<Span>,
    pub orders: Standing,
}

/// What the last orders said about the table.
#[derive(Default)]
pub(super) struct Standing {
    pub commits: VecDeque<Commit>,
    pub heard: u64,
    pub void: Vec<TxKey>,
    pub split_bytes: Option<u64>,
    cutting: bool,
}

fn has_part(context: &Context, range: &Range) -> bool {
    range.members().any(|member| member.buffer == context.own.buffer)
}

impl Table {
    pub fn open(context: &mut Context, chart: Arc<Chart>) -> Self {
        let (local, broken, leads, follows, busy, given_up, orders) = Default::default();
        let mut table = Self { chart: chart.clone(), local, broken, leads, follows, busy, given_up, orders };
        let open = |context: &mut Context| {
            let opened = context.room.list()?.contains(&chart.id).then(|| context.room.open(chart.id));
            opened.transpose()?.map(|(shelf, notes)| Local::new(shelf, &notes, context.now)).transpose()
        };
        match open(context) {
            Ok(local) => table.local = local,
            Err(error) => table.give_up(context, error),
        }
        table.adopt(context, chart, true);
        table
    }

    pub fn close(mut self, context: &mut Context) {
        self.resign(context);
    }

    fn resign(&mut self, context: &mut Context) {
        std::mem::take(&mut self.leads).into_values().for_each(|lead| drop(lead.close(context)));
        self.follows.clear();
        self.local = None;
    }

    /// Only damage costs it its part. Anything else, such as a full disk, may pass.
    pub fn fail(&mut self, context: &mut Context, error: &Error) {
        if error.kind() == ErrorKind::Corrupt && self.local.is_some() {
            self.give_up(context, error.clone());
        }
    }

    fn give_up(&mut self, context: &mut Context, error: Error) {
        let name = &self.chart.name;
        context
            .outputs
            .push_back(Output::Warn(format!("this server gives up its copy of the table {name:?}: {error}")));
        self.resign(context);
        (self.broken, context.has_news) = (Some(error), true);
    }

    pub fn obey(&mut self, context: &mut Context, brief: &Brief) {
        if let Some(chart) = brief.chart.as_ref().filter(|chart| chart.version > self.chart.version) {
            self.adopt(context, chart.clone(), false);
        }
        let Standing { commits, heard, .. } = &mut self.orders;
        commits.extend(brief.commits.iter().filter(|commit| commit.number > *heard).cloned());
        commits.drain(..commits.partition_point(|commit| commit.number <= brief.settled));
        let Brief { commits_made: heard, split_bytes, cutting, .. } = *brief;
        self.orders = Standing {
            commits: std::mem::take(commits),
            heard,
            void: brief.void.clone(),
            split_bytes,
            cutting,
        };
        // Before any call is served by these orders.
        self.leads.keys().copied().collect::<Vec<_>>().into_iter().for_each(|term| self.tend(context, term));
    }

    fn adopt(&mut self, context: &mut Context, chart: Arc<Chart>, is_first: bool) {
        let old = std::mem::replace(&mut self.chart, chart.clone());
        context.has_news = true;
        if !chart.ranges.values().any(|range| has_part(context, range)) {
            self.resign(context);
            self.broken = context.room.remove(chart.id).err();
            return;
        }
        if self.local.is_none() && self.broken.is_none() {
            match self.create(context) {
                Ok(local) => self.local = Some(local),
                Err(error) => self.give_up(context, error),
            }
        }
        let Some(local) = &self.local else { return };
        let (mut leads, mut follows) = (std::mem::take(&mut self.leads), std::mem::take(&mut self.follows));
        for (span, range) in chart.spans() {
            let term = range.term;
            if range.primary() == context.own {
                let lead = leads.remove(&term).unwrap_or_else(|| {
                    let earlier = leads.extract_if(.., |_, lead| lead.span == span).next();
                    let scale = earlier.map(|(_, lead)| lead.close(context)).unwrap_or_default();
                    Lead::new(context, &chart, span, range, scale)
                });
                self.leads.insert(term, lead);
            } else if range.members().any(|member| member == context.own) {
                let follow = follows.remove(&term).unwrap_or_else(|| {
                    let follow = Follow { span, primary: range.primary().buffer, last: 0, trouble: None };
                    context.tell(follow.primary, Word { table: chart.id, term, says: follow.hail(local) });
                    follow
                });
                self.follows.insert(term, follow);
            } else if !has_part(context, range) && (is_first || has_part(context, old.range_of(&span.start)))
            {
                self.given_up.push(span);
            }
        }
        leads.into_values().for_each(|lead| drop(lead.close(context)));
        self.clear_given_up(context);
    }

    fn create(&self, context: &mut Context) -> Result<Local> {
        let holds = |range: &Range| range.holders.iter().any(|holder| holder.buffer == context.own.buffer);
        if self.chart.seed.is_none() && self.chart.ranges.values().any(holds) {
            return Err(error!(Corrupt, "its files on the node are gone"));
        }
        context.room.remove(self.chart.id)?;
        Local::new(context.room.create(self.chart.id, self.chart.schema.engine)?, &[], context.now)
    }

    fn clear_given_up(&mut self, context: &Context) {
        let Some(local) = self.local.as_mut().filter(|_| !self.given_up.is_empty()) else { return };
        let spare = self.chart.spans().filter(|(_, range)| !has_part(context, range));
        let spans = spare.flat_map(|(span, _)| self.given_up.iter().map(move |own| own.clip(&span)));
        let (edits, facts): (Vec<_>, Vec<_>) = spans
            .filter(|span| !span.is_empty())
            .map(|span| (Edit::Clear(span.clone()), Fact::Reset(span)))
            .unzip();
        if local.write(&edits, &facts).is_ok() {
            self.given_up.clear();
        }
    }

    pub fn handle_word(&mut self, context: &mut Context, from: BufferId, Word { table, term, says }: Word) {
        let Some(local) = &mut self.local else { return };
        if let Some(lead) = self.leads.get_mut(&term) {
            lead.hear(context, from, says);
            self.busy.insert(term);
        } else if let Some(follow) = self.follows.get_mut(&term) {
            match says {
                Says::Probe(sent) => {
                    context.tell(from, Word { table, term, says: follow.answer_probe(local, sent) })
                }
                Says::Batch { after, batch } if after == follow.last => {
                    follow.trouble = local.write(&batch.edits, &batch.facts).err();
                    match follow.trouble.clone() {
                        Some(error) => self.fail(context, &error),
                        None => (follow.last, _) = (batch.number, self.busy.insert(term)),
                    }
                }
                _ => {}
            }
        }
    }

    pub fn is_busy(&self) -> bool {
        !self.busy.is_empty()
    }

    pub fn advance(&mut self, context: &mut Context, is_tick: bool) {
        if is_tick {
            self.leads.values_mut().for_each(|lead| lead.tick(context));
            self.busy.extend(self.leads.keys());
            self.local.iter_mut().for_each(|local| local.sweep(context.now));
            // Primaries send nothing to a shelf without room, so no write would find that the cause is damage.
            if let Some(error) = self.local.as_ref().and_then(|local| local.shelf.check_room().err()) {
                self.fail(context, &error);
            }
            self.clear_given_up(context);
        }
        for term in std::mem::take(&mut self.busy) {
            match self.follows.get(&term).zip(self.local.as_ref()) {
                Some((own, local)) => {
                    context.tell(own.primary, Word { table: self.chart.id, term, says: own.ack(local) })
                }
                None => self.tend(context, term),
            }
        }
    }

    fn tend(&mut self, context: &mut Context, term: u64) {
        let (Some(lead), Some(local)) = (self.leads.get_mut(&term), &mut self.local) else { return };
        let (chart, orders) = (&*self.chart, &self.orders);
        let mut work = || {
            let is_seeding = lead.prepare(context, local, chart)?;
            if !lead.is_open() || chart.seed.is_some() {
                return Ok(is_seeding);
            }
            lead.settle(context, local, orders)?;
            if let Some(cut) = context.cut.filter(|&cut| orders.cutting && lead.cut != Some(cut)) {
                context.snapshots.add(SnapshotKey { cut, table: chart.id, term }, local.shelf.snapshot()?);
                lead.cut = Some(cut);
                lead.gate(context, Gated::Cut(cut));
            }
            lead.era = context.era;
            let is_copying = lead.copy(context, local)?;
            let Some(limit) = orders.split_bytes.filter(|&limit| lead.scale.is_due(limit, context.now))
            else {
                return Ok(is_copying);
            };
            let is_weighed = lead.scale.weigh_page(&mut *local.shelf, &lead.span)?;
            context.has_news |= is_weighed && lead.scale.middle_above(limit).is_some();
            Ok(is_copying || !is_weighed)
        };
        match work() {
            Ok(goes_on) => self.busy.extend(goes_on.then_some(term)),
            Err(error) => self.fail(context, &error),
        }
    }

    pub fn report(&self) -> Shelved {
        let progress = |lead: &Lead| Progress {
            bytes: lead.scale.estimate(),
            middle: self.orders.split_bytes.and_then(|limit| lead.scale.middle_above(limit)),
            ..lead.progress.clone()
        };
        let kept = self.local.as_ref().map(|local| &local.kept);
        Shelved {
            id: self.chart.id,
            version: self.chart.version,
            heard: self.orders.heard,
            broken: self.broken.clone(),
            stamp: kept.and_then(|kept| kept.stamp),
            owners: kept.into_iter().flat_map(|kept| kept.owned.keys()).cloned().collect(),
            ranges: self.leads.values().map(progress).collect(),
        }
    }
}
