//! The catalog's entries, and what they set going.

use millpond_model::{BufferId, ClientId, GroupId, Result, Serial, StepKey, StreamChange};
use serde::{Deserialize, Serialize};

use super::{Arrival, Claimed, Deal, FileCommand, LaneKey, Phase, ServiceChange, TableChange, TxKey};
use crate::{
    deal::Endpoint,
    journal::{Cursor, Flow, Marks, StepEntry},
    message::Role,
    peer::Entrant,
    ruling::{Question, Ruling},
    vote::{Failure, Seq},
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Command {
    Epoch(u64),
    Enlist(Vec<Entrant>),
    /// Makes a member a voter.
    Seat(BufferId),
    Dismiss {
        member: BufferId,
        dead: bool,
    },

    /// Clients arrive, or move to new homes. One whose group refuses it is left out.
    Admit(Vec<Arrival>),
    Become(ClientId, Role),
    Close {
        client: ClientId,
        clean: bool,
    },
    Gone(Vec<ClientId>),
    /// No life of these lineages will come.
    Forsake(Vec<u64>),
    /// Its lanes go in the same entry, since a vote in a lane that a known group lacks counts as undecided.
    Disband(GroupId),
    Rule {
        group: GroupId,
        question: Question,
        call: u64,
        offer: Ruling,
    },
    /// Whether `millpond run` will start writers that join from now on again if they die.
    Retrying(bool),

    Configure {
        stream: String,
        change: StreamChange,
    },
    /// Makes the group the stream's owner, and aborts what the earlier owner left undecided.
    Fence(LaneKey),
    /// Fences a group that came too late: a newer one owns the stream.
    Yield(LaneKey),
    /// The group has begun a step in this round.
    Open {
        lane: LaneKey,
        round: u64,
    },
    Commit(Box<Deal>),
    Resolve {
        joint: u64,
        phase: Phase,
        reason: String,
    },
    /// From now on, claimants of this name are owed every step.
    Enrol {
        stream: String,
        name: String,
    },
    Claim {
        tx: TxKey,
        count: u32,
        claimed: Claimed,
    },
    Service(Endpoint, ServiceChange),
    /// Also aborts the lane's undecided transactions before `seq`.
    Abort {
        lane: LaneKey,
        seq: Seq,
        failure: Failure,
    },
    Resume {
        lane: LaneKey,
        round: u64,
        step: Result<Option<StepKey>>,
    },
    Rewind {
        lane: LaneKey,
        round: u64,
        keep_up_to: Option<u64>,
    },
    Finish {
        stream: String,
    },
    /// The group writes no more. `ending` is `Closed`, `Lost`, or `Open` if it will be started again.
    Leave {
        lane: LaneKey,
        ending: Flow,
    },
    /// Nobody will restart the writers that died.
    GiveUp,
    Follow {
        stream: String,
        id: u64,
        name: Option<String>,
        client: Option<ClientId>,
        cursor: Cursor,
    },
    Unfollow {
        stream: String,
        id: u64,
    },
    ForgetFollower {
        stream: String,
        name: String,
    },
    Remove {
        stream: String,
        number: Option<u64>,
    },
    Lose {
        step: StepKey,
        cause: String,
    },
    /// Lists a displaced step that is still in the directory again, since what displaced it is gone.
    Restore {
        step: StepKey,
        entry: StepEntry,
        marks: Marks,
    },
    /// The directory shows these cuts and units, and has forgotten these joint transactions.
    Journaled {
        cuts: Vec<u64>,
        units: Vec<u64>,
        joints: Vec<u64>,
    },
    /// The servers need no longer keep these steps.
    Drop(Vec<Serial>),
    Table(String, TableChange),
    Files(Box<FileCommand>),
}

/// What a command did, for those who keep the steps' data.
#[derive(Clone, Debug, PartialEq)]
pub enum Effect {
    Buffered(Serial, TxKey),
    Committed(StepKey),
    Removed(StepKey),
    Dropped(TxKey),
    /// A member has left this group.
    Ailing(GroupId),
    /// The directory may have to change for this stream.
    Changed(String),
    /// A follower moved, which the directory may learn at leisure.
    Moved(String),
    /// A table has come, changed or gone.
    Tables,
    /// No file needs this patch, or no checkpoint these snapshots.
    Unused(Serial),
    /// For the user.
    Notice(String),
}
