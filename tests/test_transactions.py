"""Transactions over several streams of one store, and partial ones."""

import gc
import shutil
import threading

import numpy as np
import pytest

import millpond
from deals import group
from mishaps import content, resumed, share, status, together, whole_steps
from support import drained_steps, wait_for

pytest_plugins = ["puppets"]

WRITE_BOTH = """
    tx = store.transaction("output")
    share(tx.write(s, {0}), store)
    share(tx.write(store.stream("t"), {0}), store)
"""


def test_steps_of_several_streams_appear_together(store):
    s, t = store.stream("s"), store.stream("t")
    with store.transaction() as tx:
        with tx.write(s, 0) as w:
            share(w, store)
        share(tx.write(s, 1), store)
        share(tx.write(t, 7), store)
        assert (s.steps(), t.steps(), tx.done(), w.done()) == ([], [], False, False)
    tx.wait()
    assert tx.done() and w.done()
    assert (whole_steps(), whole_steps(stream="t")) == ([0, 1], [7])


def test_a_writer_need_not_be_kept(store):
    s, later = store.stream("s"), np.arange(1e5)
    with store.transaction() as tx:
        tx.write(s, 0).put("x", [1, 2])
        tx.write(s, 1).attrs["time"] = 0.5
        tx.write(s, 2).put("x", later, copy=False)
        tx.write(s, 3).reserve("x", "i4", 3)[:] = 8
        reserved = tx.write(s, 4).reserve("x", "i4", 2)
        gc.collect()
        reserved[:] = 9
    with pytest.raises(ValueError, match="read-only"):
        reserved[0] = 0
    tx.wait()
    assert [s[number]["x"][...].tolist() for number in (0, 3, 4)] == [[1, 2], [8, 8, 8], [9, 9]]
    assert s[1].attrs == {"time": 0.5}
    assert np.array_equal(s[2]["x"], later)


@pytest.mark.parametrize("how", ["exception", "transaction", "step"])
def test_an_abort_takes_every_step(store, how):
    s, t = store.stream("s"), store.stream("t")
    with pytest.raises(ZeroDivisionError), store.transaction() as tx:
        reserved = tx.write(s, 0).reserve("x", "i4", 3)
        with tx.write(t, 0) as w:
            if how != "exception":
                (tx if how == "transaction" else w).abort("by zero")
                assert not reserved.flags.writeable
        raise ZeroDivisionError("by zero")
    with pytest.raises(millpond.Aborted, match="by zero"):
        tx.wait()
    assert (s.steps(), t.steps(), reserved.flags.writeable) == ([], [], False)
    with store.transaction() as again:
        share(again.write(s, 0), store)
    again.wait()
    assert whole_steps() == [0]


def test_leaving_the_block_after_an_abort_raises_nothing(store):
    with store.transaction() as tx, tx.write(store.stream("s"), 0) as w:
        w.abort()
    with pytest.raises(millpond.Aborted):
        tx.wait()


def test_a_dropped_transaction_aborts_and_close_tells(out):
    store = millpond.open(out)
    reserved = store.transaction().write(store.stream("s"), 0).reserve("x", "i4", 3)
    assert not reserved.flags.writeable
    with pytest.raises(millpond.Aborted, match="dropped"):
        store.close()
    assert whole_steps() == []


def test_a_flaw_in_one_step_aborts_the_others(store):
    with store.transaction() as tx:
        share(tx.write(store.stream("s"), 0), store)
        tx.write(store.stream("t"), 0).put("x", [1], shape=2, start=0)
    with pytest.raises(millpond.Aborted, match="hole"):
        tx.wait()
    assert whole_steps() == whole_steps(stream="t") == []


def test_of_two_that_write_one_step_only_the_first_commits(store):
    first = store.transaction()
    share(first.write(store.stream("s"), 0), store)
    with millpond.open("out") as rival, rival.transaction() as second:
        share(second.write(rival.stream("s"), 0), rival)
        share(second.write(rival.stream("t"), 0), rival)
        first.commit()
        first.wait()
        second.commit()
        with pytest.raises(millpond.Exists):
            second.wait()
    assert (whole_steps(), whole_steps(stream="t")) == ([0], [])


def test_a_step_moves_to_another_stream(store):
    s, t = store.stream("s"), store.stream("t")
    with s.write(0) as w:
        share(w, store)
    w.wait("drained")
    step = s[0]
    with store.transaction() as tx:
        tx.write(t, 0).put("x", step["x"][...])
        tx.remove(step)
    step.close()
    tx.wait("drained")
    assert (whole_steps(), whole_steps(stream="t")) == ([], [0])
    assert (drained_steps("out", "s"), drained_steps("out", "t")) == ([], [0])

    with store.transaction() as late:
        share(late.write(t, 1), store)
        late.remove(step)
    with pytest.raises(millpond.Conflict, match="removed"):
        late.wait()
    assert t.steps() == [0]


def test_threads_run_transactions_side_by_side(store):
    def work(first):
        for number in range(first, 40, 4):
            with store.transaction() as tx:
                share(tx.write(store.stream("s"), number), store)
                share(tx.write(store.stream("t"), number), store)

    threads = [threading.Thread(target=work, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    store.drain()
    assert whole_steps() == whole_steps(stream="t") == list(range(40))


def test_ranks_may_write_different_streams(ranks):
    def work(member):
        with member.open("out") as store:
            for number in range(3):
                with store.transaction("output") as tx:
                    share(tx.write(store.stream("s"), number), store)
                    if member.rank == 1:
                        tx.write(store.stream("t"), number).put("x", content(number))

    ranks(3, work)
    assert whole_steps() == whole_steps(stream="t") == [0, 1, 2]


def test_labels_do_not_wait_for_each_other(puppet):
    ranks = group(puppet, 2)
    begin = "{0} = store.transaction('{0}'); share({0}.write(store.stream('{0}'), 0), store); {0}.commit()"
    ranks[0](begin.format("slow"))
    together(ranks, begin.format("quick") + "; quick.wait()")
    assert (whole_steps(stream="slow"), whole_steps(stream="quick")) == ([], [0])
    ranks[1](begin.format("slow"))
    together(ranks, "slow.wait()")
    assert whole_steps(stream="slow") == [0]


def test_a_timeout_and_status_name_the_ranks_that_are_awaited(puppet):
    ranks = group(puppet, 4)
    together(ranks, WRITE_BOTH.format(0))
    together(ranks[::2], "tx.commit()")
    wait_for(lambda: "waits for 2 ranks: 1, 3" in str(status()["servers"][0]["pending"]))
    with pytest.raises(millpond.Timeout, match=r'"output".*waits for 2 ranks: 1, 3'):
        ranks[0]("tx.wait(timeout=0.05)")
    together(ranks, "tx.commit(); tx.wait()")
    assert whole_steps() == whole_steps(stream="t") == [0]


@pytest.mark.parametrize(
    ("mishap", "words"),
    [("abort", "rank 2: diverged"), ("kill", "rank 2 .*died"), ("stop", "rank 2 .*silent")],
)
def test_one_ranks_failure_aborts_all_streams(puppet, mishap, words):
    ranks = group(puppet, 3, failure_timeout=2 if mishap == "stop" else 10)
    together(ranks, WRITE_BOTH.format(0))
    together(ranks[:2], "tx.commit()")
    ranks[2]("tx.abort('diverged')") if mishap == "abort" else getattr(ranks[2], mishap)()
    for rank in ranks[:2]:
        with pytest.raises(millpond.Aborted, match=words):
            rank("tx.wait()")
    assert whole_steps() == whole_steps(stream="t") == []


def test_a_committed_transaction_outlives_its_job(puppet):
    ranks = group(puppet, 2)
    together(ranks, "store.stream('s', drain='lazy'); t = store.stream('t', drain='lazy')")
    together(ranks, WRITE_BOTH.format(0) + "    tx.commit(); tx.wait()")
    together(ranks, WRITE_BOTH.format(1))
    ranks[0]("tx.commit()")
    for rank in ranks:
        rank.stop()
    for rank in ranks:
        rank.kill()
    assert resumed() == 0
    assert drained_steps("out", "s") == drained_steps("out", "t") == [0]


def test_a_lazy_step_reaches_the_directory_with_its_eager_partner(puppet, memory_dir):
    (writer,) = group(puppet, 1)
    writer("t = store.stream('t', drain='lazy')")
    writer(WRITE_BOTH.format(0) + "    tx.commit()")
    wait_for(lambda: drained_steps("out", "s"))
    writer.kill()
    for folder in memory_dir.iterdir():
        shutil.rmtree(folder)
    assert whole_steps() == whole_steps(stream="t") == [0]


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("form", ["step", "transaction"])
def test_a_partial_one_commits_without_the_dead(puppet, form, victim):
    ranks = group(puppet, 4)
    together(ranks, "commit(s, 0)")
    begin = {
        "step": "tx = w = s.write({}, partial=True)",
        "transaction": "tx = store.transaction('output', partial=True); w = tx.write(s, {})",
    }[form] + "; w.put('x', [store.rank + 1], shape=4, start=store.rank); w.append('ids', [store.rank])"
    together(ranks, begin.format(1))
    ranks.pop(victim).kill()
    together(ranks, "tx.commit(); tx.wait()")
    together(ranks, begin.format(2) + "; tx.commit(); tx.wait()")
    together(ranks, "store.close()")

    with millpond.open("out") as store:
        s = store.stream("s")
        assert not s[0].missing
        for step in (s[1], s[2]):
            assert (step.missing, step.missing.ranks, step.missing.subs) == ((victim,), [victim], [])
            assert step["x"][...].tolist() == [0 if rank == victim else rank + 1 for rank in range(4)]
            assert step["ids"][...].tolist() == [rank for rank in range(4) if rank != victim]
        assert s.resume().number == 0


def test_a_partial_step_that_lacks_nobody_is_whole(puppet):
    ranks = group(puppet, 2)
    together(ranks, "with s.write(0, partial=True) as w: share(w, store)")
    together(ranks, "w.wait(); store.close()")
    assert resumed() == 0


def test_a_stalled_rank_learns_that_the_others_went_on(puppet):
    ranks = group(puppet, 2, failure_timeout=2)
    together(ranks, "w = s.write(0, partial=True); share(w, store)")
    ranks[1].stop()
    assert ranks[0]("w.commit(); w.wait(); s[0].missing.ranks") == [1]
    ranks[1].wake()
    with pytest.raises(millpond.Aborted, match="without rank 1"):
        ranks[1]("w.commit(); w.wait()")


def test_it_is_partial_only_if_all_say_so(puppet):
    ranks = group(puppet, 3)
    together(ranks, "w = s.write(0, partial=store.rank != 1); share(w, store)")
    together(ranks[:2], "w.commit()")
    wait_for(lambda: "waits for rank 2" in str(status()["servers"][0]["pending"]))
    ranks[2].kill()
    with pytest.raises(millpond.Aborted, match="rank 2"):
        ranks[0]("w.wait()")


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda store, tx: store.transaction(7), "label"),
        (lambda store, tx: store.transaction(""), "empty"),
        (lambda store, tx: store.transaction("x" * 10_000), "limit"),
        (lambda store, tx: tx.write("s", 0), "store.stream"),
        (lambda store, tx: tx.write(store.stream("s"), -1), "step number"),
        (lambda store, tx: tx.write(store.stream("s"), 1.5), "step number"),
        (lambda store, tx: tx.remove(0), "takes a step"),
        (lambda store, tx: tx.remove(None), "takes a step"),
        (lambda store, tx: tx.wait(), "until it is committed"),
        (lambda store, tx: tx.wait("soon"), "until"),
        (lambda store, tx: tx.write(millpond.open("out").stream("s"), 0), "once"),
    ],
)
def test_bad_input_leaves_the_transaction_open(store, call, words):
    with store.transaction() as tx:
        with pytest.raises(millpond.Invalid, match=words):
            call(store, tx)
        share(tx.write(store.stream("s"), 0), store)
    tx.wait()
    assert whole_steps() == [0]


def test_a_store_that_is_only_read_takes_no_part(store):
    reader = millpond.open("out", mode="r")
    with pytest.raises(millpond.Denied, match="read-only"):
        reader.transaction()
    with store.transaction() as tx, pytest.raises(millpond.Denied, match="read-only"):
        tx.claim(reader.stream("s"))


def test_a_step_is_written_once_and_nothing_after_the_commit(store):
    s = store.stream("s")
    with store.transaction() as tx:
        w = tx.write(s, 0)
        with pytest.raises(millpond.Exists):
            tx.write(s, 0)
    tx.wait()
    for call in (lambda: tx.write(s, 1), lambda: w.put("x", 1), lambda: tx.remove(s[0]), tx.abort):
        with pytest.raises(millpond.Invalid, match="committed"):
            call()
    with pytest.raises(millpond.Exists, match="rewind"), store.transaction() as tx:
        tx.write(s, 0)
