//! What people type: keys, names, settings and host lists.

#[allow(dead_code)]
#[path = "../../crates/cli/src/launch/hosts.rs"]
mod hosts;

use std::{ffi::OsStr, os::unix::ffi::OsStrExt, path::Path};

use millpond_model::{
    DType, Field, FilePath, Json, KEY_BYTES_MAX, KeyType, Settings, StreamChange, names,
    settings::{KNOWN, parse_pairs},
    table::Record,
};

use crate::Samples;

pub fn keys(choice: u8, bytes: &[u8]) -> Option<()> {
    use Field::*;
    const FIELDS: [Field; 9] = [Int32, Int64, UInt32, UInt64, Float32, Float64, Float128, Str, Bytes];
    let [first, second] = [choice % 9, choice / 9 % 9].map(|index| FIELDS[usize::from(index)]);
    for kind in [first.into(), KeyType::tuple(&[first, second]).unwrap()] {
        let (Ok((key, rest)), mut written) = (kind.decode(bytes), Vec::new()) else { continue };
        match kind.encode(&key, &mut written) {
            Ok(()) => assert_eq!([&written, rest].concat(), bytes, "{key}"),
            Err(error) => assert!(bytes.len() > KEY_BYTES_MAX, "{error}"),
        }
    }
    let record = Record::decode(bytes).ok()?;
    assert_eq!(Record::decode(&record.encode()).unwrap().value, record.value);
    Some(())
}

pub fn settings(choice: u8, bytes: &[u8]) -> Option<()> {
    let _ = FilePath::new(Path::new(OsStr::from_bytes(bytes))).map(|path| path.check_usable());
    let text = str::from_utf8(bytes).ok()?;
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
    Some(())
}

pub fn setting_samples() -> Samples {
    let texts = ["memory=4 GiB keep=3, listen='[::1]:70';mtbf=2-12", r#"[{"a\"]": NaN}]"#, "(str, float64)"];
    texts.map(|text| (0, text.into())).into()
}

pub fn host_lists(_: u8, bytes: &[u8]) -> Option<()> {
    let (mut list, mut again) = <(hosts::List, hosts::List)>::default();
    list.add_text(str::from_utf8(bytes).ok()?).ok()?;
    again.add_text(&hosts::joined(&list.hosts)).unwrap();
    assert_eq!(hosts::joined(&list.hosts), hosts::joined(&again.hosts));
    Some(())
}

pub fn host_list_samples() -> Samples {
    vec![(0, b"r[1-2]n[08-10,3].ib slots = 4 max_slots=8 # big\nb:2,c".into())]
}
