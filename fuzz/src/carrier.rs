//! MPI ranks' frames, in a log, in a checkpoint and on a socket, and what ranks and supervisors tell each other.

use std::{
    cell::RefCell,
    fs::File,
    net::{Ipv4Addr, SocketAddr},
    os::unix::fs::FileExt,
    sync::LazyLock,
    time::Duration,
};

use millpond_carrier::{
    Ask, Buffer, Frames, Inlets, MessageLog, Plan, Reply, Site, Track, Writer, decode, encode,
};
use millpond_model::Address;
use millpond_net::{Connection, Key};
use millpond_replay::{Envelope, Journal, Kind, Needs, Position, Rank, RequestId, VERSION};
use rustix::net::sockopt;

use crate::{Samples, scratch};

const SIZE: u32 = 3;
/// More than a header and an input take of a log's file, and than a board has.
const USED_BYTES: [(&str, usize); 2] = [("messages", 24 << 10), ("board", 4096 + 64 * SIZE as usize)];

static SITE: LazyLock<Site> = LazyLock::new(|| {
    let plan = Plan {
        sites: vec![0; SIZE as usize],
        site: 0,
        generation: 0,
        secret: [7; 32],
        listen: Address::new(&[Ipv4Addr::LOCALHOST.into()], 0).unwrap(),
        only_tcp: false,
        fabric: Default::default(),
        is_crowded: true,
        compares_bytes: true,
        message_ring_bytes: 0,
        spill_folder: scratch("spill").into(),
        spill_bytes: 0,
        overflow_folder: scratch("overflow").into(),
        timeout: Duration::from_secs(1),
        failure_timeout: Duration::from_secs(1),
    };
    Site::create(&scratch("site"), plan).unwrap()
});

thread_local! {
    static INLETS: RefCell<(Inlets, Address)> = RefCell::new(Inlets::bind(&SITE.plan, 1).unwrap());
}

pub fn versioned(bytes: &[u8]) -> Vec<u8> {
    [&VERSION.to_le_bytes(), bytes].concat()
}

pub fn feed(choice: u8, bytes: &[u8]) -> Option<()> {
    match choice % 6 {
        0 => logged(bytes, u64::from(choice / 6) * 64 + 1),
        1 => empty_log().jump(2, bytes).ok(),
        2 => INLETS.with_borrow_mut(|(inlets, address)| streamed(inlets, address.port(), bytes)),
        3 => decode::<Ask>(&versioned(bytes)).ok().map(|ask| _ = decode::<Ask>(&encode(&ask)).unwrap()),
        4 => decode::<Reply>(&versioned(bytes)).ok().map(|it| _ = decode::<Reply>(&encode(&it)).unwrap()),
        _ => decode::<Plan>(&versioned(bytes)).ok().map(|plan| _ = plan.ranks().count()),
    }
}

fn empty_log() -> MessageLog {
    for (kind, bytes) in USED_BYTES {
        let file = File::options().write(true).open(SITE.file(0, kind)).unwrap();
        file.write_all_at(&vec![0; bytes], 0).unwrap();
    }
    MessageLog::open(&SITE, 0).unwrap()
}

/// What the log's last writer left is read by a receiver, and by the sender's next life.
fn logged(bytes: &[u8], link: u64) -> Option<()> {
    drop(empty_log());
    Writer::new(SITE.tape(0, Track::Messages).unwrap()).append(bytes).unwrap();
    SITE.board_of(0).unwrap().last_frame.store(link, std::sync::atomic::Ordering::Relaxed);
    let mut log = MessageLog::open(&SITE, 0).ok()?;
    for to in log.receivers(SIZE) {
        let mut frames = Frames::open(&SITE, 0, to).unwrap();
        while let Some((frame, offset)) = frames.poll().ok()? {
            frames.copy(offset, frame.envelope.bytes, &mut [0; 100]).ok()?;
        }
    }
    send(&mut log, 1)?;
    log.end_start_up();
    log.jump(2, &[]).ok()?;
    log.untrimmed().ok()?;
    let checkpoint = Position { received: 9, sent: 9 };
    log.trim(2, |_| Some(Needs { checkpoint, ..Needs::default() })).ok()?;
    log.has_more().ok().map(drop)
}

/// The first `count` of the samples' messages.
fn send(log: &mut MessageLog, count: usize) -> Option<()> {
    let mut rank = Rank::<()>::new(SIZE, Journal::default());
    for kind in [Kind::Message, Kind::Synchronous, Kind::Message].into_iter().take(count) {
        log.send(1, rank.send(1, kind, 0, 0, 8).0, &[5; 8]).ok()?;
        log.send(2, Envelope::acknowledging(0), &[]).ok()?;
    }
    Some(())
}

fn streamed(inlets: &mut Inlets, port: u16, mut bytes: &[u8]) -> Option<()> {
    let address = SocketAddr::new(Ipv4Addr::LOCALHOST.into(), port);
    let mut sender = Connection::dial(address, &Key::new(&SITE.plan.secret, VERSION)).unwrap();
    // Or the ports run out.
    sockopt::set_socket_linger(&sender, Some(Duration::ZERO)).unwrap();
    // From rank 0 to rank 1, with no fabric.
    sender.send(&encode(&(0u32, 1u32, None::<String>)));
    inlets.rewind();
    while sender.flush().and_then(|()| sender.receive()).unwrap().is_none() {
        inlets.accept(|_| 0).unwrap();
    }
    while !bytes.is_empty() {
        bytes = &bytes[rustix::io::write(&sender, bytes).unwrap()..];
    }
    let mut memory = [0; 8];
    let outcome = loop {
        match inlets.poll(0) {
            Ok(Some(envelope)) if envelope.kind == Kind::Acknowledgement => {}
            Ok(Some(envelope)) if envelope.tag % 2 == 1 => inlets.discard(0),
            Ok(Some(envelope)) if envelope.tag == 0 => {
                // SAFETY: nothing else uses the memory, and the receive is forgotten before that goes.
                #[allow(unsafe_code)]
                let buffer = unsafe { Buffer::new(memory.as_mut_ptr(), memory.len()) };
                inlets.fill(0, envelope.number, RequestId(1), buffer);
            }
            Ok(None) if inlets.poll_filled().is_none() => break Some(()),
            Ok(_) => {}
            Err(_) => break None,
        }
    };
    drop(sender);
    inlets.rewind();
    outcome
}

pub fn samples() -> Samples {
    let mut log = empty_log();
    send(&mut log, 3).unwrap();
    let frames = log.untrimmed().unwrap();
    // A socket has no padding, which here only acknowledgements have.
    let unpadded = frames.chunks(64).zip([64, 56].into_iter().cycle()).flat_map(|(frame, len)| &frame[..len]);
    let keep = Ask::Keep { needs: [(1, Needs::default())].into(), unused_events: 3..9 };
    let said = [encode(&keep), encode(&Reply::At(Some(SITE.plan.listen))), encode(&SITE.plan)];
    let said = (3..).zip(said.map(|bytes| bytes[2..].to_vec()));
    [(2, unpadded.copied().collect()), (4 * 6, frames.clone()), (1, frames)].into_iter().chain(said).collect()
}
