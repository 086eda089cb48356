//! Steps that a replay is given again. A step never changes, so only what may be gone by then has its bytes logged.

use std::sync::Arc;

use millpond_log::ArrayViewMut;
use millpond_model::{Error, Keep, Result, StepKey};
use millpond_protocol::{
    codec,
    journal::Cursor,
    message::{Answer, Following, Opened, Request},
};
use serde::{Deserialize, Serialize};

use super::Call;
use crate::{Step, access::Access, step::Description};

/// A step as the log has it.
#[derive(Serialize, Deserialize)]
pub(crate) struct Sighted {
    key: StepKey,
    description: Description,
    logs_reads: bool,
}

impl Sighted {
    /// The catalog keeps it readable for later lives.
    pub(super) fn held(step: &Step) -> Self {
        Self { key: step.key().clone(), description: step.description(), logs_reads: false }
    }

    pub(super) fn number(&self) -> u64 {
        self.key.number
    }
}

/// If it has gone, only its logged reads can be made.
pub(super) fn reopen(access: &Arc<Access>, Sighted { key, description, logs_reads }: Sighted) -> Step {
    let open = || match access.client()?.request(Request::Reopen(key.clone()))? {
        Some((Answer::Step(Some(opened)), hold)) => Step::open(access, opened, Some(hold)),
        _ => Step::open(access, Opened::stored(key.clone()), None),
    };
    let step = open().unwrap_or_else(|cause| Step::gone(access, key.clone(), description, cause));
    step.with(|step| step.logs_reads = logs_reads)
}

/// A step that is `claimed` will be removed, and so will one of a stream with `keep`.
fn sight(step: Step, is_claimed: bool) -> Result<(Step, Sighted)> {
    let keeps_all = || {
        let streams = step.access().list(Some(&step.key().stream), false);
        streams.is_ok_and(|streams| streams.iter().all(|stream| stream.options.keep == Keep::All))
    };
    let mut sighted = Sighted::held(&step);
    if is_claimed || !keeps_all() {
        (sighted.description, sighted.logs_reads) = ((step.meta()?.clone(), None), true);
    }
    Ok((step.with(|step| step.logs_reads = sighted.logs_reads), sighted))
}

/// Logs the step that `open` gives, and a place with it. Only a replay gets that back.
fn find<P: Serialize + for<'a> Deserialize<'a>>(
    call: &Call,
    access: &Arc<Access>,
    is_claimed: bool,
    open: impl FnOnce() -> (Result<Option<Step>>, P),
) -> (Result<Option<Step>>, Option<P>) {
    if let Some((sighted, place)) = call.recall::<(Result<Option<Sighted>>, P)>() {
        return (sighted.map(|sighted| sighted.map(|sighted| reopen(access, sighted))), Some(place));
    }
    let (step, place) = open();
    let found = step.and_then(|step| step.map(|step| sight(step, is_claimed)).transpose());
    call.answer(&(found.as_ref().map(|found| found.as_ref().map(|found| &found.1)), place));
    (found.map(|found| found.map(|found| found.0)), None)
}

pub(crate) fn open(
    call: &Call,
    access: &Arc<Access>,
    open: impl FnOnce() -> Result<Option<Step>>,
) -> Result<Option<Step>> {
    find(call, access, false, || (open(), ())).0
}

pub(crate) fn claim(
    call: &Call,
    access: &Arc<Access>,
    claim: impl FnOnce() -> Result<Option<Step>>,
    claim_again: impl FnOnce(Option<&StepKey>) -> Result<()>,
) -> Result<Option<Step>> {
    let (step, recalled) = find(call, access, true, || (claim(), ()));
    match (&step, recalled) {
        (Ok(step), Some(())) => claim_again(step.as_ref().map(Step::key))?,
        (Err(error), Some(())) => access.client()?.note_told(error),
        (_, None) => {}
    }
    step
}

/// A follower's next step. `following` lends its place.
pub(crate) fn next_step(
    call: &Call,
    access: &Arc<Access>,
    following: impl Fn(Option<Cursor>) -> Following,
    next: impl FnOnce() -> Result<Option<Step>>,
) -> Result<Option<Step>> {
    let Following { stream, name, .. } = following(None);
    let key = (access.directory().root().to_owned(), stream, name);
    following(call.progress().restored_cursors.remove(&key));
    let (step, cursor) = find(call, access, false, || (next(), following(None).cursor));
    call.progress().note_cursor(key, following(cursor).cursor);
    step
}

/// One box of a step whose reads are logged.
pub(crate) fn read(
    call: &Call,
    out: &mut ArrayViewMut,
    read: impl FnOnce(&mut ArrayViewMut) -> Result<()>,
) -> Result<()> {
    const FAILED: u8 = 0;
    let answer = match call.recall_bytes() {
        Some(answer) => answer,
        None => {
            let mut bytes = vec![1; out.byte_count() as usize + 1];
            let dense = ArrayViewMut::from_bytes(&mut bytes[1..], out.dtype(), out.shape());
            if let Err(error) = dense.and_then(|mut dense| read(&mut dense)) {
                bytes = [&[FAILED][..], &codec::encode(&error)].concat();
            }
            call.answer_bytes(&bytes);
            bytes
        }
    };
    match answer.split_first() {
        Some((&FAILED, error)) => Err(codec::decode::<Error>("its logged answer", error)?),
        Some((_, bytes)) if bytes.len() as u64 == out.byte_count() => {
            out.store(0, bytes);
            Ok(())
        }
        _ => call.stop("the replay has diverged, since the log has a box of another size there"),
    }
}

/// The program reads a step that an earlier life had.
pub(crate) fn stop_for_gone(step: &StepKey, cause: &Error) -> Error {
    if let Some(rank) = super::rank() {
        rank.engine.stop(&format!("a restarted rank cannot read {step} again: {cause}"));
    }
    cause.clone()
}
