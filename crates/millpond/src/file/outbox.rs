//! A process's writes. Those to all its files share one patch at a time, so they take effect in the order made.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, MutexGuard, PoisonError, atomic::Ordering},
    time::{Duration, Instant},
};

use millpond_client::Transaction;
use millpond_log::{Pace, lock};
use millpond_model::{Error, Result, bail};
use millpond_protocol::{
    deal::Deed,
    file::{FILE_BYTES_MAX, FileChange, FileId, Target, Use, Written},
};

use super::{desk::Desk, handle::Handle, options::now};

/// A file that is open to write for so long grows in the directory.
const GROWTH_AGE: Duration = Duration::from_secs(10);
/// Writes to a growing file are published at once, but on average only this often, and else after this delay.
const GROWING_DELAY: Duration = Duration::from_millis(10);
const GROWING_BURST: u32 = 8;
/// Any other file's are published after this delay, or a quarter of its age, so that it has few patches.
const DELAY_MIN: Duration = Duration::from_secs(1);
const REAP_PERIOD: Duration = Duration::from_millis(100);
/// These keep a vote small.
const RANGES_MAX: u32 = 65_536;
const FILES_MAX: usize = 1024;

#[derive(Default)]
pub(super) struct Outbox {
    open: Option<Patch>,
    /// Oldest first.
    committed: VecDeque<Patch>,
    /// How far ahead the writes that were published at once have used up their share.
    prompt_until: Option<Instant>,
    is_shut: bool,
}

struct Patch {
    transaction: Arc<Transaction>,
    parts: BTreeMap<FileId, Part>,
    ranges: u32,
    due_at: Instant,
}

/// What one handle has written in a patch.
struct Part {
    handle: Arc<Handle>,
    appends: bool,
    end: u64,
}

impl Patch {
    /// The handle's part, if that can take another such write.
    fn part_for(&mut self, handle: &Handle, appends: bool) -> Option<&mut Part> {
        let fits = |part: &&mut Part| part.handle.number == handle.number && part.appends == appends;
        self.parts.get_mut(&handle.file).filter(fits).filter(|_| self.ranges < RANGES_MAX)
    }

    fn fail(&self, error: &Error) {
        self.parts.values().for_each(|part| part.handle.fail(error.clone()));
    }
}

pub(super) fn end_of(at: u64, len: usize) -> Result<u64> {
    match at.checked_add(len as u64).filter(|&end| end <= FILE_BYTES_MAX) {
        Some(end) => Ok(end),
        None => bail!(Invalid, "{len} bytes at offset {at} end beyond the largest file, of 2^63 - 1 bytes"),
    }
}

impl Desk {
    /// With no offset, it appends.
    pub(super) fn write(
        self: &Arc<Self>,
        handle: &Arc<Handle>,
        bytes: &[u8],
        offset: Option<u64>,
    ) -> Result<()> {
        end_of(offset.unwrap_or(0), bytes.len())?;
        let (appends, mut outbox) = (offset.is_none(), lock(&self.outbox));
        handle.check()?;
        let is_spent = |patch: &mut Patch| match patch.parts.contains_key(&handle.file) {
            true => patch.part_for(handle, appends).is_none(),
            false => patch.parts.len() >= FILES_MAX || patch.ranges >= RANGES_MAX,
        };
        if outbox.open.as_mut().is_some_and(|patch| is_spent(patch) || !patch.transaction.is_open()) {
            self.commit(&mut outbox);
            handle.check()?;
        }
        let grows = handle.grows.load(Ordering::Relaxed);
        let due_at = Instant::now()
            + if grows { GROWING_DELAY } else { DELAY_MIN.max(handle.opened_at.elapsed() / 4) };
        let patch = match outbox.open.take() {
            Some(patch) => outbox.open.insert(patch),
            None => {
                let begun = self.client.begin_patch().inspect_err(|error| handle.fail(error.clone()));
                outbox.open.insert(Patch {
                    transaction: Arc::new(begun?),
                    parts: BTreeMap::new(),
                    ranges: 0,
                    due_at,
                })
            }
        };
        let part = patch.parts.entry(handle.file).or_insert_with(|| Part {
            handle: handle.clone(),
            appends,
            end: 0,
        });
        let (at, transaction) = (offset.unwrap_or(part.end), patch.transaction.clone());
        part.end = part.end.max(at + bytes.len() as u64);
        let is_sooner = patch.ranges == 0 || due_at < patch.due_at;
        (patch.ranges, patch.due_at) = (patch.ranges + 1, patch.due_at.min(due_at));
        let put = transaction.put_range(&handle.variable, at, bytes, || drop(outbox));
        handle.note_write(bytes, offset);
        put.inspect_err(|error| {
            handle.fail(error.clone());
            // Or its length would count a range that it lacks.
            let _ = transaction.abort(error.message());
        })?;
        if !(grows && self.commit_promptly()) && is_sooner {
            self.alarm.notify_one();
        }
        Ok(())
    }

    /// The same for a write that needs no message.
    pub(super) fn try_write(&self, handle: &Handle, bytes: &[u8], offset: Option<u64>) -> bool {
        let mut outbox = lock(&self.outbox);
        let Some(patch) = outbox.open.as_mut().filter(|_| handle.is_usable()) else { return false };
        let Some(end) = patch.part_for(handle, offset.is_none()).map(|part| part.end) else { return false };
        let at = offset.unwrap_or(end);
        if !patch.transaction.try_put_range(&handle.variable, at, bytes) {
            return false;
        }
        patch.parts.entry(handle.file).and_modify(|part| part.end = end.max(at + bytes.len() as u64));
        patch.ranges += 1;
        drop(outbox);
        handle.note_write(bytes, offset);
        true
    }

    fn commit_promptly(&self) -> bool {
        let (mut outbox, now) = (lock(&self.outbox), Instant::now());
        let until = outbox.prompt_until.map_or(now, |until| until.max(now)) + GROWING_DELAY;
        let may = until <= now + GROWING_DELAY * GROWING_BURST;
        if may {
            outbox.prompt_until = Some(until);
            self.commit(&mut outbox);
        }
        may
    }

    fn commit(&self, outbox: &mut Outbox) {
        if let Some(patch) = outbox.open.take() {
            let (transaction, time) = (&patch.transaction, now());
            let declare = |&Part { ref handle, appends, end }: &Part| {
                let nth = handle.patches.fetch_add(1, Ordering::Relaxed);
                let target =
                    Target::Handle { client: self.client.id()?, handle: handle.number, nth, appends };
                transaction.add_deed(Deed::File(Box::new(Written { target, end, time })))
            };
            let declared: Vec<_> = patch.parts.values().map(declare).collect();
            if let Err(error) =
                declared.into_iter().collect::<Result<()>>().and_then(|()| transaction.commit())
            {
                patch.fail(&error);
                let _ = transaction.abort(error.message());
            }
            outbox.committed.push_back(patch);
        }
        while outbox.committed.front().is_some_and(|patch| patch.transaction.is_decided())
            && let Some(patch) = outbox.committed.pop_front()
        {
            patch.transaction.await_outcome(None).err().iter().for_each(|error| patch.fail(error));
        }
    }

    /// Returns when all that it has written so far is decided. A failure is left with the handles that it hits.
    pub fn publish(&self) -> Result<()> {
        let mut outbox = lock(&self.outbox);
        self.commit(&mut outbox);
        let pending: Vec<_> = outbox.committed.iter().map(|patch| patch.transaction.clone()).collect();
        drop(outbox);
        for transaction in &pending {
            transaction
                .await_outcome(None)
                .or_else(|error| if transaction.is_decided() { Ok(()) } else { Err(error) })?;
        }
        if !pending.is_empty() {
            self.commit(&mut lock(&self.outbox));
        }
        Ok(())
    }

    /// The files to which it has written what the servers may not show yet.
    pub(super) fn unpublished(&self) -> BTreeSet<FileId> {
        let outbox = lock(&self.outbox);
        outbox.open.iter().chain(&outbox.committed).flat_map(|patch| patch.parts.keys().copied()).collect()
    }

    pub(super) fn publish_for(&self, file: FileId) -> Result<()> {
        if self.unpublished().contains(&file) { self.publish() } else { Ok(()) }
    }

    /// After a handle has been opened to write.
    pub(super) fn start_publishing(self: &Arc<Self>) -> Result<()> {
        let (mut publisher, desk) = (lock(&self.publisher), self.clone());
        if publisher.is_none() {
            *publisher =
                Some(millpond_log::spawn("millpond-files", Pace::Prompt, move || desk.keep_publishing())?);
        }
        Ok(())
    }

    pub(super) fn stop_publishing(&self) {
        lock(&self.outbox).is_shut = true;
        self.alarm.notify_one();
        lock(&self.publisher).take().into_iter().for_each(|thread| drop(thread.join()));
        let mut outbox = lock(&self.outbox);
        (outbox.open, outbox.committed) = Default::default();
    }

    fn keep_publishing(&self) {
        let (mut outbox, mut growth_at) = (lock(&self.outbox), Instant::now());
        while !outbox.is_shut {
            let now = Instant::now();
            if growth_at <= now {
                drop(outbox);
                growth_at = self.let_grow();
                outbox = lock(&self.outbox);
            } else {
                outbox = self.publish_or_sleep(outbox, now, growth_at);
            }
        }
    }

    fn publish_or_sleep<'a>(
        &self,
        mut outbox: MutexGuard<'a, Outbox>,
        now: Instant,
        latest: Instant,
    ) -> MutexGuard<'a, Outbox> {
        if outbox.open.as_ref().is_none_or(|patch| patch.due_at <= now) {
            self.commit(&mut outbox);
        }
        let reap_at = outbox.committed.front().map(|_| now + REAP_PERIOD);
        let until =
            outbox.open.as_ref().map(|patch| patch.due_at).or(reap_at).map_or(latest, |at| at.min(latest));
        self.alarm.wait_timeout(outbox, until - now).unwrap_or_else(PoisonError::into_inner).0
    }

    /// Lets the files grow that are old enough. Returns when the next may be.
    fn let_grow(&self) -> Instant {
        let mut next = Instant::now() + GROWTH_AGE;
        let is_candidate = |own: &&Arc<Handle>| {
            own.how.purpose == Use::Write && !own.how.whole && !own.grows.load(Ordering::Relaxed)
        };
        for handle in self.open_handles().iter().filter(is_candidate) {
            if handle.opened_at.elapsed() < GROWTH_AGE {
                next = next.min(handle.opened_at + GROWTH_AGE);
            } else if self.publish().is_ok() && handle.is_usable() {
                let grown = self.change(FileChange::Grow { handle: handle.number, forced: false });
                handle.grows.store(grown.is_ok(), Ordering::Relaxed);
            }
        }
        next
    }
}
