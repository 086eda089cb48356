//! What two sites say to each other inside TLS.

use std::{ffi::OsString, io::Read, time::Duration};

use millpond_archive::{Directory, Disk};
use millpond_forward::decoders::{Call, FileOffer, Greeting, Label, Offer, Reply, Role, cut, next_frame};
use millpond_model::{Result, Serial, StepKey, StoreId};
use millpond_protocol::codec;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    Samples,
    messages::{look_at, unversioned, versioned},
    scratch,
};

pub fn feed(choice: u8, mut bytes: &[u8]) -> Option<()> {
    match choice % 6 {
        0 => take(both_ways(&versioned(bytes))?),
        1 => both_ways::<Reply>(&versioned(bytes)).map(drop),
        2 => both_ways::<Label>(&versioned(bytes)).map(drop),
        3 => both_ways::<Greeting>(&versioned(bytes)).map(drop),
        4 => both_ways::<Result<Duration>>(&versioned(bytes)).map(drop),
        _ => {
            let mut buffer = Vec::new();
            while !bytes.is_empty() {
                take(both_ways(next_frame(|out| bytes.read_exact(out), &mut buffer).ok()?)?)?;
            }
            Some(())
        }
    }
}

fn both_ways<T: Serialize + DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    let value: T = codec::decode("it", bytes).ok()?;
    let written = codec::encode(&value);
    assert_eq!(codec::encode(&codec::decode::<T>("it", &written).unwrap()), written);
    Some(value)
}

/// What a receiver works out from an offer.
fn take(call: Call) -> Option<()> {
    match call {
        Call::Offer(_, Offer { meta, .. }) => {
            meta.check().ok()?;
            look_at(&meta);
            let fits = cut(&meta).ok()?.iter().all(|part| {
                part.region.fits(&meta.variables[part.variable].shape) && part.region.elements() > 0
            });
            assert!(fits);
        }
        Call::OfferFile(_, FileOffer { version, .. }) => {
            version.modified().ok()?;
            assert!(!version.part(version.parts().ok()?.checked_sub(1)?).is_empty());
        }
        _ => {}
    }
    Some(())
}

pub fn samples() -> Samples {
    let directory = Directory::open(Disk, &scratch("out")).unwrap().unwrap();
    let serial: Serial = directory.journal().unwrap().contents().streams["heat"].steps[&1].serial;
    let step = directory.open_step(&StepKey { stream: "heat".into(), number: 1, serial }).unwrap();
    // A version is its size, permissions and time.
    let file = codec::encode(&(OsString::from("restart.1"), 5u64 << 20, 0o644u32, 1i128 << 60));
    let calls = [
        Call::Hello { store: StoreId(1), streams: vec!["heat".into()], has_files: true },
        Call::Offer(0, Offer { number: 1, serial, meta: step.meta().clone(), ascending: true }),
        Call::OfferFile(serial, codec::decode("it", &file).unwrap()),
    ];
    let calls = calls.map(|call| codec::encode(&call));
    let frames =
        calls.iter().flat_map(|call| [&[0; 4], &(call.len() as u32).to_le_bytes(), &call[..]].concat());
    let patience = Duration::from_secs(10);
    let others = [
        codec::encode(&Reply::Want(0, serial, vec![0..2, 5..6])),
        codec::encode(&Label::Step { stream: 0, serial, part: 1 }),
        codec::encode(&Greeting { role: Role::Sender, link: 1, position: 0, connections: 3, patience }),
        codec::encode(&Result::<Duration>::Ok(patience)),
    ];
    let messages = calls.iter().map(|call| (0, call)).chain((1..).zip(&others));
    messages.map(|(choice, bytes)| (choice, unversioned(bytes))).chain([(5, frames.collect())]).collect()
}
