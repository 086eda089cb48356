//! Frames from a log to a rank on another site, over loopback connections that break.
#![allow(unsafe_code)]

mod support;

use std::{
    collections::BTreeMap,
    io::{self, Read},
    net::{Ipv4Addr, Shutdown, TcpListener, TcpStream},
    sync::{Arc, Mutex, mpsc},
    thread,
};

use millpond_carrier::{Buffer, Inlets, MessageLog, Outlets};
use millpond_model::{Address, Error};
use millpond_replay::{Envelope, Kind, Needs, Position, RequestId};
use support::{Folder, Rng, Sent, assert_same, folder, messages, send, until};

/// Rank 0, and where it takes rank 1 to be.
struct Sender {
    log: MessageLog,
    outlets: Outlets,
    address: Arc<Mutex<Option<Address>>>,
    failures: mpsc::Receiver<Error>,
    folder: Folder,
}

impl Sender {
    fn new() -> Self {
        let folder = folder(|plan| plan.sites = vec![0, 1, 1]);
        let (address, (fail, failures)) = (Arc::<Mutex<_>>::default(), mpsc::channel());
        let known = address.clone();
        let locate = move |_| *known.lock().unwrap();
        let outlets =
            Outlets::start(folder.site.clone(), 0, locate, move |error| _ = fail.send(error)).unwrap();
        Self { log: MessageLog::open(&folder.site, 0).unwrap(), outlets, address, failures, folder }
    }

    fn send(&mut self, frames: &[Sent]) {
        send(&mut self.log, frames);
        while let Some(to) = self.log.poll_touched() {
            self.outlets.push(to).unwrap();
        }
    }

    fn aim_at(&self, address: Option<Address>) {
        *self.address.lock().unwrap() = address;
    }

    fn aim_at_listener(&self) -> TcpListener {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        self.aim_at(Address::new(&[Ipv4Addr::LOCALHOST.into()], listener.local_addr().unwrap().port()));
        listener
    }

    fn check(&self) {
        assert_eq!(self.failures.try_recv().ok().map(|error| error.to_string()), None);
    }
}

/// Its thread lasts as long as the process, and must dial no port that another program may get.
impl Drop for Sender {
    fn drop(&mut self) {
        self.aim_at(None);
    }
}

/// One life of rank 1.
struct Receiver {
    inlets: Inlets,
    address: Address,
    next: u64,
    unmatched: Vec<Envelope>,
    /// By number. The inlets write to their bytes.
    filling: BTreeMap<u64, Sent>,
    whole: BTreeMap<u64, Sent>,
    acknowledged: Vec<u64>,
}

impl Receiver {
    fn new(sender: &Sender, next: u64) -> Self {
        let (inlets, address) = Inlets::bind(&sender.folder.site.plan, 1).unwrap();
        let (unmatched, filling, whole, acknowledged) = Default::default();
        Self { inlets, address, next, unmatched, filling, whole, acknowledged }
    }

    fn look(&mut self) {
        self.inlets.accept(|_| self.next).unwrap();
        match self.inlets.poll(0).unwrap() {
            Some(envelope) if envelope.kind == Kind::Acknowledgement => {
                self.acknowledged.push(envelope.number)
            }
            Some(envelope) if envelope.number == self.next => {
                self.next += 1;
                self.unmatched.push(envelope);
            }
            Some(envelope) => {
                assert!(envelope.number > self.next, "message {} has come twice", envelope.number);
                self.inlets.discard(0);
            }
            None => {}
        }
        while let Some(RequestId(number)) = self.inlets.poll_filled() {
            self.whole.insert(number, self.filling.remove(&number).unwrap());
        }
    }

    /// Gives one of the unmatched messages a buffer.
    fn match_any(&mut self, rng: &mut Rng) {
        if self.unmatched.is_empty() {
            return;
        }
        let envelope = self.unmatched.swap_remove(rng.within(0..self.unmatched.len()));
        let sent = Sent { to: 1, envelope, data: vec![0; envelope.bytes as usize] };
        let data = &mut self.filling.entry(envelope.number).or_insert(sent).data;
        // SAFETY: the vector is not used, and outlives the inlets, unless they have said that it is filled.
        let buffer = unsafe { Buffer::new(data.as_mut_ptr(), data.len()) };
        self.inlets.fill(0, envelope.number, RequestId(envelope.number), buffer);
    }

    fn take(&mut self, sender: &Sender, rng: &mut Rng, count: usize) -> Vec<Sent> {
        until(|| {
            sender.check();
            self.look();
            if rng.one_in(3) {
                self.match_any(rng);
            }
            self.whole.len() >= count
        });
        self.whole.values().cloned().collect()
    }
}

fn draw(rng: &mut Rng, count: usize) -> Vec<Sent> {
    let shapes: Vec<_> = (0..count).map(|_| (1, rng.length(1 << 19))).collect();
    messages(rng, &shapes)
}

/// Passes each connection on to `port`, and cuts it after one of `limits` bytes.
fn cut_connections(listener: &TcpListener, port: u16, limits: Vec<u64>) {
    for limit in limits {
        let (near, _) = listener.accept().unwrap();
        let far = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| io::copy(&mut &far, &mut &near));
            let _ = io::copy(&mut (&near).take(limit), &mut &far);
            [&near, &far].iter().for_each(|stream| _ = stream.shutdown(Shutdown::Both));
        });
    }
}

#[test]
fn each_message_comes_once_wherever_its_connection_breaks() {
    for seed in 0..6 {
        let (mut sender, rng) = (Sender::new(), &mut Rng(seed));
        let (mut receiver, all) = (Receiver::new(&sender, 0), draw(rng, 120));
        let listener = sender.aim_at_listener();
        // Together they are too short for all the messages.
        let limits: Vec<_> = (0..20).map(|_| (rng.within(0..100_000) >> rng.within(0..8)) as u64).collect();
        assert!(limits.iter().sum::<u64>() < all.iter().map(|sent| sent.envelope.bytes).sum());
        let (address, known) = (receiver.address, sender.address.clone());
        let cutter = thread::spawn(move || {
            cut_connections(&listener, address.port(), limits);
            *known.lock().unwrap() = Some(address);
        });
        for (number, sent) in (0..).zip(&all) {
            sender.send(&[Sent::acknowledging(1, number), sent.clone()]);
            receiver.look();
        }
        assert_same(&receiver.take(&sender, rng, all.len()), &all, seed);
        assert!((0..all.len() as u64).all(|number| receiver.acknowledged.contains(&number)), "seed {seed}");
        cutter.join().unwrap();
    }
}

#[test]
fn a_new_life_and_a_jump_get_messages_from_where_they_ask() {
    let (mut sender, rng) = (Sender::new(), &mut Rng(0));
    let all = draw(rng, 150);
    sender.send(&all);
    for _ in 0..8 {
        let mut receiver = Receiver::new(&sender, 0);
        sender.aim_at(Some(receiver.address));
        let count = rng.within(0..50);
        for sent in receiver.take(&sender, rng, count) {
            assert!(all[sent.envelope.number as usize] == sent);
        }

        let first = rng.within(0..all.len());
        receiver.look();
        receiver.inlets.rewind();
        (receiver.next, receiver.unmatched, receiver.whole) = (first as u64, Vec::new(), BTreeMap::new());
        receiver.filling.clear();
        assert_same(&receiver.take(&sender, rng, all.len() - first), &all[first..], 0);
        sender.aim_at(None);
    }
}

#[test]
fn a_message_may_be_trimmed_on_its_way_to_a_rank_that_will_jump_past_it() {
    for is_cut in [false, true] {
        let (mut sender, rng) = (Sender::new(), &mut Rng(0));
        // The second is more than the sockets hold.
        let all = messages(rng, &[(1, 8), (1, 24 << 20), (1, 8)]);
        sender.send(&all[..1]);
        sender.log.end_start_up();
        sender.send(&all[1..]);
        let mut receiver = Receiver::new(&sender, 0);
        let (listener, port) = (is_cut.then(|| sender.aim_at_listener()), receiver.address.port());
        if !is_cut {
            sender.aim_at(Some(receiver.address));
        }
        thread::scope(|scope| {
            let cutter = scope.spawn(|| listener.as_ref().map(|it| cut_connections(it, port, vec![100_000])));
            until(|| {
                receiver.look();
                receiver.next == 2 && cutter.is_finished()
            });
        });

        let [start_up, checkpoint] = [1, 2].map(|received| Position { received, sent: 0 });
        sender.log.trim(3, |_| Some(Needs { start_up, checkpoint })).unwrap();
        sender.aim_at(Some(receiver.address));
        drop(listener);
        receiver.unmatched.clear();
        assert_same(&receiver.take(&sender, rng, 1), &all[2..], 0);
    }
}
