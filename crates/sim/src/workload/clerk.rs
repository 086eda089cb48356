//! One process's calls on tables, each of which it shows the checkers.

use std::{collections::BTreeMap, ops::Range, rc::Rc, time::Duration};

use millpond_model::{Result, cells::Bytes, table::RECORDS};
use millpond_protocol::table::client::{self, Expect, IndexScan, Row, Scan};

use super::{
    BADGES, COLORS, Value,
    office::{KEY_GAP, Office},
    value::{key_of, number_in, record_key, span_in},
};
use crate::{
    Probe, World,
    check::{Access, Call, Invariant, Rows, Sight, unique},
    client::Table,
};

pub(super) const EVERYTHING: Range<u32> = 0..u32::MAX;

/// One table as one process uses it.
pub(super) struct Clerk {
    pub office: Rc<Office>,
    pub world: Rc<World>,
    pub table: Table,
}

pub(super) fn row(key: u32, value: Option<Value>) -> Row {
    Row { key: record_key(key), cell: value.map(Value::cell) }
}

pub(super) fn expecting(value: Option<Value>) -> Expect {
    value.map_or(Expect::Absent, |value| Expect::Value(value.bytes()))
}

impl Clerk {
    /// Notes a call in the life that it knows, with an outcome that is not known yet.
    pub fn note(&self, start: Duration, accesses: BTreeMap<u32, Access>, bond: Option<usize>) -> usize {
        let (process, life) = (&self.table.client.process, (self.world.store, self.table.known().id));
        trace!(process, "in {} {:?}, of {bond:?}: {accesses:?}", self.table.name, life.1);
        let mut records = self.world.records.borrow_mut();
        records.keys.extend(accesses.keys());
        records.calls.push(Call { who: process.name.clone(), life, start, end: None, accesses, bond });
        records.calls.len() - 1
    }

    pub fn begin_read(&mut self) -> Duration {
        self.table.answered_by.clear();
        self.world.now()
    }

    /// Of one that was answered in several lives, nothing can be said.
    pub fn end_read(&self, start: Duration, accesses: BTreeMap<u32, Access>) {
        if self.table.answered_by.iter().eq([&self.table.known().id]) {
            let call = self.note(start, accesses, None);
            self.world.records.borrow_mut().calls[call].end = Some(self.world.now());
        }
    }

    pub fn end_get(&self, start: Duration, keys: &[u32], found: &[Option<Bytes>]) -> Vec<Option<Value>> {
        let values: Vec<_> = found.iter().map(|bytes| bytes.as_deref().map(Value::of)).collect();
        self.end_read(
            start,
            keys.iter().zip(&values).map(|(&key, &value)| (key, Access::read(Sight::Is(value)))).collect(),
        );
        values
    }

    async fn get(&mut self, keys: &[u32]) -> Result<Vec<Option<Value>>> {
        let (start, cells) = (self.begin_read(), keys.iter().copied().map(record_key).collect::<Vec<_>>());
        let found = client::get(&mut self.table, &cells).await?;
        Ok(self.end_get(start, keys, &found))
    }

    pub async fn read_something(&mut self) -> Result<()> {
        let (office, world) = (self.office.clone(), self.world.clone());
        let (rng, first) = (&world.rng, world.rng.within(1..=4) as u32);
        match rng.within(0..=7) {
            0 => {
                let start = office.keys(1)[0];
                let keys = if rng.one_in(3) { EVERYTHING } else { start..start + first * 2 * KEY_GAP };
                self.scan(keys).await.map(drop)
            }
            1 if office.is_indexed => {
                self.scan_index(rng.pick(&[COLORS, BADGES]), first..first + 3).await.map(drop)
            }
            _ => self.get(&office.keys(rng.pick(&[1, 1, 4]))).await.map(drop),
        }
    }

    /// Such a program needs no other node, so it goes on when its own is cut off.
    pub async fn read_locally(&mut self) -> Result<()> {
        let own = self.table.client.process.machine.log().map(|log| log.id);
        let mut keys = self.office.keys(24);
        keys.retain(|&key| Some(self.table.known().range_of(&record_key(key)).primary().buffer) == own);
        if keys.is_empty() { self.table.refresh().await } else { self.get(&keys).await.map(drop) }
    }

    pub async fn write_something(&mut self) -> Result<()> {
        let (office, world) = (self.office.clone(), self.world.clone());
        let keys = office.keys(world.rng.pick(&[1, 1, 1, 6]));
        let expected = match world.rng.within(0..=7) {
            0 => Some(None),
            1 | 2 => self.get(&keys[..1]).await?.pop(),
            _ => None,
        };
        let value = || (expected.is_some() || !world.rng.one_in(5)).then(|| office.value(false));
        let writes: Vec<_> = keys.into_iter().map(|key| (key, value())).collect();
        let sight = expected.map_or(Sight::Nothing, Sight::Is);
        let accesses =
            writes.iter().map(|&(key, value)| (key, Access { sight: sight.clone(), write: Some(value) }));
        let call = self.note(world.now(), accesses.collect(), None);
        let rows = writes.iter().map(|&(key, value)| row(key, value)).collect();
        let refused =
            client::write_rows(&mut self.table, rows, &expected.map_or(Expect::Anything, expecting)).await?;
        trace!(self.table.client.process, "has written, but for {refused:?}");
        let call = &mut world.records.borrow_mut().calls[call];
        call.end = Some(world.now());
        for key in refused {
            world.probe(Probe::PutRefused);
            let expected = expected.expect("only a write that expects something is refused");
            call.accesses.insert(key_of(&key), Access::read(Sight::IsNot(expected)));
        }
        Ok(())
    }

    async fn scan(&mut self, keys: Range<u32>) -> Result<Rows> {
        let (world, start) = (self.world.clone(), self.begin_read());
        let (reverse, limit) = (world.rng.one_in(2), world.rng.pick(&[3, 1000]));
        let (mut scan, mut found) = (Scan::new(span_in(RECORDS, &keys), reverse), Vec::new());
        while let page @ [_, ..] = &scan.next(&mut self.table, limit).await?[..] {
            found.extend(page.iter().map(|(key, cell)| (key_of(key), Value::in_cell(cell))));
        }
        let is_in_order = found.is_sorted_by(|a, b| if reverse { a.0 > b.0 } else { a.0 < b.0 });
        world.check(
            Invariant::Linearizable
                .demands(is_in_order && found.iter().all(|own| keys.contains(&own.0)), || {
                    format!("a scan of {keys:?} gave {found:?}")
                }),
        );
        let rows = found.into_iter().collect();
        let sights = world.records.borrow().sights(|key| keys.contains(key), &rows);
        self.end_read(start, sights);
        Ok(rows)
    }

    /// The records with these keys in an index.
    async fn scan_index(&mut self, space: u16, keys: Range<u32>) -> Result<Vec<(u32, Value)>> {
        let (world, start) = (self.world.clone(), self.begin_read());
        let index = self.table.known().schema.index_in(space).expect("it is indexed").clone();
        let (mut scan, mut found) =
            (IndexScan::new(index, span_in(space, &keys), world.rng.one_in(2)), Vec::new());
        while let page @ [_, ..] = &scan.next(&mut self.table, world.rng.pick(&[3, 1000])).await?[..] {
            for own in page {
                let (index_key, value) = (number_in(&own.index_key), Value::of(&own.value));
                world.check(
                    Invariant::Indexed
                        .demands(keys.contains(&index_key) && value.key_in(space) == Some(index_key), || {
                            format!("a scan of {keys:?} in index {space} gave {value:?} under {index_key}")
                        }),
                );
                found.push((key_of(&own.key), value));
            }
        }
        let unlisted = |&key| (key, Access::read(Sight::Unlisted(space, keys.clone())));
        let mut sights: BTreeMap<_, _> = world.records.borrow().keys.iter().map(unlisted).collect();
        sights.extend(found.iter().map(|&(key, value)| (key, Access::read(Sight::Is(Some(value))))));
        self.end_read(start, sights);
        Ok(found)
    }

    /// Nobody else uses the table, so its indexes and its count agree with it exactly.
    pub async fn audit(&mut self) -> Result<()> {
        let (world, life) = (self.world.clone(), self.table.known().id);
        let rows = self.scan(EVERYTHING).await?;
        world.check(unique(&rows));
        let count: u64 = client::count(&mut self.table).await?.iter().map(|range| range.records).sum();
        let mut checked = Invariant::Linearizable.demands(count == rows.len() as u64, || {
            format!("a table of {} records counts {count}", rows.len())
        });
        for space in [COLORS, BADGES].into_iter().take(self.table.known().schema.indexes.len()) {
            let mut found = self.scan_index(space, EVERYTHING).await?;
            found.sort();
            let due: Vec<_> = rows.clone().into_iter().filter(|own| own.1.key_in(space).is_some()).collect();
            checked = checked.and(
                Invariant::Indexed
                    .demands(found == due, || format!("index {space} has {found:?}, not {due:?}")),
            );
        }
        // It may have come upon damage that cost the table its life.
        if self.table.known().id == life {
            world.check(checked);
        }
        Ok(())
    }
}
