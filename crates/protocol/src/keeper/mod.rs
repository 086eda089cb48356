//! The part of every server that keeps a log and is a home to clients. It decides where in the log a record
//! is, and nothing else: the root says which records it keeps, and answers what clients ask about the store.

mod guests;
mod intake;
mod leases;
mod line;
mod records;
mod schedule;
mod state;
#[cfg(test)]
mod tests;
mod tiers;

use std::{collections::BTreeMap, time::Duration};

pub use intake::{INTAKES_MAX, SMALL_BYTES_MAX};
pub(crate) use leases::ALIGN_BYTES;
use millpond_model::{ClientId, ClusterId, RecordId, Tier};
pub(crate) use state::{Condition, Entry, State};
pub use tiers::MOVES_MAX;

use crate::{
    catalog::TxKey,
    message::{ServerStatus, ToClient},
    node::{Config, Ending, Job, JobId, Outbox, Output, Report},
    peer::View,
};

/// What a running job is for.
#[derive(Debug)]
enum Purpose {
    Grow {
        to: u64,
    },
    Checksum,
    /// For the root, if it names a transaction.
    Check(Option<TxKey>),
    Move {
        tier: Tier,
        file: u64,
    },
    RemoveFile,
    Intake,
    RollCall(u64),
}

pub(crate) struct Keeper {
    config: Config,
    pub state: State,
    pub unlogged: Vec<Entry>,
    pub outbox: Outbox,
    now: Duration,
    /// Something happened that may have made more work due.
    stirred: bool,
    jobs: BTreeMap<JobId, (Purpose, Vec<RecordId>)>,
    /// How many running jobs and loans use each record.
    busy: BTreeMap<RecordId, u32>,
    guests: guests::Guests,
    link: line::Link,
    space: leases::Space,
    tiers: tiers::Tiers,
    intakes: intake::Intakes,
    /// It has been told to leave. An embedded one still stays for its keepers.
    dismissed: bool,
    ended: bool,
}

impl Keeper {
    pub fn new(config: Config, state: State) -> Self {
        let mut keeper = Self {
            guests: guests::Guests::new(&state),
            config,
            state,
            unlogged: Vec::new(),
            outbox: Outbox::new(0),
            now: Duration::ZERO,
            stirred: true,
            jobs: BTreeMap::new(),
            busy: BTreeMap::new(),
            link: line::Link::default(),
            space: leases::Space::default(),
            tiers: tiers::Tiers::default(),
            intakes: intake::Intakes::default(),
            dismissed: false,
            ended: false,
        };
        keeper.log(Entry::Started);
        let remote = keeper.state.clients.iter().filter(|(_, client)| !client.local);
        remote.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|id| keeper.handle_gone(id));
        keeper.take_over_records();
        keeper
    }

    /// Gives back a report that is not for the keeper.
    pub fn handle_report(&mut self, id: JobId, report: Report) -> Option<Report> {
        let Some((purpose, records)) = self.jobs.remove(&id) else { return Some(report) };
        self.unuse(&records);
        match (purpose, report) {
            (Purpose::Grow { to }, Report::Finished(result)) => self.grown(to, result),
            (Purpose::Checksum, Report::Checksums(checksums)) => self.checksummed(records[0], checksums),
            (Purpose::Check(tx), Report::Checked(damage)) => self.checked(tx, &records, damage),
            (Purpose::Move { tier, file }, Report::Moved(offsets)) => {
                self.moved(tier, file, records, offsets)
            }
            (Purpose::RemoveFile, Report::Finished(_)) => {}
            (Purpose::Intake, Report::Received(received)) => self.received(records[0], received),
            (Purpose::RollCall(roll), Report::Finished(_)) => {
                self.tell_root(crate::peer::ToRoot::Rolled(roll))
            }
            (purpose, report) => unreachable!("{report:?} is no answer to {purpose:?}"),
        }
        None
    }

    pub fn handle_time(&mut self, now: Duration) {
        (self.now, self.stirred) = (now, true);
        self.notice_silence();
        self.watch_line();
    }

    pub fn is_in_haste(&self) -> bool {
        self.space.short
    }

    pub fn advance(&mut self) {
        while std::mem::take(&mut self.stirred) && !self.ended {
            if self.dismissed && self.is_standby() {
                return self.end(Ending::Retire);
            }
            self.sweep();
            self.allot();
            self.report_state();
            if !self.is_leaving() {
                self.answer_partings(Ok(()));
            }
        }
    }

    pub fn leave(&mut self) {
        (self.dismissed, self.stirred) = (true, true);
    }

    /// For an embedded server this is undone by a keeper that arrives in time.
    pub fn is_leaving(&self) -> bool {
        if !self.config.card.embedded {
            return self.dismissed;
        }
        // It does not leave before the process that started it has connected.
        let settled = self.dismissed || self.guests.had_keeper || self.now > self.config.failure_timeout;
        settled && !self.state.clients.values().any(|client| client.keeps(self.config.card.pid))
    }

    pub fn end(&mut self, ending: Ending) {
        self.ended = true;
        let result = match &ending {
            Ending::Retire | Ending::Dissolve => Ok(()),
            Ending::Keep(result) => result.clone(),
        };
        self.outbox.output(Output::Stop(ending));
        self.answer_partings(result);
    }

    pub fn has_ended(&self) -> bool {
        self.ended
    }

    pub fn enroll(&mut self, cluster: ClusterId) {
        if self.state.cluster != Some(cluster) {
            self.log(Entry::Enrolled(cluster));
        }
    }

    pub fn view(&self) -> View {
        self.link.view
    }

    pub fn status(&self) -> ServerStatus {
        let state = match (self.has_root(), self.link.ever_rooted) {
            (true, _) if self.is_leaving() => "stopping",
            (true, _) => "up",
            (false, true) => "adrift",
            (false, false) if self.is_standby() && self.has_line() => "standby",
            (false, false) => "joining",
        };
        let in_memory = self.state.records.values().filter(|record| record.memory.is_some());
        ServerStatus {
            voter: self.view().seat.is_some(),
            memory: self.config.memory_bytes,
            memory_used: in_memory.map(|record| record.item.len).sum(),
            cluster: self.state.cluster.map(|cluster| cluster.to_string()),
            spill: self.config.spill_bytes,
            spill_used: self.state.filed_bytes(Tier::Spill),
            overflow_used: self.state.filed_bytes(Tier::Overflow),
            clients: self.state.clients.values().filter(|client| !client.closed && !client.disowned).count()
                as u64,
            ..ServerStatus::of(&self.config.card, state)
        }
    }

    fn log(&mut self, entry: Entry) {
        self.unlogged.push(entry.clone());
        self.state.apply(entry);
        self.stirred = true;
    }

    fn send(&mut self, client: ClientId, message: ToClient) {
        if self.guests.connected.contains_key(&client) {
            self.catch_up(client);
            self.outbox.output(Output::Send(client, message));
        }
    }

    fn run(&mut self, job: Job, purpose: Purpose, records: Vec<RecordId>) -> JobId {
        let id = self.outbox.run(job);
        self.use_records(&records);
        self.jobs.insert(id, (purpose, records));
        id
    }

    pub fn use_records(&mut self, records: &[RecordId]) {
        records.iter().for_each(|&record| *self.busy.entry(record).or_default() += 1);
    }

    pub fn unuse(&mut self, records: &[RecordId]) {
        self.stirred = true;
        for record in records {
            let users = self.busy.get_mut(record).expect("it was in use");
            *users -= 1;
            if *users == 0 {
                self.busy.remove(record);
            }
        }
    }
}
