//! A rank's log of messages through its deaths, replays and checkpoints, against a list of frames.

mod support;

use std::{
    env,
    process::{Command, Stdio},
    sync::atomic::Ordering::Relaxed,
};

use millpond_carrier::{Frames, MessageLog, Reader, Site, Track, Writer};
use millpond_replay::{Needs, Position};
use support::{Folder, RING_BYTES, Rng, Sent, assert_same, draw, folder, messages, send, those_to, until};

const HEADER_BYTES: usize = 56;
const WHOLE_BYTES_MAX: usize = 8 << 10;

/// A rank that reads rank 0's log.
struct Receiver {
    to: u32,
    frames: Frames,
    whole: Vec<Sent>,
    /// With the offset of its bytes.
    unfinished: Option<(Sent, u64)>,
}

impl Receiver {
    fn new(site: &Site, to: u32) -> Self {
        Self { to, frames: Frames::open(site, 0, to).unwrap(), whole: Vec::new(), unfinished: None }
    }

    /// Takes all that there is, and returns all that it has had.
    fn catch_up(&mut self) -> &[Sent] {
        loop {
            let begin = |(frame, offset): (millpond_carrier::Frame, u64)| {
                (Sent { to: self.to, envelope: frame.envelope, data: Vec::new() }, offset)
            };
            let next = self.unfinished.take().or_else(|| self.frames.poll().unwrap().map(begin));
            let Some((mut sent, offset)) = next else { return &self.whole };
            let (had, bytes) = (sent.data.len(), sent.envelope.bytes);
            sent.data.resize(bytes as usize, 0);
            let has = had + self.frames.copy(offset + had as u64, bytes, &mut sent.data[had..]).unwrap();
            if has < bytes as usize {
                sent.data.truncate(has);
                self.unfinished = Some((sent, offset));
                return &self.whole;
            }
            self.whole.push(sent);
        }
    }
}

fn life(folder: &Folder) -> MessageLog {
    MessageLog::open(&folder.site, 0).unwrap()
}

fn written(folder: &Folder) -> u64 {
    folder.site.tape(0, Track::Messages).unwrap().written()
}

fn received(folder: &Folder, to: u32) -> Vec<Sent> {
    Receiver::new(&folder.site, to).catch_up().to_vec()
}

#[test]
fn each_receiver_finds_its_own_frames_however_far_it_lags() {
    for seed in 0..4 {
        let (folder, rng) = (folder(|_| {}), &mut Rng(seed));
        let (all, mut log) = (draw(rng, 150, 3 << 19), life(&folder));
        let mut receivers = [1, 2].map(|to| Receiver::new(&folder.site, to));
        for (count, sent) in (1..).zip(all.chunks(1)) {
            send(&mut log, sent);
            assert_eq!((log.poll_touched(), log.poll_touched()), (Some(sent[0].to), None));
            if rng.one_in(3) {
                assert_eq!(
                    receivers[0].catch_up().len(),
                    all[..count].iter().filter(|it| it.to == 1).count()
                );
            }
        }
        assert!(written(&folder) > 3 * RING_BYTES);
        receivers.iter_mut().for_each(|it| assert_same(&those_to(it.to, &all), it.catch_up(), seed));
    }
}

#[test]
fn a_replay_finishes_a_frame_wherever_its_writer_stopped() {
    for seed in 0..150 {
        let ([whole, torn], rng) = ([folder(|_| {}), folder(|_| {})], &mut Rng(seed));
        let (all, at) = (draw(rng, 8, 1 << 19), rng.within(0..8));
        let mut log = life(&whole);
        send(&mut log, &all[..at]);
        let start = written(&whole);
        send(&mut log, &all[at..=at]);
        let tape = whole.site.tape(0, Track::Messages).unwrap();
        let frame = Reader::new(tape).read_kept(start..written(&whole)).unwrap();

        // What the writer has done of a frame, in its order: noted it, appended some, and announced it.
        let end = HEADER_BYTES + all[at].data.len();
        let stops = match all[at].data.len() <= WHOLE_BYTES_MAX {
            true => vec![(0, false), (frame.len(), false), (frame.len(), true)],
            false => {
                let inside = rng.within(HEADER_BYTES..end);
                vec![(0, false), (HEADER_BYTES, false), (HEADER_BYTES, true), (inside, true), (end, true)]
            }
        };
        let (bytes, is_announced) = stops[rng.within(0..stops.len())];
        send(&mut life(&torn), &all[..at]);
        let board = torn.site.board_of(0).unwrap();
        board.last_frame.store(start + 1, Relaxed);
        Writer::new(torn.site.tape(0, Track::Messages).unwrap()).append(&frame[..bytes]).unwrap();
        if is_announced {
            board.mailbox(all[at].to).announce(start + 1);
        }

        let mut receivers = [1, 2].map(|to| Receiver::new(&torn.site, to));
        receivers.iter_mut().for_each(|receiver| _ = receiver.catch_up());
        // It may now come before the unfinished frame, but cannot go inside it.
        let (acknowledgement, when) = (Sent::acknowledging(0, 5), rng.within(0..8));
        let mut log = life(&torn);
        send(&mut log, &[&all[..when], std::slice::from_ref(&acknowledgement), &all[when..]].concat());
        assert!(!log.is_ahead() && !log.has_more().unwrap());
        receivers.iter_mut().for_each(|it| assert_same(&those_to(it.to, &all), it.catch_up(), seed));
        assert_same(&received(&torn, 0), &[acknowledgement], seed);
    }
}

const SITE_VARIABLE: &str = "MILLPOND_TEST_SITE";

fn of_the_killed() -> Vec<Sent> {
    draw(&mut Rng(9), 600, 1 << 18)
}

#[test]
#[ignore = "the next test runs it"]
fn one_life() {
    let Some(path) = env::var_os(SITE_VARIABLE) else { return };
    let site = Site::open(path.as_ref()).unwrap().unwrap();
    send(&mut MessageLog::open(&site, 0).unwrap(), &of_the_killed());
}

#[test]
fn a_writer_is_killed_again_and_again_while_it_is_read() {
    let (folder, rng, all) = (folder(|_| {}), &mut Rng(0), of_the_killed());
    let (tape, mut receiver) =
        (folder.site.tape(0, Track::Messages).unwrap(), Receiver::new(&folder.site, 1));
    for _ in 0..20 {
        let fatal = tape.written() + rng.within(1..400_000) as u64;
        let mut command = Command::new(env::current_exe().unwrap());
        command.args(["--ignored", "--exact", "one_life"]).env(SITE_VARIABLE, folder.site.path());
        let mut writer = command.stdout(Stdio::null()).spawn().unwrap();
        until(|| tape.written() >= fatal || writer.try_wait().unwrap().is_some());
        writer.kill().unwrap();
        assert!(writer.wait().unwrap().code().is_none_or(|code| code == 0));
        receiver.catch_up();
    }
    send(&mut life(&folder), &all);
    assert_same(receiver.catch_up(), &those_to(1, &all), 0);
    assert_same(&received(&folder, 2), &those_to(2, &all), 0);
}

#[test]
fn a_replay_that_sends_something_else_diverges() {
    let all = messages(&mut Rng(0), &[(1, 100_000), (2, 2 << 20)]);
    type Change = fn(&mut Sent);
    let changes: [(Change, &str); 5] = [
        (|sent| sent.to = 2, "to rank 2, and was"),
        (|sent| sent.envelope.tag = 99, "tag 99"),
        (|sent| sent.envelope.context += 1, "another communicator"),
        (|sent| sent.envelope.bytes = sent.data.drain(1..).len().min(1) as u64, "is 1 bytes"),
        (|sent| sent.data[99_999] ^= 1, "other contents"),
    ];
    for compares_bytes in [true, false] {
        let folder = folder(|plan| plan.compares_bytes = compares_bytes);
        send(&mut life(&folder), &all);
        for (change, expected) in changes {
            let mut sent = all[0].clone();
            change(&mut sent);
            match life(&folder).send(sent.to, sent.envelope, &sent.data) {
                Ok(()) => {
                    assert!(!compares_bytes && sent.data != all[0].data && sent.envelope == all[0].envelope)
                }
                Err(error) => {
                    assert!(["diverged", expected].iter().all(|it| error.message().contains(it)), "{error}")
                }
            }
        }
        let mut log = life(&folder);
        send(&mut log, &all[..1]);
        assert!(log.has_more().unwrap());
        assert_same(&received(&folder, 1), &all[..1], 0);
    }
}

/// Where a receiver stands once it has had all of `frames`.
fn position(to: u32, frames: &[Sent]) -> Position {
    let count = |is_message| frames.iter().filter(|it| it.to == to && it.is_message() == is_message).count();
    Position { received: count(true) as u64, sent: count(false) as u64 }
}

/// Messages, with acknowledgements between them.
fn draw_with_acknowledgements(rng: &mut Rng) -> Vec<Sent> {
    let mut all = Vec::new();
    for sent in draw(rng, 60, 1 << 19) {
        while rng.one_in(3) {
            let to = rng.within(1..3) as u32;
            all.push(Sent::acknowledging(to, position(to, &all).sent));
        }
        all.push(sent);
    }
    all
}

#[test]
fn all_that_a_receiver_needs_outlives_trims_jumps_and_lost_logs() {
    let (mut trimmed, mut rebuilt) = (0, 0);
    for seed in 0..60 {
        let (mut site, rng) = (folder(|_| {}), &mut Rng(seed));
        let all = draw_with_acknowledgements(rng);
        let (start_up, mut needs) = (rng.within(0..8), [Needs::default(); 3]);
        let mut checkpoint: Option<(usize, u64, Vec<u8>)> = None;
        // For each receiver, the frames that it had at the end of its start-up, and at its checkpoint.
        let mut marks = [0, 1, 2].map(|_| rng.within(0..12)).map(|at| (at, at));
        for is_last in [false, false, false, false, true] {
            let mut log = life(&site);
            send(&mut log, &all[..start_up]);
            log.end_start_up();
            let mut at = start_up;
            if let Some((taken, ordinal, untrimmed)) = &checkpoint {
                log.jump(*ordinal, untrimmed).unwrap();
                at = *taken;
            }
            while at < all.len() && (is_last || !rng.one_in(20)) {
                send(&mut log, &all[at..=at]);
                at += 1;
                if rng.one_in(5) && !log.has_more().unwrap() && marks.iter().all(|mark| mark.0 <= at) {
                    for to in [1, 2] {
                        let mark = &mut marks[to as usize];
                        mark.1 = rng.within(mark.1..at.max(mark.1) + 1);
                        let [start_up, checkpoint] = [mark.0, mark.1].map(|end| position(to, &all[..end]));
                        needs[to as usize] = Needs { start_up, checkpoint };
                    }
                    checkpoint = Some((at, log.ordinal(), log.untrimmed().unwrap()));
                    log.trim(log.ordinal(), |to| Some(needs[to as usize])).unwrap();
                }
            }
            for to in [1, 2] {
                let is_needed = |sent: &Sent| needs[to as usize].includes(&sent.envelope);
                let (found, sent) =
                    (received(&site, to), those_to(to, if is_last { &all } else { &all[..at] }));
                let of = |frames: &[Sent]| -> Vec<_> {
                    frames.iter().filter(|it| it.is_message() && is_needed(it)).cloned().collect()
                };
                let (messages, expected) = (of(&found), of(&sent));
                assert_same(&messages[..expected.len().min(messages.len())], &expected, seed);
                assert!(!is_last || messages.len() == expected.len(), "seed {seed}");
                // They wait for the end of a replay, and may come twice.
                let is_missing = |it: &&Sent| !it.is_message() && is_needed(it) && !found.contains(it);
                assert_eq!(sent.iter().find(is_missing).map(|it| it.envelope), None, "seed {seed}");
            }
            trimmed += u32::from(!site.site.tape(0, Track::Messages).unwrap().hole().is_empty());
            if rng.one_in(2) {
                site = folder(|_| {});
                rebuilt += u32::from(checkpoint.is_some());
            }
        }
    }
    assert!(trimmed > 50 && rebuilt > 50, "{trimmed} and {rebuilt}");
}

#[test]
fn a_replay_neither_loses_an_acknowledgement_nor_holds_up_trimming_with_one() {
    let (folder, all) = (folder(|_| {}), messages(&mut Rng(0), &[(1, 8); 4]));
    let [early, late] = [0, 1].map(|number| Sent::acknowledging(1, number));
    let begin = || {
        let mut log = life(&folder);
        send(&mut log, &[early.clone(), all[0].clone()]);
        log.end_start_up();
        log
    };
    let mut first = begin();
    send(&mut first, &[late.clone(), all[1].clone()]);
    let untrimmed = first.untrimmed().unwrap();
    send(&mut first, &all[2..3]);

    let mut second = begin();
    second.jump(2, &untrimmed).unwrap();
    send(&mut second, &all[2..]);
    assert!(second.untrimmed().unwrap().starts_with(&untrimmed));
    let [start_up, checkpoint] = [(1, 1), (4, 2)].map(|(received, sent)| Position { received, sent });
    second.trim(4, |_| Some(Needs { start_up, checkpoint })).unwrap();
    assert!(second.untrimmed().unwrap().is_empty());
}

#[test]
fn a_life_that_does_not_jump_is_stopped_at_the_hole() {
    let (folder, all) = (folder(|_| {}), messages(&mut Rng(0), &[(1, 8); 3]));
    let mut log = life(&folder);
    log.end_start_up();
    send(&mut log, &all);
    log.trim(3, |_| None).unwrap();
    assert_same(&received(&folder, 1), &all, 0);
    log.trim(2, |_| Some(Needs { checkpoint: position(1, &all), ..Needs::default() })).unwrap();
    assert_same(&received(&folder, 1), &all[2..], 0);
    let error = life(&folder).send(1, all[0].envelope, &all[0].data).unwrap_err();
    assert!(error.message().contains("trimmed"), "{error}");
}
