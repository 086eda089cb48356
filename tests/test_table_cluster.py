"""Tables on several servers: where their ranges go, and what a stop leaves."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import millpond
from mishaps import KIB
from support import cli, wait_for

pytest_plugins = ["puppets", "clusters"]


def rows_of(keys, size=KIB):
    return np.repeat(keys, size // 8).reshape(len(keys), -1)


def shares(table):
    """How many records each node answers for."""
    counts = Counter()
    for part in table.stats():
        counts[part.node] += part.count
    return counts


def is_even(table, servers):
    counts = shares(table)
    return len(counts) == servers and max(counts.values()) <= 1.25 * counts.total() / servers


def assert_whole(table, keys, size=KIB):
    found, values = zip(*table.scan(), strict=True)
    assert list(found) == keys.tolist()
    assert b"".join(values) == rows_of(keys, size).tobytes()
    assert [key for _, key, _ in table.index("negated").scan(reverse=True)] == keys.tolist()


def stop(cluster, memory_dir):
    cli("down", "out")
    while cluster.servers:
        cluster.servers.popitem()[1].finish()
    assert [*memory_dir.iterdir(), *Path(os.environ["MILLPOND_SPILL_DIR"]).iterdir()] == []
    assert list(Path("out/.millpond/staging").glob("overflow-*")) == []


@pytest.mark.parametrize(("engine", "spill"), [("redb", "0"), ("sqlite", "1G")])
def test_ascending_keys_spread_and_reopen_at_other_server_counts(cluster, memory_dir, engine, spill):
    keys = np.arange(12_000)
    cluster.start(3, table_memory="2M", spill=spill)
    with millpond.open("out", node="n0") as store:
        t = store.table("t", key=int, indexes={"negated": int}, engine=engine)
        for batch in np.split(keys, 40):
            t.put_many(batch, rows_of(batch), index={"negated": -batch})
        wait_for(lambda: is_even(t, 3), "even shares")
        assert_whole(t, keys)
    stop(cluster, memory_dir)

    cluster.start(4 if engine == "redb" else 2, spill=spill)
    with millpond.open("out", node="elsewhere") as store:
        t = store.table("t")
        t.delete_many(keys[:100])
        wait_for(lambda: is_even(t, len(cluster.servers)), "even shares")
        assert_whole(t, keys[100:])
    stop(cluster, memory_dir)

    with millpond.open("out") as store:
        store.table("t").delete(100)
        assert_whole(store.table("t"), keys[101:])
    assert list(memory_dir.iterdir()) == []


def test_the_users_splits_range_size_and_servers(cluster):
    keys = np.arange(3000)
    cluster.start(3)
    with millpond.open("out", node="n1") as store:
        fixed = store.table("fixed", key=int, splits=[1000, 2000])
        small = store.table("small", key=int, range_size="128K")
        two = store.table("two", key=int, servers=2)
        for t in (fixed, small, two):
            t.put_many(keys, rows_of(keys))
        wait_for(lambda: max(part.count for part in small.stats()) <= 128, "small ranges")
        wait_for(lambda: is_even(two, 2) and is_even(small, 3) and is_even(fixed, 3), "even shares")
        parts = fixed.stats()
        assert [(part.min, part.max) for part in parts] == [(0, 999), (1000, 1999), (2000, 2999)]
        assert {(part.server, part.node) for part in parts} == {own[:2] for own in store.servers()}
        assert [fixed.next(999)[0], fixed.prev(2000)[0], fixed.last()[0]] == [1000, 1999, 2999]

        store.table("two", servers=1)
        store.table("fixed", splits=[500, 1000, 2000])
        wait_for(lambda: len(shares(two)) == 1 and len(fixed.stats()) == 4, "the new options to show")
        for t in (fixed, small, two):
            assert b"".join(t.get_many(keys)) == rows_of(keys).tobytes()


def test_under_mpirun_a_communicator_is_all_that_is_needed(ranks, out, memory_dir):
    keys = np.arange(3000)

    def index_and_query(member):
        own = keys[member.rank :: member.size]
        with member.open(out) as store:
            t = store.table("t", key=int, indexes={"negated": int})
            t.put_many(own, np.repeat(own, 8).reshape(-1, 8), index={"negated": -own})
            member.comm.barrier()
            return [key for key, _ in t.scan()]

    assert ranks(3, index_and_query, mpi=True) == [keys.tolist()] * 3
    assert_whole(millpond.open(out, mode="r").table("t"), keys, 64)
    assert list(memory_dir.iterdir()) == []


def test_embedded_servers_on_several_nodes_close_one_by_one(ranks, out, memory_dir):
    keys = np.arange(3000)

    def index(member):
        own = keys[member.share(len(keys))]
        with member.open(out, node=f"n{member.rank}") as store:
            t = store.table("t", key=int, indexes={"negated": int})
            for batch in np.split(own, 10**member.rank):
                t.put_many(batch, np.repeat(batch, 128).reshape(-1, 128), index={"negated": -batch})

    ranks(3, index, mpi=True)
    assert_whole(millpond.open(out, mode="r").table("t"), keys)
    assert list(memory_dir.iterdir()) == []
