//! A rank's events, and its part of a checkpoint. One program writes the samples, and then follows the input.

use millpond_model::Result;
use millpond_replay::{Arrival, Effect, How, Journal, Kind, Pattern, Prelude, Rank, Reading, Standing};

use crate::{MARK, Samples, carrier::versioned, parts};

const SIZE: u32 = 3;
const ANY: Pattern = Pattern { source: None, context: 0, tag: None };

pub fn feed(_: u8, bytes: &[u8]) -> Option<()> {
    let parts = parts(bytes);
    let standing = parts.get(1).map(|bytes| millpond_carrier::decode(&versioned(bytes))).transpose().ok()?;
    let mut rank = Rank::new(SIZE, Journal::new(parts[0].to_vec(), 0).ok()?);
    rank.journal.begin(&Prelude::of(parts[0]).unwrap_or_default());
    program(&mut rank, standing.as_ref()).ok().map(drop)
}

/// Returns its checkpoint. A call that would wait is left open.
fn program(rank: &mut Rank<()>, from: Option<&Standing>) -> Result<Option<Standing>> {
    let mut peer = Rank::<()>::new(SIZE, Journal::default());
    let mut arrival = || Arrival { source: 1, envelope: peer.send(0, Kind::Message, 0, 0, 8).0, place: 0 };
    let arrivals = [arrival(), arrival()];
    round(rank, None)?;
    rank.resume()?;
    let standing = match from {
        Some(standing) => {
            standing.needs();
            rank.jump(standing);
            None
        }
        None => round(rank, Some(arrivals[0])).map(|()| rank.checkpoint())?,
    };
    round(rank, Some(arrivals[1])).map(|()| standing)
}

fn round(rank: &mut Rank<()>, arrival: Option<Arrival>) -> Result<()> {
    rank.journal.read(1, &mut [7; 8]);
    if rank.journal.recall()?.is_none() {
        rank.journal.answer(b"answer");
    }
    let tick = rank.journal.tick();
    if !rank.journal.notes.is_out_of_turn(3, tick) && rank.journal.notes.take(3).is_none() {
        rank.journal.note(3, b"note");
    }
    let Some(arrival) = arrival else { return Ok(()) };
    rank.send(1, Kind::Message, 0, 0, 8);
    rank.handle_frame(arrival)?;
    let probe = rank.probe(ANY, false, false)?;
    rank.poll_probe(&probe);
    let requests = [rank.receive(ANY, ())?, rank.receive(ANY, ())?];
    while let Some(effect) = rank.poll_effect() {
        if let Effect::Fill { request, .. } = effect {
            rank.handle_filled(request);
        }
    }
    let choice = rank.choose(How::Some, false, &requests)?;
    rank.poll_choice(&choice, &requests);
    rank.cancel(requests[1]);
    requests.into_iter().try_for_each(|request| rank.wait(request).map(|()| _ = rank.poll_wait(request)))
}

pub fn samples() -> Samples {
    let (mut rank, mut events) = (Rank::new(SIZE, Journal::default()), Vec::new());
    rank.journal.begin(&Prelude { program: 7, readings: vec![Reading { kind: 1, bytes: vec![4, 2] }] });
    let standing = millpond_carrier::encode(&program(&mut rank, None).unwrap().unwrap());
    let keep = |event: &[u8]| {
        events.extend_from_slice(event);
        Ok(())
    };
    rank.journal.drain(keep).unwrap();
    vec![(0, [&events, &standing[2..]].join(MARK)), (0, events)]
}
