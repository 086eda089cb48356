"""Processes use one table at once, while its servers are killed, stopped, lost, added and retired."""

import json
import signal
import sys
import time
from pathlib import Path

import pytest

import millpond
from histories import Call, unexplained
from programs.table_client import SHARED_KEYS, unpadded
from support import ROOT, cli, wait_for

pytest_plugins = ["puppets", "clusters"]


def history(*calls):
    """Each call is of a process of its own."""
    return [Call(process, 0, *call) for process, call in enumerate(calls)]


PUT_A, PUT_B = (0, 1, "put", None, "a"), (2, 9, "put", None, "b")


@pytest.mark.parametrize(
    ("bad", "good"),
    [
        ([PUT_B, (10, 11, "get", "a")], [PUT_B, (8, 11, "get", "a")]),
        ([PUT_B, (3, 4, "get", "b"), (5, 6, "get", "a")], [PUT_B, (3, 5, "get", "b"), (4, 6, "get", "a")]),
        ([(2, 3, "get", None)], [(1, 3, "get", None)]),
        ([(2, 3, "miss", "a")], [(2, 3, "miss", "b")]),
        (
            [(2, 5, "swap", "a", "b"), (3, 4, "swap", "a", "c")],
            [(2, 5, "swap", "c", "b"), (3, 4, "swap", "a", "c")],
        ),
    ],
    ids=["stale", "new then old", "lost", "refused wrongly", "two winners"],
)
def test_the_checker_tells_bad_histories_from_good(bad, good):
    assert unexplained(history(PUT_A, *bad))
    assert not unexplained(history(PUT_A, *good))


class Clients:
    def __init__(self, spawn, nodes, transport):
        program, env = ROOT / "tests/programs/table_client.py", {"PYTHONPATH": ROOT / "tests"}
        self._all = [
            spawn([sys.executable, program, n, node, transport], env=env) for n, node in enumerate(nodes)
        ]

    def go_on(self, calls=60):
        """Until each has made so many more calls."""

        def counts():
            assert all(client.running() for client in self._all), [client.stderr for client in self._all]
            return [client.stdout.count("\n") for client in self._all]

        before = counts()
        wait_for(lambda: all(now >= old + calls for now, old in zip(counts(), before, strict=True)), "calls")

    def stop(self):
        Path("stop").touch()
        return [Call(*json.loads(line)) for client in self._all for line in client.finish().splitlines()]


def killed(cluster, clients, store):
    for offset in (0, 1):
        victim = (cluster.root() + offset) % 3
        cluster.servers[victim].kill()
        clients.go_on(0 if offset else 20)
        cluster.add(victim)
        cluster.await_voters(3)
        clients.go_on()


def stopped(cluster, clients, store):
    for offset in (1, 0):
        victim = cluster.servers[(cluster.root() + offset) % 3]
        victim.send_signal(signal.SIGSTOP)
        clients.go_on(20)
        victim.send_signal(signal.SIGCONT)
        cluster.await_voters(3)
        clients.go_on()


def lost(cluster, clients, store):
    for number in (3, 4):
        cluster.lose(cluster.root() if number == 3 else min(cluster.servers))
        clients.go_on(20)
        cluster.add(number)
        cluster.await_voters(3)
        clients.go_on()


def replaced(cluster, clients, store):
    cluster.add(3)
    wait_for(lambda: "n3" in {part.node for part in store.table("t").stats()}, "ranges to move to n3")
    for number in (cluster.root(), None):
        retiree = cluster.servers.pop(min(cluster.servers) if number is None else number)
        with store.transaction() as tx:
            tx.retire_server(next(server for server in store.servers() if server.pid == retiree.pid))
        tx.wait()
        retiree.finish()
        clients.go_on()


def contents(t):
    """The table's records, once its indexes are found to agree with them."""
    records = {key: unpadded(value) for key, value in t.scan()}
    entries = [(key, index_key) for index in t.indexes.values() for index_key, key, _ in index.scan()]
    assert sorted(entries) == list(records.items())
    return records


@pytest.mark.parametrize("fault", [killed, stopped, lost, replaced])
def test_histories_are_linearizable(cluster, spawn, fault):
    cluster.start(3, **({"failure_timeout": "2s"} if fault is stopped else {}))
    with millpond.open("out", node="elsewhere", timeout=60) as store:
        indexes = {"plain": str, "unique": millpond.Unique(str)}
        engine = "sqlite" if fault is lost else "redb"
        t = store.table("t", key=int, indexes=indexes, splits=SHARED_KEYS[1:], range_size="8K", engine=engine)
        transport = cluster.settings["transport"]
        clients = Clients(spawn, ["n0", "n1", "n2", "elsewhere"], transport)
        clients.go_on()
        if transport == "fabric":
            wait_for(
                lambda: all(cluster.status(n)["fabric_calls"] for n in range(3)), "calls over the fabric"
            )
        fault(cluster, clients, store)
        calls, records = clients.stop(), contents(t)
        wait_for(lambda: len(t.stats()) > len(SHARED_KEYS), "a range to split")

    assert {call.kind for call in calls} == {"get", "put", "swap", "miss"}
    now, keys = time.monotonic_ns(), {call.key for call in calls} | set(records)
    assert unexplained(calls + [Call(-1, key, now, now, "get", records.get(key)) for key in keys]) == []
    cli("down", "out")
    assert contents(millpond.open("out", mode="r").table("t")) == records
