//! The engine's part of a rank's checkpoint. The store's library keeps it with the rank's arrays.

use std::ops::Range;

use millpond_carrier::{Ask, Reply, decode, encode};
use millpond_model::{Result, bail};
use millpond_replay::Standing;
use serde::{Deserialize, Serialize};

use crate::{engine::Engine, files, state};

#[derive(Serialize, Deserialize)]
struct Snapshot<'a> {
    standing: Standing,
    /// How many messages the rank had sent.
    ordinal: u64,
    /// The events between the start-up and the checkpoint.
    unused_events: Range<u64>,
    printed: [u64; 2],
    /// Frames that others may yet ask for, in case the log is lost with its site.
    #[serde(with = "serde_bytes")]
    untrimmed: &'a [u8],
    #[serde(with = "serde_bytes")]
    files: &'a [u8],
}

impl Engine {
    pub fn end_start_up(&mut self) -> Result<()> {
        if self.start_up_events.is_some() {
            return Ok(());
        }
        let events = self.rank.resume()?;
        if events.is_none() && state::life() == 1 {
            millpond_log::warn(format_args!(
                "rank {} has MPI requests under way as it resumes, so after a failure it replays from the start",
                self.me
            ));
        }
        self.start_up_events = Some(events);
        self.messages.end_start_up();
        Ok(())
    }

    fn printed(&mut self) -> Result<[u64; 2]> {
        state::flush_stdio();
        match self.line.ask(&Ask::Printed)? {
            Reply::Printed(printed) => Ok(printed),
            other => bail!(Invalid, "its supervisor answered {other:?}"),
        }
    }

    /// Whether one could be taken. It is then [`Self::lent`].
    pub fn snapshot(&mut self) -> Result<bool> {
        let standing = self.rank.checkpoint();
        self.end_call()?;
        self.messages.has_more()?;
        let (Some(standing), Some(Some(start_up)), false) =
            (standing, self.start_up_events, self.is_behind())
        else {
            return Ok(false);
        };
        self.stabilize()?;
        self.trim()?;
        let untrimmed = if self.site.plan.is_alone() { Vec::new() } else { self.messages.untrimmed()? };
        self.lent = encode(&Snapshot {
            standing,
            ordinal: self.messages.ordinal(),
            unused_events: start_up..self.events.written(),
            printed: self.printed()?,
            untrimmed: &untrimmed,
            files: &files::save(),
        });
        Ok(true)
    }

    pub fn restore(&mut self, snapshot: &[u8]) -> Result<()> {
        let snapshot: Snapshot = decode(snapshot)?;
        state::flush_stdio();
        self.line.ask(&Ask::GoTo(snapshot.printed))?;
        self.rank.jump(&snapshot.standing);
        files::load(snapshot.files);
        self.rewind();
        self.messages.jump(snapshot.ordinal, snapshot.untrimmed)?;
        self.push()
    }

    pub fn keep(&mut self, snapshot: &[u8]) -> Result<()> {
        let Snapshot { standing, ordinal, unused_events, .. } = decode(snapshot)?;
        self.line.ask(&Ask::Keep { needs: standing.needs(), unused_events: unused_events.clone() })?;
        self.events.trim(unused_events);
        self.kept_ordinal = ordinal;
        self.trim()
    }

    fn trim(&mut self) -> Result<()> {
        if self.kept_ordinal == 0 {
            return Ok(());
        }
        let receivers = self.messages.receivers(self.site.plan.size()).collect();
        match self.line.ask(&Ask::Needs(receivers))? {
            Reply::Needs(needs) => self.messages.trim(self.kept_ordinal, |to| needs.get(&to).copied()),
            other => bail!(Invalid, "its supervisor answered {other:?}"),
        }
    }
}
