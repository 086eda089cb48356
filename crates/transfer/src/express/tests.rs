//! Two ends of a lane in one thread, on libfabric's tcp provider over loopback.

use millpond_model::{Address, Transport};
use millpond_net::{Connection, Key, Listener};
use mio::Poll;

use super::*;

const LANE: Token = Token(1);
const LOOPBACK: IpAddr = IpAddr::V4(std::net::Ipv4Addr::LOCALHOST);

struct End {
    express: Express,
    post: Post,
    ports: Ports,
    poll: Poll,
    by_fabric: Vec<Option<String>>,
    by_tcp: Vec<String>,
}

impl End {
    fn new(side: Side, connection: Connection) -> Self {
        let (express, ports) = (Express::new(side, Token(0)), Ports::new(Some(Transport::Fabric)));
        let (post, poll) = (Post::new(connection), Poll::new().unwrap());
        Self { express, post, ports, poll, by_fabric: Vec::new(), by_tcp: Vec::new() }
    }

    fn send(&mut self, message: &str) {
        self.express.send(LANE, &mut self.post, &message);
    }

    fn turn(&mut self) {
        self.express.flush(LANE, &mut self.post);
        self.post.connection.flush().unwrap();
        self.by_tcp.extend(std::iter::from_fn(|| self.post.receive::<String>().unwrap()));
        self.express.hear(&self.ports, self.poll.registry(), LANE, &mut self.post);
        self.express.receive(self.poll.registry(), |_, message| self.by_fabric.push(message));
    }

    /// Past the lane's own packing.
    fn send_raw(&mut self, parts: &[&[u8]]) {
        let (to, messenger) =
            (self.express.lanes[&LANE].peer.unwrap(), self.express.messengers.get_mut(&LOOPBACK));
        assert!(messenger.unwrap().send(to, LANE.0, parts.iter().copied()));
    }
}

fn until(client: &mut End, server: &mut End, mut is_done: impl FnMut(&mut End, &mut End) -> bool) {
    let began = Instant::now();
    while !is_done(client, server) {
        assert!(began.elapsed() < Duration::from_secs(60), "it has not happened");
        client.turn();
        server.turn();
        std::thread::yield_now();
    }
}

/// Once the fabric has carried a message each way, and nothing is under way.
fn pair() -> (End, End) {
    let key = Key::new(b"secret", 1);
    let (listener, address) = Listener::bind_tcp(Address::new(&[LOOPBACK], 0).unwrap(), &key).unwrap();
    let mut client =
        End::new(Side::Client, Connection::dial((LOOPBACK, address.port()).into(), &key).unwrap());
    let accepted = std::iter::repeat_with(|| listener.accept().unwrap()).flatten().next().unwrap();
    let mut server = End::new(Side::Server, accepted);
    client.express.offer(&client.ports, client.poll.registry(), LANE, &mut client.post);
    assert!(client.express.is_in_use(), "these tests need libfabric");
    let heard = |end: &End| end.by_fabric.len() + end.by_tcp.len();
    until(&mut client, &mut server, |client, server| {
        let before = heard(client);
        client.send("ping");
        server.send("pong");
        until(client, server, |client, server| heard(client) > before && heard(server) > before);
        !client.by_fabric.is_empty()
    });
    for end in [&mut client, &mut server] {
        (end.by_fabric, end.by_tcp) = Default::default();
    }
    (client, server)
}

#[test]
fn what_does_not_fit_goes_down_the_connection() {
    let (mut client, mut server) = pair();
    let fitting = "x".repeat(Express::CALL_BYTES_MAX - 8);
    assert_eq!(seal(&fitting).len(), Express::CALL_BYTES_MAX);
    let (long, longer) = (format!("{fitting}x"), "y".repeat(REPLY_BYTES));
    ["a", "b", &fitting, &long, "c"].into_iter().for_each(|message| client.send(message));
    [&long, &longer].into_iter().for_each(|message| server.send(message));
    until(&mut client, &mut server, |client, server| {
        [client, server].map(|end| end.by_fabric.len() + end.by_tcp.len()) == [2, 5]
    });
    server.by_fabric.sort();
    assert!(server.by_fabric == ["a", "b", "c", &fitting].map(|message| Some(message.to_owned())));
    assert!(server.by_tcp == [long.clone()] && client.by_fabric == [Some(long)] && client.by_tcp == [longer]);
}

#[test]
fn a_message_without_the_pass_is_dropped_and_harms_no_lane() {
    let (mut client, mut server) = pair();
    let (pass, sealed) = (client.express.lanes[&LANE].pass, seal(&"unwanted"));
    let (len, mut wrong) = ((sealed.len() as u32).to_le_bytes(), pass);
    wrong[15] ^= 1;
    client.send_raw(&[&wrong, &len, &sealed]);
    client.send_raw(&[&pass[..15]]);
    client.send_raw(&[]);
    client.send("wanted");
    until(&mut client, &mut server, |_, server| !server.by_fabric.is_empty());
    assert_eq!(server.by_fabric, [Some("wanted".to_owned())]);

    let message = [&pass[..], &len, &sealed].concat();
    assert!(admit(&server.express.passes, &message).is_some());
    server.express.close(LANE);
    assert!(admit(&server.express.passes, &message).is_none(), "a pass ends with its connection");
}

#[test]
fn a_damaged_message_ends_its_connection() {
    let (mut client, mut server) = pair();
    let (pass, mut sealed) = (client.express.lanes[&LANE].pass, seal(&"damaged"));
    sealed[4] ^= 1;
    client.send_raw(&[&pass, &(sealed.len() as u32).to_le_bytes(), &sealed]);
    until(&mut client, &mut server, |_, server| !server.by_fabric.is_empty());
    assert_eq!(server.by_fabric, [None]);
}

#[test]
fn nothing_is_lost_when_the_slots_run_out() {
    let (mut client, mut server) = pair();
    let count = 3 * OUTGOING_SLOTS;
    (0..count).for_each(|number| server.send(&format!("{number:02}").repeat(REPLY_BYTES / 3)));
    until(&mut client, &mut server, |client, _| client.by_fabric.len() + client.by_tcp.len() == count);
    assert!((1..=SLOTS_OF_LANE_MAX).contains(&client.by_fabric.len()));
    let mut numbers: Vec<_> =
        client.by_fabric.iter().flatten().chain(&client.by_tcp).map(|own| &own[..2]).collect();
    numbers.sort();
    assert_eq!(numbers, (0..count).map(|number| format!("{number:02}")).collect::<Vec<_>>());
}
