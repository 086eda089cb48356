//! Writes outside transactions.
//!
//! A record's index entries are written before it, and count only while it has their tags. So a writer that dies
//! half-way leaves entries that readers pass over, and that the table's file in the directory never has.

use std::collections::BTreeSet;

use millpond_model::{
    Result,
    cells::Bytes,
    table::{Record, Tag},
};

use super::{Port, rounds, scatter, tags_of, unexpected};
use crate::table::call::{Ask, Told, Write, weight};

#[derive(Clone, Debug, Default, PartialEq)]
pub enum Expect {
    #[default]
    Anything,
    Absent,
    Value(Bytes),
}

/// A put, or a delete.
#[derive(Clone, Debug)]
pub struct Row {
    pub key: Bytes,
    /// An encoded [`Record`], each of whose tags has a stamp of its own.
    pub cell: Option<Bytes>,
}

impl Expect {
    pub(super) fn is_met_by(&self, cell: Option<&[u8]>) -> Result<bool> {
        Ok(match self {
            Self::Anything => true,
            Self::Absent => cell.is_none(),
            Self::Value(value) => {
                cell.map(Record::decode).transpose()?.is_some_and(|own| *value == own.value)
            }
        })
    }
}

/// Writes rows that have no tag of a unique index, in their order. Returns the keys that were not as expected.
pub async fn write_rows(port: &mut impl Port, rows: Vec<Row>, expect: &Expect) -> Result<Vec<Bytes>> {
    let (mut tags, mut writes) = (Vec::new(), Vec::with_capacity(rows.len()));
    for Row { key, cell } in rows {
        tags.extend(tags_of(cell.as_ref())?.into_iter().map(|tag| (key.clone(), tag)));
        let write = match (cell, expect) {
            (None, _) => Write::Delete,
            (Some(cell), Expect::Anything) => Write::Put(cell),
            (Some(cell), Expect::Absent) => Write::PutIf { cell, value: None },
            (Some(cell), Expect::Value(value)) => Write::PutIf { cell, value: Some(value.clone()) },
        };
        writes.push((key, write));
    }
    write_tagged(port, tags, writes).await
}

/// Gives records tags of indexes that are not unique. Returns the keys that have no record.
pub async fn add_tags(port: &mut impl Port, tags: Vec<(Bytes, Tag)>) -> Result<Vec<Bytes>> {
    let writes = tags.iter().map(|(key, tag)| (key.clone(), Write::Tag(Box::new(tag.clone())))).collect();
    write_tagged(port, tags, writes).await
}

async fn write_tagged(
    port: &mut impl Port,
    tags: Vec<(Bytes, Tag)>,
    writes: Vec<(Bytes, Write)>,
) -> Result<Vec<Bytes>> {
    let entries = tags.iter().map(|(key, tag)| tag.entry(key)).map(|(key, value)| (key, Write::Put(value)));
    write(port, &entries.collect::<Vec<_>>()).await?;
    let (refused, mut dead) = write(port, &writes).await?;
    let unwritten: BTreeSet<_> = refused.iter().collect();
    dead.extend(tags.into_iter().filter(|(key, _)| unwritten.contains(key)));
    // The records are written, whatever becomes of this.
    let _ = write(port, &dead.iter().map(|(key, tag)| removal_of(key, tag)).collect::<Vec<_>>()).await;
    Ok(refused)
}

/// Takes out the entry of a tag that its record will never have again.
pub(super) fn removal_of(record: &[u8], tag: &Tag) -> (Bytes, Write) {
    let (key, value) = tag.entry(record);
    (key, if tag.unique { Write::DeleteIf(value) } else { Write::Delete })
}

async fn write(port: &mut impl Port, writes: &[(Bytes, Write)]) -> Result<(Vec<Bytes>, Vec<(Bytes, Tag)>)> {
    let (mut all_refused, mut all_displaced) = (Vec::new(), Vec::new());
    for round in
        rounds(port.round_bytes(), writes.iter().map(|(key, write)| weight(key, &[]) + write.bytes()))
    {
        let ticket = port.ticket();
        let ask = |items: &[usize]| Ask::Write {
            ticket,
            writes: items.iter().map(|&item| writes[item].clone()).collect(),
        };
        let take = |items: &[usize], told| {
            let Told::Written { refused, displaced } = told else { return Err(unexpected()) };
            all_refused.extend(refused);
            all_displaced.extend(displaced);
            Ok(items.len())
        };
        scatter(port, round, |item| &writes[item].0, ask, take).await?;
    }
    Ok((all_refused, all_displaced))
}
