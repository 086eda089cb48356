"""Claims: read and lock a step, write the result and remove the original, all or nothing."""

import numpy as np
import pytest

import millpond
from deals import group, serve
from mishaps import (
    checked,
    commit,
    content,
    damage,
    obstruct,
    share,
    status,
    together,
    unobstruct,
    whole_steps,
)
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets", "clusters"]

CLAIM = """
    tx = store.transaction()
    raw = tx.claim(s)
    tx.write(store.stream("t"), raw.number).put("x", raw["x"][...])
    tx.remove(raw)
    raw.number
"""


def work_off(store, name="default", remove=True):
    """Copy steps of "s" to the stream `name` until there are no more, and return their numbers."""
    numbers = []
    while True:
        with store.transaction() as tx:
            if (raw := tx.claim(store.stream("s"), name)) is None:
                return numbers
            share(tx.write(store.stream(name), checked(raw)), store)
            if remove:
                tx.remove(raw)
        tx.wait()
        numbers.append(raw.number)


def produce(*numbers):
    with millpond.open("out") as store:
        commit(store.stream("s"), *numbers)


def test_competing_claimants_that_start_first_get_each_step_once(spawn, puppet):
    serve(spawn, "out")
    workers = [puppet().open() for _ in range(3)]
    for worker in workers:
        worker.begin("from test_claims import work_off; work_off(store)")
    produce(*range(30))
    assert sorted(number for worker in workers for number in worker.result()) == list(range(30))
    cli("down", "out")
    assert (drained_steps("out", "s"), whole_steps(stream="default")) == ([], list(range(30)))


def test_a_step_is_locked_until_the_outcome(store):
    s = store.stream("s")
    commit(s, 0, 1)
    s.finish()
    first, second, third = (store.transaction() for _ in range(3))
    assert (first.claim(s).number, second.claim(s).number) == (0, 1)
    with pytest.raises(millpond.Timeout, match='"s"'):
        third.claim(s, timeout=0.05)
    first.abort()
    second.commit()
    assert third.claim(s).number == 0
    third.commit()
    assert work_off(store) == []
    assert s.steps() == [0, 1]


def test_an_abort_keeps_the_original_and_drops_the_result(store):
    s = store.stream("s")
    commit(s, 0)
    with pytest.raises(ZeroDivisionError), store.transaction() as tx:
        tx.remove(tx.claim(s))
        share(tx.write(store.stream("t"), 0), store)
        raise ZeroDivisionError
    s.finish()
    assert (whole_steps(), whole_steps(stream="t")) == ([0], [])
    assert work_off(store) == [0]


def test_one_transaction_claims_several_steps(store):
    s = store.stream("s")
    commit(s, 0, 1, 2)
    s.finish()
    with store.transaction() as tx:
        steps = list(iter(lambda: tx.claim(s), None))
        tx.write(store.stream("sum"), 0).put("x", sum(step.number for step in steps))
        for step in steps:
            tx.remove(step)
    tx.wait()
    assert (s.steps(), int(store.stream("sum")[0]["x"])) == ([], 3)


def test_what_is_done_is_remembered_in_the_directory():
    produce(0, 1)
    with millpond.open("out") as store:
        assert work_off(store, remove=False) == [0, 1]
    produce(2)
    with millpond.open("out") as store:
        assert work_off(store, remove=False) == [2]
        assert work_off(store, "other", remove=False) == [0, 1, 2]


def enrol(store, *names):
    for name in names:
        with store.transaction() as tx, pytest.raises(millpond.Timeout):
            tx.claim(store.stream("s"), name, timeout=0.01)


def test_each_name_gets_every_step_before_it_is_removed(store):
    s = store.stream("s")
    enrol(store, "plots", "spectra")
    commit(s, 0, 1, 2)
    s.finish()
    assert work_off(store, "plots") == [0, 1, 2]
    assert whole_steps() == [0, 1, 2]
    assert work_off(store, "spectra", remove=False) == [0, 1, 2]
    store.drain()
    assert s.steps() == drained_steps("out", "s") == []


def test_a_name_holds_back_keep_until_it_is_forgotten(store):
    s = store.stream("s", keep=1)
    enrol(store, "plots", "away")
    commit(s, 0, 1, 2)
    s.finish()
    assert work_off(store, "plots", remove=False) == [0, 1, 2]
    assert s.steps() == [0, 1, 2]
    s.unfollow("away")
    assert s.steps() == [2]


def test_a_step_that_keep_would_displace_comes_back_when_its_result_is_lost(cluster, puppet):
    cluster.start(1)
    worker = puppet().open(stream={"keep": 1}, node="n0")
    worker("from test_claims import enrol; enrol(store, 'default'); commit(s, 0, 1, until='drained')")
    worker("t = store.stream('t'); commit(t, 9, until='drained')")
    obstruct("t")
    worker("tx = store.transaction(); raw = tx.claim(s); tx.write(t, 0).put('x', content(7)); tx.remove(raw)")
    assert worker("tx.commit(); tx.wait(); s.steps()") == [1]
    damage(cluster.folder(0), content(7))
    unobstruct("t")
    wait_for(lambda: whole_steps() == [0, 1], "the original to come back")
    assert whole_steps(stream="t") == [9]


def test_until_finish_outlasts_the_writers_close():
    produce(0)
    with millpond.open("out") as store:
        s = store.stream("s")
        assert work_off(store) == [0]
        with store.transaction() as tx:
            with pytest.raises(millpond.Timeout):
                tx.claim(s, until="finish", timeout=0.05)
            s.finish()
            assert tx.claim(s, until="finish") is None


def test_the_writers_death_is_raised_after_its_steps(store, puppet):
    commit(store.stream("other"), 0)
    writer = puppet().open()
    writer("commit(s, 0)")
    writer.kill()
    with pytest.raises(millpond.WriterLost):
        work_off(store)
    assert whole_steps(stream="default") == [0]


@pytest.mark.parametrize("embedded", [False, True])
def test_a_dead_claimants_step_goes_to_another(spawn, puppet, embedded):
    produce(0, 1)
    if not embedded:
        serve(spawn, "out")
    first = puppet().open()
    assert first(CLAIM) == 0
    second = puppet().open()
    assert second(CLAIM) == 1
    second("tx.commit(); tx.wait()")
    second.begin(CLAIM)
    first.kill()
    assert second.result() == 0
    second("tx.commit(); tx.wait()")
    assert (whole_steps(), whole_steps(stream="t")) == ([], [0, 1])


@pytest.mark.parametrize("rival_commits", ["before", "after"])
def test_a_stalled_claimant_cannot_commit(spawn, puppet, rival_commits):
    produce(0)
    serve(spawn, "out", failure_timeout=2)
    stalled, rival = puppet().open(failure_timeout=2), puppet().open(failure_timeout=2)
    stalled("tx = store.transaction(); raw = tx.claim(s); tx.write(store.stream('stale'), 0).put('x', 1)")
    stalled.stop()
    assert rival(CLAIM) == 0
    if rival_commits == "before":
        rival("tx.commit(); tx.wait()")
    stalled.wake()
    with pytest.raises(millpond.Aborted, match="silent"):
        stalled("tx.write(store.stream('t'), checked(raw)); tx.remove(raw); tx.commit(); tx.wait()")
    rival("tx.commit(); tx.wait()")
    assert (whole_steps(), whole_steps(stream="t"), whole_steps(stream="stale")) == ([], [0], [])


def test_a_group_claims_as_one_beside_a_single_process(spawn, puppet):
    serve(spawn, "out")
    ranks, single = group(puppet, 3), puppet().open()
    produce(*range(20))
    together([*ranks, single], "from test_claims import work_off")
    assert single(CLAIM.replace('"t"', '"default"')) == 0
    for rank in ranks:
        rank.begin("work_off(store)")
    by_single = [0, *single("tx.commit(); work_off(store)")]
    by_group = [rank.result() for rank in ranks]
    assert by_group[0] == by_group[1] == by_group[2]
    assert sorted(by_group[0] + by_single) == whole_steps(stream="default") == list(range(20))
    assert whole_steps() == []


@pytest.mark.parametrize("voted", [False, True])
def test_a_groups_claim_is_freed_when_one_member_dies(spawn, puppet, voted):
    produce(0)
    serve(spawn, "out")
    ranks = group(puppet, 2)
    source = "tx = store.transaction('a'); raw = tx.claim(s); share(tx.write(store.stream('t'), 0), store)"
    assert together(ranks, f"{source}; tx.remove(raw); raw.number") == [0, 0]
    if voted:
        ranks[0]("tx.commit()")
    ranks[1].kill()
    with millpond.open("out") as store:
        assert work_off(store) == [0]
    with pytest.raises(millpond.Aborted, match="rank 1"):
        ranks[0]("tx.commit(); tx.wait()")
    assert whole_steps() == whole_steps(stream="t") == []


def test_a_claim_outlives_the_root(cluster, puppet):
    root = cluster.start(3).root()
    produce(0, 1)
    holder, rival = (puppet().open(node=f"n{node}") for node in (root, (root + 1) % 3))
    assert holder(CLAIM) == 0
    cluster.lose(root)
    assert rival(CLAIM) == 1
    together([holder, rival], "tx.commit(); tx.wait()")
    assert (whole_steps(), whole_steps(stream="t")) == ([], [0, 1])


def test_a_claimed_step_stays_readable_after_its_removal(store):
    s = store.stream("s")
    commit(s, 0)
    with store.transaction() as tx:
        tx.remove(raw := tx.claim(s))
    tx.wait("drained")
    assert (s.steps(), checked(raw)) == ([], 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"name": ""}, "claimant"),
        ({"name": np.int8(1)}, "text"),
        ({"until": "ever"}, "until"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": "soon"}, "timeout"),
        ({"stream": "s"}, "store.stream"),
    ],
)
def test_bad_input_claims_nothing(store, options, words):
    s = store.stream("s")
    commit(s, 0)
    with store.transaction() as tx:
        with pytest.raises(millpond.Invalid, match=words):
            tx.claim(**{"stream": s, **options})
        assert tx.claim(s).number == 0


def test_a_dead_claimants_step_does_not_wait_for_a_rank_that_never_came(puppet, store):
    commit(store.stream("s"), 0)
    first = puppet().open(group="team", run="1", rank=0, size=2)
    first("tx = store.transaction('work'); tx.claim(s); tx.commit()")
    wait_for(lambda: "not joined" in str(status()["servers"][0]["pending"]))
    first.kill()
    with store.transaction() as tx:
        assert tx.claim(store.stream("s"), timeout=30).number == 0
