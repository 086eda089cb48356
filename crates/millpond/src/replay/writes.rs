//! The collective calls. A replay takes their answers from the log, and keeps the session's counts as they were.

use std::time::Duration;

use millpond_client::{Client, Transaction};
use millpond_model::{Error, Result};
use millpond_protocol::message::Turn;

use super::{
    Call, checkpoint,
    reads::{self, Sighted},
    seat,
};
use crate::{Step, Store, Stream};

/// What a replay is told was news to an earlier life.
fn told<T>(client: &Client, result: Result<T>) -> Result<T> {
    result.inspect_err(|error| client.note_told(error))
}

/// A part of a call that went well before must do so again.
fn again<T>(call: &Call, result: Result<T>) -> T {
    result.unwrap_or_else(|error| call.stop(error.message()))
}

pub(crate) fn begin(call: &Call, stream: &Stream, number: u64) -> Result<Transaction> {
    let ((client, lineage), lane) = (seat::writer(stream.store())?, stream.lane());
    let begun = match call.recall::<Result<(), (Error, bool)>>() {
        Some(Ok(())) => Ok(again(call, client.begin_again(lane, number))),
        Some(Err((error, skipped))) => told(client, client.fail_again(lane, number, skipped).and(Err(error))),
        None => {
            seat::check_seated(call, client);
            let begun = client.begin(lane, number);
            let skipped = || client.has_skipped(lane, number).unwrap_or(false);
            call.answer(&begun.as_ref().map(drop).map_err(|error| (error, skipped())));
            begun
        }
    };
    call.progress().note_write(lineage, lane, begun.is_ok().then_some(number));
    checkpoint::keep_settled(call);
    begun
}

/// Before a general transaction begins.
pub(crate) fn begin_pact(call: &Call, store: &Store) -> Result<()> {
    seat::writer(store).map(|_| call.progress().is_muted = false)
}

pub(crate) fn begin_in(
    call: &Call,
    pact: &Transaction,
    stream: &Stream,
    number: u64,
    begin: impl FnOnce() -> Result<Transaction>,
) -> Result<Transaction> {
    let (client, lineage) = seat::writer(stream.store())?;
    let begun = match call.recall::<Result<()>>() {
        Some(earlier) => told(client, earlier).map(|()| again(call, pact.write_again(stream.name(), number))),
        None => {
            seat::check_seated(call, client);
            let begun = begin();
            call.answer(&begun.as_ref().map(drop));
            begun
        }
    };
    call.progress().note_write(lineage, stream.lane(), begun.is_ok().then_some(number));
    begun
}

/// Before a vote, which every life gives, since none knows whether an earlier one's has arrived.
pub(crate) fn vote(call: &Call, store: &Store) {
    if let (true, Ok(client)) = (call.pass(), store.writer()) {
        seat::check_seated(call, client);
    }
}

/// The same before the commit of a step of its own.
pub(crate) fn commit(call: &Call, stream: &Stream, step: &Transaction) {
    if !call.progress().is_resumed(stream) {
        return vote(call, stream.store());
    }
    // Only the first life to vote may add a snapshot, or it could not tell whose has been stored.
    let is_first = call.mark();
    if let (true, Ok(client)) = (is_first, stream.store().writer()) {
        seat::check_seated(call, client);
    }
    checkpoint::keep_settled(call);
    checkpoint::save(call, stream, step, is_first);
}

/// The outcome is the catalog's, and so the same in every life. Only a wait that the program may be polling with is
/// logged, and never one for a checkpoint, which a life that goes on from there does not make.
pub(crate) fn wait(
    name: std::fmt::Arguments,
    (store, stream): (&Store, Option<&Stream>),
    may_differ: bool,
    wait_copied: impl FnOnce(Option<Duration>) -> Result<()>,
    wait: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let Some(call) = super::enter_if_first(name) else { return wait() };
    let waited = if may_differ && !stream.is_some_and(|stream| call.progress().is_resumed(stream)) {
        match call.recall::<Result<()>>() {
            Some(Ok(())) => wait_copied(None),
            Some(failed) => told(store.access.client()?, failed),
            None => {
                let waited = wait();
                call.answer(&waited);
                waited
            }
        }
    } else {
        wait().map_err(|error| call.once(|| error))
    };
    checkpoint::keep_settled(&call);
    waited
}

/// `live` carries out the turn, and gives the step that `resume` found.
pub(crate) fn turn(
    call: &Call,
    stream: &Stream,
    turn: Turn,
    live: impl FnOnce() -> Result<Option<Step>>,
) -> Result<Option<Step>> {
    let ((client, lineage), lane) = (seat::writer(stream.store())?, stream.lane());
    if call.progress().is_muted {
        return if turn == Turn::Resume { checkpoint::resume_beside(call, stream) } else { Ok(None) };
    }
    let mut step = None;
    let (round, sighted) = call.once(|| {
        seat::check_seated(call, client);
        let step = step.insert(live()).as_ref().map_err(Error::clone);
        (client.round(lane).unwrap_or(0), step.map(|step| step.as_ref().map(Sighted::held)))
    });
    let kept = sighted.as_ref().ok().map(|step| match turn {
        Turn::Resume => step.as_ref().map(Sighted::number),
        Turn::Rewind(kept) => kept,
    });
    again(call, client.turn_again(lane, turn, round, kept));
    kept.into_iter().for_each(|kept| call.progress().note_turn(lineage, lane, kept));
    if turn == Turn::Resume
        && let Some(own) = checkpoint::end_start_up(call, stream)
    {
        return Ok(Some(own));
    }
    step.unwrap_or_else(|| Ok(sighted?.map(|sighted| reads::reopen(&stream.store().access, sighted))))
}

pub(crate) fn finish(call: &Call, stream: &Stream) -> Result<()> {
    let (client, _) = seat::writer(stream.store())?;
    if let Some(earlier) = call.recall::<Result<()>>() {
        return earlier.and_then(|()| client.finish_again(stream.lane()));
    }
    seat::check_seated(call, client);
    let finished = client.finish(stream.lane());
    call.answer(&finished);
    finished
}

/// For a call that also raises failures from the background.
pub(crate) fn reporting(call: &Call, client: &Client, make: impl FnOnce() -> Result<()>) -> Result<()> {
    if let Some(earlier) = call.recall() {
        return told(client, earlier);
    }
    let result = make();
    call.answer(&result);
    result
}
