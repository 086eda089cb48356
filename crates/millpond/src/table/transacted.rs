//! Tables in transactions: the program's, and those that keep unique indexes so.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use millpond_client::Transaction;
use millpond_log::lock;
use millpond_model::{
    Error, ErrorKind, Result, bail, error,
    table::{RECORDS, space_of},
    units::format_bytes,
};
use millpond_protocol::{
    deal::{Deed, Lodged},
    session::Pact,
    table::{
        call::Intention,
        client::{Draft, Objection, Port as _},
    },
};

use super::{
    Table,
    port::{Port, run},
};
use crate::access::Access;

/// The catalog and the journal hold a rank's use of a table in a transaction with other stores.
const JOINT_BYTES_MAX: usize = 1 << 20;
const BACK_OFF_MAX: Duration = Duration::from_millis(20);

/// One table in one transaction of the program's.
pub(crate) struct Transacted {
    table: Table,
    /// `None` once the transaction has ended.
    draft: Mutex<Option<Draft>>,
}

impl Table {
    pub(crate) fn access(&self) -> &Arc<Access> {
        &self.finder.store.access
    }

    /// A handle that works on the table's part among `parts`, which it adds if there is none.
    pub(crate) fn among(&self, parts: &mut Vec<Arc<Transacted>>) -> Result<Self> {
        self.finder.store.writer()?;
        let part = parts.iter().find(|part| part.table.name() == self.name()).cloned().unwrap_or_else(|| {
            let table = Self { transacted: None, ..self.clone() };
            parts.push(Arc::new(Transacted { table, draft: Some(Draft::default()).into() }));
            parts[parts.len() - 1].clone()
        });
        Ok(Self { transacted: Some(part.clone()), ..part.table.clone() })
    }

    /// Commits what `fill` does in a transaction of this process alone, and tries again if a rival came between.
    pub(super) fn transact<T>(&self, fill: impl Fn(&mut Draft, &mut Port) -> Result<T>) -> Result<T> {
        let (store, began) = (&self.finder.store, Instant::now());
        let limit = store.access.host.site.settings.timeout();
        loop {
            let (mut draft, mut port) = (Draft::default(), self.finder.port(true)?);
            let filled = fill(&mut draft, &mut port)?;
            let part = store.writer()?.begin_pact(Pact { alone: true, inner: true, ..Pact::default() })?;
            let lodged = self.lodge(draft, &mut port, &part, false);
            if lodged != Ok(None) {
                part.abort("it met a conflict")?;
            }
            let error = match lodged? {
                Some(objection @ Objection::Taken(..)) => return Err(self.conflict(&objection)),
                Some(objection) => self.conflict(&objection),
                None => match part.commit().and_then(|()| part.outcome_within(limit)) {
                    Ok(true) => return Ok(filled),
                    Ok(false) => bail!(
                        Timeout,
                        "a write to the table {:?} has no outcome after {limit:?}, and may still commit",
                        self.name()
                    ),
                    Err(error) if matches!(error.kind(), ErrorKind::Conflict | ErrorKind::Aborted) => error,
                    Err(error) => return Err(error),
                },
            };
            if began.elapsed() > limit {
                return Err(error);
            }
            let most = began.elapsed().min(BACK_OFF_MAX).as_micros() as u64;
            std::thread::sleep(Duration::from_micros(millpond_log::random_id() % (most + 1)));
            store.access.interrupt.clone().check()?;
        }
    }

    /// Leaves the draft's intents at the primaries, and says so in the vote.
    fn lodge(
        &self,
        draft: Draft,
        port: &mut Port,
        part: &Transaction,
        is_joint: bool,
    ) -> Result<Option<Objection>> {
        let (name, owner) = (self.name(), part.owner()?);
        let id = run(port.chart(0))?.id;
        let intentions = match run(draft.intentions(port))? {
            Ok(intentions) if intentions.is_empty() => return Ok(None),
            Ok(intentions) => intentions,
            Err(objection) => return Ok(Some(objection)),
        };
        let writes = intentions.iter().any(|intention| intention.write.is_some());
        if is_joint && writes && intentions.iter().map(Intention::bytes).sum::<usize>() > JOINT_BYTES_MAX {
            let limit = format_bytes(JOINT_BYTES_MAX as u64);
            bail!(
                Full,
                "in a transaction with another store, a rank may write {limit} to the table {name:?}; use several"
            );
        }
        if let Some(objection) = run(Draft::lodge(port, &owner, &intentions))? {
            return Ok(Some(objection));
        } else if port.sighting.chart.id != id {
            return Ok(Some(Objection::Changed(intentions[0].key.clone())));
        }
        let intentions = if is_joint && writes { intentions } else { Vec::new() };
        part.add_deed(Deed::Table(Box::new(Lodged { table: name.to_owned(), id, owner, writes, intentions })))
            .map(|()| None)
    }

    fn conflict(&self, objection: &Objection) -> Error {
        let name = self.name();
        let describe = || {
            let sighting = self.finder.last()?;
            let index = |space| {
                sighting
                    .chart
                    .schema
                    .index_in(space)
                    .ok_or_else(|| error!(Conflict, "the table {name:?} has changed"))
            };
            Ok(match objection {
                Objection::Changed(key) if space_of(key) == RECORDS => {
                    format!(
                        "the record {} of the table {name:?} has changed since it was read, or another transaction holds it",
                        self.key_of(key)?
                    )
                }
                Objection::Changed(key) => {
                    format!(
                        "another writer has come to the same key of the index {:?} of {name:?}",
                        index(space_of(key))?.name
                    )
                }
                Objection::Taken(tag, key) => {
                    let (index, record) = (index(tag.space)?, self.key_of(key)?);
                    format!(
                        "the record {record} of the table {name:?} has {} in the unique index {:?}",
                        index.key.decode(&tag.key)?.0,
                        index.name
                    )
                }
            })
        };
        describe().map_or_else(|error| error, |text: String| Error::new(ErrorKind::Conflict, text))
    }
}

impl Transacted {
    pub(super) fn with<T>(&self, work: impl FnOnce(&mut Draft, &mut Port) -> Result<T>) -> Result<T> {
        let mut port = self.table.finder.port(true)?;
        match &mut *lock(&self.draft) {
            Some(draft) => work(draft, &mut port),
            None => bail!(
                Invalid,
                "the transaction has ended; use the table {:?} itself, or begin another",
                self.table.name()
            ),
        }
    }

    pub fn end(&self) -> Option<Draft> {
        lock(&self.draft).take()
    }

    /// Just before the vote. After an error the transaction must abort.
    pub fn lodge(&self, part: &Transaction, is_joint: bool) -> Result<()> {
        let Some(draft) = self.end().filter(|draft| !draft.is_empty()) else { return Ok(()) };
        let mut port = self.table.finder.port(true)?;
        // Its reads may have been few, and its chart that of a life of the table that is over.
        port.refresh()?;
        let objection = self.table.lodge(draft, &mut port, part, is_joint)?;
        objection.map_or(Ok(()), |objection| Err(self.table.conflict(&objection)))
    }
}
