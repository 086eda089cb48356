//! A table's file, read as cells against a `BTreeMap`, and through SQL as a user would.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
    time::Instant,
};

use millpond_model::{
    ErrorKind, Field, Key, KeyType, Result,
    cells::{Bytes, Span, View},
    table::{INDEXES_MAX, IndexSchema, Record, Schema, SchemaChange, Tag, VALUE_BYTES_MAX, span_of},
};
use millpond_table::file::{Contents, TableFile, TableWriter};
use proptest::{
    collection::vec,
    prelude::*,
    sample::{Index, select},
};
use rusqlite::{Connection, types::ValueRef};
use tempfile::TempDir;

type Cells = BTreeMap<Bytes, Bytes>;
/// A key, a value, and a key or none for each index.
type Row = (Key, Vec<u8>, Vec<Option<Key>>);

fn schema(key: &str, indexes: &[(&str, &str, bool)]) -> Schema {
    let indexes = indexes
        .iter()
        .map(|&(name, key, unique)| (name.into(), key.parse().unwrap(), Some(unique)))
        .collect();
    let change = SchemaChange { key: Some(key.parse().unwrap()), indexes, ..Default::default() };
    change.applied_to("t", None).unwrap()
}

fn encode(space: &[u8], kind: &KeyType, key: &Key) -> Bytes {
    let mut bytes = space.to_vec();
    kind.encode(key, &mut bytes).unwrap();
    bytes.into()
}

fn cell<'a>(schema: &Schema, (key, value, keys): &'a Row, stamp: u64) -> (Bytes, Record<'a>) {
    let tag = |((space, index), key): ((u16, &IndexSchema), &Option<Key>)| {
        Some(Tag { space, unique: index.unique, stamp, key: encode(&[], &index.key, key.as_ref()?) })
    };
    let tags = (1..).zip(&schema.indexes).zip(keys).filter_map(tag).collect();
    (encode(&[0, 0], &schema.key, key), Record { tags, value })
}

/// Gives the cells that the file should have.
fn write(path: &Path, schema: &Schema, rows: &[Row]) -> Result<Cells> {
    let (mut writer, mut cells) = (TableWriter::create(path, schema)?, Cells::new());
    for row in rows {
        let (key, record) = cell(schema, row, 0);
        writer.push(&key, &cell(schema, row, 77).1.encode())?;
        cells.extend(record.tags.iter().map(|tag| tag.entry(&key)));
        cells.insert(key, record.encode());
    }
    let value_bytes = rows.iter().map(|row| row.1.len() as u64).sum();
    let contents = Contents { records: rows.len() as u64, value_bytes };
    assert_eq!(writer.finish()?, contents);
    let file = TableFile::open(path)?;
    assert_eq!((file.schema(), file.contents()), (schema, contents));
    Ok(cells)
}

fn scan(view: &mut dyn View, span: &Span, reverse: bool, limit: usize) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let mut found = Vec::new();
    view.scan(span, reverse, &mut |key, value| {
        found.push((key.to_vec(), value.to_vec()));
        found.len() < limit
    })?;
    Ok(found)
}

fn all(view: &mut dyn View) -> Result<Vec<(Vec<u8>, Vec<u8>)>> {
    scan(view, &Span::default(), false, usize::MAX)
}

fn assert_holds(path: &Path, cells: &mut Cells) {
    let mut file = TableFile::open(path).unwrap();
    assert_eq!(all(&mut file), all(cells));
    file.check().unwrap();
}

fn place() -> (TempDir, PathBuf) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.db");
    (folder, path)
}

/// Keys 0, 2, 4…, an energy for two in three, and a unique name.
fn particles(count: i64) -> (Schema, Vec<Row>) {
    let row = |n: i64| {
        let energy = (n % 3 != 0).then(|| Key::Float((n * 7 % 10) as f64 / 2.0));
        ((2 * n).into(), format!("p{n}").into_bytes(), vec![energy, Some((format!("n{n}"), 1).into())])
    };
    let indexes = [("energy", "float", false), ("name", "(str, int32)", true)];
    (schema("int", &indexes), (0..count).map(row).collect())
}

/// With a bar between columns, and a space between rows.
fn sql(path: &Path, query: &str) -> String {
    let db = Connection::open(path).unwrap();
    let mut statement = db.prepare(query).unwrap();
    let show = |value: ValueRef| match value {
        ValueRef::Null => "NULL".into(),
        ValueRef::Integer(number) => number.to_string(),
        ValueRef::Real(number) => format!("{number:?}"),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => String::from_utf8_lossy(bytes).into_owned(),
    };
    let columns = 0..statement.column_count();
    let rows = statement.query_map([], |row| {
        Ok(columns.clone().map(|at| show(row.get_ref_unwrap(at))).collect::<Vec<_>>().join("|"))
    });
    rows.unwrap().map(|row| row.unwrap()).collect::<Vec<_>>().join(" ")
}

fn edited(original: &Path, edit: &str) -> PathBuf {
    let path = original.with_file_name("edited.db");
    fs::write(&path, fs::read(original).unwrap()).unwrap();
    Connection::open(&path).unwrap().execute_batch(&format!("PRAGMA synchronous = OFF; {edit}")).unwrap();
    path
}

#[track_caller]
fn assert_fails<T>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.err().expect(words);
    assert!(error.kind() == kind && error.message().contains(words), "{error:?} should say {words:?}");
}

fn key_type() -> impl Strategy<Value = KeyType> {
    use Field::*;
    let field = select(vec![Int32, Int64, UInt32, UInt64, Float32, Float64, Float128, Str, Bytes]);
    let tuple = vec(field.clone(), 1..4).prop_map(|all| KeyType::tuple(&all).unwrap());
    prop_oneof![field.prop_map(KeyType::from), tuple]
}

/// Extremes and repeats are common.
fn key(kind: &KeyType) -> BoxedStrategy<Key> {
    let extremes = || select(vec![u64::MAX, 1 << 63, 0x7ff << 52, 0xfff << 52]);
    let bits = || prop_oneof![any::<u64>(), 0..3u64, extremes()];
    let float = |number: f64| Key::Float(if number.is_nan() { -0.0 } else { number });
    let quad = |(high, low): (u64, u64)| Key::Quad(u128::from(high & !(1 << 48)) << 64 | u128::from(low));
    let part = |field: &Field| match field {
        Field::Int32 => bits().prop_map(|bits| (bits as i32).into()).boxed(),
        Field::Int64 => bits().prop_map(|bits| (bits as i64).into()).boxed(),
        Field::UInt32 => bits().prop_map(|bits| (bits as u32).into()).boxed(),
        Field::UInt64 => bits().prop_map(Key::from).boxed(),
        Field::Float32 => bits().prop_map(move |bits| float(f32::from_bits(bits as u32).into())).boxed(),
        Field::Float64 => bits().prop_map(move |bits| float(f64::from_bits(bits))).boxed(),
        Field::Float128 => (bits(), bits()).prop_map(quad).boxed(),
        Field::Str => "[\\x0001'é]{0,4}".prop_map(Key::Str).boxed(),
        _ => vec(select(vec![0, 1, 255]), 0..5).prop_map(Key::Bytes).boxed(),
    };
    let mut parts: Vec<_> = kind.fields().iter().map(part).collect();
    if kind.is_tuple() { parts.prop_map(Key::Tuple).boxed() } else { parts.remove(0) }
}

fn table() -> impl Strategy<Value = (Schema, Vec<Row>)> {
    let index = (key_type(), any::<bool>());
    let schemas = (key_type(), vec(index, 0..4)).prop_map(|(key, indexes)| {
        let index = |(at, (key, unique))| IndexSchema { name: format!("i{at}"), key, unique };
        Schema { key, indexes: indexes.into_iter().enumerate().map(index).collect(), ..schema("int", &[]) }
    });
    let tables = schemas.prop_flat_map(|schema| {
        let keys: Vec<_> = schema.indexes.iter().map(|index| prop::option::of(key(&index.key))).collect();
        (vec((key(&schema.key), vec(any::<u8>(), 0..4), keys), 0..100), Just(schema))
    });
    tables.prop_map(|(mut rows, schema)| {
        rows.sort_by_cached_key(|row| cell(&schema, row, 0).0);
        rows.dedup_by_key(|row| cell(&schema, row, 0).0);
        let mut taken = BTreeSet::new();
        let mut free = |tag: Tag| !tag.unique || taken.insert((tag.space, tag.key));
        rows.retain(|row| cell(&schema, row, 0).1.tags.into_iter().all(&mut free));
        (schema, rows)
    })
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn a_file_reads_as_its_cells((schema, rows) in table(), probes: Vec<([(Index, u8); 2], bool, u8)>) {
        let (_folder, path) = place();
        let mut cells = write(&path, &schema, &rows)?;
        assert_holds(&path, &mut cells);
        let mut file = TableFile::open(&path)?;
        let keys: Vec<_> = cells.keys().cloned().chain([vec![1].into(), vec![255; 3].into()]).collect();
        for (bounds, reverse, limit) in probes {
            let [start, stop] = bounds.map(|(at, change)| match (at.get(&keys), change) {
                (key, ..128) => key.clone(),
                (key, 128..192) => key.slice(..usize::from(change) % key.len()),
                (key, _) => [key, &[change][..]].concat().into(),
            });
            prop_assert_eq!(file.get(&start)?, cells.get(&start).cloned());
            let (span, limit) = (Span { start, stop: (limit % 8 != 0).then_some(stop) }, limit.into());
            let expected = scan(&mut cells, &span, reverse, limit)?;
            prop_assert_eq!(scan(&mut file, &span, reverse, limit)?, expected);
        }
    }
}

#[test]
fn sql_finds_records_by_key_and_by_index() {
    let ((_folder, path), (schema, rows)) = (place(), particles(12));
    write(&path, &schema, &rows).unwrap();
    for (query, answer) in [
        ("SELECT key, value FROM records WHERE key BETWEEN 3 AND 6", "4|p2 6|p3"),
        ("SELECT key, energy FROM by_energy JOIN records USING (id) WHERE energy > 3.5", "8|4.0 14|4.5"),
        ("SELECT value FROM by_name JOIN records USING (id) WHERE name_0 = 'n7' AND name_1 = 1", "p7"),
    ] {
        assert_eq!(sql(&path, query), answer);
        assert!(!sql(&path, &format!("EXPLAIN QUERY PLAN {query}")).contains("SCAN"), "{query}");
    }
    let left = "SELECT key, energy FROM records LEFT JOIN by_energy USING (id) ORDER BY key LIMIT 2";
    assert_eq!(sql(&path, left), "0|NULL 2|3.5");
    assert_eq!(sql(&path, "SELECT records, schema ->> '$.indexes[1].name' FROM millpond"), "12|name");
}

#[test]
fn sql_shows_wide_numbers_rounded() {
    let (_folder, path) = place();
    let keys: [Key; 6] = [
        (0, Key::Quad(0xfffe << 112)).into(),
        (0, Key::Quad(0x8001 << 112)).into(),
        (1, 5e-324).into(),
        (i64::MAX, -1.5).into(),
        (1u64 << 63, Key::Quad(0x3fff << 112 | 1)).into(),
        (u64::MAX, f64::MAX).into(),
    ];
    let rows = keys.map(|key| (key, vec![], vec![]));
    assert_holds(&path, &mut write(&path, &schema("(uint64, float128)", &[]), &rows).unwrap());
    for (query, answer) in [
        ("SELECT key_1 FROM records ORDER BY id", "-inf 0.0 5e-324 -1.5 1.0 1.7976931348623157e308"),
        ("SELECT key_0 FROM records WHERE id IN (4, 5)", "9223372036854775807 9.223372036854776e18"),
        ("SELECT id FROM records WHERE key_0 = 18446744073709551615", "6"),
    ] {
        assert_eq!(sql(&path, query), answer);
    }
}

#[test]
fn index_names_stay_text() {
    let names = ["T", "t_3", "t", "Value", "key_0", "a\"; DROP TABLE records; --", "select", "é ?1 '"];
    let schema = schema("(int)", &names.map(|name| (name, "int", false)));
    let (_folder, path) = place();
    let row = (Key::Tuple(vec![0.into()]), vec![], (1..9).map(|n| Some(n.into())).collect());
    assert_holds(&path, &mut write(&path, &schema, &[row]).unwrap());
    let shown =
        ["T", "t_3", "t_3_3", "Value_4", "key_0_5", &names[5].replace('"', "\"\""), names[6], names[7]];
    for (n, name) in (1..).zip(shown) {
        let query = format!("SELECT key_0, \"{name}\" FROM records JOIN \"by_{name}\" USING (id)");
        assert_eq!(sql(&path, &query), format!("0|{n}"));
    }
}

#[test]
fn the_most_indexes_of_the_most_fields_fit() {
    let (kind, key) = (KeyType::tuple(&[Field::Int32; 32]).unwrap(), Key::Tuple(vec![Key::Int(5); 32]));
    let index = |n| IndexSchema { name: format!("i{n}"), key: kind.clone(), unique: n % 2 == 0 };
    let indexes = (0..INDEXES_MAX).map(index).collect();
    let schema = Schema { key: kind, indexes, ..schema("int", &[]) };
    let ((_folder, path), row) = (place(), (key.clone(), vec![], vec![Some(key); INDEXES_MAX]));
    assert_holds(&path, &mut write(&path, &schema, &[row]).unwrap());
}

#[test]
fn paths_stay_text() {
    let ((folder, _), (schema, rows)) = (place(), particles(3));
    let names = [&b"a?mode=memory&b#c"[..], b"%41%00 %", b"file:x", b":memory:", b"\xff\n'", &[b'x'; 255]];
    for name in names {
        let path = folder.path().join(OsStr::from_bytes(name));
        let mut cells = write(&path, &schema, &rows).unwrap();
        assert_fails(TableWriter::create(&path, &schema), ErrorKind::Exists, "cannot create");
        assert_holds(&path, &mut cells);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), names.len());
    let deep = folder.path().join(["d".repeat(250), "d".repeat(250)].join("/"));
    fs::create_dir_all(&deep).unwrap();
    assert_fails(write(&deep.join("t.db"), &schema, &rows), ErrorKind::Invalid, "SQLite's limit");
}

#[test]
fn a_reader_keeps_its_file_and_heeds_no_lock() {
    let ((folder, path), (schema, rows)) = (place(), particles(2000));
    let mut cells = write(&path, &schema, &rows).unwrap();
    let (path, newer) = (edited(&path, ""), folder.path().join("newer"));
    let user = Connection::open(&path).unwrap();
    user.execute_batch("BEGIN EXCLUSIVE").unwrap();
    let mut file = TableFile::open(&path).unwrap();
    let mut empty = write(&newer, &schema, &[]).unwrap();
    fs::rename(newer, &path).unwrap();
    assert_holds(&path, &mut empty);
    let reader = std::thread::spawn(move || file.check().and(all(&mut file)));
    assert_eq!(reader.join().unwrap(), all(&mut cells));
}

#[test]
fn a_look_up_reads_neither_the_whole_file_nor_the_largest_value() {
    let ((_folder, path), (schema, mut rows)) = (place(), particles(20_000));
    (rows[10_001].1, rows[10_002].1) = (vec![7; VALUE_BYTES_MAX], vec![]);
    let mut cells = write(&path, &schema, &rows).unwrap();
    let read_bytes = || {
        let counts = fs::read_to_string("/proc/thread-self/io").unwrap();
        counts.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap()
    };
    let key = |n: i64| encode(&[0, 0], &schema.key, &n.into());
    let (mut file, before) = (TableFile::open(&path).unwrap(), read_bytes());
    for key in [20_000, 20_001, 20_003, 20_004].map(key) {
        assert_eq!(file.get(&key).unwrap(), cells.get(&key).cloned());
    }
    for (start, reverse) in [(key(30_000), false), (span_of(2).start, false), (key(0), true)] {
        let span = Span { start, stop: Some(vec![0, 2, b'n', b'5'].into()) };
        assert_eq!(scan(&mut file, &span, reverse, 5), scan(&mut cells, &span, reverse, 5));
    }
    assert!(read_bytes() - before < 300_000);
    assert!(file.get(&key(20_002)).unwrap() == cells.get(&key(20_002)).cloned());
}

#[test]
fn the_writer_refuses_what_does_not_fit_and_leaves_no_file() {
    let ((_folder, path), (schema, mut rows)) = (place(), particles(5));
    let (key, record) = cell(&schema, &rows[1], 0);
    let tagged = |tags: &[Tag]| Record { tags: tags.to_vec(), value: &[] }.encode();
    let (later, tag) = (cell(&schema, &rows[2], 0).0, &record.tags[0]);
    for (bad_key, bad_cell, words) in [
        (key.clone(), record.encode(), "must ascend"),
        (later.slice(..5), record.encode(), "not of type int64"),
        (tag.entry(&key).0.slice(..10), record.encode(), "not of type int64"),
        (later.clone(), tagged(&[tag.clone(), tag.clone()]), "do not fit"),
        (later.clone(), tagged(&[Tag { space: 3, ..tag.clone() }]), "do not fit"),
        (later.clone(), tagged(&[Tag { key: Bytes::new(), ..tag.clone() }]), "do not fit"),
        (later.clone(), vec![0; VALUE_BYTES_MAX + 3].into(), "the limit is"),
    ] {
        let mut writer = TableWriter::create(&path, &schema).unwrap();
        writer.push(&key, &record.encode()).unwrap();
        assert_fails(writer.push(&bad_key, &bad_cell), ErrorKind::Invalid, words);
        assert_fails(std::thread::spawn(|| writer.finish()).join().unwrap(), ErrorKind::Invalid, words);
    }
    rows[4].2 = rows[1].2.clone();
    let words = r#"2 and 8 both have ("n1", 1) in the unique index "name""#;
    assert_fails(write(&path, &schema, &rows), ErrorKind::Conflict, words);
    assert!(!path.exists());
}

/// A limit on the size of files stands in for a quota. It and the umask hold for a whole process.
#[test]
fn the_umask_and_a_lack_of_room_count() {
    if std::env::var_os("LIMITED").is_none() {
        let script = r#"trap "" XFSZ; ulimit -f 500; umask 027; LIMITED=1 exec "$0" the_umask"#;
        let tests = std::env::current_exe().unwrap();
        let output = Command::new("sh").args(["-c", script]).arg(tests).output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
    let ((_folder, path), (schema, rows)) = (place(), particles(40_000));
    for count in [4000, rows.len()] {
        assert_fails(write(&path, &schema, &rows[..count]), ErrorKind::Full, "t.db");
    }
    write(&path, &schema, &rows[..9]).unwrap();
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o440);
}

#[test]
fn edits_are_found() {
    let ((folder, path), (schema, mut rows)) = (place(), particles(50));
    let mut cells = write(&path, &schema, &rows).unwrap();
    let open = |edit: &str| TableFile::open(&edited(&path, edit));
    for edit in [
        "UPDATE records SET key = 1 WHERE key = 32",
        "UPDATE records SET id = 99 WHERE key = 32",
        "UPDATE records SET value = x'00' WHERE key = 32",
        "UPDATE records SET value = CAST(value AS TEXT)",
        "UPDATE records SET cell_key = x'0000' WHERE key = 32",
        "UPDATE records SET cell_head = x'0000' WHERE key = 32",
        "DELETE FROM records WHERE key = 32",
        "DROP TABLE records",
    ] {
        let mut file = open(edit).unwrap();
        assert_fails(file.get(&cell(&schema, &rows[16], 0).0), ErrorKind::Corrupt, "records");
        assert_fails(scan(&mut file, &span_of(0), true, 99), ErrorKind::Corrupt, "records");
    }
    for edit in [
        "DELETE FROM records WHERE id = 1",
        "DELETE FROM records WHERE id = 50",
        "DELETE FROM by_name",
        "UPDATE by_energy SET energy = 9 WHERE position = 3",
        "UPDATE by_name SET id = 1",
    ] {
        assert_fails(all(&mut open(edit).unwrap()), ErrorKind::Corrupt, "edited.db");
    }
    let mut misled = open("UPDATE millpond_seek SET position = position + 1").unwrap();
    assert_fails(misled.get(&cell(&schema, &rows[16], 0).0), ErrorKind::Corrupt, "millpond_seek");
    rows[7].1 = b"other".to_vec();
    let other = folder.path().join("other.db");
    write(&other, &schema, &rows).unwrap();
    let splice =
        format!("ATTACH '{}' AS other; REPLACE INTO records SELECT * FROM other.records", other.display());
    for (edit, words) in [
        ("INSERT INTO records (key, value) VALUES (1, x'')", "51 rows, and 50 were written"),
        ("DELETE FROM millpond_seek WHERE position = 17", "millpond_seek has"),
        (&splice, "other rows"),
    ] {
        assert_fails(open(edit).unwrap().check(), ErrorKind::Corrupt, words);
    }
    assert_fails(open("UPDATE millpond SET records = 3"), ErrorKind::Corrupt, "description");
    assert_fails(open("UPDATE millpond SET version = 2"), ErrorKind::Invalid, "upgrade Millpond");
    assert_fails(open("DROP TABLE millpond"), ErrorKind::Invalid, "not one that Millpond wrote");
    assert_holds(&edited(&path, "CREATE INDEX mine ON records (value); ANALYZE; VACUUM"), &mut cells);
}

#[test]
fn damage_gives_the_right_cells_or_an_error() {
    let ((folder, path), (schema, rows)) = (place(), particles(300));
    let mut cells = write(&path, &schema, &rows).unwrap();
    let (sound, expected) = (fs::read(&path).unwrap(), all(&mut cells).unwrap());
    let (path, len) = (folder.path().join("damaged.db"), sound.len());
    assert_fails(TableFile::open(&path), ErrorKind::NotFound, "damaged.db");
    assert_fails(TableFile::open(folder.path()), ErrorKind::Invalid, "not a regular file");
    for bytes in [&[][..], &[b'x'; 8192], &sound[..100], &sound[..len - 8192], &sound[..len - 1]] {
        fs::write(&path, bytes).unwrap();
        assert_fails(TableFile::open(&path), ErrorKind::Corrupt, "damaged.db");
    }
    let mut found = 0;
    // A page's own structure is at its start.
    for at in (0..len).filter(|at| at % 8192 < 14 || at % 499 == 0) {
        let mut bytes = sound.clone();
        bytes[at] ^= 1 << (at / 8192 % 8);
        fs::remove_file(&path).and_then(|()| fs::write(&path, bytes)).unwrap();
        let read = TableFile::open(&path).and_then(|mut file| {
            for (key, value) in cells.iter().skip(at % 97).step_by(97) {
                assert!(file.get(key).ok().is_none_or(|own| own.as_ref() == Some(value)), "byte {at}");
            }
            all(&mut file)
        });
        found += usize::from(read.is_err());
        match read {
            Ok(cells) => assert!(cells == expected, "byte {at}"),
            Err(error) => assert_eq!(error.kind(), ErrorKind::Corrupt, "byte {at}: {error}"),
        }
    }
    assert!(found > 200, "{found}");
}

#[test]
#[ignore = "measures"]
fn speed() {
    const ROWS: i64 = 4_000_000;
    let scattered = |n: i64| Key::from(n * 2_654_435_761 % ROWS);
    for schema in [schema("int", &[]), schema("int", &[("energy", "float", false)])] {
        let ((_folder, path), mut since) = (place(), Instant::now());
        let mut report = |what: &str, count: i64| {
            let seconds = std::mem::replace(&mut since, Instant::now()).elapsed().as_secs_f64();
            println!("{} indexes: {what} {:.0} a second", schema.indexes.len(), count as f64 / seconds);
        };
        let mut writer = TableWriter::create(&path, &schema).unwrap();
        for n in 0..ROWS {
            let row = (n.into(), vec![1; 16], vec![Some(scattered(n))]);
            let (key, record) = cell(&schema, &row, 1);
            writer.push(&key, &record.encode()).unwrap();
        }
        writer.finish().unwrap();
        report("written", ROWS);
        let (mut file, mut count) = (TableFile::open(&path).unwrap(), 0);
        file.scan(&span_of(0), false, &mut |_, _| {
            count += 1;
            true
        })
        .unwrap();
        report("scanned", count);
        assert!(
            (0..50_000).all(|n| file.get(&encode(&[0, 0], &schema.key, &scattered(n))).unwrap().is_some())
        );
        report("got", 50_000);
        file.check().unwrap();
        println!("{} bytes a record", path.metadata().unwrap().len() / ROWS as u64);
    }
}
