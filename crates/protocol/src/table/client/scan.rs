//! Scans across ranges, a page at a time.

use millpond_model::{
    Result,
    cells::{Bytes, Span},
    table::{IndexSchema, RECORDS, SPACE_BYTES, Tag, span_of},
};
use serde::{Deserialize, Serialize};

use super::{Port, get_cells, tags_of, unexpected, value_of};
use crate::table::{
    call::{Ask, Call, Told},
    chart::Holder,
};

#[derive(Clone, Serialize, Deserialize)]
pub struct Scan {
    /// `None` at the end.
    rest: Option<Span>,
    reverse: bool,
}

/// Asks the range in which `span` begins, and returns the part of `span` that it asked about.
async fn ask_first(
    port: &mut impl Port,
    span: &Span,
    reverse: bool,
    ask: impl Fn(Span) -> Ask,
) -> Result<(Span, Holder, Told)> {
    for tries in 0.. {
        let chart = port.chart(tries).await?;
        let (part, range) = chart.first_of(span, reverse);
        let call = Call { id: 0, table: chart.id, term: range.term, ask: ask(part.clone()) };
        match port.exchange(vec![(range.primary(), call)]).await?.pop().ok_or_else(unexpected)?? {
            Told::Stale => {}
            told => return Ok((part, range.primary(), told)),
        }
    }
    unreachable!("the port gives up")
}

impl Scan {
    pub fn new(span: Span, reverse: bool) -> Self {
        Self { rest: Some(span), reverse }
    }

    /// The next cells: at most `limit`, and none only at the end.
    pub async fn next(&mut self, port: &mut impl Port, limit: u32) -> Result<Vec<(Bytes, Bytes)>> {
        let reverse = self.reverse;
        while let Some(span) = self.rest.clone().filter(|span| !span.is_empty()) {
            let (part, _, told) =
                ask_first(port, &span, reverse, |span| Ask::Scan { span, reverse, limit }).await?;
            let Told::Page(page) = told else { return Err(unexpected()) };
            self.rest = page.rest_of(&span, reverse).or_else(|| span.without(&part).next());
            if !page.is_empty() {
                return Ok(page.into_cells().collect());
            }
        }
        Ok(Vec::new())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct IndexScan {
    scan: Scan,
    index: IndexSchema,
    /// For a box: the lowest encoded value of each field, and the one above the highest.
    sides: Vec<(Bytes, Bytes)>,
}

/// A record, by one of its index keys.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    /// Encoded, without a space.
    pub index_key: Bytes,
    pub key: Bytes,
    pub value: Bytes,
}

impl IndexScan {
    pub fn new(index: IndexSchema, span: Span, reverse: bool) -> Self {
        Self { scan: Scan::new(span, reverse), index, sides: Vec::new() }
    }

    /// The corners are encoded, with all their fields.
    pub fn within(index: IndexSchema, space: u16, low: &[u8], high: &[u8]) -> Self {
        let side = |(low, high)| (Bytes::copy_from_slice(low), Bytes::copy_from_slice(high));
        let sides: Vec<_> = index.key.split(low).zip(index.key.split(high)).map(side).collect();
        let at = |key: &[u8]| Bytes::from([&space.to_be_bytes(), key].concat());
        let span = Span { start: at(low), stop: Some(at(&sides[0].1)) };
        let rest = sides.iter().all(|(low, high)| low < high).then_some(span);
        Self { scan: Scan { rest, reverse: false }, index, sides }
    }

    /// For an entry outside the box, a key up to which no later entry is inside.
    fn skip_from(&self, entry: &[u8]) -> Option<Bytes> {
        let mut prefix = entry[..SPACE_BYTES].to_vec();
        for (field, (low, high)) in self.index.key.split(&entry[SPACE_BYTES..]).zip(&self.sides) {
            if *field < **low {
                return Some([&prefix, &**low].concat().into());
            } else if *field >= **high {
                while prefix.pop_if(|last| *last == u8::MAX).is_some() {}
                *prefix.last_mut().expect("no space is that high") += 1;
                return Some(prefix.into());
            }
            prefix.extend(field);
        }
        None
    }

    /// The next records: at most `limit`, and none only at the end.
    pub async fn next(&mut self, port: &mut impl Port, limit: u32) -> Result<Vec<Found>> {
        loop {
            let mut entries = self.scan.next(port, limit).await?;
            let Some((last, _)) = entries.last() else { return Ok(Vec::new()) };
            if let Some((start, rest)) = self.skip_from(last).zip(self.scan.rest.as_mut()) {
                *rest = rest.clip(&Span { start, stop: None });
            }
            entries.retain(|(key, _)| self.skip_from(key).is_none());
            let named = entries.iter().map(|(key, value)| Tag::of_entry(&self.index, key, value));
            let (tags, keys): (Vec<_>, Vec<_>) = named.collect::<Result<_>>()?;
            let mut found = Vec::new();
            for ((cell, key), tag) in get_cells(port, &keys, false).await?.into_iter().zip(keys).zip(tags) {
                // A unique value has one entry, whichever put wrote it.
                let counts = tags_of(cell.as_ref())?
                    .iter()
                    .any(|own| *own == tag || (tag.unique && own.is_like(&tag)));
                if let Some(cell) = cell.filter(|_| counts) {
                    found.push(Found { index_key: tag.key, key, value: value_of(cell)? });
                }
            }
            if !found.is_empty() {
                return Ok(found);
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct RangeCount {
    pub primary: Holder,
    pub records: u64,
    /// The lowest key and the highest.
    pub ends: Option<(Bytes, Bytes)>,
}

/// Counts the records of each range.
pub async fn count(port: &mut impl Port) -> Result<Vec<RangeCount>> {
    let (mut ranges, mut rest, mut is_new) = (Vec::<RangeCount>::new(), Some(span_of(RECORDS)), true);
    while let Some(span) = rest {
        let (part, primary, told) = ask_first(port, &span, false, Ask::Count).await?;
        let Told::Counted(count) = told else { return Err(unexpected()) };
        ranges.extend(is_new.then_some(RangeCount { primary, records: 0, ends: None }));
        let range = ranges.last_mut().expect("it has begun one");
        range.records += count.cells;
        rest = span.without(&part).next();
        if let Some((first, last)) = count.ends {
            rest = if count.done { rest } else { Some(span.past(&last, false)) };
            range.ends = Some((range.ends.take().map_or(first, |ends| ends.0), last));
        }
        is_new = count.done;
    }
    Ok(ranges)
}
