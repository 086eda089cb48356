//! A rank's own checkpoints: its votes on the stream that it resumed first, each with a snapshot.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, Weak},
};

use millpond_client::Transaction;
use millpond_log::{lock, warn};
use millpond_model::{Error, ErrorKind, Result, bail, error};
use millpond_protocol::{
    codec,
    journal::Cursor,
    life::{Saved, snapshot_of},
    message::Lane,
    session::{Counts, DraftId},
};
use serde::{Deserialize, Serialize};

use super::{Call, own_part};
use crate::{Step, Stream, access::Access, pacing::Calls};

/// A rank that is this many checkpoints ahead of the others trims its logs to only some of them.
const UNSETTLED_MAX: usize = 8;
/// A checkpoint may make way for a later one while it is being read.
const RESTORE_TRIES_MAX: u32 = 4;

/// A follower's store, stream and name.
pub(super) type FollowerKey = (PathBuf, String, Option<String>);

#[derive(Default)]
pub(super) struct Progress {
    /// The lineage and lane of the first `resume`. Until then the rank is starting up.
    resumed: Option<(u64, Lane)>,
    /// By lineage, the open stores, and whether each is from the start-up.
    stores: BTreeMap<u64, (Weak<Access>, bool)>,
    places: Places,
    pub has_jumped: bool,
    /// It has jumped, and has yet to write. So it is before its loop, where the log is not.
    pub is_muted: bool,
    /// Where its followers were at the checkpoint, until they next ask.
    pub restored_cursors: BTreeMap<FollowerKey, Cursor>,
    unsettled: BTreeMap<DraftId, Snapshot>,
    has_warned: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Places {
    /// The step that it last wrote or went back to.
    steps: BTreeMap<(u64, Lane), Option<u64>>,
    cursors: BTreeMap<FollowerKey, Cursor>,
}

/// The library's part of a snapshot.
#[derive(Serialize, Deserialize)]
struct Header {
    counts: BTreeMap<u64, (Counts, Calls)>,
    places: Places,
}

/// The header's length in eight bytes, the header, and the engine's state.
struct Snapshot(Vec<u8>);

impl Snapshot {
    fn parts(&self) -> Option<(&[u8], &[u8])> {
        let (len, rest) = self.0.split_first_chunk()?;
        rest.split_at_checked(u64::from_le_bytes(*len) as usize)
    }
}

impl Progress {
    pub fn note_open(&mut self, access: &Arc<Access>) {
        let is_early = self.resumed.is_none();
        self.stores.extend(access.lineage.map(|lineage| (lineage, (Arc::downgrade(access), is_early))));
    }

    /// False if it had been closed by the time of the checkpoint that this life went on from.
    pub fn note_close(&mut self, access: &Access) -> bool {
        let Some(lineage) = access.lineage else { return false };
        self.places.steps.retain(|key, _| key.0 != lineage);
        self.stores.remove(&lineage).is_some()
    }

    pub fn note_write(&mut self, lineage: u64, lane: &Lane, number: Option<u64>) {
        self.is_muted = false;
        number.into_iter().for_each(|number| self.note_turn(lineage, lane, Some(number)));
    }

    pub fn note_turn(&mut self, lineage: u64, lane: &Lane, kept: Option<u64>) {
        self.places.steps.insert((lineage, lane.clone()), kept);
    }

    pub fn note_cursor(&mut self, follower: FollowerKey, cursor: Cursor) {
        self.places.cursors.insert(follower, cursor);
    }

    pub fn is_resumed(&self, stream: &Stream) -> bool {
        let lineage = stream.store().access.lineage;
        self.resumed.as_ref().is_some_and(|(own, lane)| Some(*own) == lineage && lane == stream.lane())
    }

    fn warn_once(&mut self, cause: &Error) {
        if !std::mem::replace(&mut self.has_warned, true) {
            warn(format_args!(
                "this rank cannot restart from its checkpoint, and would replay from further back: {cause}"
            ));
        }
    }
}

/// Adds the snapshot to a step that is about to be committed, if this life `is_first` to do that. Without one, the
/// earlier checkpoint stays.
pub(super) fn save(call: &Call, stream: &Stream, step: &Transaction, is_first: bool) {
    let warn = |error: Error| call.progress().warn_once(&error);
    let is_due = is_first && step.is_open() && !step.is_past();
    let header = is_due.then(|| header(call, stream, step).map_err(warn).ok()).flatten();
    let bytes = header.as_deref().unwrap_or_default();
    let mut snapshot = Snapshot([&(bytes.len() as u64).to_le_bytes(), bytes].concat());
    // The engine counts this call, so every life makes it.
    if call.rank.engine.snapshot(&mut snapshot.0)
        && header.is_some()
        && step.put_snapshot(stream.store().rank(), &snapshot.0).map_err(warn).is_ok()
    {
        let unsettled = &mut call.progress().unsettled;
        if unsettled.len() == UNSETTLED_MAX {
            unsettled.pop_last();
        }
        unsettled.insert(step.id(), snapshot);
    }
}

fn header(call: &Call, stream: &Stream, step: &Transaction) -> Result<Vec<u8>> {
    let (stores, mut counts) = (call.progress().stores.clone(), BTreeMap::new());
    for (lineage, (access, is_early)) in stores {
        let Some(access) = access.upgrade() else { continue };
        let (client, is_own) = (access.client()?, Arc::ptr_eq(&access, &stream.store().access));
        if !is_early {
            bail!(
                Invalid,
                "{} was opened after resume, and is still open",
                access.directory().root().display()
            );
        } else if !is_own {
            // The checkpoint's catalog cannot tell whether those still have their votes.
            client.settle(false)?;
        }
        let own = client.counts(is_own.then_some(step));
        let own = own.ok_or_else(|| error!(Invalid, "another step or transaction is open"))?;
        counts.insert(lineage, (own, access.pacing.calls()));
    }
    Ok(codec::encode(&Header { counts, places: call.progress().places.clone() }))
}

/// Lets the engine trim its logs to the newest checkpoint that every later life can use.
pub(super) fn keep_settled(call: &Call) {
    let progress = call.progress();
    let lineage = progress.resumed.as_ref().filter(|_| !progress.unsettled.is_empty()).map(|own| own.0);
    let access = lineage.and_then(|lineage| progress.stores.get(&lineage)?.0.upgrade());
    drop(progress);
    let Some(id) = access.and_then(|access| access.client().ok()?.take_settled()) else { return };
    let last = call.progress().unsettled.extract_if(..=id, |_, _| true).last();
    if let Some((_, engine)) = last.as_ref().filter(|last| last.0 == id).and_then(|last| last.1.parts()) {
        call.rank.engine.keep(engine);
    }
}

/// At the end of each `resume`. After the first in a later life, the rank goes on from the step that this gives.
pub(super) fn end_start_up(call: &Call, stream: &Stream) -> Option<Step> {
    let lineage = stream.store().access.lineage?;
    call.progress().resumed.is_none().then_some(())?;
    call.progress().resumed = Some((lineage, stream.lane().clone()));
    call.rank.engine.resuming();
    (call.rank.life > 1).then_some(())?;
    let is_gone =
        |loaded: &Result<_>| loaded.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    let loaded = (1..RESTORE_TRIES_MAX).map(|_| load(stream)).find(|loaded| !is_gone(loaded));
    let restored = loaded
        .unwrap_or_else(|| load(stream))
        .and_then(|loaded| loaded.map(|(step, snapshot)| jump(call, &snapshot).map(|()| step)).transpose());
    restored.unwrap_or_else(|error| call.stop(&format!("this rank's checkpoint cannot be used: {error}")))
}

fn load(stream: &Stream) -> Result<Option<(Step, Snapshot)>> {
    let (access, rank) = (&stream.store().access, stream.store().rank());
    let Some((saved, hold)) = own_part::ask(access, stream.lane(), None)? else { return Ok(None) };
    let Saved { seq, step, snapshots, appended } = saved;
    let snapshot = Step::open(access, snapshots, None)?.variable(&snapshot_of(rank))?.to_vec()?;
    let own = appended.map(|appended| own_part::OwnPart::new(stream.lane(), seq, rank, appended));
    Ok(Some((Step::open(access, step, Some(hold))?.with(|step| step.own_part = own), Snapshot(snapshot))))
}

fn jump(call: &Call, snapshot: &Snapshot) -> Result<()> {
    let (header, engine) = snapshot.parts().ok_or_else(|| error!(Corrupt, "its snapshot is cut short"))?;
    let Header { counts, places } = codec::decode("its snapshot", header)?;
    call.progress().stores.retain(|lineage, _| counts.contains_key(lineage));
    for (lineage, (counts, calls)) in counts {
        let access = call.progress().stores.get(&lineage).and_then(|store| store.0.upgrade());
        let access = access.ok_or_else(|| error!(Invalid, "a store that was open then is not open now"))?;
        access.client()?.jump(counts)?;
        access.pacing.jump(calls);
    }
    lock(&call.rank.deferred).clear();
    let mut progress = call.progress();
    (progress.has_jumped, progress.is_muted) = (true, true);
    (progress.restored_cursors, progress.places) = (places.cursors.clone(), places);
    call.rank.engine.restore(engine);
    Ok(())
}

/// What another `resume` gives between the jump and the loop: the stream as this rank had left it at its checkpoint.
pub(super) fn resume_beside(call: &Call, stream: &Stream) -> Result<Option<Step>> {
    let key = (stream.store().access.lineage.unwrap_or_default(), stream.lane().clone());
    let last = call.progress().places.steps.get(&key).copied().unwrap_or(Some(u64::MAX));
    stream.store().writer()?.settle_lane(stream.lane())?;
    let steps = stream.steps()?;
    match steps.iter().rfind(|&&number| Some(number) <= last) {
        Some(&number) => stream.step(number).map(Some),
        None if last.is_none() || steps.is_empty() => Ok(None),
        None => call.stop("the step that goes with this rank's checkpoint is gone; raise the stream's keep"),
    }
}
