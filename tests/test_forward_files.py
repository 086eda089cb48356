"""`forward` and `receive` of files."""

import os
import random
import shutil
from pathlib import Path

import pytest

import millpond
from mishaps import KIB, MIB, commit, snapshot, whole_steps
from samples import noise, read_file, write_file
from sites import stop
from support import cli, paths_under, wait_for

pytest_plugins = ["puppets", "sites"]


def files_in(root):
    """Each regular file's bytes, mode and time, by its name, apart from Millpond's own."""
    return {
        name: (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns)
        for name, path in paths_under(root).items()
        if path.is_file() and not path.is_symlink() and not name.startswith("zarr.json")
    }


def lay(path, data=b"data"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(data)


def arrives(name, data):
    wait_for(lambda: Path("in", name).exists() and Path("in", name).read_bytes() == data, f"{name} to arrive")


def relayed(sites, relay):
    """A receiver behind the relay, and what `--to` takes."""
    receiver = sites.receive()
    relay.target = receiver.port
    return receiver, f"{sites.key('in')}@127.0.0.1:{relay.port}"


def test_files_folders_and_patterns_arrive_with_their_modes_and_times(sites, store, out):
    chosen = ["run/a/deep", "run/.hidden", os.fsdecode(b"run/$(x) \xff\n"), "r.1", "x/r.2", "a[1]"]
    for name in [*chosen, "other", "r", "x/y/r.3", ".r.4"]:
        lay(out / name, os.fsencode(name))
    (out / "run/link").symlink_to(out / "other")
    (out / "run/loop").symlink_to(out)
    os.utime(out / "r.1", ns=(0, -(10**18) + 1))
    write_file(store, "run/empty", b"", drain="lazy")
    write_file(store, "large", noise(9 * MIB + 1), drain="lazy", permissions=0o500)
    sender = sites.forward(sites.receive().site, "large", "run", "*r.?", "*/r.[0-9]", "a[1]")
    assert sender.finish() == "every receiver has every file\n"
    assert not (out / "large").exists()
    store.drain()
    assert files_in("in") == {name: files_in(out)[name] for name in [*chosen, "run/empty", "large"]}
    assert not os.path.lexists("in/run/link")


def test_only_new_versions_are_sent_even_after_both_ends_are_killed(sites, relay, store):
    write_file(store, "big", noise(8 * MIB))
    write_file(store, "taken", b"taken")
    receiver, site = relayed(sites, relay)
    sites.forward(site, ".").finish()
    sender = sites.forward(site, ".", "--until=finish")
    for data in (b"one", b"two"):
        write_file(store, "small", data)
        arrives("small", data)
    sender.kill()
    receiver.kill()
    Path("in/taken").unlink()
    write_file(store, "small", b"new")
    sites.forward(relayed(sites, relay)[1], ".").finish()
    assert {name: found[0] for name, found in files_in("in").items()} == {
        "big": noise(8 * MIB),
        "small": b"new",
    }
    assert relay.bytes < 9 * MIB


def test_beside_streams_files_go_until_the_writers_close(sites, store):
    sender = sites.forward(sites.receive().site, "s", "./restart", "*.json", "*/")
    write_file(store, "unchosen", b"")
    for number in range(2):
        commit(store.stream("s"), number, until="drained")
        write_file(store, "restart", b"%d" % number)
        arrives("restart", b"%d" % number)
    write_file(store, "last.json", b"{}")
    store.close()
    assert sender.finish() == "every receiver has every step and file\n"
    assert Path("in/last.json").read_bytes() == b"{}" and whole_steps("in") == [0, 1]
    assert not Path("in/unchosen").exists()


def test_many_files_go_from_the_buffer_of_a_job_that_was_killed(sites, puppet):
    job = puppet().open()
    job("for n in range(300):\n with store.file(f'f{n}', 'w', drain='lazy') as f: f.write(b'%d' % n)")
    job("log = store.file('log', 'a'); log.write(b'so far'); log.sync()")
    job("torn = store.file('torn', 'w'); torn.write(b'half'); torn.sync()")
    job.kill()
    cli("forward", "out", ".", "--to", sites.receive().site)
    expected = {"log": b"so far"} | {f"f{n}": b"%d" % n for n in range(300)}
    assert {name: found[0] for name, found in files_in("in").items()} == expected


def test_a_file_that_is_open_to_write_is_waited_for(sites, store):
    write_file(store, "restart", b"earlier")
    with store.file("log", "a") as log, store.file("restart", "w") as restart:
        for f in (log, restart):
            f.write(b"half")
            f.sync()
        write_file(store, "whole", b"whole")
        sender = sites.forward(sites.receive().site, ".")
        arrives("whole", b"whole")
        wait_for(lambda: sender.stderr.count("which is being written") == 2)
        assert list(files_in("in")) == ["whole"] and sender.running()
        log.write(b" and half")
        restart.abandon()
    sender.finish()
    assert (Path("in/log").read_bytes(), Path("in/restart").read_bytes()) == (b"half and half", b"earlier")


@pytest.mark.parametrize("place", ["buffer", "directory"])
def test_a_file_that_changes_while_it_is_read_never_arrives_mixed(sites, relay, store, out, place):
    size, (receiver, site) = 48 * MIB, relayed(sites, relay)
    write_file(store, "f", b"a" * size, drain="lazy")
    if place == "directory":
        store.drain()
    relay.hold_at = 4 * MIB
    sender = sites.forward(site, "f", "--connections=1")
    wait_for(lambda: relay.bytes >= 4 * MIB)
    with store.file("f", "r+") if place == "buffer" else (out / "f").open("r+b") as f:
        f.write(b"b" * size)
    there = millpond.open("in", mode="r")
    assert there.file_info("f") is None
    relay.hold_at = None
    assert wait_for(lambda: there.file_info("f") and read_file(there, "f")) == b"b" * size
    sender.finish()
    stop(receiver)
    assert list(files_in("in")) == ["f"] and not list(Path("in/.millpond").glob("partial/*"))


def test_a_file_goes_on_where_the_link_broke_and_its_holes_are_not_sent(sites, relay, store):
    with store.file("f", "w") as f:
        f.pwrite(noise(64 * MIB), 64 * MIB)
        f.truncate(160 * MIB)
    relay.break_at = 56 * MIB
    sender = sites.forward(relayed(sites, relay)[1], "f", "--connections=1")
    sender.finish()
    assert sender.stderr.count("linked with") == 2 and relay.bytes < 100 * MIB
    assert Path("in/f").read_bytes() == bytes(64 * MIB) + noise(64 * MIB) + bytes(32 * MIB)


def test_files_are_whole_or_absent_while_sender_receiver_and_link_are_killed(sites, relay, store):
    chance, written = random.Random(0), {}
    receiver, site = relayed(sites, relay)
    sender = sites.forward(site, "f*", "--until=finish")
    for turn, victim in enumerate(["forward", "receive", "link"] * 3):
        passed = relay.bytes + chance.randrange(6 * MIB)
        for name, size in ((f"f{turn}", 7 * MIB), ("f", KIB)):
            written.setdefault(name, []).append(noise(size, turn))
            write_file(store, name, written[name][-1])
        wait_for(lambda passed=passed: relay.bytes >= passed, "files to flow")
        if victim == "link":
            relay.cut()
        elif victim == "receive":
            receiver.kill()
            receiver = relayed(sites, relay)[0]
        else:
            assert sender.running(), sender.stderr
            sender.kill()
            sender = sites.forward(site, "f*", "--until=finish")
        assert all(path.read_bytes() in written[path.name] for path in Path("in").glob("f*"))
    sender.kill()
    sites.forward(site, "f*").finish()
    store.drain()
    assert files_in("in") == files_in("out")


def test_the_receiver_keeps_what_is_its_own_and_takes_the_rest(sites, store, out, tmp_path):
    refused = [
        "own",
        "buffered",
        "changed",
        "folder",
        "file/x",
        "away/x",
        "inward/x",
        "link",
        "s/0/x",
        "t.db",
    ]
    receiver = sites.receive()
    lay(out / "changed")
    sites.forward(receiver.site, "changed").finish()
    for name in [*refused, "fine"]:
        lay(out / name, b"the sender's")
    for name in ("in/own", "in/changed", "in/folder/x", "in/file", "outside/target"):
        lay(name, b"the receiver's")
    for link, target in (
        ("away", tmp_path / "outside"),
        ("inward", ".millpond"),
        ("link", "../outside/target"),
    ):
        Path("in", link).symlink_to(target)
    with millpond.open("in") as there:
        commit(there.stream("s"), 0, until="drained")
        there.table("t", int).put(1, b"")
        there.drain()
        write_file(there, "buffered", b"the receiver's", drain="lazy")
        before, outside = files_in("in"), snapshot("outside")
        sender = sites.forward(receiver.site, ".")
        sender.finish(status=1)
        assert read_file(there, "buffered") == b"the receiver's"
    assert all(f'"{name}" is not forwarded' in sender.stderr for name in refused)
    after = files_in("in")
    assert after.pop("fine")[0] == b"the sender's" and {name: after[name] for name in before} == before
    assert snapshot("outside") == outside and not Path("in/.millpond/x").exists()


def test_a_copy_belongs_to_the_store_that_sent_it(sites, out):
    receiver = sites.receive()
    lay(out / "f", b"first")
    sites.forward(receiver.site, "f").finish()
    shutil.copy(next(out.glob(".millpond/identity-*")), "key")
    cli("key", "second")
    lay("second/f", b"second")
    sender = sites.start("forward", "second", "f", "--to", receiver.site, "--identity=key")
    sender.finish(status=1)
    assert "from elsewhere" in sender.stderr and Path("in/f").read_bytes() == b"first"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../*", "nor a path inside"),
        ("/absent/*", "nor a path inside"),
        (".millpond", "Millpond's own"),
        ("./s/0", "part of a stream"),
        (".*/secret*", "names no file"),
        ("./absent", "names no file"),
    ],
)
def test_bad_names(store, name, message):
    commit(store.stream("s"), 0)
    refused = cli("forward", "out", name, "--to", "0" * 64, "--accept=127.0.0.1:0", check=False)
    assert refused.returncode == 1 and message in refused.stderr
