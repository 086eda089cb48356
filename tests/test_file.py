"""Files in the store, through Python."""

import io
import os
import pickle
import random
import sys
import tarfile
import time
import zipfile
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import millpond
from deals import group
from mishaps import KIB, MIB, UNPRIVILEGED, commit, snapshot, together, whole_steps
from samples import noise, read_file, write_file
from support import cli, wait_for

pytest_plugins = ["clusters", "puppets"]


def assert_everywhere(store, name, expected):
    """In the buffer, and then in the directory."""
    assert read_file(store, name) == expected
    store.drain()
    assert (store.path / name).read_bytes() == read_file(store, name) == expected


def test_a_file_is_in_the_buffer_at_its_close_and_in_the_directory_after_the_drain(store, out):
    before, umask = time.time(), os.umask(0o027)
    try:
        f = store.file("restart", "w", drain="lazy", permissions=0o764)
    finally:
        os.umask(umask)
    assert f.pwrite(b"world", 6) == f.write(b"hello") == 5
    assert f.info().size == 11 and f.info().writing
    f.close()
    info = store.file_info("restart")
    assert (info.size, info.permissions, info.buffered, info.writing) == (11, 0o740, True, False)
    assert before - 1 < info.modified < time.time() + 1
    assert not (out / "restart").exists()
    assert_everywhere(store, "restart", b"hello\0world")
    stat = (out / "restart").stat()
    assert (stat.st_mode & 0o777, stat.st_mtime_ns) == (0o740, info.modified_ns)
    assert store.file_info("restart") == info._replace(buffered=False)


def test_ranks_write_a_file_each_and_one_together(ranks, out):
    piece, pieces = 16 * KIB + 1, 120
    shared = noise(piece * pieces)

    def work(member):
        with member.open("out") as store:
            write_file(store, f"rank.{member.rank}", noise(MIB + member.rank, member.rank))
            if member.rank == 0:
                f = store.file("shared", "w")
            member.comm.Barrier()
            with f if member.rank == 0 else store.file("shared", "r+") as f:
                for start in range(member.rank * piece, len(shared), member.size * piece):
                    f.pwrite(shared[start : start + piece], start)
                member.comm.Barrier()
            member.comm.Barrier()
            other = (member.rank + 1) % member.size
            assert read_file(store, f"rank.{other}") == noise(MIB + other, other)
            assert read_file(store, "shared") == shared

    ranks(3, work, mpi=True)
    assert (out / "shared").read_bytes() == shared
    assert all((out / f"rank.{rank}").read_bytes() == noise(MIB + rank, rank) for rank in range(3))


@pytest.mark.parametrize(("seed", "transport"), [(0, "auto"), (1, "auto"), (2, "auto"), (3, "tcp")])
def test_writes_holes_and_truncations_agree_with_a_bytearray(out, seed, transport):
    chance = random.Random(seed)
    model = bytearray(noise(seed * 700_001))
    with millpond.open(out, transport=transport) as store:
        (out / "f").write_bytes(model)
        f = store.file("f", "r+", drain="lazy")
        for turn in range(300):
            offset = chance.randrange(len(model) + chance.choice([1, 100, MIB]))
            size = chance.randrange(chance.choice([2, 300, 20 * KIB, 600 * KIB]))
            match chance.choices(
                ["write", "read", "truncate", "sync", "reopen", "drain"], [12, 6, 2, 1, 1, 0.5]
            ):
                case ["write"] if size:
                    model += bytes(max(0, offset - len(model)))
                    model[offset : offset + size] = data = noise(size, turn)
                    f.pwrite(data, offset)
                case ["read"]:
                    assert f.pread(size, offset) == model[offset : offset + size], turn
                case ["truncate"]:
                    model = model[:offset].ljust(offset, b"\0")
                    f.truncate(offset)
                case ["sync"]:
                    f.sync()
                    assert store.file_info("f").size == len(model), turn
                case ["reopen" | "drain" as what]:
                    f.close()
                    if what == "drain":
                        assert_everywhere(store, "f", model)
                    f = store.file("f", "r+", drain="lazy")
        f.close()
        assert_everywhere(store, "f", model)


def test_a_hole_of_a_terabyte_takes_no_room(store, out):
    with store.file("sparse", "w+") as f:
        f.pwrite(b"end", 1 << 40)
        assert f.pread(1 << 60, (1 << 40) - 2) == b"\0\0end"
    store.drain()
    stat = (out / "sparse").stat()
    assert stat.st_size == (1 << 40) + 3 and stat.st_blocks * 512 < 64 * MIB


def test_appends_of_several_processes_arrive_whole_and_in_each_ones_order(ranks, out):
    def line(rank, number):
        return f"{rank} {number} {'x' * (number * 37 % 900)}\n".encode()

    def work(member):
        with member.open("out") as store, store.file("log", "a") as f:
            member.comm.Barrier()
            for number in range(300):
                f.write(line(member.rank, number))
                if number % 50 == 0:
                    f.sync()

    ranks(3, work, mpi=True)
    lines = (out / "log").read_bytes().splitlines(keepends=True)
    assert sorted(lines, key=lambda line: line[0]) == [line(r, n) for r in range(3) for n in range(300)]


def test_any_node_reads_what_the_others_wrote(cluster, out):
    writers = cluster.start(3).writers([0, 1])
    together(writers, "from samples import noise; data = noise(6 * MIB)")
    writers[0]("f = store.file('f', 'w', drain='lazy', whole=True)")
    writers[1]("f = store.file('f', 'r+', drain='lazy')")
    together(
        writers, "for at in range(store.rank * 10**5, 6 * MIB, 2 * 10**5): f.pwrite(data[at:][:10**5], at)"
    )
    together(writers, "f.close()")
    for settings in ({"node": "n2"}, {"transport": "tcp"}, {"node": "elsewhere"}):
        with millpond.open(out, mode="r", **settings) as store:
            assert store.file_info("f").buffered and read_file(store, "f") == noise(6 * MIB)
    writers[0]("store.drain()")
    assert (out / "f").read_bytes() == noise(6 * MIB)


def test_a_sync_shows_an_open_file_to_another_process(store, puppet):
    writer = puppet().open()
    writer("f = store.file('f', 'w'); f.write(b'one'); f.sync()")
    with store.file("f") as f:
        assert f.read() == b"one" and f.info().writing
        writer("f.write(b'two'); f.pwrite(b'O', 0); f.sync()")
        f.sync()
        assert (f.read(), f.pread(3, 0)) == (b"two", b"One")


def attempt(call, *args):
    try:
        return call(*args)
    except OSError as error:
        return [
            isinstance(error, kind) for kind in (FileNotFoundError, FileExistsError, io.UnsupportedOperation)
        ]


@pytest.mark.parametrize("earlier", [None, "buffered", "drained"])
def test_every_mode_does_what_it_does_for_the_built_in_open(store, out, earlier):
    calls = [("tell",), ("read", 2), ("write", b"new\n"), ("tell",), ("seek", 1), ("readline",)]
    calls += [("seek", -2, 2), ("write", b"!"), ("seek", -3, 1), ("read",), ("truncate", 9), ("seek", 0)]
    calls += [("readlines",), ("readable",), ("writable",), ("seekable",), ("isatty",), ("flush",)]

    def use(opener, name, mode):
        with opener(name, mode) as f:
            return [attempt(getattr(f, call), *args) for call, *args in calls]

    modes = ["rb", "wb", "ab", "xb", "r+b", "wb+", "a+b", "x+b"]
    for mode in modes if earlier else []:
        Path(mode).write_bytes(b"earlier\ntext")
        if earlier == "buffered":
            write_file(store, mode, b"earlier\ntext", drain="lazy")
        else:
            (out / mode).write_bytes(b"earlier\ntext")
    for mode in modes:
        assert attempt(use, store.file, mode, mode) == attempt(use, io.FileIO, mode, mode), mode
    store.drain()
    assert [attempt((out / mode).read_bytes) for mode in modes] == [
        attempt(Path(m).read_bytes) for m in modes
    ]


def test_libraries_that_take_a_file_object_work(store, out):
    field = np.random.default_rng(0).random((300, 500))
    with store.file("field.npy", "w") as f:
        np.save(f, field)
    with store.file("state.pickle", "w") as f:
        pickle.dump({"field": field}, f, protocol=5)
    for member in ("a", "b"):
        with store.file("all.zip", "r+" if member == "b" else "w+") as f, zipfile.ZipFile(f, "a") as archive:
            archive.writestr(member, member * 1000)
    with store.file("all.tar", "w") as f, tarfile.open(fileobj=f, mode="w:gz") as archive:
        archive.add(__file__, "source")
    with io.TextIOWrapper(store.file("notes", "w"), "utf-8") as text:
        print("température", "é" * 1000, sep="\n", file=text)

    assert np.array_equal(np.load(store.file("field.npy")), field)
    assert np.array_equal(pickle.load(store.file("state.pickle"))["field"], field)
    assert zipfile.ZipFile(store.file("all.zip")).read("b") == b"b" * 1000
    with tarfile.open(fileobj=store.file("all.tar")) as archive:
        assert archive.extractfile("source").read() == Path(__file__).read_bytes()
    assert list(io.TextIOWrapper(io.BufferedReader(store.file("notes")), "utf-8")) == [
        "température\n",
        "é" * 1000 + "\n",
    ]
    assert [len(line) for line in store.file("notes")] == [13, 2001]
    store.drain()
    assert np.array_equal(np.load(out / "field.npy"), field)
    assert zipfile.ZipFile(out / "all.zip").namelist() == ["a", "b"]


def test_any_buffer_is_written_and_read_into(store):
    grid = np.arange(12.0).reshape(3, 4)
    buffers = [b"", bytearray(b"ab"), memoryview(b"abcdef")[::2], array("i", [1, 2]), grid.T, np.int16(7)]
    with store.file("f", "w+") as f:
        assert [f.write(each) for each in buffers] == [0, 2, 3, 8, 96, 2]
        assert f.pread(200, 0) == b"".join(memoryview(each).tobytes() for each in buffers)
        back = np.zeros((4, 3))
        assert f.preadinto(back, 13) == 96 and np.array_equal(back, grid.T)
        assert (f.seek(-2, os.SEEK_END), f.readinto(bytearray(5)), f.readinto(bytearray())) == (109, 2, 0)


def test_threads_share_a_file(store):
    pieces = [bytes([number]) * 50_000 for number in range(64)]
    with store.file("f", "w") as f, ThreadPoolExecutor(4) as pool:
        list(pool.map(f.write, pieces))
    with store.file("f") as f, ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(f.read, [50_000] * 64)) == pieces


def test_an_exception_abandons_the_file(store):
    write_file(store, "old", b"earlier")
    for name in ("old", "new"):
        with pytest.raises(ZeroDivisionError), store.file(name, "w") as f:
            f.write(b"half")
            f.sync()
            raise ZeroDivisionError
        assert f.closed
    assert store.file_info("new") is None
    assert_everywhere(store, "old", b"earlier")
    assert not (store.path / "new").exists()


@pytest.mark.parametrize(
    ("last_line", "status", "left"),
    [
        ("del f", 0, b"data"),
        ("text = io.TextIOWrapper(io.BufferedWriter(f)); text.write(' kept back')", 0, b"data kept back"),
        ("1 / 0", 1, b"earlier"),
    ],
)
def test_a_file_that_the_program_never_closes(python, out, last_line, status, left):
    with millpond.open(out) as store:
        write_file(store, "f", b"earlier")
    code = f"import io, millpond; f = millpond.open('out').file('f', 'w'); f.write(b'data'); {last_line}"
    python(code).finish(status)
    assert (out / "f").read_bytes() == left


def test_listing_renaming_and_removing(store, out):
    (out / "sub/deeper").mkdir(parents=True)
    odd = os.fsdecode(b"$(x); \xff\n*")
    for name in ("plain", "gone", "moved"):
        (out / "sub" / name).write_text(name)
    write_file(store, "sub/tmp", b"new contents", drain="lazy")
    write_file(store, out / "sub" / odd, b"", drain="lazy")
    store.rename_file("sub/tmp", Path("sub/plain"))
    store.rename_file(b"sub/moved", "top")
    store.remove_file("sub/gone")
    assert {name: info.size for name, info in store.files("sub").items()} == {odd: 0, "plain": 12}
    assert "top" in store.files() and store.file_info("sub/gone") is store.file_info("sub") is None
    store.drain()
    assert sorted(os.listdir(out / "sub")) == [odd, "deeper", "plain"]
    assert ((out / "sub/plain").read_text(), (out / "top").read_text()) == ("new contents", "moved")


BEGIN = """
tx = store.transaction('all')
tx.file('f').pwrite(b'%d' % store.rank * 4, 4 * store.rank)
share(tx.write(s, 1), store)
tx.table(t).put(store.rank, b'new')
"""


@pytest.mark.parametrize("end", ["commit", "abort", "death"])
def test_a_file_a_step_and_records_take_effect_together(store, puppet, out, end):
    write_file(store, "f", b"an earlier and longer version")
    table, members = store.table("t", int), group(puppet, 3)
    together(members, f"t = store.table('t')\n{BEGIN}")
    last = members.pop()
    together(members, "tx.commit()")
    assert read_file(store, "f") == b"an earlier and longer version"
    if end == "commit":
        last("tx.commit()")
        together(members, "tx.wait('drained')")
        assert (out / "f").read_bytes() == b"000011112222"
    else:
        last("tx.abort('no')") if end == "abort" else last.kill()
        with pytest.raises(millpond.Aborted):
            members[0]("tx.wait()")
    expected = (b"000011112222", [1], 3) if end == "commit" else (b"an earlier and longer version", [], 0)
    assert (read_file(store, "f"), whole_steps(), len(list(table.scan()))) == expected
    assert_everywhere(store, "f", expected[0])


def test_a_transactions_file_is_a_file_object_until_the_commit(store):
    with store.transaction() as tx:
        with tx.file("field.npy") as f:
            np.save(f, np.arange(5))
        late = tx.file("empty")
        assert store.file_info("field.npy") is None
    tx.wait()
    assert np.load(store.file("field.npy")).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(millpond.Invalid):
        late.write(b"late")
    assert_everywhere(store, "empty", b"")


def test_an_exception_round_a_transactions_file_never_commits_half_of_it(store):
    tx = store.transaction()
    with pytest.raises(ZeroDivisionError), tx.file("f") as f:
        f.write(b"half")
        raise ZeroDivisionError
    with pytest.raises(millpond.Error):
        tx.commit()
        tx.wait()
    assert store.file_info("f") is None


def test_a_read_only_store_reads_with_and_without_servers_and_changes_nothing(out, memory_dir):
    def check(reader, live):
        assert reader.live == reader.file_info("f").buffered == live
        assert read_file(reader, "f") == b"data" and "f" in reader.files()
        changes = [(reader.file, "f", mode) for mode in ("w", "a", "r+")]
        for call, *args in [*changes, (reader.rename_file, "f", "g"), (reader.remove_file, "f")]:
            with pytest.raises(millpond.Error, match="read"):
                call(*args)

    with millpond.open(out) as store:
        write_file(store, "f", b"data", drain="lazy")
        reader = millpond.open(out, mode="r")
        check(reader, live=True)
        held = reader.file("f")
    before = snapshot(out)
    assert held.read() == b"data"
    check(millpond.open(out, mode="r"), live=False)
    assert snapshot(out) == before and list(memory_dir.iterdir()) == []


def test_bad_names_are_refused_and_change_nothing(store, out):
    commit(store.stream("s"), 0, until="drained")
    write_file(store, "f", b"data")
    (out / "folder").mkdir()
    invalid = [
        "",
        ".",
        "..",
        "../x",
        "folder/../../x",
        out.parent / "x",
        "a\0b",
        "x" * 256,
        "\ud800",
        None,
        7,
    ]
    invalid += [".millpond/format", "./.millpond/new", "folder/../.millpond/new"]
    refusals = [*((name, millpond.Invalid) for name in invalid), ("absent/x", FileNotFoundError)]
    refusals += [(name, millpond.Error) for name in ("folder", "f/x", "s")]
    for name, kind in refusals:
        for call, *args in [
            (store.file, name, "w"),
            (store.rename_file, "f", name),
            (store.remove_file, name),
        ]:
            with pytest.raises(kind) as refused:
                call(*args)
            assert isinstance(refused.value, millpond.Error)
    for call, *args in [(store.file, "x"), (store.rename_file, "x", "f"), (store.files, "x")]:
        with pytest.raises(millpond.NotFound, match="x"):
            call(*args)
    assert_everywhere(store, "f", b"data")
    assert sorted(os.listdir(out)) == [".millpond", "f", "folder", "s", "zarr.json"]
    assert os.listdir() == ["out"]


@pytest.mark.parametrize("name", ["zarr.json", "s/zarr.json", "s/0/x/c.0", "s/0/new", "t.db"])
def test_the_files_of_streams_and_tables_can_only_be_read(store, out, name):
    with store.stream("s").write(0) as w:
        w.put("x", [1, 2, 3])
    store.table("t", key=str).put("key", b"value")
    with store.file("f", "w") as file:
        file.write(b"data")
    store.drain()
    calls = [(store.file, name, "w"), (store.rename_file, "f", name)]
    if Path(out, name).exists():
        calls += [(store.file, name, "r+"), (store.remove_file, name), (store.rename_file, name, "g")]
        with store.file(name) as file:
            assert file.read() == Path(out, name).read_bytes()
    for call, *args in calls:
        with pytest.raises(millpond.Exists, match=name):
            call(*args)
    with store.transaction() as tx:
        tx.file(name).write(b"data")
    with pytest.raises(millpond.Aborted, match=name):
        tx.wait()
    store.file("s/notes", "w").close()
    store.drain()
    cli("verify", out)


def test_bad_arguments_are_refused_and_leave_the_file_usable(store):
    for options in [
        *({"mode": mode} for mode in ("", "rw", "wt", "q", "w++", "+", None)),
        {"mode": "w", "drain": "never"},
        {"mode": "w", "permissions": 0o10000},
    ]:
        with pytest.raises(millpond.Invalid):
            store.file("f", **options)
    assert store.file_info("f") is None
    with store.file("f", "w+") as f:
        for call, *args in [
            (f.write, "text"),
            (f.write, np.array([None])),
            (f.pwrite, b"x", -1),
            (f.pwrite, b"x", 1.0),
            (f.pwrite, b"xy", sys.maxsize),
            (f.pread, -1, 0),
            (f.readinto, b"fixed"),
            (f.readinto, np.zeros(4)[::2]),
            (f.readinto, np.array([None])),
            (f.seek, -1),
            (f.seek, 0, 3),
            (f.truncate, -1),
        ]:
            with pytest.raises(millpond.Invalid):
                call(*args)
        f.write(b"data")
    f.close()
    with pytest.raises(ValueError, match="closed"):
        f.write(b"more")
    assert_everywhere(store, "f", b"data")


def test_a_file_that_may_not_be_written_is_refused(puppet):
    user = puppet(*UNPRIVILEGED).open()
    user("with store.file('f', 'w', permissions=0o444) as f: f.write(b'data')\nstore.drain()")
    with pytest.raises(PermissionError):
        user("store.file('f', 'w').close()")
    assert user("store.file('f').read()") == b"data"


def test_an_appended_file_grows_in_the_directory_while_it_is_open(store, out):
    (out / "log").write_bytes(b"0")
    with store.file("log", "a") as f:
        for grown in (b"01", b"012"):
            f.write(grown[-1:])
            wait_for(lambda grown=grown: (out / "log").read_bytes() == grown, "it to grow")
