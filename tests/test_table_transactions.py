"""Tables in transactions, alone and in groups, and through crashes."""

import shutil
import sqlite3
from contextlib import closing

import pytest

import millpond
from mishaps import resumed, together, whole_steps
from support import cli, drained_steps, wait_for

pytest_plugins = ["puppets", "clusters"]


def test_a_transaction_takes_effect_whole_or_not_at_all(store, tmp_path):
    with millpond.open(tmp_path / "other") as other:
        t, far = store.table("t", key=int, indexes={"i": int}), other.table("far", key=str)
        t.put_many([1, 2], [b"one", b"two"])

        def fill(tx):
            own = tx.table(t)
            own.put(3, own.get(1), index={"i": 30})
            own.delete(1)
            own.index("i").add(2, 20)
            tx.table(far).put_many(["k"], [b"v"])
            tx.write(store.stream("s"), 0).put("x", 1)
            assert own.get_many([1, 3]) == [None, b"one"]
            assert (t.get_many([1, 3]), far.first()) == ([b"one", None], None)
            return own

        with store.transaction() as tx:
            with pytest.raises(millpond.Invalid, match="scan the table"):
                fill(tx).scan()
            with pytest.raises(millpond.Invalid, match="must come from"):
                tx.table("t")
            tx.abort()
        assert store.stream("s").steps() == []
        with store.transaction() as tx:
            own = fill(tx)
        tx.wait()
        assert list(t.index("i").scan()) == [(20, 2, b"two"), (30, 3, b"one")]
        assert (t.get(1), far.get("k"), store.stream("s").steps()) == (None, b"v", [0])
        with pytest.raises(millpond.Invalid, match="has ended"):
            own.put(4, b"")


@pytest.mark.parametrize("before", [None, b"old"])
def test_a_changed_read_is_a_conflict(store, before):
    t = store.table("t", key=int)
    if before:
        t.put(1, before)
    with pytest.raises(millpond.Conflict, match="record 1"), store.transaction() as tx:
        assert tx.table(t).get(1) == before
        tx.table(t).put(2, b"derived")
        tx.write(store.stream("s"), 0).put("x", 1)
        t.put(1, b"new")
    assert (list(t.scan()), store.stream("s").steps()) == ([(1, b"new")], [])


def test_two_processes_race_for_unique_values_and_a_counter(cluster, puppet):
    cluster.start(3)
    racers = [puppet().open(node=f"n{number}") for number in range(2)]
    for number, racer in enumerate(racers):
        racer(f"me = {number}; t = store.table('t', key=int, indexes={{'u': millpond.Unique(int)}})")
    race = """
        won = []
        for value in range(60):
            with suppress(millpond.Conflict):
                t.put(2 * value + me, b"", index={"u": value})
                won.append((value, 2 * value + me, b""))
            while True:
                with suppress(millpond.Conflict):
                    with store.transaction() as tx:
                        tx.table(t).put(-1, b"%d" % (int(tx.table(t).get(-1) or 0) + 1))
                    tx.wait()
                    break
        won
    """
    won = sorted(entry for own in together(racers, race) for entry in own)
    assert [value for value, _, _ in won] == list(range(60))
    assert racers[0]("list(t.index('u').scan())") == won
    assert racers[1]("list(t.scan())") == [(-1, b"120"), *((key, b"") for _, key, _ in won)]


SAVE = """
    import itertools
    t = store.table("t", key=(int, int), indexes={"rank": int}, splits=[(3,), (6,)])

    def save(numbers, until="committed"):
        for number in numbers:
            with store.transaction("save") as tx:
                share(tx.write(s, number), store)
                tx.table(t).put((number, store.rank), b"saved", index={"rank": store.rank})
            tx.wait(until)
            Path(f"committed.{number}").touch()
            time.sleep(0.02)
"""


@pytest.mark.parametrize("crash", ["killed", "wiped"])
@pytest.mark.parametrize("servers", [0, 3])
def test_a_groups_step_and_records_are_whole_after_a_crash(cluster, memory_dir, out, servers, crash):
    if servers:
        cluster.start(servers)
    ranks = cluster.writers([0, servers // 2])
    together(ranks, SAVE)
    together(ranks, "save(range(2), 'drained')")
    for rank in ranks:
        rank.begin("save(itertools.count(2))")
    wait_for(out.with_name("committed.8").exists)
    cli("drain", "out")
    drained = drained_steps("out", "s")
    wait_for(out.with_name(f"committed.{drained[-1] + 3}").exists)
    # A rank that outlived all servers would start one.
    victims = [*(rank.process for rank in ranks), *cluster.servers.values()]
    for victim in victims:
        victim.popen.kill()
    for victim in victims:
        victim.wait()

    if crash == "wiped":
        for folder in memory_dir.iterdir():
            shutil.rmtree(folder)
        kept = len(drained)
    else:
        kept = len(list(out.parent.glob("committed.*")))
        if servers:
            cluster.restart()
        cli(*(["down", "out"] if servers else ["drain", "out", "--node=n0"]))

    steps = whole_steps()
    records = [(number, rank) for number in steps for rank in range(2)]
    assert [key for key, _ in millpond.open(out, mode="r").table("t").scan()] == records
    # The next run finishes any renames that the crash cut short.
    assert resumed(node="n0", failure_timeout="1s") == steps[-1]
    assert steps == drained_steps("out", "s") == list(range(len(steps))) and len(steps) >= kept >= 9
    with closing(sqlite3.connect(out / "t.db")) as db:
        found = db.execute("SELECT key_0, rank FROM records JOIN by_rank USING (id) ORDER BY id").fetchall()
    assert found == records
