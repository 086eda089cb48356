"""Sub-transactions: parts of a step that some ranks write."""

import numpy as np
import pytest

import millpond
from deals import group
from mishaps import MIB, content, status, together
from support import cli, wait_for

pytest_plugins = ["puppets", "clusters"]


def begun(puppet, size):
    """A group that has step 0 open as `w`."""
    ranks = group(puppet, size)
    together(ranks, "w = s.write(0); w.append('coarse', [store.rank])")
    return ranks


def step_0():
    step = millpond.open("out", mode="r").stream("s")[0]
    return {name: variable[...].tolist() for name, variable in step.items()}, step.missing


def test_subsets_by_list_and_by_count_overlap_and_change(ranks):
    def work(member):
        with member.open("out") as store:
            for number in range(4):
                with store.stream("s").write(number) as w:
                    listed = [number, (number + 1) % 4]
                    if member.rank in listed:
                        with w.sub("listed", np.array(listed)) as sub:
                            sub.put("a", [member.rank], shape=2, start=listed.index(member.rank))
                    if member.rank != number:
                        with w.sub("counted", count=3) as sub:
                            sub.append("b", [member.rank])
                        sub.wait()

    ranks(4, work)
    s = millpond.open("out", mode="r").stream("s")
    assert s.steps() == [0, 1, 2, 3]
    for number in s:
        assert s[number]["a"][...].tolist() == [number, (number + 1) % 4]
        assert s[number]["b"][...].tolist() == [rank for rank in range(4) if rank != number]
        assert not s[number].missing


def test_it_has_the_writers_calls_in_a_step_of_a_transaction(store):
    s, later = store.stream("s"), np.arange(1e5)
    with store.transaction() as tx:
        with tx.write(s, 0).sub("fine", ranks=[0]) as sub:
            sub.put("later", later, copy=False)
            sub.append("rows", b"ab")
            reserved = sub.reserve("reserved", "i2", 2)
            reserved[:] = 5
            sub.attrs["level"] = 1
        sub.wait()
        assert sub.done() and not reserved.flags.writeable
        assert s.steps() == []
        still_open = tx.write(s, 1).sub("open", count=1)
        still_open.put("x", 3)
    tx.wait()
    assert np.array_equal(s[0]["later"], later)
    assert (bytes(s[0]["rows"][...]), s[0]["reserved"][...].tolist()) == (b"ab", [5, 5])
    assert (s[0].attrs, int(s[1]["x"])) == ({"level": 1}, 3)


def test_a_rank_off_the_list_is_refused(puppet):
    ranks = begun(puppet, 3)
    with pytest.raises(millpond.Denied, match="rank 0 is not on its list"):
        ranks[0]("w.sub('fine', ranks=[1, 2])")
    together(ranks[1:], "with w.sub('fine', ranks=[1, 2]) as sub: sub.append('fine', [store.rank])")
    together(ranks, "w.commit(); w.wait()")
    assert step_0() == ({"coarse": [0, 1, 2], "fine": [1, 2]}, ())


@pytest.mark.parametrize(
    ("declarations", "words"),
    [
        (["ranks=[0, 1]", "ranks=[0, 1]", "ranks=[0, 1, 2]"], "disagree"),
        (["ranks=[0, 2]", None, None], "rank 2 is on its list"),
        (["count=2", "count=2", "count=2"], "count is 2, and 3 wrote"),
        (["count=2", None, None], "count is 2, and 1 wrote"),
    ],
)
def test_the_wrong_members_abort_the_step(puppet, declarations, words):
    ranks = begun(puppet, 3)
    for rank, declaration in zip(ranks, declarations, strict=True):
        if declaration:
            rank(f"with w.sub('fine', {declaration}) as sub: sub.append('fine', [store.rank])")
    together(ranks, "w.commit()")
    for rank in ranks:
        with pytest.raises(millpond.Aborted, match=f'"fine".*{words}'):
            rank("w.wait()")


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ("sub.abort('diverged')", "diverged"),
        ("sub.put('fine', [-1], shape=3, start=1)", "shape"),
        ("sub.put('fine', [-1], shape=2, start=0)", "overlap"),
    ],
)
def test_a_failed_one_is_written_again(puppet, mistake, words):
    ranks = begun(puppet, 3)
    ranks[0]("with w.sub('fine', [0, 1]) as sub: sub.put('fine', [-1], shape=2, start=0); sub.put('old', 1)")
    ranks[1](f"with w.sub('fine', [0, 1]) as sub: {mistake}")
    for rank in ranks[:2]:
        with pytest.raises(millpond.Aborted, match=words):
            rank("sub.wait()")
    again = "with w.sub('fine', [0, 1]) as sub: sub.put('fine', [store.rank + 5], shape=2, start=store.rank)"
    together(ranks[:2], again + "\nsub.wait()")
    together(ranks, "w.commit(); w.wait()")
    assert step_0() == ({"coarse": [0, 1, 2], "fine": [5, 6]}, ())


def test_a_failed_one_that_is_required_aborts_the_step(store):
    with store.stream("s").write(0) as w, pytest.raises(ZeroDivisionError), w.sub("fine", count=1):
        raise ZeroDivisionError
    with pytest.raises(millpond.Aborted, match=r'"fine".*ZeroDivisionError'):
        w.wait()
    assert store.stream("s").steps() == []


def test_the_rest_commits_without_an_optional_one(puppet):
    ranks = begun(puppet, 2)
    together(ranks, "with w.sub('good', count=2, optional=True) as sub: sub.append('good', [store.rank])")
    ranks[0]("w.put('x', [1], shape=2, start=0, fill=-1)")
    ranks[0]("with w.sub('bad', [0, 1], optional=True) as sub: sub.put('x', [2], shape=2, start=1)")
    ranks[1]("w.sub('bad', [0, 1], optional=True).abort()")
    together(ranks, "w.commit(); w.wait()")
    expected = ({"coarse": [0, 1], "good": [0, 1], "x": [1, -1]}, ("bad",))
    assert step_0() == expected
    together(ranks, "store.close()")
    assert step_0() == expected
    assert step_0()[1].subs == ["bad"]


def test_a_timeout_names_the_ranks_and_their_death_ends_the_wait(puppet):
    ranks = group(puppet, 3)
    together(ranks, "w = s.write(0, partial=True); w.append('coarse', [store.rank])")
    ranks[0]("with w.sub('fine', [0, 2]) as sub: sub.append('fine', [0])")
    with pytest.raises(millpond.Timeout, match=r'"fine" waits for the ranks \[2\]'):
        ranks[0]("sub.wait(timeout=0.05)")
    ranks.pop().kill()
    with pytest.raises(millpond.Aborted, match="rank 2"):
        ranks[0]("sub.wait()")
    together(ranks, "w.commit(); w.wait()")
    assert step_0() == ({"coarse": [0, 1]}, ("fine", 2))


@pytest.mark.parametrize("moment", ["writing", "committed", "confirmed"])
def test_it_goes_to_another_server_when_its_own_is_lost(cluster, moment):
    ranks = cluster.start(3).writers([0, 1])
    together(ranks, "w = s.write(0); w.append('coarse', [store.rank])")
    ranks[1](f"sub = w.sub('fine', [1]); sub.put('fine', content(0, {4 * MIB}))")
    ranks[1](
        {"writing": "None", "committed": "sub.commit()", "confirmed": "sub.commit(); sub.wait()"}[moment]
    )
    cluster.lose(1)
    ranks[1]("sub.commit(); sub.wait()")
    together(ranks, "w.commit(); w.wait(); store.close()")
    cli("down", "out")
    assert step_0() == ({"coarse": [0, 1], "fine": content(0, 4 * MIB).tolist()}, ())


def test_an_aborted_ones_room_comes_back(out):
    with millpond.open(out, memory="16M") as store:
        s = store.stream("s", keep=1)
        for number in range(12):
            with s.write(number) as w:
                for attempt in range(2):
                    with w.sub("fine", count=1) as sub:
                        sub.put("x", content(number, 2 * MIB))
                        if attempt == 0:
                            sub.abort()
            w.wait("drained")
        wait_for(lambda: status()["undrained_bytes"] == status()["servers"][0]["overflow_used"] == 0)
        assert np.array_equal(s[11]["x"], content(11, 2 * MIB))


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("fine", {}, "either"),
        ("fine", {"ranks": [0], "count": 1}, "either"),
        ("fine", {"ranks": 1}, "count="),
        ("fine", {"ranks": "0"}, "list of ranks"),
        ("fine", {"ranks": [0.0]}, "integer"),
        ("fine", {"ranks": [0, -1]}, "at least 0"),
        ("fine", {"ranks": [0, 1]}, "not in a group"),
        ("fine", {"count": 0}, "at least 1"),
        ("fine", {"count": 2}, "group's size"),
        ("", {"count": 1}, "sub-transaction"),
        (None, {"count": 1}, "text"),
    ],
)
def test_bad_input_leaves_the_step_open(store, name, options, words):
    with store.stream("s").write(0) as w, pytest.raises(millpond.Invalid, match=words):
        w.sub(name, **options)
    w.wait()
    assert step_0() == ({}, ())


def test_calls_out_of_order(store):
    with store.stream("s").write(0) as w:
        with w.sub("fine", count=1) as sub:
            with pytest.raises(millpond.Exists, match="open"):
                w.sub("fine", count=1)
            with pytest.raises(millpond.Invalid, match="only a step"):
                sub.sub("finer", count=1)
        with pytest.raises(millpond.Invalid, match="committed"):
            sub.put("x", 1)
        with pytest.raises(millpond.Invalid, match="with its step"):
            sub.wait("drained")
    with pytest.raises(millpond.Invalid, match="committed"):
        w.sub("late", count=1)
