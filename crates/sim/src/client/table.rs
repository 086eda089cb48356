//! A program's way to a table, and what its transactions do with one.

use std::{
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
    sync::Arc,
    time::Duration,
};

use millpond_model::{Result, bail, table::SchemaChange};
use millpond_protocol::{
    codec,
    deal::{Deed, Lodged},
    journal::Card,
    message::{Answer, Request, Role},
    table::{
        call::{Call, Reply, Ticket, Told},
        chart::{Chart, Holder, TableId},
        client::{Draft, Objection, Port},
    },
};

use super::{Client, Transaction};
use crate::{Probe, tasks::Bell, wire::End, world::TIMEOUT};

const SILENCE_MAX: Duration = Duration::from_millis(1500);
const SLICE: Duration = Duration::from_millis(50);
const PAUSE_MIN: Duration = Duration::from_micros(250);

/// One thread's handle.
pub struct Table {
    pub client: Rc<Client>,
    pub name: &'static str,
    change: Arc<SchemaChange>,
    chart: Arc<Chart>,
    cards: Vec<Card>,
    /// The lives that have answered it since this was last cleared.
    pub answered_by: BTreeSet<TableId>,
    ticket: Ticket,
    ends: BTreeMap<Holder, End>,
    bell: Bell,
    /// Since when the call has got nowhere.
    stuck_at: Option<Duration>,
}

impl Client {
    async fn find_table(&self, name: &str, change: &SchemaChange) -> Result<(Arc<Chart>, Vec<Card>)> {
        self.tell(self.attach(Role::Writer).await)?;
        let request = Request::Table { name: name.to_owned(), change: change.clone().into() };
        match self.tell(self.call(request).await)? {
            Answer::Table(chart, cards) => Ok((chart, cards)),
            other => panic!("{other:?} is no table"),
        }
    }
}

impl Table {
    pub async fn open(client: &Rc<Client>, name: &'static str, change: &Arc<SchemaChange>) -> Result<Self> {
        let ((chart, cards), world) = (client.find_table(name, change).await?, client.world());
        Ok(Self {
            client: client.clone(),
            name,
            change: change.clone(),
            chart,
            cards,
            answered_by: BTreeSet::new(),
            ticket: Ticket { caller: world.id(), number: 0 },
            ends: BTreeMap::new(),
            bell: world.bell(),
            stuck_at: None,
        })
    }

    /// As it last knew it.
    pub fn known(&self) -> &Arc<Chart> {
        &self.chart
    }

    /// It creates the table again if that was lost before its first drain, as a program would.
    pub async fn refresh(&mut self) -> Result<()> {
        (self.chart, self.cards) = self.client.find_table(self.name, &self.change).await?;
        Ok(())
    }

    fn end_to(&mut self, holder: Holder) -> Option<End> {
        let (process, world) = (&self.client.process, self.client.world());
        if !self.ends.contains_key(&holder) {
            let card = self.cards.iter().find(|card| card.server == holder.server)?;
            let server = world.listening_at(card.peer())?;
            (!world.is_apart(process.machine.index, server.process.machine.index)).then_some(())?;
            self.ends.insert(holder, server.connect_for_tables(process, self.bell, None));
        }
        self.ends.get(&holder).cloned()
    }
}

impl Port for Table {
    async fn chart(&mut self, tries: u32) -> Result<Arc<Chart>> {
        let client = self.client.clone();
        let world = client.world();
        if tries == 0 {
            self.stuck_at = None;
            return Ok(self.chart.clone());
        } else if world.now() - *self.stuck_at.get_or_insert(world.now()) > TIMEOUT {
            bail!(
                Timeout,
                "the table {:?} has not answered {} for {TIMEOUT:?}",
                self.name,
                client.process.name
            );
        } else if tries > 1 {
            world.sleep((PAUSE_MIN * (1 << tries.min(10))).min(SLICE)).await;
        }
        self.ends.retain(|_, end| !end.is_hung_up(world));
        self.refresh().await.map(|()| self.chart.clone())
    }

    async fn exchange(&mut self, calls: Vec<(Holder, Call)>) -> Result<Vec<Result<Told>>> {
        let client = self.client.clone();
        let (world, mut answers) = (client.world(), vec![Ok(Told::Stale); calls.len()]);
        let mut awaited = BTreeMap::<Holder, usize>::new();
        for (holder, call) in calls {
            if let Some(end) = self.end_to(holder) {
                end.send(world, codec::encode(&call));
                *awaited.entry(holder).or_default() += 1;
            }
        }
        let mut silence = Duration::ZERO;
        while !awaited.is_empty() && silence < SILENCE_MAX {
            let began_at = world.now();
            world.listen(self.bell, SLICE).await;
            silence += (world.now() - began_at).min(2 * SLICE);
            awaited.retain(|holder, count| {
                let end = &self.ends[holder];
                while let Some(frame) = end.receive(world) {
                    let Reply { id, told } = codec::decode("a reply", &frame).expect("it was encoded");
                    (answers[id as usize], *count, silence) = (told, *count - 1, Duration::ZERO);
                }
                *count > 0 && (!end.is_hung_up(world) || self.ends.remove(holder).is_none())
            });
        }
        world.probe_if(!awaited.is_empty(), Probe::PrimarySilent);
        awaited.keys().filter_map(|holder| self.ends.remove(holder)).for_each(|end| end.sever(world));
        self.answered_by.extend(answers.iter().any(|told| *told != Ok(Told::Stale)).then_some(self.chart.id));
        Ok(answers)
    }

    fn ticket(&mut self) -> Ticket {
        self.ticket.number += 1;
        self.ticket
    }
}

impl Transaction {
    /// Leaves the draft's intents at the primaries, and says so in the vote. Unless that works, it must abort.
    pub async fn lodge(
        &mut self,
        table: &mut Table,
        draft: Draft,
        is_joint: bool,
    ) -> Result<Option<Objection>> {
        let client = table.client.clone();
        let pact = self.draft_in(&client).await?;
        let (owner, id) = (client.tell(client.with(|session| session.owner(pact)))?, table.chart.id);
        let intentions = match draft.intentions(table).await? {
            Ok(intentions) if intentions.is_empty() => return Ok(None),
            Ok(intentions) => intentions,
            Err(objection) => return Ok(Some(objection)),
        };
        if let Some(objection) = Draft::lodge(table, &owner, &intentions).await? {
            return Ok(Some(objection));
        } else if table.chart.id != id {
            return Ok(Some(Objection::Changed(intentions[0].key.clone())));
        }
        let writes = intentions.iter().any(|intention| intention.write.is_some());
        let intentions = if is_joint && writes { intentions } else { Vec::new() };
        let lodged = Lodged { table: table.name.to_owned(), id, owner, writes, intentions };
        self.add_deed(&client, Deed::Table(Box::new(lodged))).await.map(|()| None)
    }
}
