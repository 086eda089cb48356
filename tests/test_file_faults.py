"""What files keep when their writers or servers die, or room runs out."""

import os
import random
import signal
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import millpond
from mishaps import KIB, MIB, OWN_MOUNTS, content, status, together
from support import cli, wait_for

pytest_plugins = ["puppets", "clusters"]

SIZE = 24 * MIB
# Each rank writes every other piece of 16 KiB.
INTERLEAVE = """
    pieces = content({number}, {size}).reshape(-1, 2 * KIB)
    f = store.file({name!r}, "r+", drain="lazy")
    for at in range(store.rank, len(pieces), store.size):
        f.pwrite(pieces[at], at * 16 * KIB)
"""


def read(name):
    with millpond.open("out", mode="r") as store, store.file(name) as f:
        return f.read()


def fragments():
    return [path.read_bytes() for path in sorted(Path("out/.millpond/partial").glob("*"))]


def write_shared(ranks, name, number, size=SIZE):
    """Leaves it open."""
    ranks[0](f"first = store.file({name!r}, 'w', drain='lazy')")
    together(ranks, INTERLEAVE.format(name=name, number=number, size=size))
    ranks[0]("first.close()")


def is_staging_data():
    with suppress(FileNotFoundError):
        return any(Path("out/.millpond/staging").glob("*/*/draft-*"))


@pytest.mark.parametrize("moment", ["write", "closed", "drain"])
@pytest.mark.parametrize("victim", range(3))
def test_a_shared_file_outlives_any_server(cluster, victim, moment):
    ranks = cluster.start(3).writers([victim, (victim + 1) % 3])
    write_shared(ranks, "f", 1)
    if moment != "write":
        together(ranks, "f.close()")
        assert not Path("out/f").exists()
    if moment == "drain":
        ranks[0].begin("cli('drain', 'out', check=False) and None")
        wait_for(lambda: is_staging_data() or Path("out/f").exists())
    cluster.lose(victim)
    ranks[0].result()
    together(ranks, "f.close()")
    assert read("f") == content(1, SIZE).tobytes()
    together(ranks, "store.close()")
    cli("down", "out")
    assert Path("out/f").read_bytes() == content(1, SIZE).tobytes()
    assert fragments() == [] and list(Path("out/.millpond/staging").iterdir()) == []


def test_all_servers_write_their_domains(cluster):
    def written(server):
        counts = dict(line.split(": ") for line in Path(f"/proc/{server.pid}/io").read_text().splitlines())
        return int(counts["write_bytes"])

    ranks = cluster.start(3).writers([0, 1])
    write_shared(ranks, "f", 1)
    together(ranks, "f.close()")
    before = [written(server) for server in cluster.servers.values()]
    cli("drain", "out")
    shares = [written(server) - start for server, start in zip(cluster.servers.values(), before, strict=True)]
    assert [round(share / MIB) for share in shares] == [8, 8, 8]
    assert Path("out/f").read_bytes() == content(1, SIZE).tobytes()


@pytest.mark.parametrize("drained", [False, True])
def test_a_killed_writer_leaves_the_earlier_version(cluster, drained):
    ranks = cluster.start(3).writers([0, 1])
    write_shared(ranks, "f", 1, MIB)
    together(ranks, "f.close()" + "; store.drain()" * drained)
    write_shared(ranks, "f", 2, MIB)
    together(ranks, "f.sync()")
    ranks[1].kill()
    wait_for(lambda: read("f") == content(1, MIB).tobytes(), "the earlier version")
    with pytest.raises(millpond.WriterLost, match=r"\.millpond/partial/f\."):
        ranks[0]("f.close()")
    cli("drain", "out")
    assert Path("out/f").read_bytes() == content(1, MIB).tobytes()
    assert fragments() == [content(2, MIB).tobytes()]


def test_a_run_does_not_begin_with_the_file_of_a_remote_writer_that_has_fallen_silent(cluster):
    (writer,) = cluster.start(1, failure_timeout="1s").writers([1], transport="tcp")
    writer("""
        with store.file("f", "w") as f:
            f.write(b"whole")
        f = store.file("f", "w", whole=True)
        f.write(b"ha")
        f.sync()
    """)
    writer.stop()
    program = "import millpond; print(millpond.open('out', mode='r').file('f').read())"
    assert cli("run", "out", "--retries=1", "--", sys.executable, "-c", program).stdout == "b'whole'\n"


def test_a_file_that_stays_open_grows_and_outlives_its_writer(cluster):
    (writer,) = cluster.start(1).writers([0])
    writer("""
        files = store.file("log", "a"), store.file("trajectory", "w"), store.file("slow", "w", whole=True)
        for f in files:
            f.write(b"one ")
    """)
    wait_for(lambda: Path("out/log").exists() and Path("out/log").read_bytes() == b"one ")
    assert not Path("out/trajectory").exists()
    wait_for(lambda: Path("out/trajectory").exists())
    inodes = [os.stat(f"out/{name}").st_ino for name in ("log", "trajectory")]
    writer("[f.write(b'two') for f in files[:2]] and None")
    writer.kill()
    wait_for(lambda: fragments() == [b"one "], "the fragment of the slow file")
    cli("down", "out")
    assert Path("out/log").read_bytes() == Path("out/trajectory").read_bytes() == b"one two"
    assert [os.stat(f"out/{name}").st_ino for name in ("log", "trajectory")] == inodes
    assert not Path("out/slow").exists()


def test_appends_go_after_those_made_in_the_directory(store, out):
    with store.file("log", "a", drain="lazy") as f:
        f.write(b"ours\n")
        store.drain()
        f.write(b"ours again\n")
        with open(out / "log", "ab") as real:
            real.write(b"theirs\n")
        store.drain()
        f.write(b"last\n")
    store.drain()
    assert (out / "log").read_bytes() == b"ours\ntheirs\nours again\nlast\n"


def test_a_file_is_renamed_under_a_program_that_writes_it_in_the_directory(store, out):
    with open(out / "log", "wb", buffering=0) as real:
        with store.file("log", "r+", drain="lazy"):
            store.rename_file("log", "log.1")
        real.write(b"one ")
        store.drain()
        real.write(b"two")
    assert (out / "log.1").read_bytes() == b"one two" and not (out / "log").exists() and fragments() == []


CHECKPOINTER = """
    import itertools, millpond
    from mishaps import content
    with millpond.open("out") as store:
        kept = sorted(name for name in store.files() if name.startswith("c"))
        for number in itertools.count(int(kept[-1][1:]) + 1 if kept else 0):
            with store.file("tmp", "w") as f:
                f.write(content(number, 1 << 20))
            store.rename_file("tmp", f"c{number:06}")
            print(number, flush=True)
            for old in kept:
                store.remove_file(old)
            kept = [f"c{number:06}"]
"""


def test_write_then_rename_is_atomic_whenever_the_host_is_killed(python):
    def is_whole(name, data):
        return data == content(int(name[1:]), MIB).tobytes()

    dice, had_one = random.Random(7), False
    for _ in range(15):
        writer = python(CHECKPOINTER, env={"PYTHONPATH": Path(__file__).parent})
        count = dice.randrange(1, 30)
        wait_for(lambda: len(writer.stdout.split()) >= count or not writer.running())  # noqa: B023
        assert writer.running(), writer.stderr
        writer.kill()
        stored = list(Path("out").glob("c*"))
        assert all(is_whole(path.name, path.read_bytes()) for path in stored) and (stored or not had_one)
        had_one = bool(stored)
        with millpond.open("out") as store:
            newest = max(name for name in store.files() if name.startswith("c"))
            assert int(newest[1:]) >= int(writer.stdout.split()[-1])
            assert is_whole(newest, store.file(newest).read())


def test_a_lost_file_goes_back_and_keeps_what_was_removed_for_it(cluster):
    home = (cluster.start(3, copies=1, failure_timeout="2s").root() + 1) % 3
    (writer,) = cluster.writers([home])
    writer("""
        for name in "old", "same":
            with store.file(name, "w") as f:
                f.write(b"before")
        store.drain()
        for name in "new", "same":
            with store.file(name, "w", drain="lazy") as f:
                f.write(b"after")
        store.remove_file("old")
        store.close()
    """)
    cluster.lose(home)
    failed = cli("drain", "out", check=False)
    assert failed.returncode != 0 and '"new" is lost' in failed.stderr
    cli("down", "out")
    assert {path.name: path.read_bytes() for path in Path("out").glob("[a-y]*")} == {
        "old": b"before",
        "same": b"before",
    }


def test_the_next_servers_warn_of_a_lost_buffer(cluster):
    (writer,) = cluster.start(1).writers([0])
    writer("store.file('f', 'w').close(); store.drain(); store.file('g', 'w', drain='lazy').close()")
    writer.kill()
    cluster.lose(0)
    cluster.add(0)
    wait_for(lambda: "files that were closed and not drained are lost" in cluster.servers[0].stderr)


def test_a_damaged_copy_is_not_read_or_drained(cluster):
    (writer,) = cluster.start(2).writers([0])
    writer("with store.file('f', 'w', drain='lazy') as f: f.write(content(1, MIB))")
    with open(cluster.folder(0) / "pool", "r+b") as pool:
        pool.seek(pool.read().index(content(1, KIB).tobytes()) + 100)
        pool.write(b"rot")
    assert writer("store.file('f').read() == content(1, MIB).tobytes()")
    cli("drain", "out")
    assert Path("out/f").read_bytes() == content(1, MIB).tobytes()


def test_a_file_larger_than_the_buffer(out):
    with millpond.open(out, memory="8M") as store:
        with store.file("f", "w+") as f:
            for piece in content(1, 40 * MIB).reshape(160, -1):
                f.write(piece)
            assert f.pread(41 * MIB, 0) == content(1, 40 * MIB).tobytes()
        assert status(out)["servers"][0]["memory_used"] <= 8 * MIB
    assert (out / "f").read_bytes() == content(1, 40 * MIB).tobytes()


def test_no_room_leaves_no_short_file(puppet):
    writer = puppet(*OWN_MOUNTS)
    writer("sh('mkdir out && mount -t tmpfs -o size=8m none out')")
    writer.open(memory="4M", timeout="2s")
    writer("with store.file('f', 'w') as f: f.write(b'before')")
    writer("store.drain(); f = store.file('f', 'w')")
    with pytest.raises(millpond.Full):
        writer("for _ in range(32): f.write(bytes(MIB))")
    with pytest.raises(millpond.Full):
        writer("f.close()")
    assert writer("store.file('f').read()") == b"before"
    writer("sh('mount -o remount,size=64m out'); store.close()")
    assert writer("Path('out/f').read_bytes()") == b"before"


def test_a_removal_makes_room_for_a_later_file(puppet):
    writer = puppet(*OWN_MOUNTS)
    writer("sh('mkdir out && mount -t tmpfs -o size=8m none out')")
    writer.open()("""
        def put(name, size, drain="lazy"):
            with store.file(name, "w", drain=drain) as f:
                f.write(bytes(size))
        put("old", 5 * MIB); store.drain()
        # The removal waits for this one, and so comes into one record with the new file.
        put("small", 1); store.remove_file("old"); put("tmp", 5 * MIB); store.rename_file("tmp", "new")
        store.drain()
    """)
    assert writer("sorted(path.name for path in Path('out').glob('[a-y]*'))") == ["new", "small"]


def test_a_stopped_server_never_writes_into_a_drained_file(cluster):
    ranks = cluster.start(3, failure_timeout="2s").writers([cluster.root()] * 2)
    write_shared(ranks, "f", 1)
    together(ranks, "f.close()")
    sleeper = cluster.servers[(cluster.root() + 1) % 3]
    sleeper.send_signal(signal.SIGSTOP)
    ranks[0]("store.drain()\nwith store.file('f', 'a') as f: f.truncate(5)\nstore.drain()")
    sleeper.send_signal(signal.SIGCONT)
    together(ranks, "store.close()")
    cluster.await_voters(3)
    cli("down", "out")
    assert Path("out/f").read_bytes() == content(1, SIZE).tobytes()[:5]


def test_a_file_whose_folder_has_gone_is_set_aside(store, out):
    (out / "run").mkdir()
    with store.file("run/f", "w", drain="lazy") as f:
        f.write(b"kept")
    (out / "run").rmdir()
    with pytest.raises(millpond.Conflict, match="its folder has gone"):
        store.drain()
    assert fragments() == [b"kept"]
