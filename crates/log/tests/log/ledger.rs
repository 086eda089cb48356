use std::fs;

use millpond_log::{Folder, Ledger};
use millpond_model::{ErrorKind, ServerId};

use crate::{Child, noise, seated};

const HEADER_BYTES: usize = 52;

#[test]
fn a_change_torn_at_any_byte_leaves_the_earlier_frames() {
    let (_dir, seat) = seated();
    let path = seat.folder().path().join("ledger");
    let mut ledger = Ledger::create(&seat, 512, b"first").unwrap();
    let mut frames = vec![b"first".to_vec()];
    for (rewrite, len) in
        [(false, 30), (false, 0), (true, 20), (false, 9), (true, 10), (false, 90), (true, 70)]
    {
        let before = fs::read(&path).unwrap();
        let new = if rewrite { vec![noise(len)] } else { vec![noise(len), noise(len / 3)] };
        if rewrite { ledger.rewrite(&new[0]) } else { ledger.append(&new) }.unwrap();
        let after = fs::read(&path).unwrap();
        for torn in HEADER_BYTES..=after.len() {
            fs::write(&path, [&before[..HEADER_BYTES], &after[HEADER_BYTES..torn], &before[torn..]].concat())
                .unwrap();
            assert_eq!(Ledger::read(seat.folder()).unwrap().unwrap(), frames);
        }
        fs::write(&path, after).unwrap();
        frames.retain(|_| !rewrite);
        frames.extend(new);
        let found;
        (ledger, found) = Ledger::open(&seat).unwrap().unwrap();
        assert_eq!(found, frames);
    }
}

#[test]
fn damage_to_any_acknowledged_byte_is_reported() {
    let (_dir, seat) = seated();
    assert!(Ledger::open(&seat).unwrap().is_none());
    let path = seat.folder().path().join("ledger");
    Ledger::create(&seat, 0, b"first").unwrap().append(&[b"last"]).unwrap();
    let whole = fs::read(&path).unwrap();
    for at in 0..whole.len() {
        fs::write(&path, &whole[..at]).unwrap();
        assert_eq!(Ledger::open(&seat).unwrap_err().kind(), ErrorKind::Corrupt, "cut at {at}");
        let mut flipped = whole.clone();
        flipped[at] ^= 2;
        fs::write(&path, flipped).unwrap();
        let error = Ledger::open(&seat).unwrap_err();
        match at {
            12..16 => {
                assert_eq!(error.kind(), ErrorKind::Invalid);
                assert!(error.message().contains("newer than this Millpond's"), "{error}");
            }
            _ => assert_eq!(error.kind(), ErrorKind::Corrupt, "flipped at {at}"),
        }
    }
}

#[test]
fn rewriting_when_asked_stays_within_the_reserve() {
    let (_dir, seat) = seated();
    let mut ledger = Ledger::create(&seat, 1 << 16, b"").unwrap();
    let mut rewrites = 0;
    for i in 0..20_000 {
        ledger.append(&[[1; 100]]).unwrap();
        if ledger.wants_rewrite() {
            ledger.rewrite(&vec![2; i * 7919 % 12_500]).unwrap();
            rewrites += 1;
        }
    }
    assert!((100..300).contains(&rewrites), "{rewrites}");
    assert_eq!(seat.folder().path().join("ledger").metadata().unwrap().len(), 1 << 16);
}

#[test]
fn a_killed_server_loses_nothing_acknowledged_and_can_be_read_meanwhile() {
    let frame = |number: u64| number.to_le_bytes().repeat(1 + number as usize * 37 % 900);
    let newest = |frames: Vec<Vec<u8>>| {
        let first = u64::from_le_bytes(*frames[0].first_chunk().unwrap());
        assert!(frames.iter().zip(first..).all(|(found, number)| *found == frame(number)));
        first + frames.len() as u64 - 1
    };
    let (_dir, seat) = seated();
    Ledger::create(&seat, 1 << 20, &frame(0)).unwrap();
    let folder = seat.folder().clone();
    drop(seat);
    for round in 0..40 {
        let mut child = Child::fork(|report| {
            let seat = Folder::create(folder.path()).unwrap().take_seat(ServerId(1)).unwrap().unwrap();
            let (mut ledger, frames) = Ledger::open(&seat).unwrap().unwrap();
            for number in newest(frames) + 1..u64::MAX {
                if ledger.wants_rewrite() {
                    ledger.rewrite(&frame(number))
                } else {
                    ledger.append(&[frame(number)])
                }
                .unwrap();
                report(number);
            }
        });
        let acknowledged = (0..=round * 5).map(|_| child.report()).last().unwrap();
        if round % 2 == 0 {
            assert!(newest(Ledger::read(&folder).unwrap().unwrap()) >= acknowledged);
        }
        drop(child);
        assert!(newest(Ledger::read(&folder).unwrap().unwrap()) >= acknowledged);
    }
}
