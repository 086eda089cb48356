//! What is done when the pool is short and cannot grow: recall idle leases, have the root drop what is drained,
//! spill, drain early or send writers elsewhere, overflow to the staging folder, and only then make them wait.

use std::time::Duration;

use millpond_model::{Error, ErrorKind, RecordId, Result, Tier, error, units::format_bytes};

use super::{Entry, Keeper, Purpose, leases::RETRY_PERIOD};
use crate::{
    message::ToClient,
    node::Job,
    peer::{Load, Pressure, Relief},
};

/// How long clients get to answer a recall before anything dearer is tried.
const RECALL_WAIT: Duration = Duration::from_millis(5);
const RECALL_PERIOD: Duration = Duration::from_millis(100);
/// Pressure lasts this long after the last shortage, so that a burst does not ask the root again and again.
const PRESSURE_TIME: Duration = Duration::from_millis(200);
const FILE_BYTES_MAX: u64 = 64 << 20;
/// Enough that the disk has work while a file is checked, and while the writers fill the room that one has made.
pub const MOVES_MAX: usize = 4;

#[derive(Default)]
pub(super) struct Tiers {
    recalled_at: Option<Duration>,
    pressed: Option<(Duration, Pressure)>,
    /// The root repeats it only after it has heard of another pressure. So it is forgotten when the root is told
    /// that there is none, and not when pressure ends: that may begin again before the root hears.
    pub relief: Option<Relief>,
    /// The files that are being written.
    moving: Vec<u64>,
    spill_failure: Option<(Duration, Error)>,
    overflow_failure: Option<(Duration, Error)>,
}

impl Keeper {
    pub(super) fn pressure(&self) -> Pressure {
        self.tiers.pressed.map_or(Pressure::None, |pressed| pressed.1)
    }

    pub(super) fn load(&self) -> Load {
        let (capacity, free) =
            (self.state.capacity, self.state.free.iter().map(|range| range.end - range.start));
        let memory_room = capacity - self.state.grown_bytes + free.sum::<u64>();
        Load { capacity, memory_room, spill_room: self.spill_room(), pressure: self.pressure() }
    }

    pub(super) fn spill_room(&self) -> u64 {
        let room = self.config.spill_bytes.saturating_sub(self.state.filed_bytes(Tier::Spill));
        if self.tiers.spill_failure.is_some() { 0 } else { room }
    }

    pub(super) fn overflow_refusal(&self) -> Option<&Error> {
        self.tiers.overflow_failure.as_ref().map(|failure| &failure.1)
    }

    pub(super) fn age_pressure(&mut self) {
        for failure in [&mut self.tiers.spill_failure, &mut self.tiers.overflow_failure] {
            failure.take_if(|(at, _)| self.now - *at >= RETRY_PERIOD);
        }
        self.tiers.pressed.take_if(|(at, _)| !self.space.short && self.now - *at >= PRESSURE_TIME);
    }

    /// Takes the cheapest step that may bring room. The next pass sees whether it did.
    pub(super) fn relieve(&mut self) {
        // They retain pages until they hear that those have their copies.
        let retaining = self.guests.connected.iter().filter(|(_, guest)| !guest.unanswered.is_empty());
        retaining.map(|(&id, _)| id).collect::<Vec<_>>().into_iter().for_each(|client| self.catch_up(client));
        let was = self.pressure();
        self.tiers.pressed = self.tiers.pressed.map(|(_, pressure)| (self.now, pressure));
        if self.tiers.recalled_at.is_none_or(|at| self.now - at >= RECALL_PERIOD) {
            let lessees = self.state.clients.iter().filter(|(_, client)| !client.leased.is_empty());
            for client in lessees.map(|(&id, _)| id).collect::<Vec<_>>() {
                self.tiers.recalled_at = Some(self.now);
                self.send(client, ToClient::Recall);
            }
        }
        if was == Pressure::None && self.tiers.recalled_at.is_some_and(|at| self.now - at < RECALL_WAIT) {
            return;
        }
        self.tiers.pressed = Some((self.now, was.max(Pressure::Short)));
        let Some(relief) = self.tiers.relief else { return };
        if self.spill_room() > 0 {
            while self.tiers.moving.len() < MOVES_MAX && self.move_out(Tier::Spill) {}
            self.divert_intakes(Some(Tier::Spill), self.tiers.moving.is_empty());
            // A record can spill as soon as it has its checksums.
            if self.jobs.values().any(|(purpose, _)| matches!(purpose, Purpose::Checksum)) {
                return;
            }
        }
        if self.stirred || !self.tiers.moving.is_empty() {
            return;
        }
        self.tiers.pressed = Some((self.now, Pressure::Full));
        if relief.elsewhere {
            self.send_elsewhere();
        }
        // Overflow writes to the disk that the drain writes to, so a drain that frees memory comes first.
        if !relief.draining && !self.stirred {
            let tier = self.overflow_refusal().is_none().then_some(Tier::Overflow);
            let moving = tier.is_some_and(|tier| self.move_out(tier));
            self.divert_intakes(tier, !moving);
        }
        if !self.stirred {
            self.explain_stall();
        }
    }

    pub(super) fn fullness(&self) -> Error {
        let cause = match self.overflow_refusal() {
            _ if self.tiers.relief.is_some_and(|relief| relief.draining) => {
                "the drain is making room, but too slowly".to_owned()
            }
            Some(refusal) => format!("it cannot drain or overflow to the directory ({refusal})"),
            None if self.link.view.company => {
                "other servers have yet to copy it, or arrays from reserve or reads hold it".to_owned()
            }
            None => "arrays from reserve, reads in progress or stopped processes hold it".to_owned(),
        };
        error!(Full, "the buffer of {} is full: {cause}", format_bytes(self.state.grown_bytes))
    }

    /// Starts moving records out of memory, each lane's newest transaction first, which is furthest from drained.
    fn move_out(&mut self, tier: Tier) -> bool {
        let in_memory =
            self.state.records.iter().filter(|(_, record)| record.filed.is_none() && record.is_whole());
        let mut movable: Vec<_> =
            in_memory.filter(|(id, _)| self.is_idle(id)).map(|(_, record)| &record.item).collect();
        movable.sort_by_key(|item| (std::cmp::Reverse(item.tx.seq), item.id));
        let room = if tier == Tier::Spill { self.spill_room() } else { u64::MAX };
        let goal = (self.state.grown_bytes / 8).min(FILE_BYTES_MAX);
        let (mut records, mut bytes) = (Vec::new(), 0);
        for item in movable {
            if bytes < goal && item.len <= room - bytes {
                records.push(item.id);
                bytes += item.len;
            }
        }
        if records.is_empty() {
            return false;
        }
        let (file, stored) =
            (self.begin_file(tier, bytes), records.iter().filter_map(|id| self.state.stored(id)).collect());
        self.tiers.moving.push(file);
        self.run(Job::Move { tier, file, records: stored }, Purpose::Move { tier, file }, records);
        true
    }

    pub(super) fn begin_file(&mut self, tier: Tier, bytes: u64) -> u64 {
        self.log(Entry::FileBegun { tier, bytes });
        self.state.files_made - 1
    }

    pub(super) fn moved(&mut self, tier: Tier, file: u64, records: Vec<RecordId>, offsets: Result<Vec<u64>>) {
        self.tiers.moving.retain(|&other| other != file);
        match offsets {
            Ok(offsets) => {
                return self.log(Entry::Moved { file, records: records.into_iter().zip(offsets).collect() });
            }
            Err(error) if error.kind() == ErrorKind::Corrupt => self.check(None, records),
            Err(error) => self.note_refusal(tier, error),
        }
        self.remove_empty_files();
    }

    pub(super) fn note_refusal(&mut self, tier: Tier, error: Error) {
        self.space.stalled.clear();
        match tier {
            Tier::Spill => self.tiers.spill_failure = Some((self.now, error)),
            Tier::Overflow => self.tiers.overflow_failure = Some((self.now, error)),
        }
    }

    pub(super) fn remove_empty_files(&mut self) {
        let empty = self
            .state
            .files
            .iter()
            .filter(|(number, file)| file.records == 0 && !self.tiers.moving.contains(number));
        for (file, tier) in empty.map(|(&number, file)| (number, file.tier)).collect::<Vec<_>>() {
            self.log(Entry::FileRemoved(file));
            self.run(Job::RemoveFile { tier, file }, Purpose::RemoveFile, Vec::new());
        }
    }
}
