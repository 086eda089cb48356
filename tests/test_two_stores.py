"""One transaction in two stores that share no server: "out", where it begins, and "other"."""

import shutil
import signal
from pathlib import Path

import pytest

import millpond
from deals import group, serve
from mishaps import commit, share, status, thread_states, together, whole_steps
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets"]

STORES = ["out", "other"]
MOVE = """
    tx = store.transaction()
    raw = tx.claim(s)
    tx.write(other.stream("s"), raw.number).put("x", raw["x"][...])
    tx.remove(raw)
"""
MOVED, UNMOVED = ([], [0]), ([0], [])


@pytest.fixture
def other():
    with millpond.open("other", timeout=60) as other:
        yield other


def both():
    return whole_steps("out"), whole_steps("other")


def await_settled():
    wait_for(lambda: not any(status(path)["in_doubt"] for path in STORES), "the stores to settle")


def stop(process):
    process.send_signal(signal.SIGSTOP)
    wait_for(lambda: thread_states(process.pid) == {"T"}, "it to stop")


def about_to_move(spawn, puppet, **settings):
    """Each store's server, and a client that has yet to commit the move of step 0 to "other"."""
    servers = {path: serve(spawn, path, **settings) for path in STORES}
    client = puppet().open(**settings)
    client(f"other = millpond.open('other', **{settings}); commit(s, 0, until='drained')")
    client(MOVE)
    return servers, client


def in_doubt(spawn, puppet, slow, **settings):
    """As `about_to_move`, after the commit. The server of `slow` is stopped, and the other has prepared."""
    servers, client = about_to_move(spawn, puppet, **settings)
    (ready,) = set(STORES) - {slow}
    stop(servers[slow])
    client("tx.commit()")
    awaited = f"waits for the store {Path(slow).resolve()}"
    wait_for(lambda: awaited in str(status(ready)["in_doubt"]), "the doubt")
    wait_for(lambda: list(Path("out/.millpond/joint").glob("*/ready-*")), "the preparation")
    return servers, client


def test_a_step_moves_to_another_store(store, other):
    commit(store.stream("s"), 0, until="drained")
    with store.transaction() as tx:
        raw = tx.claim(store.stream("s"))
        tx.write(other.stream("s"), 0).put("x", raw["x"][...])
        tx.remove(raw)
        assert both() == UNMOVED
    tx.wait()
    assert both() == MOVED
    raw.close()
    tx.wait("drained")
    assert (drained_steps("out", "s"), drained_steps("other", "s")) == MOVED
    await_settled()
    assert list(Path("out/.millpond/joint").iterdir()) == []


def test_it_may_claim_from_the_second_store_and_use_a_third(store, other):
    commit(other.stream("s"), 0)
    with millpond.open("third") as third, store.transaction() as tx:
        tx.remove(tx.claim(other.stream("s")))
        share(tx.write(third.stream("s"), 0), store)
        share(tx.write(store.stream("s"), 0), store)
    tx.wait()
    assert (both(), whole_steps("third")) == (UNMOVED, [0])


def test_many_are_in_flight_and_close_waits_for_them():
    with millpond.open("other") as other, millpond.open("out") as store:
        for number in range(30):
            with store.transaction() as tx:
                share(tx.write(store.stream("s"), number), store)
                share(tx.write(other.stream("s", keep=2), number), store)
    assert (drained_steps("out", "s"), drained_steps("other", "s")) == (list(range(30)), [28, 29])


@pytest.mark.parametrize("flawed", STORES)
def test_a_flaw_in_either_aborts_both(store, other, flawed):
    with store.transaction() as tx:
        for path, own in zip(STORES, (store, other), strict=True):
            tx.write(own.stream("s"), 0).put("x", [1], shape=2 if path == flawed else 1, start=0)
    with pytest.raises(millpond.Aborted, match="hole"):
        tx.wait()
    await_settled()
    assert both() == ([], [])


def test_aborting_a_step_in_the_second_store_aborts_all(store, other):
    with store.transaction() as tx:
        reserved = tx.write(store.stream("s"), 0).reserve("x", "i4", 1)
        tx.write(other.stream("s"), 0).abort("diverged")
    with pytest.raises(millpond.Aborted, match="diverged"):
        tx.wait()
    assert (both(), reserved.flags.writeable) == (([], []), False)


def test_a_group_uses_both_stores(ranks):
    def work(member):
        with member.open("out") as store, member.open("other") as other:
            for number in range(5):
                with store.transaction("output") as tx:
                    share(tx.write(store.stream("s"), number), store)
                    share(tx.write(other.stream("s"), number), store)
            tx.wait()

    ranks(3, work)
    assert both() == (list(range(5)), list(range(5)))


def test_a_group_needs_the_other_store_as_a_group_and_from_all(puppet):
    ranks = group(puppet, 2)
    together(ranks, "tx = store.transaction('a'); share(tx.write(s, 0), store)")
    with pytest.raises(millpond.Invalid, match="as a group"):
        ranks[0]("tx.write(millpond.open('other').stream('s'), 0)")
    together(ranks, "other = millpond.open('other', group='job', rank=store.rank, size=2)")
    ranks[0]("tx.write(other.stream('s'), 0).put('x', content(0))")
    together(ranks, "tx.commit()")
    for rank in ranks:
        with pytest.raises(millpond.Aborted, match="same stores"):
            rank("tx.wait()")
    again = (
        "with store.transaction('a') as tx: [share(tx.write(o.stream('s'), 1), o) for o in (store, other)]"
    )
    together(ranks, f"{again}\ntx.wait()")
    assert both() == ([1], [1])


def test_a_client_that_dies_before_its_commit_changes_nothing(spawn, puppet):
    _, client = about_to_move(spawn, puppet)
    client.kill()
    assert both() == UNMOVED
    successor = puppet().open()
    successor("other = millpond.open('other')")
    successor(MOVE + "    tx.commit(); tx.wait()")
    assert both() == MOVED


@pytest.mark.parametrize("slow", STORES)
def test_a_timeout_and_status_name_the_store_that_is_awaited(spawn, puppet, slow):
    servers, client = in_doubt(spawn, puppet, slow, failure_timeout=60)
    if slow == "other":
        assert (
            f"in doubt   the transaction waits for the store {Path(slow).resolve()}"
            in cli("status", "out").stdout
        )
        assert whole_steps("out") == [0]
    else:
        assert whole_steps("other") == []
    with pytest.raises(millpond.Timeout, match=str(Path(slow).resolve())):
        client("tx.wait(timeout=0.05)")
    servers[slow].send_signal(signal.SIGCONT)
    client("tx.wait()")
    assert both() == MOVED


@pytest.mark.parametrize("slow", STORES)
def test_the_stores_settle_without_the_client(spawn, puppet, slow):
    servers, client = in_doubt(spawn, puppet, slow, failure_timeout=60)
    client.kill()
    servers[slow].send_signal(signal.SIGCONT)
    await_settled()
    assert both() == MOVED


@pytest.mark.parametrize("slow", STORES)
@pytest.mark.parametrize("victim", STORES)
def test_a_client_outlives_either_server(spawn, puppet, slow, victim):
    servers, client = in_doubt(spawn, puppet, slow, failure_timeout=60)
    servers.pop(victim).kill()
    for server in servers.values():
        server.send_signal(signal.SIGCONT)
    client("tx.wait()")
    await_settled()
    assert both() == MOVED


@pytest.mark.parametrize("slow", STORES)
def test_a_store_gives_up_on_one_that_is_gone_for_good(spawn, puppet, slow):
    servers, client = in_doubt(spawn, puppet, slow, failure_timeout=3)
    client.kill()
    servers[slow].kill()
    await_settled()
    assert both() == UNMOVED
    serve(spawn, slow)
    cli("drain", slow)
    await_settled()
    assert both() == UNMOVED


@pytest.mark.parametrize("slow", STORES)
def test_a_prepared_store_keeps_its_word_after_losing_its_buffer(spawn, puppet, slow):
    (ready,) = set(STORES) - {slow}
    servers, client = in_doubt(spawn, puppet, slow, failure_timeout=60)
    folders = status(ready)["servers"][0]["paths"]
    client.kill()
    servers[ready].kill()
    for folder in folders:
        shutil.rmtree(folder)
    (line,) = status(ready)["in_doubt"]
    assert str(Path(slow).resolve()) in line

    servers[slow].send_signal(signal.SIGCONT)
    wait_for(lambda: not list(Path("out/.millpond/joint").glob("*.open")), "the outcome")
    assert drained_steps("out", "s") or drained_steps("other", "s")
    serve(spawn, ready)
    await_settled()
    assert both() == MOVED
