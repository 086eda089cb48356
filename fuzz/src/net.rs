//! Frames on a socket, and the handshake before them.

#[path = "../../crates/net/src/handshake.rs"]
mod handshake;

use std::{io::Write, mem, os::unix::net::UnixStream, sync::LazyLock};

use handshake::{Handshake, Key};
use millpond_net::Listener;

use crate::{MARK, Samples, parts, scratch};

static LISTENER: LazyLock<Listener> = LazyLock::new(|| Listener::bind(&scratch("socket")).unwrap());
static KEY: LazyLock<Key> = LazyLock::new(|| Key::new(b"secret", 1));

pub fn feed(choice: u8, bytes: &[u8]) -> Option<()> {
    match choice % 4 {
        0 => frames(&parts(bytes)),
        1 => tampered_handshake(bytes, usize::from(choice / 4) + 1),
        side => stranger(&parts(bytes), side == 2),
    }
}

/// However the bytes are cut, the frames are those that they spell.
fn frames(pieces: &[&[u8]]) -> Option<()> {
    let listener = &*LISTENER;
    let mut sender = UnixStream::connect(scratch("socket")).unwrap();
    let (mut receiver, mut spelled) = (listener.accept().unwrap().unwrap(), Vec::new());
    for piece in pieces {
        sender.write_all(piece).unwrap();
        while let Some(frame) = receiver.receive().ok()? {
            spelled.extend((frame.len() as u32).to_le_bytes().into_iter().chain(frame));
        }
    }
    let sent = pieces.concat();
    let rest = sent.strip_prefix(&spelled[..]).expect("a frame has changed");
    assert!(
        rest.split_first_chunk().is_none_or(|(len, body)| body.len() < u32::from_le_bytes(*len) as usize)
    );
    Some(())
}

/// The two ends trust each other just if no bit was flipped on the way.
fn tampered_handshake(flips: &[u8], piece_bytes: usize) -> Option<()> {
    let mut ends = [true, false].map(|dialled| Handshake::new(&KEY, dialled).unwrap());
    let (mut flips, mut is_intact) = (flips.iter(), true);
    let outcome = [0, 1, 0].into_iter().try_for_each(|from: usize| {
        let mut sent = mem::take(&mut ends[from].outgoing);
        for (byte, flip) in sent.iter_mut().zip(&mut flips) {
            *byte ^= flip;
            is_intact &= *flip == 0;
        }
        take(&mut ends[1 - from], sent.chunks(piece_bytes))
    });
    assert_eq!(ends.iter().all(|end| end.done), is_intact);
    outcome
}

fn stranger(pieces: &[&[u8]], dialled: bool) -> Option<()> {
    let mut own = Handshake::new(&KEY, dialled).unwrap();
    let outcome = take(&mut own, pieces.iter().copied());
    assert!(!own.done, "a stranger is trusted");
    outcome
}

fn take<'a>(end: &mut Handshake, mut pieces: impl Iterator<Item = &'a [u8]>) -> Option<()> {
    let mut unread = Vec::new();
    pieces.try_for_each(|piece| {
        unread.extend_from_slice(piece);
        end.take(&unread).ok().map(|used| drop(unread.drain(..used)))
    })
}

pub fn samples() -> Samples {
    let greeting = Handshake::new(&KEY, true).unwrap().outgoing;
    let frames = [b"\x02\0\0\0ab\0\0", MARK, b"\0\0\x01\0\0\0c\0\0\0\x10"].concat();
    vec![(0, frames), (1, vec![0; 160]), (2, greeting.clone()), (3, greeting)]
}
