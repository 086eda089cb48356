//! One server's part in tables: it leads some ranges, and follows the primaries of others.
//!
//! It has a driver of its own, apart from the [`Node`](crate::node::Node), through which it reaches the root. The
//! driver tells it the time after it has received a batch of input and before it hands that over, since a lease is
//! judged by that time. Unlike the node's, this clock runs on while the process is stopped.

mod calls;
mod intents;
mod kept;
mod lead;
mod scale;
mod snapshots;
mod stream;
mod table;

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use millpond_model::{
    BufferId, Result, Serial,
    cells::{Shelf, View},
    table::Engine,
};
pub use snapshots::Snapshots;
pub use stream::Word;
use table::Table;

use super::{
    call::{Call, Reply, Told},
    chart::{Chart, Holder, TableId},
    orders::{Book, LEASE, Orders, Stock},
};
use crate::{node::Sabotage, peer::Peer};

const TICK: Duration = Duration::from_millis(50);
/// How often it asks the root while a call waits for a transaction's outcome.
const HASTY_TICK: Duration = Duration::from_millis(2);
const STOCK_PERIOD: Duration = Duration::from_millis(200);
const STOCKS_MAX: usize = 8;

/// A shelf, with its last summary and the notes after that.
pub type Opened = (Box<dyn Shelf>, Vec<Vec<u8>>);

/// Where a server's shelves are, and the directory's tables.
pub trait Room {
    fn list(&mut self) -> Result<Vec<TableId>>;
    fn create(&mut self, table: TableId, engine: Engine) -> Result<Box<dyn Shelf>>;
    fn open(&mut self, table: TableId) -> Result<Opened>;
    fn remove(&mut self, table: TableId) -> Result<()>;
    fn stored(&mut self, chart: &Chart) -> Result<Box<dyn View>>;
}

/// The driver's name for a client's connection.
pub type Caller = u64;

#[derive(Debug)]
pub enum Output {
    Reply(Caller, Reply),
    /// It may be lost.
    Tell(Peer, Word),
    /// For [`crate::node::Node::handle_stock`].
    Stock(Stock),
    Warn(String),
}

/// What all tables and ranges of the server share.
struct Context {
    own: Holder,
    room: Box<dyn Room>,
    now: Duration,
    outputs: VecDeque<Output>,
    book: BTreeMap<BufferId, Peer>,
    snapshots: Snapshots,
    /// From the last orders.
    era: Serial,
    frozen: bool,
    cut: Option<Serial>,
    answered: u64,
    /// The root should get a stock as soon as it has answered the last.
    has_news: bool,
    /// A call that waits may be able to go on.
    has_changed: bool,
    sabotage: Option<Sabotage>,
}

pub struct Tables {
    context: Context,
    all: BTreeMap<TableId, Table>,
    parked: Vec<Parked>,
    /// The stocks that have not been answered, and when each was sent.
    unanswered: VecDeque<(u64, Duration)>,
    stocks_made: u64,
    book_digest: u64,
    stocked_at: Duration,
    leased_until: Duration,
    ticked_at: Duration,
}

struct Parked {
    caller: Caller,
    call: Call,
    since: Duration,
    /// The first stock after it came. The answer to that is newer than anything that its client knew.
    stock: u64,
    wait: calls::Wait,
}

impl Context {
    fn tell(&mut self, to: BufferId, word: Word) {
        self.outputs.extend(self.book.get(&to).map(|&peer| Output::Tell(peer, word)));
    }

    fn reply(&mut self, caller: Caller, id: u32, told: Result<Told>) {
        self.outputs.push_back(Output::Reply(caller, Reply { id, told }));
    }

    fn breaks(&self, rule: Sabotage) -> bool {
        self.sabotage == Some(rule)
    }
}

impl Tables {
    pub fn new(own: Holder, room: Box<dyn Room>, snapshots: Snapshots) -> Self {
        let (now, outputs, book, era, frozen, cut, answered, has_changed, sabotage) = Default::default();
        let has_news = true;
        let context = Context {
            own,
            room,
            now,
            outputs,
            book,
            snapshots,
            era,
            frozen,
            cut,
            answered,
            has_news,
            has_changed,
            sabotage,
        };
        let (all, parked, unanswered, stocks_made, stocked_at, leased_until, ticked_at) = Default::default();
        Self {
            context,
            all,
            parked,
            unanswered,
            stocks_made,
            book_digest: 0,
            stocked_at,
            leased_until,
            ticked_at,
        }
    }

    /// For the simulator alone.
    pub fn sabotage(&mut self, rule: Sabotage) {
        self.context.sabotage = Some(rule);
    }

    pub fn handle_time(&mut self, now: Duration) {
        self.context.now = now;
    }

    pub fn handle_call(&mut self, caller: Caller, call: Call) {
        let (since, stock) = (self.context.now, self.stocks_made + 1);
        self.try_call(Parked { caller, call, since, stock, wait: calls::Wait::Range });
    }

    pub fn handle_hang_up(&mut self, caller: Caller) {
        self.parked.retain(|parked| parked.caller != caller);
        self.all.values_mut().flat_map(|table| table.leads.values_mut()).for_each(|lead| lead.forget(caller));
    }

    pub fn handle_word(&mut self, from: BufferId, word: Word) {
        match self.all.get_mut(&word.table).filter(|table| word.term <= table.chart.version) {
            Some(table) => table.handle_word(&mut self.context, from, word),
            None => self.context.has_news = true,
        }
    }

    /// With `None` the root asks for a stock.
    pub fn handle_orders(&mut self, orders: Option<Orders>) {
        let context = &mut self.context;
        let Some(Orders { answers, era, frozen, cut, tables, book }) = orders else {
            return self.send_stock();
        };
        if answers <= context.answered {
            return;
        }
        let answered = self.unanswered.partition_point(|stock| stock.0 <= answers);
        self.unanswered.drain(..answered).for_each(|(_, sent_at)| self.leased_until = sent_at + LEASE);
        let is_first = std::mem::replace(&mut context.answered, answers) == 0;
        context.has_news |= era != context.era;
        (context.era, context.frozen, context.cut, context.has_changed) = (era, frozen, cut, true);
        if let Some(Book { peers, digest }) = book {
            context.book.extend(peers.into_iter().map(|peer| (peer.buffer, peer)));
            self.book_digest = digest;
        }
        context.snapshots.keep(cut);

        let is_gone = |id: &TableId| tables.iter().all(|brief| brief.id != *id);
        let mut gone = if is_first { context.room.list().unwrap_or_default() } else { Vec::new() };
        gone.retain(is_gone);
        for (id, table) in self.all.extract_if(.., |id, _| is_gone(id)) {
            table.close(context);
            gone.push(id);
        }
        let failures: Vec<_> = gone.into_iter().filter_map(|id| context.room.remove(id).err()).collect();
        context.outputs.extend(failures.iter().map(|error| Output::Warn(error.to_string())));
        for brief in tables {
            if let Some(chart) = brief.chart.clone().filter(|_| !self.all.contains_key(&brief.id)) {
                self.all.insert(brief.id, Table::open(context, chart));
            }
            self.all.get_mut(&brief.id).into_iter().for_each(|table| table.obey(context, &brief));
        }
    }

    pub fn advance(&mut self) {
        let context = &mut self.context;
        let is_tick = context.now - self.ticked_at >= TICK;
        if is_tick {
            (self.ticked_at, context.has_changed) = (context.now, true);
            for (id, error) in context.snapshots.take_damage() {
                self.all.get_mut(&id).into_iter().for_each(|table| table.fail(context, &error));
            }
        }
        self.all.values_mut().for_each(|table| table.advance(context, is_tick));
        if std::mem::take(&mut context.has_changed) {
            std::mem::take(&mut self.parked).into_iter().for_each(|parked| self.try_call(parked));
        }
        if self.stock_due_at().is_some_and(|due_at| self.context.now >= due_at) {
            self.send_stock();
        }
    }

    /// How soon the driver should call [`Self::advance`] if there is no input. With `None` there is no need.
    pub fn patience(&self) -> Option<Duration> {
        if self.all.values().any(Table::is_busy) {
            return Some(Duration::ZERO);
        }
        Some(self.stock_due_at()?.min(self.ticked_at + TICK).saturating_sub(self.context.now))
    }

    pub fn poll_output(&mut self) -> Option<Output> {
        self.context.outputs.pop_front()
    }

    fn stock_due_at(&self) -> Option<Duration> {
        let waits = |wait| self.parked.iter().any(|parked| parked.wait == wait);
        let delay = match self.unanswered.is_empty() {
            true if self.context.has_news || waits(calls::Wait::Orders) => Duration::ZERO,
            true if waits(calls::Wait::Outcome) => HASTY_TICK,
            true if self.all.is_empty() => return None,
            _ => STOCK_PERIOD,
        };
        Some(self.stocked_at + delay)
    }

    fn send_stock(&mut self) {
        let context = &mut self.context;
        (self.stocks_made, self.stocked_at, context.has_news) = (self.stocks_made + 1, context.now, false);
        self.unanswered.push_back((self.stocks_made, context.now));
        self.unanswered.drain(..self.unanswered.len().saturating_sub(STOCKS_MAX));
        let tables = self.all.values().map(Table::report).collect();
        context.outputs.push_back(Output::Stock(Stock {
            number: self.stocks_made,
            era: context.era,
            book: self.book_digest,
            tables,
        }));
    }
}
