"""Tables' calls, with one embedded server and from the directory."""

import array
import bisect
import random
import sqlite3
from contextlib import closing

import numpy as np
import pytest

import millpond
from mishaps import KIB, MIB

ENGINES = ["redb", "sqlite"]
INF = float("inf")
LONG = np.finfo(np.longdouble)

ASCENDING = {
    "int64": (int, [-(2**63), -257, -1, 0, 1, 255, 256, 2**63 - 1]),
    "int32": (np.int32, [-(2**31), -1, 0, 1, 2**31 - 1]),
    "uint32": ("uint32", [0, 1, 2**31, 2**32 - 1]),
    "uint64": (np.dtype(">u8"), [0, 1, 2**63 - 1, 2**63, 2**64 - 1]),
    "float64": (float, [-INF, -1e308, -1.5, -5e-324, 0.0, 5e-324, 1.0, 1 + 2**-52, INF]),
    "float32": ("f4", [-INF, -2.5, -(2.0**-149), 0.0, 0.5, 2.0**127, INF]),
    "float128": (
        np.longdouble,
        [-INF, LONG.min, -1 - LONG.eps, -1, 0, LONG.smallest_subnormal, LONG.tiny, 1, 1 + LONG.eps, LONG.max],
    ),
    "str": (str, ["", "\0", "\0\0", "A", "a", "a\0", "a\0b", "ab", "z" * 4096, "é", "\uffff", "🦆"]),
    "bytes": (bytes, [b"", b"\0", b"\0\0", b"\0\xff", b"\1", b"\xff", b"\xff\0", b"\xff" * 4096]),
    ("int64",): ((int,), [(-1,), (0,), (7,)]),
    ("str", "int32", "float64"): (
        (str, np.int32, float),
        [("", 5, 0.0), ("a", -1, 9.0), ("a", 0, -INF), ("a", 0, 2.0), ("a\0", -9, 0.0), ("b", -9, 0.0)],
    ),
}


def keys_of(scan):
    return [row[-2] for row in scan]


@pytest.mark.parametrize("engine", ENGINES)
def test_every_key_type_is_ordered_as_its_values(out, engine):
    def check(store):
        for number, (name, (_, keys)) in enumerate(ASCENDING.items()):
            t, records = store.table(f"t{number}"), [(key, b"%d" % n) for n, key in enumerate(keys)]
            assert t.key_type == t.index("same").key_type == name
            assert list(t.scan()) == records == list(t.scan(reverse=True))[::-1]
            assert list(t.index("same").scan()) == [(key, key, value) for key, value in records]
            assert [t.next(key) for key in keys] == [*records[1:], None]
            assert [t.prev(key) for key in keys] == [None, *records[:-1]]

    with millpond.open(out) as store:
        for number, (kind, keys) in enumerate(ASCENDING.values()):
            t = store.table(f"t{number}", key=kind, indexes={"same": kind}, engine=engine)
            for n, key in random.Random(number).sample(list(enumerate(keys)), len(keys)):
                t.put(key, b"%d" % n, index={"same": key})
        check(store)
    with millpond.open(out, mode="r") as store:
        assert store.tables() == sorted(f"t{number}" for number in range(len(ASCENDING)))
        check(store)


@pytest.mark.parametrize("engine", ENGINES)
def test_random_calls_agree_with_a_dict(store, engine):
    t = store.table("t", key=int, indexes={"i": int}, engine=engine, splits=[50, 100], range_size="1K")
    rng, values, tags = random.Random(1), {}, {}
    for _ in range(1500):
        key, other, value = rng.randrange(200), rng.randrange(200), rng.randbytes(rng.randrange(100))
        ordered = sorted(values.items())
        below, up_to = (find(sorted(values), key) for find in (bisect.bisect_left, bisect.bisect_right))
        match rng.randrange(8):
            case 0 | 1:
                t.put(key, value, index={"i": other})
                values[key], tags[key] = value, other
            case 2:
                t.put(key, value, expect=values.get(key))
                values[key], _ = value, tags.pop(key, None)
            case 3:
                t.delete(key)
                values.pop(key, None), tags.pop(key, None)
            case 4:
                assert t.get_many([key, other]) == [t.get(key), values.get(other)]
                assert t.get(key) == values.get(key)
                assert [t.first(), t.last()] == (ordered[:1] + ordered[-1:] or [None, None])
            case 5:
                around = [None, *ordered, None]
                assert [t.prev(key), t.floor(key), t.next(key)] == [
                    around[n] for n in (below, up_to, up_to + 1)
                ]
            case 6:
                step, limit = rng.choice([1, -1]), rng.choice([None, 0, 3])
                inside = [record for record in ordered if key <= record[0] < other]
                assert list(t.scan(key, other, step < 0, limit)) == inside[::step][:limit]
            case 7:
                inside = sorted((tag, own, values[own]) for own, tag in tags.items() if key <= tag < other)
                assert list(t.index("i").scan(key, other)) == inside
    assert sum(part.count for part in t.stats()) == len(values) > 0


@pytest.mark.parametrize("engine", ENGINES)
def test_values_from_empty_to_64_mib_in_a_table_larger_than_its_memory(out, engine):
    large = np.arange(8 * MIB, dtype=np.uint64).tobytes()
    values = [large[:size] for size in (0, 1, 16 * KIB + 1, MIB + 1, 64 * MIB)]
    rows = np.random.default_rng(0).integers(0, 2**63, (20_000, KIB // 8))
    keys = np.random.default_rng(1).permutation(len(rows)) + len(values)

    def check(t):
        assert [t.get(key) == value for key, value in enumerate(values)] == [True] * len(values)
        assert b"".join(t.get_many(keys)) == rows.tobytes()
        assert keys_of(t.scan(3, reverse=True)) == list(range(keys.max(), 2, -1))

    with millpond.open(out, table_memory="4M", spill="1G") as store:
        t = store.table("t", key=int, engine=engine)
        t.put_many(keys, rows)
        for key, value in enumerate(values):
            t.put(key, value)
        with pytest.raises(millpond.Invalid, match=r"limit is 64\.0 MiB"):
            t.put_many([0, 1], [b"new", large + b"!"])
        check(t)
    check(millpond.open(out, mode="r").table("t"))


def test_expect(store):
    t = store.table("t", key=str, indexes={"i": int})
    t.put("k", b"", index={"i": 1}, expect=None)
    for key, wrong in [("k", None), ("k", b"other"), ("absent", b"")]:
        with pytest.raises(millpond.Conflict, match=key):
            t.put(key, b"new", index={"i": 2}, expect=wrong)
    assert list(t.index("i").scan()) == [(1, "k", b"")]
    t.put("k", b"new", expect=bytearray())
    assert (list(t.scan()), list(t.index("i").scan())) == ([("k", b"new")], [])


def test_keys_and_values_of_numpy_and_other_types(store):
    t, pairs = store.table("t", key=float), store.table("pairs", key=np.dtype("i4, S3"))
    grid = np.arange(12, dtype=np.int16).reshape(3, 4)
    for value in (grid, grid.T, grid[:0], grid[1, 1], memoryview(b"abcd")[::2], array.array("d", [1.5])):
        t.put(np.float32(2), value)
        assert t.get(2) == t.get(np.int8(2)) == t.get(np.array(2.0)) == value.tobytes()
    t.put(-0.0, b"zero")
    assert t.get(0.0) == b"zero"
    pairs.put((np.uint8(1), bytearray(b"a")), b"v")
    assert pairs.get([1, b"a"]) == pairs.get(np.array([(1, b"a")], "i8, S1")[0]) == b"v"
    assert keys_of(pairs.scan((1,), (2,))) == [(1, b"a")] and keys_of(pairs.scan(stop=(1,))) == []


def test_bulk_calls_take_arrays(store):
    rng, count = np.random.default_rng(2), 3000
    atoms = np.zeros(count, [("id", ">u4"), ("energy", "f4"), ("x", "f8", 3)])
    atoms["id"], atoms["energy"], atoms["x"] = (
        rng.permutation(count),
        rng.random(count),
        rng.random((count, 3)),
    )
    cells, names = (atoms["x"] * 10 - 5).astype(np.int8), atoms["id"].astype(str)
    t = store.table("t", key=int, indexes={"energy": np.float32, "name": millpond.Unique(str)})
    t.put_many(atoms["id"], atoms, index={"energy": atoms["energy"], "name": names})
    t.add_index("cell", (int, int, int)).add_many(atoms["id"], cells)

    assert b"".join(t.get_many(atoms["id"][::-3])) == atoms[::-3].tobytes()
    assert keys_of(t.index("energy").scan()) == np.sort(atoms, order=["energy", "id"])["id"].tolist()
    assert keys_of(t.index("name").scan()) == sorted(range(count), key=str)
    inside = ((cells >= (-2, 0, -4)) & (cells < (1, 3, -1))).all(axis=1)
    expected = sorted(zip(map(tuple, cells[inside].tolist()), atoms["id"][inside].tolist(), strict=True))
    assert [row[:2] for row in t.index("cell").box((-2, 0, -4), np.array([1, 3, -1]))] == expected != []

    t.delete_many(np.arange(1, count + 5))
    assert t.get_many(range(2)) == [atoms[atoms["id"] == 0].tobytes(), None]
    assert [keys_of(index.scan()) for index in t.indexes.values()] == [[0]] * 3

    pairs = store.table("pairs", key=(int, float))
    pairs.put_many(atoms[["id", "energy"]], atoms["x"][:, ::-1])
    assert pairs.get(atoms[["id", "energy"]][5]) == atoms["x"][5, ::-1].tobytes()
    t.put_many([], [])
    t.put_many(np.array([1, 2, 1]), [b"a", np.uint8(98), bytearray(b"c")])
    t.put_many(iter([3, 4]), np.empty((2, 0)))
    assert list(t.scan(1)) == [(1, b"c"), (2, b"b"), (3, b""), (4, b"")]


def test_indexes_are_added_later_and_unique_ones_refuse_a_second_record(store):
    t = store.table("t", key=int, indexes={"plain": int})
    t.put_many([1, 2], [b"one", b"two"], index={"plain": [5, 5]})
    serial = t.add_index("serial", str, unique=True)
    assert [(name, own.unique) for name, own in t.indexes.items()] == [("plain", False), ("serial", True)]
    serial.add(1, "a")
    for call in (lambda: serial.add(2, "a"), lambda: t.put(3, b"", index={"serial": "a"})):
        with pytest.raises(millpond.Conflict, match="unique"):
            call()
    with pytest.raises(millpond.NotFound, match="9"):
        serial.add(9, "z")
    serial.add(1, "b")
    serial.add(2, "a")
    assert list(serial.scan()) == [("a", 2, b"two"), ("b", 1, b"one")]
    assert keys_of(t.index("plain").scan(5, 6)) == keys_of(t.scan()) == [1, 2]


def test_bad_arguments_are_named_and_change_nothing(store):
    t = store.table("t", key=int, indexes={"f": float, "s": str, "xy": (int, int)})
    t.put(1, b"v", index={"f": 1.0})
    two, values = np.array([1, 2]), [b"a", b"b"]
    calls = {
        "True": lambda: t.put(True, b""),
        "False": lambda: t.put(1, b"", index={"xy": (1, np.False_)}),
        "not bool": lambda: t.put_many(two > 1, values),
        "None": lambda: t.delete(None),
        "1.0 is not of type int64": lambda: t.delete(1.0),
        '"2" is not of type int64': lambda: t.delete_many([1, "2"]),
        "does not fit int64": lambda: t.put_many(np.array([1, 2**63], np.uint64), values),
        "20001 bits": lambda: t.get(2**20000),
        "NaN": lambda: t.put_many(two, values, index={"f": np.array([0, np.nan])}),
        "limit of a key is 4096": lambda: t.put(1, b"", index={"s": "é" * 2049}),
        "UTF-8": lambda: t.put(1, b"", index={"s": "\ud800"}),
        r"not of type \(int64, int64\)": lambda: t.put_many(two, values, index={"xy": np.ones((2, 3), int)}),
        r"not \(1,\)": lambda: t.index("xy").add(1, ((1,), 2)),
        "encode text": lambda: t.put_many(two, [b"a", "b"]),
        "not 7": lambda: t.put(1, 7),
        "a value must be": lambda: t.put(1, np.array([None])),
        "2 keys with 1 values": lambda: t.put_many(two, np.zeros((1, 2))),
        "2 keys with 1 keys": lambda: t.put_many(two, values, index={"f": [1.0]}),
        "2 records 1 keys": lambda: t.index("f").add_many(two, [2.0]),
        "values must be a list": lambda: t.put_many(two, b"ab"),
        "keys must be a list": lambda: t.get_many(np.int64(1)),
        "shape": lambda: t.delete_many(np.ones((1, 1, 1), int)),
        "mask": lambda: t.delete_many(np.ma.array(two, mask=[True, False])),
        "must be a dict": lambda: t.put(1, b"", index=["f"]),
        "limit must be": lambda: t.scan(limit=-1),
        '"a" is not of type': lambda: t.scan("a"),
        "has keys of type int64, not str": lambda: store.table("t", key=str, indexes={"new": int}),
        "has keys of type float64": lambda: t.add_index("f", int),
        "is not unique": lambda: store.table("t", indexes={"f": millpond.Unique(float)}),
        '"bool" is no key type': lambda: store.table("u", key=bool),
        "dict'> is no key type": lambda: store.table("u", key=(int, dict)),
        "must ascend": lambda: store.table("u", key=int, splits=[2, 1]),
        "range_size": lambda: store.table("u", key=int, range_size="5%"),
        "servers must be": lambda: store.table("u", key=int, servers=0),
        "no engine": lambda: store.table("u", key=int, engine="other"),
        "holds a": lambda: store.table("a/b", key=int),
    }
    for words, call in calls.items():
        with pytest.raises(millpond.Invalid, match=words):
            call()
    for call in (lambda: store.table("u"), lambda: t.index("g"), lambda: t.put(1, b"", index={"g": 1})):
        with pytest.raises(millpond.NotFound):
            call()
    assert (store.tables(), list(t.scan())) == (["t"], [(1, b"v")])
    assert {name: list(own.scan()) for name, own in t.indexes.items()} == {
        "f": [(1.0, 1, b"v")],
        "s": [],
        "xy": [],
    }


def test_sqlite3_opens_the_drained_file(store, out):
    t = store.table("atoms", key=int, indexes={"energy": float, "cell": (int, int)})
    ids = np.arange(100)
    t.put_many(ids, ids.astype("u1"), index={"energy": ids / -2, "cell": np.c_[ids // 10, ids % 10]})
    t.delete(99)
    store.drain()
    with closing(sqlite3.connect(out / "atoms.db")) as db:
        assert db.execute("SELECT key, value FROM records ORDER BY key").fetchall() == list(t.scan())
        cold = (
            "SELECT energy, key, value FROM by_energy JOIN records USING (id) WHERE energy < -48 ORDER BY 1"
        )
        assert db.execute(cold).fetchall() == [(-49.0, 98, b"b"), (-48.5, 97, b"a")]
        cell = "SELECT key FROM by_cell JOIN records USING (id) WHERE cell_0 = 4 AND cell_1 = 2"
        assert db.execute(cell).fetchall() == [(42,)]
    store.close()
    reader = millpond.open(out, mode="r").table("atoms")
    assert reader.stats() == [millpond.Range(None, None, 99, 0, 98)]
    with pytest.raises(millpond.Denied, match="read-only"):
        reader.put(1, b"")


def test_a_removed_table_leaves_the_directory_and_frees_its_name(store, out):
    old = store.table("t", key=int, indexes={"i": int})
    old.put(1, b"old", index={"i": 2})
    store.table("other", key=int).put(1, b"kept")
    store.drain()
    assert (out / "t.db").exists()
    store.remove_table("t")
    assert store.tables() == ["other"] and not (out / "t.db").exists()
    for call in (lambda: old.get(1), lambda: store.remove_table("t")):
        with pytest.raises(millpond.NotFound):
            call()
    with pytest.raises(millpond.Invalid):
        store.remove_table(1)
    assert store.table("t", key=str).first() is None
    assert store.table("other").get(1) == b"kept"
