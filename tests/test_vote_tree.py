"""Votes reach the root through a tree of servers, any of which may die."""

import signal
from pathlib import Path

import pytest

from mishaps import together, whole_steps
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets", "clusters"]

SERVERS = 5
# Rank 0 ends the loop for all, in a step's attributes.
LOOP = """
    number = 0
    while not (number and s[number - 1].attrs["last"]):
        with store.transaction("output") as tx:
            share(tx.write(store.stream("t"), number), store)
            w = tx.write(s, number)
            share(w, store)
            w.attrs["last"] = Path("enough").exists()
        tx.wait()
        number += 1
    number
"""


@pytest.mark.parametrize("place", range(SERVERS))
def test_any_server_may_die_during_commits(cluster, place):
    """Place 0 is the root. Of the four others, two report through one that is thus inside the tree."""
    root = cluster.start(SERVERS, fan_in=2).root()
    ranks = cluster.writers(range(SERVERS), {"drain": "lazy"})
    together(ranks, "t = store.stream('t', drain='lazy')")
    for rank in ranks:
        rank.begin(LOOP)

    wait_for(lambda: len(whole_steps()) >= 3, "commits")
    cluster.lose((root + place) % SERVERS)
    before = len(whole_steps())
    wait_for(lambda: len(whole_steps()) >= before + 3 or not ranks[0].is_busy(), "more commits")
    Path("enough").touch()

    (count,) = {rank.result() for rank in ranks}
    together(ranks, "store.close()")
    cli("down", "out")
    assert whole_steps() == whole_steps(stream="t") == drained_steps("out", "t") == list(range(count))


@pytest.mark.parametrize("place", [1, 2])
def test_down_stops_the_servers_behind_one_that_has_just_died(cluster, spawn, place):
    root = cluster.start(SERVERS, fan_in=2).root()
    ranks = cluster.writers(range(SERVERS), {"drain": "lazy"})
    together(ranks, "with s.write(0) as w: share(w, store)\nstore.close()")
    victim = cluster.servers[(root + place) % SERVERS]
    # Stopped, it swallows what the root sends through it.
    victim.send_signal(signal.SIGSTOP)
    down = spawn(["millpond", "down", "out"])
    wait_for(lambda: cluster.status(root).get("state") != "up", "the root to begin stopping")
    cluster.lose((root + place) % SERVERS)

    down.finish()
    for server in cluster.servers.values():
        server.finish()
    assert drained_steps("out", "s") == [0]
