//! Serves a client's call, or finds what it has to wait for.

use std::{collections::HashMap, time::Duration};

use millpond_model::{
    ErrorKind, Result, bail,
    cells::{Bytes, Edit, Span, View, after},
    table::{RECORDS, Record, Tag, space_of},
};

use super::{
    Context, Parked, Tables, intents,
    kept::{Fact, Local},
    lead::{Gated, Lead},
};
use crate::{
    node::Sabotage,
    table::call::{Ask, Call, Told, Write},
};

/// Its client then hears that the server lives, and asks again.
const PARKED_TIME_MAX: Duration = Duration::from_millis(750);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wait {
    /// For the lease, the followers or the end of a stop.
    Range,
    /// For orders that are newer than the call.
    Orders,
    /// For a transaction that is undecided.
    Outcome,
}

#[derive(Default)]
pub(super) struct Evaluated {
    pub edits: Vec<Edit>,
    refused: Vec<Bytes>,
    displaced: Vec<(Bytes, Tag)>,
}

impl Tables {
    pub(super) fn try_call(&mut self, parked: Parked) {
        let (caller, id, waited) = (parked.caller, parked.call.id, self.context.now - parked.since);
        match self.hindrance(&parked, waited) {
            Ok(None) => self.serve(parked),
            Ok(Some(Some(wait))) if waited < PARKED_TIME_MAX => self.parked.push(Parked { wait, ..parked }),
            Ok(Some(_)) => self.context.reply(caller, id, Ok(Told::Stale)),
            Err(error) => self.context.reply(caller, id, Err(error)),
        }
    }

    /// `Some(None)` if the call has come to the wrong place.
    fn hindrance(
        &self,
        Parked { call, stock, .. }: &Parked,
        waited: Duration,
    ) -> Result<Option<Option<Wait>>> {
        let (context, table) = (&self.context, self.all.get(&call.table));
        let informed = context.answered >= *stock;
        let Some((table, lead)) = table.and_then(|table| Some((table, table.leads.get(&call.term)?))) else {
            let is_new = table.is_none_or(|table| call.term > table.chart.version);
            return Ok(Some((is_new && !informed).then_some(Wait::Orders)));
        };
        let is_leased = context.now < self.leased_until || context.breaks(Sabotage::Lease);
        let writes = matches!(call.ask, Ask::Write { .. } | Ask::Intend { .. });
        let wait = match &table.local {
            _ if table.chart.seed.is_some() && !informed => Some(Wait::Orders),
            _ if !is_leased || !lead.is_open() || lead.settled < table.orders.heard => Some(Wait::Range),
            _ if table.chart.seed.is_some() || (writes && (context.frozen || !lead.has_room()?)) => {
                Some(Wait::Range)
            }
            local => local.as_ref().and_then(|local| local.kept.hindrance(&call.ask, informed, waited)),
        };
        Ok(wait.map(Some))
    }

    fn serve(&mut self, Parked { caller, call: Call { id, table, term, ask }, .. }: Parked) {
        let (context, table) = (&mut self.context, self.all.get_mut(&table).expect("it leads a range"));
        let (lead, local) = (table.leads.get_mut(&term), table.local.as_mut());
        let (lead, local) = lead.zip(local).expect("it leads the range");
        match answer(context, lead, local, ask, !table.chart.schema.indexes.is_empty()) {
            Ok(told) => {
                lead.gate(context, Gated::Reply(caller, id, told));
                let is_due =
                    table.orders.split_bytes.is_some_and(|limit| lead.scale.is_due(limit, context.now));
                table.busy.extend(is_due.then_some(term));
            }
            // Another holder takes over.
            Err(error) if error.kind() == ErrorKind::Corrupt => {
                table.fail(context, &error);
                context.reply(caller, id, Ok(Told::Stale));
            }
            Err(error) => context.reply(caller, id, Err(error)),
        }
    }
}

fn answer(
    context: &mut Context,
    lead: &mut Lead,
    local: &mut Local,
    ask: Ask,
    is_indexed: bool,
) -> Result<Told> {
    let span = span_of(&ask);
    if span.clip(&lead.span) != span {
        bail!(Invalid, "a call names keys outside its range");
    }
    let (Ask::Write { ticket, .. } | Ask::Intend { ticket, .. }) = ask else {
        return ask.read(&mut *local.shelf);
    };
    if let Some(refused) =
        local.kept.receipt(ticket, &span.start).filter(|_| !context.breaks(Sabotage::Receipts))
    {
        return Ok(Told::Written { refused, displaced: Vec::new() });
    }
    local.shelf.check_room()?;
    let (mut facts, Evaluated { edits, refused, displaced }) = match ask {
        Ask::Write { writes, .. } => (Vec::new(), evaluate(&mut *local.shelf, writes, is_indexed)?),
        Ask::Intend { owner, intentions, .. } => {
            let (facts, refused) = intents::intend(context, local, &owner, intentions)?;
            (facts, Evaluated { refused, ..Evaluated::default() })
        }
        _ => unreachable!("it has a ticket"),
    };
    facts.push(Fact::Receipt { ticket, span, refused: refused.clone() });
    lead.write(context, local, edits, facts)?;
    Ok(Told::Written { refused, displaced })
}

/// From its lowest key to its highest.
fn span_of(ask: &Ask) -> Span {
    fn around<'a>(keys: impl Iterator<Item = &'a Bytes> + Clone) -> Span {
        let start = keys.clone().min().map(|key| Bytes::copy_from_slice(key));
        Span { start: start.unwrap_or_default(), stop: keys.max().map(|key| after(key)) }
    }
    match ask {
        Ask::Get { keys, .. } => around(keys.iter()),
        Ask::Scan { span, .. } | Ask::Count(span) => span.clone(),
        Ask::Write { writes, .. } => around(writes.iter().map(|(key, _)| key)),
        Ask::Intend { intentions, .. } => around(intentions.iter().map(|intention| &intention.key)),
    }
}

/// What the writes come to, one after another. With `is_indexed` it finds the tags that they displace.
pub(super) fn evaluate(
    view: &mut dyn View,
    writes: Vec<(Bytes, Write)>,
    is_indexed: bool,
) -> Result<Evaluated> {
    let has_tags = |key: &[u8]| is_indexed && space_of(key) == RECORDS;
    let reads = writes.iter().any(|(key, write)| !write.is_blind() || has_tags(key));
    let mut out = Evaluated { edits: Vec::with_capacity(writes.len()), ..Evaluated::default() };
    let mut earlier = HashMap::<Bytes, Option<Bytes>>::new();
    for (key, write) in writes {
        let old = match earlier.get(&key) {
            Some(old) => old.clone(),
            None if !write.is_blind() || has_tags(&key) => view.get(&key)?,
            None => None,
        };
        let Some(new) = write.applied_to(old.as_deref())? else {
            out.refused.push(key);
            continue;
        };
        if let Some(old) = old.filter(|_| has_tags(&key)) {
            let kept = new.as_deref().map(Record::decode).transpose()?.unwrap_or_default().tags;
            let lost = Record::decode(&old)?.tags.into_iter().filter(|tag| !kept.contains(tag));
            out.displaced.extend(lost.map(|tag| (key.clone(), tag)));
        }
        if reads {
            earlier.insert(key.clone(), new.clone());
        }
        out.edits.push(match new {
            Some(cell) => Edit::Put(key, cell),
            None => Edit::Delete(key),
        });
    }
    Ok(out)
}
