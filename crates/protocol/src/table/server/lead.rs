//! A range's primary, for one term.
//!
//! It writes to its own shelf at once, and lets nobody learn of that until all its followers have acknowledged it.
//! A term begins with their hails, which show that they obey no earlier primary, and with one batch that makes them
//! like itself in all that any of them doubts.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::Arc,
};

use millpond_model::{
    BufferId, Result, Serial,
    cells::{Bytes, Edit, Span, View},
};

use super::{
    Caller, Context,
    kept::{Fact, Local},
    scale::Scale,
    stream::{Batch, Says, Stream},
};
use crate::{
    node::Sabotage,
    table::{
        call::{PAGE_BYTES, Page, Told, page},
        chart::{Chart, Range, Seed},
        orders::Progress,
    },
};

/// Writes wait while a follower is this far behind. Copies take half of it at most.
const WINDOW_BYTES: usize = 8 * PAGE_BYTES;

pub(super) struct Lead {
    pub span: Span,
    pub phase: Phase,
    streams: Vec<Stream>,
    made: u64,
    /// The last batch that changed its own shelf.
    written: u64,
    /// With the batches that they wait for.
    gated: VecDeque<(u64, Gated)>,
    /// Its writes' stamp. It follows the root's era once any snapshot for that has been taken.
    pub era: Serial,
    stamped: Option<Serial>,
    /// How many of the table's commits it has carried out, and the last cut that it has a snapshot for.
    pub settled: u64,
    pub cut: Option<Serial>,
    pub scale: Scale,
    pub progress: Progress,
}

pub(super) enum Phase {
    /// With the keys that are doubted.
    Hailing(BTreeSet<Bytes>),
    /// With what is left to read.
    Seeding(Box<dyn View>, Span),
    Failed,
    Open,
}

pub(super) enum Gated {
    Reply(Caller, u32, Told),
    Open,
    Copied,
    Settled(u64),
    Cut(Serial),
}

impl Lead {
    pub fn new(context: &mut Context, chart: &Chart, span: Span, range: &Range, scale: Scale) -> Self {
        let follower = |own| {
            let uncopied = (range.learners.contains(&own) && chart.seed.is_none()).then(|| span.clone());
            Stream::new(context, (chart.id, range.term), own.buffer, uncopied)
        };
        Self {
            streams: range.members().skip(1).map(follower).collect(),
            span,
            phase: Phase::Hailing(BTreeSet::new()),
            made: 0,
            written: 0,
            gated: VecDeque::new(),
            era: context.era,
            stamped: None,
            settled: 0,
            cut: None,
            scale,
            progress: Progress { term: range.term, ..Progress::default() },
        }
    }

    /// Its callers will ask again.
    pub fn close(self, context: &mut Context) -> Scale {
        for (_, gated) in self.gated {
            if let Gated::Reply(caller, id, _) = gated {
                context.reply(caller, id, Ok(Told::Stale));
            }
        }
        self.scale
    }

    /// While a follower is stuck, callers hang up and ask again, and their answers would else pile up.
    pub fn forget(&mut self, caller: Caller) {
        self.gated.retain(|(_, gated)| !matches!(gated, Gated::Reply(own, ..) if *own == caller));
    }

    pub fn hear(&mut self, context: &mut Context, from: BufferId, says: Says) {
        let Some(stream) = self.streams.iter_mut().find(|stream| stream.to == from) else { return };
        match (says, &mut self.phase) {
            (Says::Hail(keys), Phase::Hailing(doubted)) => {
                stream.hailed = true;
                doubted.extend(keys);
            }
            (Says::Ack(last), _) => stream.take_ack(context.now, last),
            (Says::Lack { last, trouble }, _) => {
                stream.take_ack(context.now, last);
                stream.trouble = trouble;
                stream.resend(context);
            }
            _ => {}
        }
        context.has_changed = true;
        self.release(context);
    }

    pub fn tick(&mut self, context: &mut Context) {
        self.streams.iter_mut().for_each(|stream| stream.tick(context));
    }

    pub fn is_open(&self) -> bool {
        matches!(self.phase, Phase::Open)
    }

    /// Whether a write may go ahead. An error if a follower cannot keep it.
    pub fn has_room(&self) -> Result<bool> {
        match self.streams.iter().find_map(|stream| stream.trouble.clone()) {
            Some(trouble) => Err(trouble.context("a server with a copy of the range has failed to write")),
            None => Ok(self.streams.iter().all(|stream| stream.unacked_bytes < WINDOW_BYTES)),
        }
    }

    /// The batch up to which all followers have all.
    fn safe(&self) -> u64 {
        self.streams.iter().filter_map(Stream::first_unacked).min().map_or(self.made, |first| first - 1)
    }

    /// Acts on it once the followers have all that has been written.
    pub fn gate(&mut self, context: &mut Context, gated: Gated) {
        let number = if matches!(gated, Gated::Copied) { self.made } else { self.written };
        self.gated.push_back((if context.breaks(Sabotage::Backups) { 0 } else { number }, gated));
        self.release(context);
    }

    fn release(&mut self, context: &mut Context) {
        let safe = self.safe();
        while self.gated.front().is_some_and(|(number, _)| *number <= safe) {
            let (_, gated) = self.gated.pop_front().expect("it has a first");
            context.has_news |= !matches!(gated, Gated::Reply(..) | Gated::Settled(_));
            match gated {
                Gated::Reply(caller, id, told) => context.reply(caller, id, Ok(told)),
                Gated::Open => self.progress.open = true,
                Gated::Copied => self.progress.copied = true,
                Gated::Settled(commits) => self.progress.settled = commits,
                Gated::Cut(cut) => self.progress.cut = Some(cut),
            }
        }
    }

    /// A client's or a transaction's write. After an error nothing has changed.
    pub fn write(
        &mut self,
        context: &mut Context,
        local: &mut Local,
        edits: Vec<Edit>,
        mut facts: Vec<Fact>,
    ) -> Result<()> {
        let stamp = Some(self.era).filter(|_| !edits.is_empty());
        facts.extend(stamp.filter(|_| stamp > self.stamped).map(Fact::Stamp));
        facts.extend(self.doubt_about(&edits));
        let bytes = self.share(context, local, edits, facts)?;
        self.scale.note(bytes, context.now);
        self.stamped = self.stamped.max(stamp);
        Ok(())
    }

    fn doubt_about(&self, edits: &[Edit]) -> Option<Fact> {
        let key = |edit: &Edit| match edit {
            Edit::Put(key, _) | Edit::Delete(key) => Bytes::copy_from_slice(key),
            Edit::Clear(_) => unreachable!("only whole copies clear"),
        };
        (!self.streams.is_empty() && !edits.is_empty()).then(|| Fact::Doubt {
            term: self.progress.term,
            number: self.made + 1,
            safe: self.safe(),
            keys: edits.iter().map(key).collect(),
        })
    }

    fn share(
        &mut self,
        context: &mut Context,
        local: &mut Local,
        edits: Vec<Edit>,
        facts: Vec<Fact>,
    ) -> Result<usize> {
        local.write(&edits, &facts)?;
        self.made += 1;
        self.written = self.made;
        let batch = Batch { number: self.made, edits, facts };
        let bytes = batch.bytes();
        if !self.streams.is_empty() {
            let batch = Arc::new(batch);
            self.streams.iter_mut().for_each(|stream| stream.send(context, batch.clone(), bytes));
        }
        Ok(bytes)
    }

    /// Takes a step towards being open. True if it could take another at once.
    pub fn prepare(&mut self, context: &mut Context, local: &mut Local, chart: &Chart) -> Result<bool> {
        let is_hailed = self.streams.iter().all(|stream| stream.hailed);
        let has_room = self.streams.iter().all(|stream| stream.unacked_bytes < WINDOW_BYTES / 2);
        match (&mut self.phase, &chart.seed) {
            (Phase::Hailing(doubted), None) if is_hailed => {
                doubted.extend(local.kept.doubts_in(&self.span).cloned());
                let mut edit = |key: &Bytes| {
                    Ok(local
                        .shelf
                        .get(key)?
                        .map_or_else(|| Edit::Delete(key.clone()), |value| Edit::Put(key.clone(), value)))
                };
                let doubted = doubted.iter().filter(|_| !context.breaks(Sabotage::Doubts));
                let edits = doubted.map(&mut edit).collect::<Result<Vec<_>>>()?;
                let mut facts = local.kept.likeness(&self.span);
                facts.extend(self.doubt_about(&edits));
                self.share(context, local, edits, facts)?;
                self.open(context);
            }
            (Phase::Hailing(_), Some(seed)) if is_hailed => {
                let seeded = self.begin_seeding(context, local, chart, seed);
                return Ok(self.note_failure(context, seeded));
            }
            (Phase::Seeding(view, rest), _) if has_room => {
                let read =
                    page(&mut **view, rest, false, u32::MAX).map(|page| (page.rest_of(rest, false), page));
                let seeded = read.and_then(|(rest, page)| self.take_seed(context, local, page, rest));
                return Ok(self.note_failure(context, seeded));
            }
            _ => {}
        }
        Ok(false)
    }

    fn begin_seeding(
        &mut self,
        context: &mut Context,
        local: &mut Local,
        chart: &Chart,
        seed: &Seed,
    ) -> Result<()> {
        let view = seed.stored.then(|| context.room.stored(chart)).transpose()?;
        let mut facts = vec![Fact::Reset(self.span.clone())];
        for (owner, intentions) in &seed.intents {
            let own = intentions.iter().filter(|intention| self.span.contains(&intention.key));
            facts.extend(own.map(|intention| Fact::Intend(owner.clone(), intention.clone())));
        }
        self.share(context, local, vec![Edit::Clear(self.span.clone())], facts)?;
        match view {
            Some(view) => self.phase = Phase::Seeding(view, self.span.clone()),
            None => self.open(context),
        }
        Ok(())
    }

    fn take_seed(
        &mut self,
        context: &mut Context,
        local: &mut Local,
        page: Page,
        left: Option<Span>,
    ) -> Result<()> {
        local.shelf.check_room().and(self.has_room())?;
        self.share(context, local, puts(page).collect(), Vec::new())?;
        match (&mut self.phase, left) {
            (Phase::Seeding(_, rest), Some(left)) => *rest = left,
            _ => self.open(context),
        }
        Ok(())
    }

    /// True if it is still seeding.
    fn note_failure(&mut self, context: &mut Context, seeded: Result<()>) -> bool {
        if let Err(error) = seeded {
            (self.phase, self.progress.failure, context.has_news) = (Phase::Failed, Some(error), true);
        }
        matches!(self.phase, Phase::Seeding(..))
    }

    fn open(&mut self, context: &mut Context) {
        (self.phase, context.has_changed) = (Phase::Open, true);
        self.gate(context, Gated::Open);
    }

    /// Sends a learner one more page. True if it did.
    pub fn copy(&mut self, context: &mut Context, local: &mut Local) -> Result<bool> {
        let is_next = |stream: &&mut Stream| {
            stream.uncopied.is_some() && stream.trouble.is_none() && stream.unacked_bytes < WINDOW_BYTES / 4
        };
        let Some(stream) = self.streams.iter_mut().find(is_next) else { return Ok(false) };
        let span = stream.uncopied.clone().expect("it is a learner's");
        let page = page(&mut *local.shelf, &span, false, u32::MAX)?;
        stream.uncopied = page.rest_of(&span, false);
        // The learner may have had the range before.
        let clear = (span == self.span).then_some(Edit::Clear(span));
        self.made += 1;
        let batch = Batch {
            number: self.made,
            edits: clear.into_iter().chain(puts(page)).collect(),
            facts: Vec::new(),
        };
        let bytes = batch.bytes();
        stream.send(context, Arc::new(batch), bytes);
        if self.streams.iter().all(|stream| stream.uncopied.is_none()) {
            self.gate(context, Gated::Copied);
        }
        Ok(true)
    }
}

fn puts(page: Page) -> impl Iterator<Item = Edit> {
    page.into_cells().map(|(key, value)| Edit::Put(key, value))
}
