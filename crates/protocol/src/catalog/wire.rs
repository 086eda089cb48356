//! Raft's messages in our own encoding, so that no peer's bytes reach a protobuf decoder.

use raft::eraftpb::{self, ConfState, EntryType, Message, MessageType};
use serde::{Deserialize, Serialize};

use super::{
    Catalog,
    replica::{Entry, Position, Replica},
};
use crate::codec;

/// Those that voters send each other. A kind goes over the wire as its position here.
const KINDS: [MessageType; 10] = [
    MessageType::MsgAppend,
    MessageType::MsgHeartbeat,
    MessageType::MsgSnapshot,
    MessageType::MsgAppendResponse,
    MessageType::MsgHeartbeatResponse,
    MessageType::MsgRequestVote,
    MessageType::MsgRequestVoteResponse,
    MessageType::MsgRequestPreVote,
    MessageType::MsgRequestPreVoteResponse,
    MessageType::MsgTimeoutNow,
];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RaftMessage {
    kind: u8,
    pub from: u64,
    pub to: u64,
    pub term: u64,
    log: Position,
    commit: Position,
    entries: Vec<Entry>,
    snapshot: Option<(Position, Catalog)>,
    /// With its hint.
    rejection: Option<u64>,
    #[serde(with = "serde_bytes")]
    context: Vec<u8>,
}

impl RaftMessage {
    /// `replica` is the sender's.
    pub(super) fn new(message: &Message, replica: &Replica) -> Option<Self> {
        let is_snapshot = message.msg_type == MessageType::MsgSnapshot;
        Some(Self {
            kind: KINDS.iter().position(|&kind| kind == message.msg_type)? as u8,
            from: message.from,
            to: message.to,
            term: message.term,
            log: Position { index: message.index, term: message.log_term },
            commit: Position { index: message.commit, term: message.commit_term },
            entries: message.entries.iter().map(Entry::from).collect(),
            snapshot: is_snapshot.then(|| (replica.applied, replica.catalog.clone())),
            rejection: message.reject.then_some(message.reject_hint),
            context: message.context.to_vec(),
        })
    }

    pub fn is_from_leader(&self) -> bool {
        self.kind < 3
    }

    pub(super) fn into_raft(self) -> Option<Message> {
        let mut message = Message {
            msg_type: *KINDS.get(usize::from(self.kind))?,
            from: self.from,
            to: self.to,
            term: self.term,
            index: self.log.index,
            log_term: self.log.term,
            commit: self.commit.index,
            commit_term: self.commit.term,
            entries: self.entries.into_iter().map(eraftpb::Entry::from).collect(),
            reject: self.rejection.is_some(),
            reject_hint: self.rejection.unwrap_or(0),
            context: self.context.into(),
            ..Message::default()
        };
        if let Some((at, catalog)) = self.snapshot {
            let snapshot = message.mut_snapshot();
            snapshot.data = codec::encode(&catalog).into();
            let about = snapshot.mut_metadata();
            (about.index, about.term) = (at.index, at.term);
            about.set_conf_state(ConfState::from((catalog.members.voters().map(|(seat, _)| seat), [])));
        }
        Some(message)
    }
}

// A change of voters has its command as context, since Raft reads the data when it is proposed.
impl From<&eraftpb::Entry> for Entry {
    fn from(entry: &eraftpb::Entry) -> Self {
        let changes_voters = entry.entry_type != EntryType::EntryNormal;
        let command = if changes_voters { &entry.context } else { &entry.data }.to_vec();
        Self { at: Position { index: entry.index, term: entry.term }, changes_voters, command }
    }
}

impl From<Entry> for eraftpb::Entry {
    fn from(Entry { at: Position { index, term }, changes_voters, command }: Entry) -> Self {
        let entry = Self { index, term, ..Self::default() };
        match changes_voters {
            true => Self { entry_type: EntryType::EntryConfChange, context: command.into(), ..entry },
            false => Self { data: command.into(), ..entry },
        }
    }
}
