//! One rank's part in a transaction that reads and writes records, perhaps with a step or in two stores.

use std::{collections::BTreeMap, rc::Rc};

use millpond_model::{ErrorKind, Result, error};
use millpond_protocol::table::client::{Draft, Expect, Objection};

use super::{
    BADGES, Plan, Value,
    clerk::{Clerk, row},
    office::{KEY_GAP, Office},
    value::{key_of, number_in, record_key},
};
use crate::{
    Probe,
    check::{Access, Bond, Sight},
    client::Transaction,
};

/// What all ranks agree on.
pub(super) struct Entry {
    bond: usize,
    ranks: u32,
    is_joint: bool,
    /// The positions of its tables among the office's, each with one marker for each rank.
    tables: Vec<(usize, Vec<u32>)>,
    /// With the position of a table in its store.
    step: Option<(usize, Rc<Plan>)>,
}

impl Entry {
    /// `run` is that of a group of two.
    pub fn draw(office: &Office, stream: &str, run: Option<u64>) -> Self {
        let (rng, ranks) = (&office.world.rng, 1 + u32::from(run.is_some()));
        let (count, first) = (office.tables.len(), rng.within(0..=office.tables.len() as u64 - 1) as usize);
        let bond = office.world.records.borrow().bonds.len();
        let marker = |rank| office.keys(1)[0] + 1 + 2 * bond as u32 + rank;
        assert!(2 * bond as u32 + ranks < KEY_GAP, "markers fit between the other keys");
        let positions =
            (first..first + rng.within(1..=count as u64) as usize).map(|position| position % count);
        let tables: Vec<(_, Vec<_>)> =
            positions.map(|position| (position, (0..ranks).map(marker).collect())).collect();
        let store_of = |position: usize| office.tables[position].0.store;
        let step = rng.one_in(office.step_odds).then(|| {
            let position = rng.within(0..=count as u64 - 1) as usize;
            let mut history = office.tables[position].0.history();
            let plan = history.plan(|tag| Plan::simple(tag, run, stream, ranks, rng.scaled(2048, 6)));
            history.unite(&[plan.tag]);
            (position, plan)
        });
        let mut positions = tables.iter().map(|own| own.0).chain(step.as_ref().map(|own| own.0));
        let is_joint = positions.any(|position| store_of(position) != store_of(first));
        let markers = tables.iter().flat_map(|(position, keys)| {
            keys.iter().map(|&key| (store_of(*position), office.tables[*position].1, key))
        });
        office.world.records.borrow_mut().bonds.push(Bond {
            markers: markers.collect(),
            step: step.as_ref().map(|(position, plan)| (store_of(*position), plan.tag)),
            is_joint,
            ..Bond::default()
        });
        Self { bond, ranks, is_joint, tables, step }
    }

    pub async fn make(&self, clerks: &mut [Clerk]) -> Result<()> {
        let (client, world) = (clerks[self.tables[0].0].table.client.clone(), clerks[0].world.clone());
        let mut transaction = Transaction::begin(&client, None, self.ranks == 1, false).await?;
        let mut calls = Vec::new();
        let mut result = self.fill(&mut transaction, clerks, &mut calls).await;
        if result.is_ok() && world.rng.one_in(16) {
            result = Err(error!(Aborted, "as planned"));
        }
        let is_withdrawn = result.is_err();
        if is_withdrawn {
            transaction.abort();
        } else {
            result = async {
                transaction.commit().await?;
                transaction.outcome().await
            }
            .await;
        }
        transaction.forget();
        trace!(client.process, "has ended transaction {}: {result:?}", self.bond);
        let mut records = world.records.borrow_mut();
        records.bonds[self.bond].called_committed |= result.is_ok();
        for call in calls {
            match result.as_ref().map_err(|error| error.kind()) {
                Ok(()) => records.calls[call].end = Some(world.now()),
                Err(ErrorKind::Aborted | ErrorKind::Conflict) => records.calls[call].accesses.clear(),
                Err(_) if is_withdrawn => records.calls[call].accesses.clear(),
                Err(_) => {}
            }
        }
        world.probe_if(result.is_ok() && self.ranks > 1, Probe::GroupWroteTable);
        world.probe_if(result.is_ok() && self.tables.len() > 1 && !self.is_joint, Probe::SeveralTables);
        result
    }

    async fn fill(
        &self,
        transaction: &mut Transaction,
        clerks: &mut [Clerk],
        calls: &mut Vec<usize>,
    ) -> Result<()> {
        for position in self.tables.iter().map(|own| own.0).chain(self.step.as_ref().map(|own| own.0)) {
            transaction.draft_in(&clerks[position].table.client).await?;
        }
        let mut drafts = Vec::new();
        for (position, markers) in &self.tables {
            drafts.push((*position, self.draft(&mut clerks[*position], markers).await?));
        }
        if let Some((position, plan)) = &self.step {
            transaction.write(&clerks[*position].table.client, plan, plan.tag as u64).await?;
        }
        for (position, (draft, accesses)) in drafts {
            let clerk = &mut clerks[position];
            // A put with a unique key makes a transaction of its own, and does without this.
            if self.ranks > 1 || self.tables.len() > 1 || self.step.is_some() {
                clerk.table.refresh().await?;
            }
            let start = clerk.begin_read();
            calls.push(clerk.note(start, accesses, Some(self.bond)));
            match transaction.lodge(&mut clerk.table, draft, self.is_joint).await? {
                None => continue,
                Some(Objection::Changed(_)) => clerk.world.probe(Probe::IntentRefused),
                Some(Objection::Taken(tag, key)) => {
                    clerk.world.probe(Probe::UniqueKeyTaken);
                    let sight = Sight::Listed(BADGES, number_in(&tag.key));
                    clerk.end_read(start, [(key_of(&key), Access::read(sight))].into());
                }
            }
            return Err(error!(Conflict, "a table has objected"));
        }
        Ok(())
    }

    async fn draft(&self, clerk: &mut Clerk, markers: &[u32]) -> Result<(Draft, BTreeMap<u32, Access>)> {
        let (office, rank) = (clerk.office.clone(), clerk.table.client.rank);
        let (rng, mut draft) = (&office.world.rng, Draft::default());
        let (start, keys) = (clerk.begin_read(), office.keys(rng.within(0..=2)));
        let found =
            draft.get(&mut clerk.table, &keys.iter().copied().map(record_key).collect::<Vec<_>>()).await?;
        let seen = keys.iter().zip(clerk.end_get(start, &keys, &found));
        let mut accesses: BTreeMap<_, _> =
            seen.map(|(&key, value)| (key, Access::read(Sight::Is(value)))).collect();
        office.world.dawdle(office.think_time).await;

        // No two ranks write one record, and no two of a rank's records want one unique key.
        let is_own = |key: &u32| self.ranks == 1 || key / KEY_GAP % 2 == rank;
        let written =
            keys.into_iter().filter(|_| !rng.one_in(4)).chain(office.keys(rng.within(0..=1))).filter(is_own);
        let value = |position| (!rng.one_in(8)).then(|| office.value(position == 0));
        let mut writes: BTreeMap<_, _> =
            written.enumerate().map(|(position, key)| (key, value(position))).collect();
        writes.insert(
            markers[if self.ranks == 1 { 0 } else { rank as usize }],
            Some(Value { padding: 0, ..office.value(false) }),
        );
        for (&key, &value) in &writes {
            accesses.entry(key).or_insert(Access::read(Sight::Nothing)).write = Some(value);
        }
        let rows = writes.into_iter().map(|(key, value)| row(key, value)).collect();
        draft.write(&mut clerk.table, rows, &Expect::Anything).await?;
        Ok((draft, accesses))
    }
}
