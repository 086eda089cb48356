//! What clients and servers say to each other.

use std::fmt::Debug;

use millpond_model::{StepMeta, cells::Span};
use millpond_protocol::{
    bulk::{Errand, Purpose},
    codec,
    journal::{Card, Change},
    manifest::Manifest,
    message::{ToClient, ToServer},
    peer::PeerMessage,
    table::call::{Call, Reply, Told},
};
use serde::{Serialize, de::DeserializeOwned};

pub fn versioned(bytes: &[u8]) -> Vec<u8> {
    [&codec::VERSION.to_le_bytes(), bytes].concat()
}

pub fn unversioned(bytes: &[u8]) -> Vec<u8> {
    bytes[size_of_val(&codec::VERSION)..].to_vec()
}

fn both_ways<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) -> Option<T> {
    let value: T = codec::decode("it", &versioned(bytes)).ok()?;
    let again: T = codec::decode("it", &codec::encode(&value)).unwrap();
    assert_eq!(format!("{value:?}"), format!("{again:?}"));
    Some(value)
}

pub fn messages(choice: u8, bytes: &[u8]) -> Option<()> {
    match choice % 7 {
        0 => drop(ToServer::decode(&ToServer::decode(&versioned(bytes)).ok()?.encode()).unwrap()),
        1 => drop(ToClient::decode(&ToClient::decode(&versioned(bytes)).ok()?.encode()).unwrap()),
        2 => drop(PeerMessage::decode(&PeerMessage::decode(&versioned(bytes)).ok()?.encode()).unwrap()),
        3 => _ = both_ways::<Purpose>(bytes)?,
        4 => _ = both_ways::<Errand>(bytes)?,
        5 => _ = both_ways::<Call>(bytes)?,
        _ => {
            if let Ok(Told::Page(page)) = both_ways::<Reply>(bytes)?.told {
                page.rest_of(&Span::default(), false);
                page.into_cells().for_each(drop);
            }
        }
    }
    Some(())
}

pub fn manifests(choice: u8, bytes: &[u8]) -> Option<()> {
    // The directory has these as JSON, in which a fuzzer is slow to find new shapes.
    fn as_json<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) -> Option<T> {
        serde_json::from_slice(&serde_json::to_vec(&both_ways::<T>(bytes)?).ok()?).ok()
    }
    match choice % 4 {
        0 => both_ways::<Manifest>(bytes).map(drop),
        1 => as_json::<Change>(bytes).map(drop),
        2 => as_json::<Card>(bytes).map(|card| drop(card.name())),
        _ => as_json::<StepMeta>(bytes).filter(|meta| meta.check().is_ok()).map(|meta| look_at(&meta)),
    }
}

/// It has been checked.
pub fn look_at(meta: &StepMeta) {
    meta.bytes();
    for (index, variable) in meta.variables.iter().enumerate() {
        assert_eq!(meta.find(&variable.name), Some(index));
        assert!(meta.region_of_rank(index, 0).map_or(true, |region| region.fits(&variable.shape)));
    }
}
