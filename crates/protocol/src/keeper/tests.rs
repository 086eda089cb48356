//! One keeper, with the root and the clients played by a script.

use std::time::Duration;

use millpond_model::{BufferId, ClientId, ClusterId, Extent, GroupId, RecordId, ServerId};

use super::{Entry, Keeper, State};
use crate::{
    catalog::{LaneKey, TxKey},
    journal::Card,
    line::Packet,
    message::{Hello, Need, Role, ToServer, Visit},
    node::{Config, Received, Report},
    peer::{Item, Message, Order, Peer, Pressure, Relief, ToKeeper},
    vote::Seq,
};

const POOL_BYTES: u64 = 4096;
const ROOT: BufferId = BufferId(1);
const CLIENT: ClientId = ClientId(7);

fn keeper(embedded: bool, earlier: Vec<Entry>) -> Keeper {
    let card = Card {
        buffer: BufferId(2),
        server: ServerId(2),
        node: "n".into(),
        slot: 0,
        host: "n".into(),
        pid: 1,
        uid: 0,
        path_hash: 0,
        folder: "/n".into(),
        address: None,
        embedded,
        standby: false,
    };
    let mut state = State::new(card.buffer, POOL_BYTES, POOL_BYTES);
    earlier.into_iter().for_each(|entry| state.apply(entry));
    let config = Config {
        card,
        memory_bytes: POOL_BYTES,
        spill_bytes: 8 * POOL_BYTES,
        copies: None,
        placement: None,
        fan_in: 16,
        outline_above_ranks: 16,
        timeout: Duration::from_secs(60),
        failure_timeout: Duration::from_secs(10),
    };
    Keeper::new(config, state)
}

/// The root's message with this number, on the keeper's first line.
fn order(keeper: &mut Keeper, number: u64, message: ToKeeper) {
    let packet = Packet {
        epoch: 1,
        line: 1 << 32 | 1,
        number,
        path: Default::default(),
        bytes: 0,
        messages: vec![message],
    };
    keeper.handle_peer(ROOT, Message::Down(packet));
    keeper.advance();
}

fn hello() -> Hello {
    Hello {
        client: CLIENT,
        pid: 1,
        role: Role::Keeper,
        join: None,
        life: None,
        visit: Visit::default().next(),
        holds: Vec::new(),
        pins: Vec::new(),
        placement: None,
        recover: false,
        roaming: false,
    }
}

/// A record that fills the pool.
fn item(number: u64) -> Item {
    let tx = TxKey::new(LaneKey { group: GroupId(1), stream: "s".into() }, Seq::default());
    Item { tx, id: RecordId { client: CLIENT, number }, len: POOL_BYTES, anchor: 0 }
}

fn copy(number: u64) -> ToKeeper {
    ToKeeper::Copy(Order {
        item: item(number),
        from: vec![Peer { buffer: ROOT, address: None }],
        urgent: true,
        priority: 0,
    })
}

fn finish_job(keeper: &mut Keeper, report: Report) {
    let (&job, _) = keeper.jobs.first_key_value().expect("a job runs");
    keeper.handle_report(job, report);
    keeper.advance();
}

#[test]
fn a_shortage_that_begins_just_as_pressure_ends_is_relieved() {
    let (mut keeper, received) = (keeper(false, Vec::new()), || Report::Received(Received::Whole(vec![0])));
    keeper.handle_peer(ROOT, Message::Call { cluster: ClusterId(1), epoch: 1, broken: None });
    order(&mut keeper, 0, copy(1));
    finish_job(&mut keeper, received());
    order(&mut keeper, 1, copy(2));
    assert!(keeper.pressure() == Pressure::Short && keeper.jobs.is_empty());
    order(&mut keeper, 2, ToKeeper::Relief(Relief { draining: false, elsewhere: false }));
    finish_job(&mut keeper, Report::Moved(Ok(vec![0])));
    finish_job(&mut keeper, received());
    assert_eq!(keeper.state.files.len(), 1);

    // The root never hears that the pressure was gone, and so says nothing more.
    keeper.handle_time(Duration::from_secs(1));
    order(&mut keeper, 3, copy(3));
    assert_eq!(keeper.state.files.len(), 2);
}

#[test]
fn a_record_that_awaits_its_checksums_spills_with_no_early_drain() {
    let earlier = vec![
        Entry::Greeted { hello: Box::new(hello()), local: true },
        Entry::Leased { client: CLIENT, id: 1, extents: vec![Extent { offset: 0, len: POOL_BYTES }] },
        Entry::Handed { item: item(1), offset: 0, viewed: false },
    ];
    let mut keeper = keeper(false, earlier);
    keeper.handle_peer(ROOT, Message::Call { cluster: ClusterId(1), epoch: 1, broken: None });
    let need = Need { bytes_min: 64, bytes_wanted: 64, contiguous: false, ahead: false, step_bytes: 64 };
    keeper.ask_lease(CLIENT, 2, need).unwrap();
    keeper.handle_time(Duration::from_secs(1));
    keeper.advance();
    order(&mut keeper, 0, ToKeeper::Relief(Relief { draining: true, elsewhere: false }));
    assert_eq!((keeper.pressure(), keeper.state.files.len()), (Pressure::Short, 0));
    finish_job(&mut keeper, Report::Checksums(vec![0]));
    assert_eq!((keeper.pressure(), keeper.state.files.len()), (Pressure::Short, 1));
}

#[test]
fn a_server_that_a_closed_keeper_starts_leaves_at_once() {
    let hello = hello();
    let earlier = vec![Entry::Greeted { hello: Box::new(hello.clone()), local: true }, Entry::Closed(CLIENT)];
    let mut keeper = keeper(true, earlier);
    assert!(!keeper.is_leaving());
    keeper.handle_message(CLIENT, true, ToServer::Hello(Hello { visit: hello.visit.next(), ..hello }));
    assert!(keeper.is_leaving());
}
