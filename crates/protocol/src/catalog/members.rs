//! The servers of a cluster, and which of them vote.

use std::collections::{BTreeMap, BTreeSet};

use millpond_model::{Address, BufferId, Placement, settings::COPIES_MAX};
use serde::{Deserialize, Serialize};

use crate::peer::Entrant;

pub const VOTERS_MAX: usize = COPIES_MAX as usize;
const COPIES_DEFAULT: u32 = 2;
const FALLEN_MAX: usize = 8;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Members {
    pub all: BTreeMap<BufferId, Member>,
    seats_made: u64,
    pub(super) copies: Option<u32>,
    pub placement: Placement,
    /// The names of the last members that were declared dead.
    pub fallen: Vec<String>,
    pub deaths: u64,
    /// Standbys that a transaction has added, and members that one has retired.
    pub invited: BTreeSet<BufferId>,
    pub retiring: BTreeSet<BufferId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Member {
    pub name: String,
    pub address: Option<Address>,
    /// Its id in Raft. None is ever given twice, so a voter that comes back is a new one.
    pub seat: Option<u64>,
}

impl Members {
    pub fn copies(&self) -> usize {
        self.copies.unwrap_or(COPIES_DEFAULT) as usize
    }

    pub fn voters(&self) -> impl Iterator<Item = (u64, BufferId)> {
        self.all.iter().filter_map(|(&id, member)| Some((member.seat?, id)))
    }

    pub fn seat_of(&self, member: BufferId) -> Option<u64> {
        self.all.get(&member)?.seat
    }

    pub fn next_seat(&self) -> u64 {
        self.seats_made + 1
    }

    /// Whether enlisting it would tell nothing new.
    pub fn knows(&self, Entrant { card, .. }: &Entrant) -> bool {
        self.all.get(&card.buffer).is_some_and(|member| member.address == card.address)
    }

    pub(super) fn enlist(&mut self, Entrant { card, copies, placement }: &Entrant) {
        let (name, seat) = (card.name(), self.seat_of(card.buffer));
        self.all.insert(card.buffer, Member { name, address: card.address, seat });
        self.copies = copies.or(self.copies);
        self.placement = placement.unwrap_or(self.placement);
    }

    pub(super) fn invite(&mut self, standby: BufferId) {
        self.invited.insert(standby);
    }

    pub(super) fn retire(&mut self, member: BufferId) {
        self.retiring.extend(self.all.contains_key(&member).then_some(member));
    }

    pub(super) fn seat(&mut self, member: BufferId) {
        if let Some(member) = self.all.get_mut(&member).filter(|member| member.seat.is_none()) {
            self.seats_made += 1;
            member.seat = Some(self.seats_made);
        }
    }

    pub(super) fn dismiss(&mut self, member: BufferId, dead: bool) {
        self.invited.remove(&member);
        self.retiring.remove(&member);
        if let Some(Member { name, .. }) = self.all.remove(&member).filter(|_| dead) {
            self.fallen.retain(|other| *other != name);
            self.fallen.push(name);
            self.deaths += 1;
            self.fallen.drain(..self.fallen.len().saturating_sub(FALLEN_MAX));
        }
        // With none to take over, they would stop, and so would every successor that adopts their logs.
        if dead && self.retiring.len() == self.all.len() {
            self.retiring.clear();
        }
    }

    /// True if so many voters are gone that an outcome may have been on none of the `survivors`.
    pub(super) fn go_on_with(&mut self, leader: BufferId, survivors: &[BufferId]) -> bool {
        let is_lost = |member: &BufferId| *member != leader && !survivors.contains(member);
        let voters = self.voters().count();
        let majority = voters / 2 + 1;
        // A leader that has lost its seat has not heard since who votes, and any majority may have changed that.
        let too_many = self.seat_of(leader).map_or(majority, |_| self.copies().min(voters).max(majority));
        let outdated = self.voters().filter(|voter| is_lost(&voter.1)).count() >= too_many;
        for member in self.all.keys().copied().filter(is_lost).collect::<Vec<_>>() {
            self.dismiss(member, true);
        }
        self.all.values_mut().for_each(|member| member.seat = None);
        outdated
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_without_a_seat_is_up_to_date_unless_a_majority_of_the_voters_is_lost() {
        let is_outdated = |voters, survivors| {
            let voter = |id| (BufferId(id), Member { name: String::new(), address: None, seat: Some(id) });
            let all = (1..=voters).map(voter).collect();
            let survivors: Vec<_> = (1..=survivors).map(BufferId).collect();
            Members { all, copies: Some(3), ..Members::default() }.go_on_with(BufferId(9), &survivors)
        };
        assert_eq!([0, 1, 2].map(|survivors| is_outdated(2, survivors)), [true, false, false]);
        assert_eq!([1, 2, 3].map(|survivors| is_outdated(3, survivors)), [true, false, false]);
    }

    #[test]
    fn a_server_retires_only_while_another_stays() {
        let (mut members, [old, new]) = (Members::default(), [1, 2].map(BufferId));
        members.all =
            [old, new].map(|id| (id, Member { name: String::new(), address: None, seat: None })).into();
        members.retire(old);
        assert_eq!(members.retiring, [old].into());
        members.dismiss(new, true);
        assert_eq!(members.retiring, [].into());
    }
}
