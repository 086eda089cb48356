//! A client's use of a table, written once for the library and the simulator. Only its [`Port`] waits.
//!
//! Keys are those of cells, and have been checked against the schema.

mod draft;
mod plain;
mod scan;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

pub use draft::{Draft, Objection};
use millpond_model::{
    Error, Result, bail,
    cells::{Buf, Bytes},
    error,
    table::{Record, Tag},
};
pub use plain::{Expect, Row, add_tags, write_rows};
pub use scan::{Found, IndexScan, RangeCount, Scan, count};

use super::{
    call::{Ask, Call, PAGE_BYTES, Ticket, Told, weight},
    chart::{Chart, Holder},
};

/// A write is repeated for no longer, since its receipts do not last for ever.
pub const RETRY_TIME_MAX: Duration = Duration::from_secs(600);
pub const ROUND_BYTES: usize = 2 * PAGE_BYTES;
/// Many keys are read in their order, which suits the engines, but in so many stripes at once, which suits the servers.
const STRIPES_MAX: usize = 16;
const STRIPE_KEYS: usize = 64;

/// One caller's way to one table.
#[allow(async_fn_in_trait)]
pub trait Port {
    /// With `tries` above 0 the last was of no use so often in a row: ask the root, after a pause that grows with
    /// them, and fail once they have taken too long.
    async fn chart(&mut self, tries: u32) -> Result<Arc<Chart>>;
    /// Sends all, and gives their answers in order. A server that does not answer counts as [`Told::Stale`].
    async fn exchange(&mut self, calls: Vec<(Holder, Call)>) -> Result<Vec<Result<Told>>>;
    fn ticket(&mut self) -> Ticket;
    /// A round of calls has at most so many bytes, and one cell more.
    fn round_bytes(&self) -> usize {
        ROUND_BYTES
    }
}

fn unexpected() -> Error {
    error!(Corrupt, "a table's server gave an answer that does not fit the call")
}

/// Asks the primaries about the items until each has been answered. `take` says how many of a part's items were.
async fn scatter<'a>(
    port: &mut impl Port,
    items: std::ops::Range<usize>,
    key: impl Fn(usize) -> &'a [u8],
    ask: impl Fn(&[usize]) -> Ask,
    mut take: impl FnMut(&[usize], Told) -> Result<usize>,
) -> Result<()> {
    let (mut left, mut tries, mut written): (Vec<_>, _, _) = (items.collect(), 0, None);
    while !left.is_empty() {
        let chart = port.chart(tries).await?;
        if written.is_some_and(|id| id != chart.id) {
            bail!(
                Unavailable,
                "it was opened anew from the directory during a write, whose outcome is not known"
            );
        }
        let parts = divide(&chart, std::mem::take(&mut left), &key);
        let call = |(id, (term, primary, items)): (u32, &(u64, Holder, Vec<usize>))| {
            (*primary, Call { id, table: chart.id, term: *term, ask: ask(items) })
        };
        let calls: Vec<_> = (0..).zip(&parts).map(call).collect();
        written = matches!(calls[0].1.ask, Ask::Write { .. } | Ask::Intend { .. }).then_some(chart.id);
        let mut is_stale = false;
        for ((.., items), told) in parts.iter().zip(port.exchange(calls).await?) {
            let done = match told? {
                Told::Stale => 0,
                told => take(items, told)?,
            };
            is_stale |= done == 0;
            left.extend(items.get(done..).ok_or_else(unexpected)?);
        }
        left.sort_unstable();
        tries = if is_stale { tries + 1 } else { 0 };
    }
    Ok(())
}

fn divide<'a>(
    chart: &Chart,
    items: Vec<usize>,
    key: impl Fn(usize) -> &'a [u8],
) -> Vec<(u64, Holder, Vec<usize>)> {
    if items.len() == 1 || chart.ranges.len() == 1 {
        let range = chart.range_of(key(items[0]));
        return vec![(range.term, range.primary(), items)];
    }
    let mut parts = BTreeMap::new();
    for item in items {
        let range = chart.range_of(key(item));
        parts.entry(range.term).or_insert_with(|| (range.term, range.primary(), Vec::new())).2.push(item);
    }
    parts.into_values().collect()
}

/// Cuts items of these sizes into rounds.
fn rounds(round_bytes: usize, sizes: impl ExactSizeIterator<Item = usize>) -> Vec<std::ops::Range<usize>> {
    let (mut rounds, mut start, mut bytes, count) = (Vec::new(), 0, 0, sizes.len());
    for (end, size) in (1..).zip(sizes) {
        bytes += size;
        if bytes >= round_bytes || end == count {
            rounds.push(start..end);
            (start, bytes) = (end, 0);
        }
    }
    rounds
}

async fn get_cells(port: &mut impl Port, keys: &[Bytes], patient: bool) -> Result<Vec<Option<Bytes>>> {
    let (mut cells, mut order) = (vec![None; keys.len()], (0..keys.len()).collect::<Vec<_>>());
    if keys.len() > STRIPE_KEYS {
        order = striped(keys, port.chart(0).await?.ranges.len().min(STRIPES_MAX));
    }
    // The keys that do not fit an answer are sent again, so a round has as many as fitted the last.
    let (mut start, mut count) = (0, STRIPE_KEYS);
    while start < keys.len() {
        let (round, mut bytes) = (start..keys.len().min(start + count), 0);
        let ask = |items: &[usize]| Ask::Get {
            keys: items.iter().map(|&item| keys[order[item]].clone()).collect(),
            patient,
        };
        let take = |items: &[usize], told| {
            let Told::Values(values) = told else { return Err(unexpected()) };
            let taken = items.iter().map(|&item| order[item]).zip(values).map(|(position, value)| {
                bytes += weight(&keys[position], value.as_deref().unwrap_or_default());
                cells[position] = value;
            });
            Ok(taken.count())
        };
        scatter(port, round.clone(), |item| &keys[order[item]], ask, take).await?;
        (start, count) = (round.end, (round.len() * port.round_bytes() / bytes).clamp(1, 4 * count));
    }
    Ok(cells)
}

/// The positions of the keys, in the order in which to read them.
fn striped(keys: &[Bytes], stripes: usize) -> Vec<usize> {
    // Comparing these numbers spares most looks at the keys, and so most cache misses.
    let head = |key: &Bytes| u128::from_be_bytes(std::array::from_fn(|at| key.get(at).copied().unwrap_or(0)));
    let mut sorted: Vec<_> = keys.iter().map(head).zip(0..).collect();
    sorted.sort_unstable_by(|a: &(u128, usize), b| a.0.cmp(&b.0).then_with(|| keys[a.1].cmp(&keys[b.1])));
    let runs: Vec<_> = sorted.chunks(STRIPE_KEYS).collect();
    let depth = runs.len().div_ceil(stripes);
    let across = (0..depth).flat_map(|first| runs[first..].iter().step_by(depth));
    across.flat_map(|run| run.iter().map(|own| own.1)).collect()
}

/// The values of these records.
pub async fn get(port: &mut impl Port, keys: &[Bytes]) -> Result<Vec<Option<Bytes>>> {
    get_cells(port, keys, false).await?.into_iter().map(|cell| cell.map(value_of).transpose()).collect()
}

/// The user's bytes in a record's cell.
pub fn value_of(mut cell: Bytes) -> Result<Bytes> {
    let skipped = cell.len() - Record::decode(&cell)?.value.len();
    cell.advance(skipped);
    Ok(cell)
}

fn tags_of(cell: Option<&Bytes>) -> Result<Vec<Tag>> {
    cell.map_or(Ok(Vec::new()), |cell| Ok(Record::decode(cell)?.tags))
}
