use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! random_ids {
    ($($(#[$doc:meta])* $name:ident),* $(,)?) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:016x}", self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{}({:x})", stringify!($name), self.0)
            }
        }
    )*};
}

random_ids! {
    /// Drawn when the directory is created.
    StoreId,
    /// The servers that share a catalog, from its founding until the last of them has drained and stopped.
    ClusterId,
    /// One node-local log, and so one member of a cluster. It outlives the servers that take it over in turn.
    BufferId,
    /// One server, from its start to its end.
    ServerId,
    /// One open store in one process.
    ClientId,
    /// The processes of one run that write together, or one process that writes alone.
    GroupId,
}

/// A record is numbered by the client that wrote it, so writing one needs no message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct RecordId {
    pub client: ClientId,
    pub number: u64,
}

/// A commit's place in the store's order. It tells a rewritten step from the one that it replaced.
///
/// The epoch comes first, so that a serial lost with a buffer is never given out again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Serial {
    pub epoch: u64,
    pub count: u64,
}

impl fmt::Display for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.epoch, self.count)
    }
}
