//! Rare paths. A batch of seeds that never reaches one has not tested it.

use crate::Point;

macro_rules! probes {
    ($($name:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Probe { $($name),* }

        impl Probe {
            pub const ALL: &[Self] = &[$(Self::$name),*];
        }
    };
}

probes! {
    // Servers
    Takeover, TakeoverWithUndrained, VoteAnsweredBySuccessor, Snapshot, Retired, LogKept, ServerFenced,
    LogSetAside, KilledStarting, KilledDraining, KilledStopping, KilledUnlogged, KilledUnsent,
    // Nodes
    NodeWiped, Partitioned, DeclaredDead, Rejoined, Left, RootChanged, Recovered, Adrift, WentRemote, Pulled, Moved,
    Replicated, BadCopyRefused, Repaired, ReadRemotely, DrainShared, ShareTakenOver,
    // Room
    Spilled, SpillFailed, SentElsewhere,
    GrewAgain, GrowthFailed, Recall, Stalled, EarlyDrain, Overflow, OverflowFailed,
    // The directory
    DirectoryFull, DrainFailed, DrainUnfinished, DrainCancelled, DrainFoundDamage, Blackout, DrainPromised,
    // Steps
    Displaced, Rewound, Restored, Lost,
    // Writers
    AbortByDeath, AbortBySilence, AbortByHole, PassedOver, RunFenced, OutcomeUnknown, ResumeWarned,
    ResumedFromBuffer, ResumedFromDirectory,
    // Transactions
    SeveralSteps, SubRetried, SubMissing, PartialCommit, ClaimTakenBack, Consumed, JointCommitted, JointAborted,
    JointAdopted, KilledConsulting, ServiceReplaced, ServerRetired, StandbyAdded,
    // Ranks that are started again
    WriteDropped, WrittenAgain, RestoredWhole, RestoredOwnPart, RestartedAfterClose,
    // Readers
    ReadHeldAfterDisplacement, PinOutlivedServer, ReadFoundDamage, FollowedInDirectory, FollowerMissed,
    FollowerWentOnByName, WaiterAdmitted, WriterLost,
    // Tables
    RangeSplit, RangeCopied, RangeMoved, RangeFailedOver, PrimarySilent, ConnectionReset, ShelfTakenOver, ShelfSummarized,
    KilledSharing, ShelfFull, ShelfFoundDamage, TableCut, TableUnloaded, TableReloaded, TableLost, PutRefused, IntentRefused,
    UniqueKeyTaken, GroupWroteTable, SeveralTables, TablesJoined, StepDrainedWithTable, StepLostWithTable,
    // Files
    FileAbandoned, FileGrew, DrainedFileRenamed, LookedAgain, BaseMoved,
}

impl Probe {
    pub(crate) fn killed_at(point: Point) -> Self {
        match point {
            Point::Starting => Self::KilledStarting,
            Point::Draining => Self::KilledDraining,
            Point::Stopping => Self::KilledStopping,
            Point::Consulting => Self::KilledConsulting,
            Point::Unlogged => Self::KilledUnlogged,
            Point::Unsent => Self::KilledUnsent,
            Point::Sharing => Self::KilledSharing,
        }
    }
}
