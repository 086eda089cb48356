//! A thin wrapper round Raft: commands go in, and come out in the order that the voters agreed.

use raft::{
    Config, RawNode, SnapshotStatus, StateRole,
    eraftpb::{ConfChange, ConfChangeType, MessageType},
};

use super::{
    Command, Effect,
    raft_log::RaftLog,
    replica::{Position, Progress, Replica},
    wire::RaftMessage,
};
use crate::codec;

/// A leader that hears no majority for this many ticks steps down, and a follower trusts it for as long.
pub const LEASE_TICKS: u32 = 8;
const ENTRIES_KEPT: u64 = 256;

pub struct Consensus {
    raft: RawNode<RaftLog>,
    pub replica: Replica,
    /// To be logged before any of `messages` is sent.
    pub unlogged: Vec<Progress>,
    pub messages: Vec<RaftMessage>,
    pub effects: Vec<Effect>,
    /// Rounds in which the leader asks a majority whether it still leads.
    rounds_begun: u64,
    rounds_confirmed: u64,
}

impl Consensus {
    pub fn new(replica: Replica) -> Self {
        // The caller decides when to stand, which leaves Raft nothing to draw at random, so a seed replays.
        let never = 1 << 40;
        let config = Config {
            id: replica.seat,
            applied: replica.applied.index,
            heartbeat_tick: 1,
            election_tick: LEASE_TICKS as usize,
            min_election_tick: never,
            max_election_tick: never + 1,
            check_quorum: true,
            pre_vote: true,
            max_size_per_msg: 1 << 20,
            ..Config::default()
        };
        let logger = slog::Logger::root(slog::Discard, slog::o!());
        let raft =
            RawNode::new(&config, RaftLog::new(&replica), &logger).expect("the configuration is valid");
        let (unlogged, messages, effects) = Default::default();
        Self { raft, replica, unlogged, messages, effects, rounds_begun: 0, rounds_confirmed: 0 }
    }

    pub fn term(&self) -> u64 {
        self.raft.raft.term
    }

    pub fn is_leader(&self) -> bool {
        self.raft.raft.state == StateRole::Leader
    }

    /// The seat of the leader that it follows.
    pub fn leader(&self) -> Option<u64> {
        Some(self.raft.raft.leader_id).filter(|&seat| seat != raft::INVALID_ID && !self.is_leader())
    }

    /// From now on it will vote for another.
    pub fn distrust_leader(&mut self) {
        if !self.is_leader() {
            self.raft.raft.leader_id = raft::INVALID_ID;
        }
    }

    pub fn campaign(&mut self) {
        if self.raft.raft.promotable() {
            let _ = self.raft.campaign();
            self.pump();
        }
    }

    pub fn tick(&mut self) {
        self.raft.tick();
        self.pump();
    }

    /// Finds out at once what a voter has missed.
    pub fn ping(&mut self) {
        self.raft.ping();
        self.pump();
    }

    pub fn step(&mut self, message: RaftMessage) {
        // Raft refuses what comes from a voter that it has removed.
        let _ = message.into_raft().map(|message| self.raft.step(message));
        self.pump();
    }

    pub fn hand_over(&mut self, seat: u64) {
        self.raft.transfer_leader(seat);
        self.pump();
    }

    /// The caller has seen [`Self::is_applied`], or this is its term's first command.
    pub fn propose(&mut self, command: &Command) {
        let (members, bytes) = (&self.replica.catalog.members, codec::encode(command));
        let change = match *command {
            Command::Seat(_) => Some(change(ConfChangeType::AddNode, members.next_seat())),
            Command::Dismiss { member, .. } => {
                members.seat_of(member).map(|seat| change(ConfChangeType::RemoveNode, seat))
            }
            _ => None,
        };
        let proposed = match change {
            Some(change) => self.raft.propose_conf_change(bytes, change),
            None => self.raft.propose(Vec::new(), bytes),
        };
        proposed.expect("a leader that is not handing over takes proposals");
        self.pump();
    }

    /// Whether it leads, and its catalog shows all that it has proposed.
    pub fn is_applied(&self) -> bool {
        let raft = &self.raft.raft;
        self.is_leader()
            && raft.lead_transferee.is_none()
            && raft.raft_log.applied == raft.raft_log.last_index()
    }

    /// Whether that is also on as many nodes as there are copies, and so may be reported.
    pub fn is_settled(&self) -> bool {
        let voters = || self.raft.raft.prs().iter();
        let current = voters().filter(|(_, voter)| voter.matched >= self.replica.applied.index).count();
        self.is_applied() && current >= self.replica.catalog.members.copies().min(voters().count())
    }

    /// Once this round is confirmed, the catalog is known to have been current at some time after now.
    pub fn next_round(&self) -> u64 {
        self.rounds_begun + 1
    }

    /// Begins the round if need be. The caller has seen [`Self::is_applied`].
    pub fn confirm(&mut self, round: u64) -> bool {
        if self.rounds_begun < round {
            self.rounds_begun = round;
            self.raft.read_index(round.to_le_bytes().to_vec());
            self.pump();
        }
        self.rounds_confirmed >= round
    }

    fn pump(&mut self) {
        while self.raft.has_ready() {
            let mut ready = self.raft.ready();
            let mut progress = Progress {
                term_and_vote: (ready.hs().map(|state| (state.term, state.vote)))
                    .filter(|&now| now != (self.replica.term, self.replica.voted_for)),
                entries: ready.entries().iter().map(Into::into).collect(),
                ..Progress::default()
            };
            if !ready.snapshot().is_empty() {
                let about = ready.snapshot().get_metadata();
                let at = Position { index: about.index, term: about.term };
                let catalog =
                    codec::decode("a snapshot", &ready.snapshot().data).expect("this process encoded it");
                progress.snapshot = Some((at, catalog));
                self.raft.mut_store().restore(at);
            }
            self.raft.mut_store().append(ready.entries());
            for state in ready.read_states() {
                let round = state.request_ctx.first_chunk().map_or(0, |bytes| u64::from_le_bytes(*bytes));
                self.rounds_confirmed = self.rounds_confirmed.max(round);
            }
            let mut messages = [ready.take_messages(), ready.take_persisted_messages()].concat();
            let before = ready.committed_entries().last().map(|entry| entry.index);
            // Raft is told now that the entries are stable. That is sound, because the caller logs them before
            // it acts on any result.
            let mut rest = self.raft.advance_append(ready);
            messages.extend(rest.take_messages());
            progress.committed =
                rest.committed_entries().last().map(|entry| entry.index).or(before).unwrap_or(0);
            if progress != Progress::default() {
                self.apply(progress);
            }
            for message in &messages {
                if message.msg_type == MessageType::MsgSnapshot {
                    // If it is lost, the voter's next answer shows that.
                    self.raft.report_snapshot(message.to, SnapshotStatus::Finish);
                }
                self.messages.extend(RaftMessage::new(message, &self.replica));
            }
        }
    }

    fn apply(&mut self, progress: Progress) {
        self.unlogged.push(progress.clone());
        self.replica.apply(progress, &mut self.effects, |_| {});
        let seats: Vec<_> = self.replica.catalog.members.voters().map(|(seat, _)| seat).collect();
        let mut known: Vec<_> = self.raft.raft.prs().iter().map(|(&seat, _)| seat).collect();
        known.sort_unstable();
        let added = seats
            .iter()
            .filter(|seat| !known.contains(seat))
            .map(|&seat| change(ConfChangeType::AddNode, seat));
        let removed = known
            .iter()
            .filter(|seat| !seats.contains(seat))
            .map(|&seat| change(ConfChangeType::RemoveNode, seat));
        for change in added.chain(removed) {
            self.raft.apply_conf_change(&change).expect("a voter remains");
        }
        // A leader may inherit the entry that removes its own seat.
        if self.is_leader() && !seats.contains(&self.replica.seat) {
            self.raft.raft.become_follower(self.term(), raft::INVALID_ID);
        }
        self.raft.advance_apply_to(self.replica.applied.index);
        self.raft.mut_store().compact(self.replica.applied, if seats.len() > 1 { ENTRIES_KEPT } else { 0 });
    }
}

fn change(change_type: ConfChangeType, node_id: u64) -> ConfChange {
    ConfChange { change_type, node_id, ..ConfChange::default() }
}
