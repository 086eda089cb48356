"""What a table keeps when its servers die or run out of room, and what it says when it cannot."""

import itertools
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

import millpond
from mishaps import MIB, OWN_MOUNTS
from support import cli, wait_for

pytest_plugins = ["puppets", "clusters"]

KEYS = np.arange(5000)
# Several times the `table_memory` of these tests.
FILL = f"keys = np.arange({len(KEYS)}); store.table('t', key=int).put_many(keys, np.outer(keys, range(128)))"


def is_filled(store):
    return b"".join(store.table("t").get_many(KEYS)) == np.outer(KEYS, range(128)).tobytes()


def test_another_writer_takes_over_from_a_killed_host(puppet, memory_dir):
    host = puppet().open(table_memory="2M")
    host(FILL)
    with millpond.open("out") as store:
        store.table("t").put(-1, b"before")
        host.kill()
        store.table("t").put(-2, b"after")
        assert is_filled(store)
    reader = millpond.open("out", mode="r")
    assert is_filled(reader) and reader.table("t").get_many([-1, -2]) == [b"before", b"after"]
    assert list(memory_dir.iterdir()) == []


@pytest.mark.parametrize(("before", "after"), [("0", "1G"), ("1G", "0")])
def test_the_next_run_finds_the_records_whatever_its_spill(puppet, memory_dir, before, after):
    host = puppet().open(table_memory="2M", spill=before)
    host(FILL)
    host.kill()
    with millpond.open("out", spill=after) as store:
        assert is_filled(store)
    assert list(memory_dir.iterdir()) == []


def test_a_scan_goes_on_from_the_directory_and_a_reader_finds_new_servers(puppet):
    writer = puppet().open()
    writer(FILL)
    t = millpond.open("out", mode="r").table("t")
    scan = t.scan()
    assert next(scan)[0] == 0 and t.store.live
    writer("store.close()")
    assert [key for key, _ in scan] == KEYS[1:].tolist()
    writer.open()("store.table('t').put(1, b'new')")
    assert t.get(1) == b"new"


@pytest.mark.parametrize("victim", [0, 1])
def test_either_of_two_nodes_may_be_lost(cluster, victim):
    (writer,) = cluster.start(2, table_memory="2M", failure_timeout="3s").writers([0])
    writer(f"{FILL}; store.close()")
    cluster.lose(victim)
    cli("recover", "out", "--failure-timeout=3s")
    assert is_filled(millpond.open("out", mode="r"))


def test_a_value_of_64_mib_outlives_its_primary(cluster):
    value = np.arange(8 * MIB).tobytes()
    cluster.start(3, spill="1G")
    with millpond.open("out", node="elsewhere") as store:
        t = store.table("t", key=int)
        t.put(0, value)
        (part,) = t.stats()
        cluster.lose(int(part.node[1:]))
        assert (t.get(0) == value) is True


def test_a_table_that_loses_every_copy_of_a_range_says_so_and_is_as_it_was_drained(cluster):
    cluster.start(3, copies=1, failure_timeout="3s")
    store = millpond.open("out", node="elsewhere")
    t = store.table("t", key=int, splits=[1, 2])
    t.put_many(range(3), [b"drained"] * 3)
    store.drain()
    t.put_many(range(3), [b"later"] * 3)
    cluster.lose(int(t.stats()[0].node[1:]))
    # A drain in the background may have come between.
    assert t.get(0) in (b"drained", b"later")
    assert len(set(t.get_many(range(3)))) == 1
    with pytest.raises(millpond.Corrupt, match="as it was last drained"):
        store.close()


@pytest.mark.parametrize("room_returns", [False, True])
def test_a_full_disk_refuses_writes_but_not_reads_or_the_drain(cluster, room_returns):
    Path("disk").mkdir()
    script = 'mount -t tmpfs -o size=32m none disk && fallocate -l 30m disk/other && exec "$@"'
    cluster.start(2, table_memory="2M", spill="1G")
    cluster.add(2, prefix=[*OWN_MOUNTS, "sh", "-c", script, "sh"], spill_dir="disk", spill="1M")
    cluster.await_voters(3)
    rows = np.ones((100, 128))
    with millpond.open("out", node="elsewhere", timeout=60) as store:
        # Each range gets some of each batch.
        t, keys = store.table("t", key=int, splits=[1 << 20, 2 << 20]), np.arange(100) % 3 << 20
        with pytest.raises(millpond.Full, match="No space left"):
            for first in itertools.count(0, 100):
                t.put_many(keys + first + np.arange(100), rows)
        written = np.tile(keys, first // 100) + np.arange(first)
        # New ranges have to begin on the full server too.
        store.table("t", splits=[500, 1 << 20, (1 << 20) + 500, 2 << 20, (2 << 20) + 500])
        assert t.get_many(written) == [rows[0].tobytes()] * first != []

        def is_writable():
            with suppress(millpond.Full):
                t.put_many(written, [b"again"] * first)
                return True

        if room_returns:
            Path(f"/proc/{cluster.servers[2].pid}/cwd/disk/other").unlink()
            wait_for(is_writable, "writes to go on")
        records = list(t.scan())
    cli("down", "out")
    assert list(millpond.open("out", mode="r").table("t").scan()) == records
