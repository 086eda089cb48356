//! What a rank asks of its supervisor, which alone talks to the store.

use std::{collections::BTreeMap, io, ops::Range, sync::Arc, time::Duration};

use millpond_model::{Address, Error, Result, bail};
use millpond_net::{Blocking, Connection};
use millpond_replay::{Counts, Needs};
use serde::{Deserialize, Serialize};

use crate::{Site, decode, encode};

#[derive(Debug, Serialize, Deserialize)]
pub enum Ask {
    /// This process is the rank, and takes frames here. Gives [`Reply::Terminal`].
    Start(Option<Address>),
    /// All ranks are through the real `MPI_Init`, which they called together.
    Joined,
    /// Returns when all events of the site are on other nodes.
    Stabilize,
    Locate(u32),
    /// Gives [`Reply::Printed`] for all that the rank has written so far.
    Printed,
    /// The rank has jumped to where it had printed so much.
    GoTo([u64; 2]),
    /// The rank will resume from no earlier checkpoint than the one with these needs.
    Keep {
        needs: BTreeMap<u32, Needs>,
        unused_events: Range<u64>,
    },
    /// Gives [`Reply::Needs`] of those of these ranks that have a checkpoint.
    Needs(Vec<u32>),
    Finish(Counts),
    Stop {
        status: u8,
        message: String,
        counts: Counts,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Done,
    /// Whether a person may be watching the output.
    Terminal(bool),
    At(Option<Address>),
    Printed([u64; 2]),
    Needs(BTreeMap<u32, Needs>),
    Failed(String),
}

pub struct Line(Blocking);

impl Line {
    pub fn connect(site: &Site, rank: u32) -> Result<Self> {
        let Some(connection) = Connection::connect(&site.socket(rank))? else {
            bail!(Unavailable, "its supervisor does not answer");
        };
        Ok(Self::new(connection))
    }

    /// Either end waits for as long as the other lives.
    pub fn new(connection: Connection) -> Self {
        Self(Blocking::new(connection, Duration::MAX, Arc::default()))
    }

    pub fn ask(&mut self, ask: &Ask) -> Result<Reply> {
        let reply = self.0.send(&encode(ask)).and_then(|()| self.0.receive());
        match decode(&reply.map_err(|cause| Error::io("cannot reach its supervisor", cause))?)? {
            Reply::Failed(message) => bail!(Unavailable, "{message}"),
            reply => Ok(reply),
        }
    }

    pub fn is_broken(&mut self) -> bool {
        self.0.try_receive().is_err()
    }

    /// Until the rank hangs up.
    pub fn serve(mut self, mut answer: impl FnMut(Ask) -> Result<Reply>) -> io::Result<()> {
        loop {
            let reply = decode(&self.0.receive()?).and_then(&mut answer);
            self.0.send(&encode(&reply.unwrap_or_else(|error| Reply::Failed(error.to_string()))))?;
        }
    }
}
