//! Short stories of one rank's lives. The simulator runs the long ones.

use millpond_replay::{Arrival, Effect, Journal, Kind, Pattern, Prelude, Rank, RequestId};

fn life(script: Vec<u8>) -> Rank<()> {
    let mut journal = Journal::new(script, 0).unwrap();
    journal.begin(&Prelude::default());
    Rank::new(2, journal)
}

fn events(rank: &mut Rank<()>) -> Vec<u8> {
    let mut events = Vec::new();
    let keep = |event: &[u8]| {
        events.extend(event);
        Ok(())
    };
    rank.journal.drain(keep).unwrap();
    events
}

fn post(rank: &mut Rank<()>, tag: i32) -> RequestId {
    rank.receive(Pattern { source: Some(1), context: 0, tag: Some(tag) }, ()).unwrap()
}

/// Brings all of rank 1's messages, which have these tags.
fn bring(rank: &mut Rank<()>, tags: &[i32]) {
    let mut sender = life(Vec::new());
    for &tag in tags {
        let (envelope, _) = sender.send(0, Kind::Message, 0, tag, 0);
        rank.handle_frame(Arrival { source: 1, envelope, place: 0 }).unwrap();
    }
    while let Some(effect) = rank.poll_effect() {
        if let Effect::Fill { request, .. } = effect {
            rank.handle_filled(request);
        }
    }
}

#[test]
fn a_message_matched_out_of_order_stays_matched_through_two_jumps() {
    let mut first = life(Vec::new());
    first.resume().unwrap();
    let request = post(&mut first, 2);
    bring(&mut first, &[1, 2]);
    first.poll_wait(request).unwrap();
    let (script, mut standing) = (events(&mut first), first.checkpoint().unwrap());

    for _ in 0..2 {
        let mut next = life(script.clone());
        next.resume().unwrap();
        next.jump(&standing);
        standing = next.checkpoint().unwrap();
        let request = post(&mut next, 2);
        bring(&mut next, &[1, 2]);
        assert_eq!(next.poll_wait(request), None);
    }
}

#[test]
fn a_replay_is_behind_until_it_has_had_the_readings_after_its_checkpoint() {
    let mut first = life(Vec::new());
    first.resume().unwrap();
    first.checkpoint().unwrap();
    first.journal.read(0, &mut [7]);

    let mut second = life(events(&mut first));
    second.resume().unwrap();
    second.checkpoint().unwrap();
    assert!(second.journal.is_ahead());
    second.journal.read(0, &mut [0]);
    assert!(!second.journal.is_ahead());
}

#[test]
fn timing_does_not_decide_whether_a_rank_can_have_checkpoints() {
    for has_come in [false, true] {
        let mut receiver = life(Vec::new());
        let request = post(&mut receiver, 1);
        receiver.forget(request);
        bring(&mut receiver, if has_come { &[1] } else { &[] });
        assert_eq!(receiver.resume().unwrap(), None);
    }

    let mut other = life(Vec::new());
    let (_, send) = other.send(1, Kind::Synchronous, 0, 0, 0);
    other.forget(send);
    let receive = post(&mut other, 1);
    other.cancel(receive);
    other.forget(receive);
    assert!(other.resume().unwrap().is_some());
    assert!(!other.wanted().includes(1));
}

#[test]
fn a_wildcard_that_an_earlier_life_matched_cannot_be_cancelled() {
    let any = Pattern { source: None, context: 0, tag: None };
    let mut first = life(Vec::new());
    first.receive(any, ()).unwrap();
    bring(&mut first, &[1]);

    let mut second = life(events(&mut first));
    let request = second.receive(any, ()).unwrap();
    second.cancel(request);
    bring(&mut second, &[1]);
    assert_eq!(second.poll_wait(request).map(|status| (status.tag, status.cancelled)), Some((1, 0)));
}
