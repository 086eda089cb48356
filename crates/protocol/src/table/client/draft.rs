//! One member's reads and writes of one table in a transaction. Nothing is written before its commit.

use std::collections::{BTreeMap, BTreeSet};

use millpond_model::{
    Result, bail,
    cells::Bytes,
    table::{Record, Tag},
    units::format_bytes,
};

use super::{
    Expect, Port, Row, get_cells, plain::removal_of, rounds, scatter, tags_of, unexpected, value_of,
};
use crate::table::call::{Ask, Intention, Owner, Told, Write, digest, weight};

pub const DRAFT_BYTES_MAX: usize = 128 << 20;

#[derive(Default)]
pub struct Draft {
    /// What it first saw of each cell.
    seen: BTreeMap<Bytes, u128>,
    rows: BTreeMap<Bytes, Option<Bytes>>,
    bytes: usize,
}

/// Why a transaction cannot commit.
#[derive(Clone, Debug, PartialEq)]
pub enum Objection {
    /// This cell has changed since it was read, or another transaction holds it.
    Changed(Bytes),
    /// The record with this key has the tag's value in a unique index.
    Taken(Tag, Bytes),
}

impl Draft {
    pub fn is_empty(&self) -> bool {
        self.seen.is_empty() && self.rows.is_empty()
    }

    /// Its own writes, and else what the table has.
    async fn cells(&mut self, port: &mut impl Port, keys: &[Bytes]) -> Result<Vec<Option<Bytes>>> {
        let unwritten: Vec<_> = keys.iter().filter(|key| !self.rows.contains_key(*key)).cloned().collect();
        let mut found = get_cells(port, &unwritten, true).await?.into_iter();
        let cell = |key: &Bytes| {
            self.rows.get(key).cloned().unwrap_or_else(|| {
                let cell = found.next().expect("it was asked for");
                self.seen.entry(key.clone()).or_insert_with(|| digest(cell.as_deref()));
                cell
            })
        };
        Ok(keys.iter().map(cell).collect())
    }

    pub async fn get(&mut self, port: &mut impl Port, keys: &[Bytes]) -> Result<Vec<Option<Bytes>>> {
        self.cells(port, keys).await?.into_iter().map(|cell| cell.map(value_of).transpose()).collect()
    }

    /// Returns the keys that are not as expected. With any, it takes no row.
    pub async fn write(
        &mut self,
        port: &mut impl Port,
        rows: Vec<Row>,
        expect: &Expect,
    ) -> Result<Vec<Bytes>> {
        let keys: Vec<_> =
            rows.iter().filter(|_| *expect != Expect::Anything).map(|row| row.key.clone()).collect();
        let mut refused = Vec::new();
        for (cell, key) in self.cells(port, &keys).await?.iter().zip(keys) {
            refused.extend((!expect.is_met_by(cell.as_deref())?).then_some(key));
        }
        if refused.is_empty() {
            self.take(rows)?;
        }
        Ok(refused)
    }

    /// Returns the keys that have no record. The others get their tags.
    pub async fn add_tags(&mut self, port: &mut impl Port, tags: Vec<(Bytes, Tag)>) -> Result<Vec<Bytes>> {
        let keys: Vec<_> = tags.iter().map(|(key, _)| key.clone()).collect();
        let (mut rows, mut absent) = (Vec::new(), Vec::new());
        for (cell, (key, tag)) in self.cells(port, &keys).await?.into_iter().zip(tags) {
            match cell {
                Some(cell) => rows.push(Row { key, cell: Some(Record::decode(&cell)?.tagged(tag).encode()) }),
                None => absent.push(key),
            }
        }
        self.take(rows).map(|()| absent)
    }

    fn take(&mut self, rows: Vec<Row>) -> Result<()> {
        let size = |key: &[u8], cell: &Option<Bytes>| weight(key, cell.as_deref().unwrap_or_default());
        if self.bytes + rows.iter().map(|row| size(&row.key, &row.cell)).sum::<usize>() > DRAFT_BYTES_MAX {
            bail!(
                Full,
                "a rank may write {} to it in one transaction; use several",
                format_bytes(DRAFT_BYTES_MAX as u64)
            );
        }
        for Row { key, cell } in rows {
            self.bytes += size(&key, &cell);
            self.bytes -= self.rows.insert(key.clone(), cell).map_or(0, |old| size(&key, &old));
        }
        Ok(())
    }

    /// All that it needs of the table's cells, index entries included.
    pub async fn intentions(mut self, port: &mut impl Port) -> Result<Result<Vec<Intention>, Objection>> {
        let (mut writes, mut tags) = (BTreeMap::new(), Vec::new());
        if !port.chart(0).await?.schema.indexes.is_empty() {
            // This commit replaces whatever the record is by then, so these entries are dead either way.
            let keys: Vec<_> = self.rows.keys().cloned().collect();
            for (old, key) in get_cells(port, &keys, true).await?.iter().zip(&keys) {
                writes.extend(tags_of(old.as_ref())?.iter().map(|tag| removal_of(key, tag)));
            }
        }
        for (key, cell) in &self.rows {
            tags.extend(tags_of(cell.as_ref())?.into_iter().map(|tag| (key.clone(), tag)));
        }
        if let Some(objection) = self.claim_unique(port, &tags).await? {
            return Ok(Err(objection));
        }
        writes.extend(
            tags.iter().map(|(key, tag)| tag.entry(key)).map(|(key, value)| (key, Write::Put(value))),
        );
        writes.extend(self.rows.into_iter().map(|(key, cell)| (key, cell.map_or(Write::Delete, Write::Put))));
        let keys: BTreeSet<_> = writes.keys().chain(self.seen.keys()).cloned().collect();
        let intention =
            |key| Intention { seen: self.seen.get(&key).copied(), write: writes.remove(&key), key };
        Ok(Ok(keys.into_iter().map(intention).collect()))
    }

    /// No record can come to have a unique value without writing its entry, so having seen the entry is enough.
    async fn claim_unique(
        &mut self,
        port: &mut impl Port,
        tags: &[(Bytes, Tag)],
    ) -> Result<Option<Objection>> {
        let mut wanted = BTreeMap::new();
        for (key, tag) in tags.iter().filter(|(_, tag)| tag.unique) {
            if let Some((other, _)) = wanted.insert(tag.entry(key).0, (key, tag)) {
                return Ok(Some(Objection::Taken(tag.clone(), other.clone())));
            }
        }
        let (entries, mut named) = (wanted.keys().cloned().collect::<Vec<_>>(), Vec::new());
        for (entry, (_, tag)) in self.cells(port, &entries).await?.into_iter().zip(wanted.into_values()) {
            named.extend(
                entry
                    .map(|value| (Tag::record_in(&value), tag))
                    .filter(|(key, _)| !self.rows.contains_key(key)),
            );
        }
        let keys: Vec<_> = named.iter().map(|(key, _)| key.clone()).collect();
        for (cell, (key, tag)) in get_cells(port, &keys, true).await?.iter().zip(named) {
            if tags_of(cell.as_ref())?.iter().any(|own| own.is_like(tag)) {
                return Ok(Some(Objection::Taken(tag.clone(), key)));
            }
        }
        Ok(None)
    }

    /// Leaves the intents at the primaries. Unless all are there, the member must vote against its transaction.
    pub async fn lodge(
        port: &mut impl Port,
        owner: &Owner,
        intentions: &[Intention],
    ) -> Result<Option<Objection>> {
        let mut objection = None;
        for round in rounds(port.round_bytes(), intentions.iter().map(Intention::bytes)) {
            let ticket = port.ticket();
            let ask = |items: &[usize]| {
                let intentions = items.iter().map(|&item| intentions[item].clone()).collect();
                Ask::Intend { ticket, owner: owner.clone(), intentions }
            };
            let take = |items: &[usize], told| {
                let Told::Written { mut refused, .. } = told else { return Err(unexpected()) };
                objection = objection.take().or(refused.pop().map(Objection::Changed));
                Ok(items.len())
            };
            scatter(port, round, |item| &intentions[item].key, ask, take).await?;
            if objection.is_some() {
                break;
            }
        }
        Ok(objection)
    }
}
