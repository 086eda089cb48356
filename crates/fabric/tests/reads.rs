#![allow(unsafe_code)]

use std::{
    io::{self, Write},
    net::Ipv4Addr,
    os::{fd::AsFd, unix::net::UnixStream},
    ptr::NonNull,
    thread,
};

use millpond_fabric::{Port, Progress, Providers, Window};

const PIECE_BYTES: usize = 256 << 10;

fn port() -> Port {
    Port::open(Ipv4Addr::LOCALHOST.into(), Providers::Any).unwrap()
}

/// Exposes `bytes` until `read` returns, which is given the window and a socket that stays quiet.
fn exposing<T>(source: &mut Port, bytes: &[u8], read: impl FnOnce(Window, &UnixStream) -> T) -> T {
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    // SAFETY: the bytes outlive the call, which withdraws them.
    let window = unsafe { source.expose(NonNull::from(bytes), 0x1234_5678_9abc) }.unwrap();
    let result = thread::scope(|scope| {
        scope.spawn(|| while !source.wait(theirs.as_fd()).unwrap() {});
        let result = read(window, &ours);
        ours.write_all(b".").unwrap();
        result
    });
    source.withdraw();
    result
}

#[test]
fn every_piece_of_any_part_of_a_window_arrives_once() {
    let bytes: Vec<u8> = (0..251).cycle().take(5 * PIECE_BYTES + 77).collect();
    let (mut source, mut reader) = (port(), port());
    for (offset, len) in [(0, bytes.len()), (1000, 1), (PIECE_BYTES, 2 * PIECE_BYTES)] {
        let (mut out, mut arrived) = (vec![0; len], 0);
        reader = exposing(&mut source, &bytes, |window, socket| {
            let watch = |progress: Progress| {
                if let Progress::Piece(at, piece) = progress {
                    arrived += if piece == &bytes[offset + at..][..piece.len()] { piece.len() } else { 0 };
                }
                Ok(())
            };
            reader.read((&window, offset as u64), (&mut out, PIECE_BYTES), socket.as_fd(), watch).unwrap()
        });
        assert_eq!((arrived, &out[..]), (len, &bytes[offset..offset + len]));
    }
}

#[test]
fn a_wrong_key_or_a_place_outside_the_window_gives_no_byte() {
    for (key, offset) in [(1, 0), (0, 4096)] {
        let (mut out, mut waits) = ([0; 64], 0..2000);
        let read = exposing(&mut port(), &[7; 4096], |window, socket| {
            let window = Window { key: window.key ^ key, ..window };
            let give_up =
                |_: Progress| waits.next().map(drop).ok_or_else(|| io::Error::other("nothing comes"));
            port().read((&window, offset), (&mut out, PIECE_BYTES), socket.as_fd(), give_up).map(drop)
        });
        assert!(read.is_err() && out == [0; 64]);
    }
}

#[test]
fn a_read_from_a_peer_that_has_gone_ends() {
    let window = exposing(&mut port(), &[7; 64], |window, _| window);
    let (socket, _) = UnixStream::pair().unwrap();
    assert!(port().read((&window, 0), (&mut [0; 64], PIECE_BYTES), socket.as_fd(), |_| Ok(())).is_err());
}

#[test]
fn sockets_are_not_taken_for_rdma() {
    let refused = Port::open(Ipv4Addr::LOCALHOST.into(), Providers::Rdma).map(|port| port.describe());
    assert_eq!(refused.unwrap_err().to_string(), "libfabric has no RDMA provider here");
}
