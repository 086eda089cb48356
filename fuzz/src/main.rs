//! No input may panic, hang or take much memory, and what is read must read the same when it is written again.
//! `FUZZ` names the family of decoders.
#![no_main]

#[allow(dead_code)]
#[path = "../../crates/cli/src/launch/hosts.rs"]
mod hosts;

use std::{env, ffi::OsStr, fmt::Debug, os::unix::ffi::OsStrExt, path::Path, sync::LazyLock};

use millpond_model::{
    DType, Field, FilePath, Json, KeyType, Settings, StepMeta, StreamChange, names,
    settings::{KNOWN, parse_pairs},
    table::Record,
};
use millpond_protocol::{
    bulk::{Errand, Purpose},
    codec,
    journal::{Card, Change},
    manifest::Manifest,
    message::{ToClient, ToServer},
    node::Buffer,
    peer::PeerMessage,
    table::call::{Call, Reply},
};
use serde::{Serialize, de::DeserializeOwned};

static FAMILY: LazyLock<fn(u8, &[u8])> = LazyLock::new(|| match env::var("FUZZ").as_deref() {
    Ok("messages") => messages,
    Ok("log") => log,
    Ok("manifests") => manifests,
    Ok("keys") => keys,
    Ok("text") => text,
    Ok("hosts") => host_lists,
    other => panic!("FUZZ is {other:?}"),
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Some((&choice, bytes)) = input.split_first() {
        FAMILY(choice, bytes);
    }
});

fn versioned(bytes: &[u8]) -> Vec<u8> {
    [&codec::VERSION.to_le_bytes(), bytes].concat()
}

fn both_ways<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) -> Option<T> {
    let value: T = codec::decode("it", &versioned(bytes)).ok()?;
    let again: T = codec::decode("it", &codec::encode(&value)).unwrap();
    assert_eq!(format!("{value:?}"), format!("{again:?}"));
    Some(value)
}

fn messages(choice: u8, bytes: &[u8]) {
    match choice % 7 {
        0 => drop(ToServer::decode(&versioned(bytes)).map(|it| ToServer::decode(&it.encode()).unwrap())),
        1 => drop(ToClient::decode(&versioned(bytes)).map(|it| ToClient::decode(&it.encode()).unwrap())),
        2 => {
            drop(PeerMessage::decode(&versioned(bytes)).map(|it| PeerMessage::decode(&it.encode()).unwrap()))
        }
        3 => drop(both_ways::<Purpose>(bytes)),
        4 => drop(both_ways::<Errand>(bytes)),
        5 => drop(both_ways::<Call>(bytes)),
        _ => drop(both_ways::<Reply>(bytes)),
    }
}

fn log(_: u8, bytes: &[u8]) {
    if let Ok(buffer) = Buffer::replay(&[versioned(bytes)]) {
        assert_eq!(Buffer::replay(&[buffer.snapshot()]).unwrap().snapshot(), buffer.snapshot());
    }
}

fn manifests(choice: u8, bytes: &[u8]) {
    // The directory has these as JSON, which a fuzzer is slow to find its way into.
    fn as_json<T: Serialize + DeserializeOwned + Debug>(bytes: &[u8]) -> Option<T> {
        serde_json::from_slice(&serde_json::to_vec(&both_ways::<T>(bytes)?).ok()?).ok()
    }
    match choice % 4 {
        0 => drop(both_ways::<Manifest>(bytes)),
        1 => drop(as_json::<Change>(bytes)),
        2 => drop(as_json::<Card>(bytes).map(|card| card.name())),
        _ => {
            let Some(meta) = as_json::<StepMeta>(bytes).filter(|meta| meta.check().is_ok()) else { return };
            meta.bytes();
            for (index, variable) in meta.variables.iter().enumerate() {
                assert_eq!(meta.find(&variable.name), Some(index));
                assert!(meta.region_of_rank(index, 0).map_or(true, |region| region.fits(&variable.shape)));
            }
        }
    }
}

fn keys(choice: u8, bytes: &[u8]) {
    use Field::*;
    const FIELDS: [Field; 9] = [Int32, Int64, UInt32, UInt64, Float32, Float64, Float128, Str, Bytes];
    if let Ok(record) = Record::decode(bytes) {
        assert_eq!(Record::decode(&record.encode()).unwrap().value, record.value);
    }
    let [first, second] = [choice % 9, choice / 9 % 9].map(|index| FIELDS[usize::from(index)]);
    for kind in [first.into(), KeyType::tuple(&[first, second]).unwrap()] {
        let (Ok((key, _)), mut written) = (kind.decode(bytes), Vec::new()) else { continue };
        if kind.encode(&key, &mut written).is_ok() {
            let (again, rest) = kind.decode(&written).unwrap();
            assert!(rest.is_empty() && again == key, "{key} became {again}");
        }
    }
}

fn text(choice: u8, bytes: &[u8]) {
    let _ = FilePath::new(Path::new(OsStr::from_bytes(bytes))).map(|path| path.check_usable());
    let Ok(text) = str::from_utf8(bytes) else { return };
    let mut settings = Settings::default();
    let _ = settings.set(KNOWN[usize::from(choice) % KNOWN.len()].0, text);
    for (name, value) in parse_pairs(text).into_iter().flatten() {
        let _ = (settings.set(&name, &value), StreamChange::default().set(&name, &value));
    }
    let _ = (names::check_stream(text), names::check_table(text), names::check_variable(text));
    let _ = (
        text.parse::<DType>(),
        Json::parse(text).map(|json| (json.as_f64(), json.as_i64(), json.as_string())),
    );
    if let Ok(kind) = text.parse::<KeyType>() {
        assert_eq!(kind.to_string().parse(), Ok(kind));
    }
}

fn host_lists(_: u8, bytes: &[u8]) {
    let (mut list, mut again) = <(hosts::List, hosts::List)>::default();
    if str::from_utf8(bytes).is_ok_and(|text| list.add_text(text).is_ok()) {
        again.add_text(&hosts::joined(&list.hosts)).unwrap();
        assert_eq!(hosts::joined(&list.hosts), hosts::joined(&again.hosts));
    }
}
