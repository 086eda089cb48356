//! Tables through the public API, with an embedded server.

mod support;

use std::collections::BTreeMap;

use millpond::{
    ArrayView, Bytes, Engine, ErrorKind, Field, Key, KeyType, Layout, Put, Result, ScanOptions, Table,
    TableOptions, Until,
};
use support::{Place, kind};

fn ints() -> TableOptions {
    TableOptions::new().key(Field::Int64)
}

/// A value, and a key in the index.
type Record = (Vec<u8>, Option<(i64, i64)>);
type Oracle = BTreeMap<i64, Record>;

fn pair((key, (value, _)): (&i64, &Record)) -> (Key, Bytes) {
    (Key::from(*key), value.clone().into())
}

fn compare(table: &Table, oracle: &Oracle, low: i64, high: i64, reverse: bool) {
    let options = ScanOptions::new().start(low).stop(high).reverse(reverse);
    let mut expected: Vec<_> = oracle.range(low..high.max(low)).map(pair).collect();
    if reverse {
        expected.reverse();
    }
    assert!(table.scan(&options).unwrap().map(Result::unwrap).eq(expected.clone()));
    assert!(table.scan(&options.limit(3)).unwrap().map(Result::unwrap).eq(expected.into_iter().take(3)));
    assert_eq!(table.first().unwrap(), oracle.first_key_value().map(pair));
    assert_eq!(table.last().unwrap(), oracle.last_key_value().map(pair));
    assert_eq!(table.next(low).unwrap(), oracle.range(low + 1..).next().map(pair));
    assert_eq!(table.prev(low).unwrap(), oracle.range(..low).next_back().map(pair));
    assert_eq!(table.floor(low).unwrap(), oracle.range(..=low).next_back().map(pair));

    let (corner, far) = ((low % 5, high % 5), (low % 5 + 4, high % 5 + 3));
    let is_inside = |(x, y): &(i64, i64)| (corner.0..far.0).contains(x) && (corner.1..far.1).contains(y);
    let mut inside: Vec<_> =
        oracle.iter().filter_map(|(&key, own)| Some((own.1.filter(is_inside)?, key))).collect();
    inside.sort();
    let found = table.index("cell").unwrap().within(corner, far).unwrap().map(Result::unwrap);
    assert!(
        found
            .map(|own| (own.index_key, own.key))
            .eq(inside.into_iter().map(|(cell, key)| (cell.into(), key.into())))
    );
}

fn run_against_a_map(engine: Engine, mut seed: u64) {
    let mut draw = move |below: u64| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        ((seed >> 33) % below) as i64
    };
    let cell = KeyType::tuple(&[Field::Int32, Field::Int32]).unwrap();
    let options = ints().index("cell", cell).range_size(64 << 10).engine(engine);
    let (place, mut oracle) = (Place::new(), Oracle::new());
    for _ in 0..3 {
        let store = place.open("out");
        let table = store.table_with("t", &options).unwrap();
        // This is the directory's, after the first round.
        compare(&table, &oracle, -2000, 2000, false);
        for round in 0..3000 {
            let (key, value, cell) =
                (draw(2000) - 1000, vec![round as u8; draw(3000) as usize], (draw(9) - 4, draw(9) - 4));
            match draw(100) {
                0 => compare(&table, &oracle, key, key + draw(400) - 20, draw(2) == 0),
                1..15 => {
                    table.delete(key).unwrap();
                    oracle.remove(&key);
                }
                15..25 => {
                    let added = kind(table.index("cell").unwrap().add(key, cell));
                    assert_eq!(added.is_none(), oracle.get_mut(&key).map(|own| own.1 = Some(cell)).is_some());
                }
                25..45 => assert_eq!(table.get(key).unwrap().as_deref(), oracle.get(&key).map(|own| &*own.0)),
                45..55 => {
                    table.put(key, &value).unwrap();
                    oracle.insert(key, (value, None));
                }
                _ => {
                    table.put_with(key, &value, &Put::new().index("cell", cell)).unwrap();
                    oracle.insert(key, (value, Some(cell)));
                }
            }
        }
        let stats = table.stats().unwrap();
        assert!(stats.len() > 4, "it has split");
        assert_eq!(stats.iter().map(|range| range.count).sum::<u64>(), oracle.len() as u64);
        store.close().unwrap();
        compare(&table, &oracle, -2000, 2000, true);
    }
}

#[test]
fn random_calls_agree_with_a_map_in_redb() {
    run_against_a_map(Engine::Redb, 1);
}

#[test]
fn random_calls_agree_with_a_map_in_sqlite() {
    run_against_a_map(Engine::Sqlite, 2);
}

#[test]
fn of_threads_that_want_one_unique_key_one_gets_it() {
    let place = Place::new();
    let store = place.open("out");
    let table = store.table_with("t", &ints().unique_index("name", Field::Int64)).unwrap();
    let take = |thread: i64| {
        let put = |name: &i64| table.put_with(thread * 100 + name, b"", &Put::new().index("name", *name));
        (0..40)
            .filter(|name| {
                put(name).inspect_err(|error| assert_eq!(error.kind(), ErrorKind::Conflict)).is_ok()
            })
            .count()
    };
    let taken = std::thread::scope(|scope| {
        [1, 2, 3].map(|own| scope.spawn(move || take(own))).map(|own| own.join().unwrap())
    });
    assert_eq!(taken.iter().sum::<usize>(), 40);
    let names =
        table.index("name").unwrap().scan(&ScanOptions::new()).unwrap().map(|entry| entry.unwrap().index_key);
    assert!(names.eq((0..40).map(Key::from)));
    store.close().unwrap();
}

#[test]
fn a_transaction_takes_effect_whole_and_checks_what_it_read() {
    let place = Place::new();
    let (store, other) = (place.open("out"), place.open("other"));
    let (table, far) = (store.table_with("t", &ints()).unwrap(), other.table_with("far", &ints()).unwrap());
    let stream = store.stream("s").unwrap();
    let begin = |number: u64| {
        let transaction = store.transaction(None).unwrap();
        let inside = transaction.table(&table).unwrap();
        inside.put(1, &[inside.get(1).unwrap().map_or(0, |value| value[0]) + 1]).unwrap();
        transaction.table(&far).unwrap().put(number, b"far").unwrap();
        let step = transaction.write(&stream, number).unwrap();
        step.put("x", &ArrayView::new(&[1u8], &[1]).unwrap(), Layout::new()).unwrap();
        transaction
    };
    let (first, rival) = (begin(0), begin(1));
    assert_eq!(table.get(1).unwrap(), None);
    first.commit().unwrap();
    assert_eq!(table.get(1).unwrap().unwrap(), [1][..]);
    assert_eq!(kind(rival.commit()), Some(ErrorKind::Conflict));
    let last = begin(2);
    last.commit().unwrap();
    last.wait(Until::Drained, None).unwrap();
    assert_eq!(kind(last.table(&table)), Some(ErrorKind::Invalid));
    store.close().unwrap();
    other.close().unwrap();
    assert_eq!((table.get(1).unwrap().unwrap(), stream.steps().unwrap()), (vec![2].into(), vec![0, 2]));
    assert_eq!(far.get_many([0, 1, 2]).unwrap(), [Some("far".into()), None, Some("far".into())]);
}

#[test]
fn bad_input_changes_nothing() {
    let place = Place::new();
    let store = place.open("out");
    let table = store.table_with("t", &TableOptions::new().key(Field::Float64)).unwrap();
    table.put(1.0, b"one").unwrap();
    std::fs::write(place.path("out/mine.db"), "the user's").unwrap();
    for (result, expected) in [
        (table.put("one", b""), ErrorKind::Invalid),
        (table.put_many([2.0, f64::NAN], &[b"", b""], &[]), ErrorKind::Invalid),
        (table.put_many([2.0, 3.0], &[b""], &[]), ErrorKind::Invalid),
        (table.put(2.0, &vec![0; (64 << 20) + 1]), ErrorKind::Invalid),
        (table.put_with(2.0, b"", &Put::new().index("none", 1)), ErrorKind::NotFound),
        (table.put_with(1.0, b"", &Put::new().expect(None)), ErrorKind::Conflict),
        (table.put_with(1.0, b"", &Put::new().expect(Some(b"two"))), ErrorKind::Conflict),
        (store.table_with("t", &ints()).map(drop), ErrorKind::Invalid),
        (store.table_with("mine", &ints()).map(drop), ErrorKind::Exists),
        (store.table("absent").map(drop), ErrorKind::NotFound),
        (store.stream("t.db").unwrap().write(0).map(drop), ErrorKind::Exists),
    ] {
        assert_eq!(kind(result), Some(expected));
    }
    store.close().unwrap();
    let store = place.open("out");
    assert_eq!(store.tables().unwrap(), ["t"]);
    assert!(table.scan(&ScanOptions::new()).unwrap().map(Result::unwrap).eq([(1.0.into(), "one".into())]));
    store.remove_table("t").unwrap();
    assert!(store.tables().unwrap().is_empty() && !place.path("out/t.db").exists());
    store.close().unwrap();
}

#[test]
fn a_reader_can_write_after_the_servers_that_it_knew_have_stopped() {
    let place = Place::new();
    let (first, second) = (place.open("out"), place.open("out"));
    first.table_with("t", &ints()).unwrap().put(1, b"one").unwrap();
    let table = second.table("t").unwrap();
    first.close().unwrap();
    table.put(2, b"two").unwrap();
    assert_eq!(table.get_many([1, 2]).unwrap(), [Some("one".into()), Some("two".into())]);
    second.close().unwrap();
}
