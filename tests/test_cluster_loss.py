"""Servers are killed, and their folders deleted."""

import signal
import time
from contextlib import suppress
from pathlib import Path

import pytest

import millpond
from mishaps import KIB, MIB, resumed, together, whole_steps
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets", "clusters"]

SIZE = 4 * MIB
EACH_SERVER = [(count, victim) for count in (2, 3, 5) for victim in range(count)]
PUT = """
    data = content(2, {size})
    start, stop = (len(data) * rank // store.size for rank in (store.rank, store.rank + 1))
    middle = (start + stop) // 2
    w = s.write(2)
    w.put("x", data[start:middle], shape=len(data), start=start)
"""
VOTE = "with w: w.put('x', data[middle:stop], shape=len(data), start=middle)"


def reach(moment, ranks, size=SIZE):
    """Commit steps 0 and 1, and take step 2 as far as `moment`. Returns the ranks that have yet to vote."""
    together(ranks, f"commit(s, 0, 1, size={SIZE})")
    together(ranks, PUT.format(size=size))
    voters = {"write": 0, "commit": len(ranks) - 1, "drain": len(ranks)}[moment]
    together(ranks[:voters], VOTE)
    if moment == "commit":
        ranks[-1].begin(VOTE)
    if moment == "drain":
        together(ranks, "w.wait()")
        ranks[0].begin("cli('drain', 'out', check=False) and None")
        wait_for(lambda: is_staging_data() or drained_steps("out", "s"))
    return ranks if moment == "write" else []


def is_staging_data():
    with suppress(FileNotFoundError):
        return any(path.stat().st_size > 64 * KIB for path in Path("out/.millpond/staging").rglob("*"))


def go_on(ranks, late):
    for rank in ranks:
        rank.result()
    together(late, VOTE)
    together(ranks, f"w.wait(); commit(s, 3, size={SIZE})")
    assert whole_steps() == [0, 1, 2, 3]
    together(ranks, "store.close()")
    cli("down", "out")
    assert whole_steps() == drained_steps("out", "s") == [0, 1, 2, 3]


@pytest.mark.parametrize("moment", ["write", "commit", "drain"])
@pytest.mark.parametrize(("count", "victim"), EACH_SERVER)
def test_any_server_may_be_lost(cluster, count, victim, moment):
    ranks = cluster.start(count).writers([victim, (victim + 1) % count], {"drain": "lazy"})
    late = reach(moment, ranks)
    cluster.lose(victim)
    if count > 2:
        return go_on(ranks, late)
    for rank in ranks:
        rank.process.kill()
    cli("recover", "out")
    allowed = {"write": [[0, 1]], "commit": [[0, 1], [0, 1, 2]], "drain": [[0, 1, 2]]}
    assert whole_steps() in allowed[moment]


@pytest.mark.parametrize("moment", ["write", "commit", "drain"])
@pytest.mark.parametrize("victims", [(0, 1), (1, 3), (2, 4)])
def test_three_copies_outlive_two_of_five(cluster, victims, moment):
    ranks = cluster.start(5, copies=3).writers(victims, {"drain": "lazy"})
    late = reach(moment, ranks)
    cluster.lose(*victims)
    go_on(ranks, late)


@pytest.mark.parametrize("victims", [(0, 1), (0, 2), (1, 2)])
def test_three_copies_outlive_two_of_three_after_recover(cluster, victims):
    ranks = cluster.start(3, copies=3).writers(victims, {"drain": "lazy"})
    together(ranks, f"commit(s, 0, 1, size={SIZE})")
    cluster.lose(*victims)
    for rank in ranks:
        rank.process.kill()
    cli("recover", "out")
    assert whole_steps() == [0, 1]


def test_a_recovery_waits_for_the_last_copy_while_its_server_starts_again(cluster, spawn):
    ranks = cluster.start(2).writers([0, 1], {"drain": "lazy"})
    together(ranks, "commit(s, 0, 1)")
    root = cluster.root()
    for process in [cluster.servers[1 - root], *(rank.process for rank in ranks)]:
        process.kill()
    cluster.lose(root)
    cluster.launch(root, failure_timeout=60)
    wait_for(lambda: cluster.status(root), "a new server")
    recovery = spawn(["millpond", "recover", "out", "--node", f"n{root}", "--failure-timeout", "60"])
    time.sleep(1)
    cluster.launch(1 - root, failure_timeout=1)
    recovery.finish()
    assert whole_steps() == [0, 1]


@pytest.mark.parametrize("spill", ["0", "1G"])
def test_a_server_is_lost_in_a_step_larger_than_memory(cluster, spill):
    ranks = cluster.start(3, memory="8M", spill=spill).writers([0, 1], {"drain": "lazy"})
    late = reach("write", ranks, size=96 * MIB)
    # The half that is written exceeds the pools of all servers and ranks, so some server has it in a file.
    used = "overflow_used" if spill == "0" else "spill_used"
    cluster.lose(wait_for(lambda: [number for number in range(3) if cluster.status(number)[used]])[0])
    go_on(ranks, late)


def test_copies_are_rebuilt_for_the_next_loss(cluster):
    ranks = cluster.start(5).writers([0, 1], {"drain": "lazy"})
    together(ranks, f"commit(s, 0, 1, size={SIZE}); store.close()")
    for victim in range(3):
        cluster.lose(victim)
        cluster.await_voters(len(cluster.servers))
    assert drained_steps("out", "s") == []
    assert whole_steps() == [0, 1]


def test_drained_steps_outlive_every_node(cluster):
    ranks = cluster.start(3).writers([0, 1], {"drain": "lazy"})
    together(ranks, "commit(s, 0, 1, until='drained'); commit(s, 2)")
    for rank in ranks:
        rank.kill()
    cluster.lose(0, 1, 2)
    assert whole_steps() == [0, 1]
    assert resumed(node="n0") == 1


def test_resume_names_the_steps_lost_with_more_nodes_than_copies(cluster, puppet):
    (writer,) = cluster.start(3, copies=1).writers([0], {"drain": "lazy"})
    writer("commit(s, 0, until='drained'); commit(s, 41, 42); store.close()")
    cluster.lose(0)
    cluster.await_voters(2)
    again = puppet().open(node="n1")
    assert again("checked(s.resume())") == 0
    assert "lost" in again.stderr and "41" in again.stderr and "42" in again.stderr


def test_resume_reads_any_box_on_any_node_without_the_drained_data(cluster):
    ranks = cluster.start(3).writers([0, 1], {"keep": 2})
    together(ranks, f"commit(s, 0, size={SIZE}, until='drained'); store.close()")
    chunks = [path for path in Path("out/s/0/x").rglob("*") if path.is_file() and path.name != "zarr.json"]
    assert sum(chunk.stat().st_size for chunk in chunks) >= SIZE
    for chunk in chunks:
        chunk.unlink()
    for node in ("n0", "n1", "n2", "elsewhere"):
        assert resumed(node=node) == 0


def test_a_stopped_root_that_wakes_changes_nothing(cluster):
    cluster.start(3, failure_timeout="2s")
    root = cluster.root()
    (writer,) = cluster.writers([root], {"keep": 1})
    writer("commit(s, 0, until='drained'); commit(s, 1)")
    cluster.servers[root].send_signal(signal.SIGSTOP)
    writer("commit(s, 2, 3, until='drained')")
    cluster.servers[root].send_signal(signal.SIGCONT)
    with millpond.open("out", mode="r", node=f"n{root}") as store:
        assert store.stream("s").steps() == [3]
    writer("commit(s, 4, until='drained'); store.close()")
    cli("down", "out")
    assert whole_steps() == drained_steps("out", "s") == [4]


def test_a_followers_name_is_refused_while_it_lives_and_passes_on_when_its_node_is_lost(cluster, puppet):
    cluster.start(3, failure_timeout="1s")
    first, second = (puppet().open(**cluster.settings, node=node) for node in ("n0", "n1"))
    first("commit(s, 0, 1); steps = s.follow(name='plot', until='finish'); next(steps); next(steps).number")
    with pytest.raises(millpond.Conflict, match="following"):
        second("steps = s.follow(name='plot')")
    cluster.servers[0].send_signal(signal.SIGSTOP)
    first.kill()
    cluster.lose(0)
    assert second("next(s.follow(name='plot')).number") == 1
