"""Servers join, leave, share the load and mend each other."""

import socket
import sys
from pathlib import Path

import pytest

import millpond
from mishaps import MIB, checked, commit, content, damage, status, together, whole_steps
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets", "clusters"]

LAZY = {"drain": "lazy"}


def test_a_server_that_joins_gets_a_copy(cluster):
    (writer,) = cluster.start(1, copies=2).writers([0], LAZY)
    writer(f"commit(s, 0, size={4 * MIB}); store.close()")
    cluster.add(1)
    cluster.add(2)
    cluster.await_voters(3)
    cluster.lose(0)
    assert drained_steps("out", "s") == []
    assert whole_steps() == [0]


def test_a_server_that_leaves_hands_over_its_only_copies(cluster):
    (writer,) = cluster.start(3, copies=1).writers([0], LAZY)
    writer(f"commit(s, 0, size={4 * MIB})")
    cluster.servers[0].popen.terminate()
    cluster.servers[0].finish()
    writer("commit(s, 1)")
    assert not cluster.folder(0).exists()
    assert whole_steps() == [0, 1]


def test_a_full_server_sends_its_writer_to_others(cluster):
    (writer,) = cluster.start(3, copies=1, memory="16M").writers([0], LAZY, transport="tcp")
    writer(f"commit(s, *range(7), size={4 * MIB})")
    servers = [cluster.status(number) for number in range(3)]
    assert sum(server["memory_used"] > 4 * MIB for server in servers) >= 2
    assert sum(server["overflow_used"] for server in servers) == 0
    assert whole_steps() == list(range(7))


@pytest.mark.parametrize(("placement", "holders"), [("local", 1), ("isolated", 1), ("ketama", 3)])
def test_placement(cluster, placement, holders):
    (writer,) = cluster.start(3, copies=1).writers([0], LAZY, placement=placement, transport="tcp")
    writer(f"commit(s, *range(40), size={MIB // 2})")
    assert sum(cluster.status(number)["memory_used"] >= MIB // 2 for number in range(3)) == holders
    assert whole_steps() == list(range(40))


@pytest.mark.parametrize("root_leaves", [False, True])
def test_a_server_that_leaves_first_mends_the_copy_that_stays(cluster, root_leaves):
    (writer,) = cluster.start(2).writers([0], LAZY)
    writer("commit(s, 0); store.close()")
    leaver = cluster.root() if root_leaves else 1 - cluster.root()
    damage(cluster.folder(1 - leaver), content(0))
    cluster.servers[leaver].popen.terminate()
    cluster.servers[leaver].finish()
    assert (drained_steps("out", "s"), whole_steps()) == ([], [0])


def test_a_bad_copy_is_repaired_from_a_good_one(cluster):
    (writer,) = cluster.start(3).writers([0], LAZY)
    writer("commit(s, 0); store.close()")
    good = content(0).tobytes()
    damage(cluster.folder(0), content(0))
    with millpond.open("out", mode="r", node="n0") as store:
        assert checked(store.stream("s")[0]) == 0
    wait_for(
        lambda: sum(good in (cluster.folder(n) / "pool").read_bytes() for n in range(3)) >= 2, "a new copy"
    )


def test_spilled_steps_read_back_and_their_space_returns(cluster):
    (writer,) = cluster.start(1, memory="8M", spill="1G").writers([0], LAZY)
    writer(f"commit(s, 0, 1, size={40 * MIB})")
    assert cluster.status(0)["spill_used"] >= 72 * MIB and cluster.status(0)["overflow_used"] == 0
    assert whole_steps() == [0, 1]
    assert list((cluster.folder(0) / "spill").glob("[0-9]*"))
    writer("store.close()")
    cli("rm", "out", "s")
    wait_for(lambda: not list((cluster.folder(0) / "spill").glob("[0-9]*")), "the spill files to go")


@pytest.mark.parametrize("first", [0, 2])
def test_embedded_nodes_close_long_apart(cluster, first):
    cluster.settings = {"memory": "64M", "failure_timeout": "2s"}
    ranks = cluster.writers([0, 1, 2], LAZY)
    together(ranks, f"commit(s, 0, 1, size={MIB})")
    assert sorted(server["node"] for server in status()["servers"]) == ["n0", "n1", "n2"]
    for rank in ranks[first:] + ranks[:first]:
        assert rank("import time; time.sleep(2.5); checked(s[1])") == 1
        rank("store.close()")
        rank.exit()
    assert status()["servers"] == []
    assert whole_steps() == drained_steps("out", "s") == [0, 1]


def test_fewer_servers_than_asked_for_are_warned_of(cluster):
    assert "fewer than 3 copies" in cli("run", "out", "--servers=2", "--copies=3", "--", "true").stderr
    cluster.start(1)
    assert "no more are started" in cli("run", "out", "--servers=2", "--", "true").stderr


def test_run_goes_on_with_the_nodes_that_are_left(spawn):
    Path("job.py").write_text(JOB)
    tests = Path(__file__).parent
    run = ["millpond", "run", "out", "--servers", 2, "--memory", "32M", "--retries", 1]
    spawn([*run, "--", sys.executable, "job.py"], env={"PYTHONPATH": tests}).finish()
    assert whole_steps() == drained_steps("out", "s") == [0, 1]


JOB = """
import os, shutil, signal
from mishaps import *
store = millpond.open("out")
s = store.stream("s", drain="lazy")
if step := s.resume():
    commit(s, checked(step) + 1)
else:
    commit(s, 0)
    server = status()["servers"][0]
    os.kill(server["pid"], signal.SIGKILL)
    shutil.rmtree(server["paths"][0], ignore_errors=True)
    os._exit(1)
"""

GREETING = b"millpond\x01\x00" + bytes(32)
STRANGERS = {
    "garbage": b"GET / HTTP/1.1\r\n\r\n",
    "another version": b"millpond\xff\x7f" + bytes(32),
    "another secret": GREETING + bytes(32),
    "a huge frame": GREETING + b"\xff" * MIB,
}


def test_strangers_are_refused_at_once_and_disturb_nobody(cluster):
    cluster.start(2, failure_timeout="1h")
    host, port = cluster.status(0)["address"].rsplit(":", 1)
    with millpond.open("out", node="n0", transport="tcp") as store:
        for number, words in enumerate(STRANGERS.values()):
            with socket.create_connection((host, int(port)), timeout=30) as stranger:
                try:
                    stranger.sendall(words)
                    assert len(stranger.makefile("rb").read()) <= len(GREETING) + 32
                except ConnectionError:
                    pass
            commit(store.stream("s"), number)
    assert whole_steps() == [0, 1, 2, 3]
