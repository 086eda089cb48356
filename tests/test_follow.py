"""Following a stream while it is written."""

import pytest

import millpond
from samples import write_step
from support import cli

pytest_plugins = ["puppets"]


def numbers(follower):
    return [step.number for step in follower]


def assert_waits(follower):
    with pytest.raises(millpond.Timeout):
        next(follower)


@pytest.mark.parametrize("mode", ["a", "r"])
def test_a_follower_may_start_before_the_writers(ranks, out, mode):
    def write(member):
        with member.open(out) as store:
            for number in range(20):
                with store.stream("s").write(number) as w:
                    w.append("a", [number + member.rank])

    millpond.open(out).close()
    with millpond.open(out, mode=mode) as store:
        follower = store.stream("s").follow()
        job = ranks.start(2, write)
        assert [step["a"][:].tolist() for step in follower] == [[n, n + 1] for n in range(20)]
    job.results()


def test_steps_come_in_commit_order_until_finish(store):
    stream = store.stream("s")
    follower = stream.follow()
    for number in (5, 1, 3):
        write_step(stream, number)
    stream.finish()
    assert numbers(follower) == [5, 1, 3]
    assert numbers(follower) == []


def test_an_end_that_a_fast_follower_has_not_reached_may_be_taken_back(store):
    stream = store.stream("s", drain="lazy")
    follower = stream.follow()
    for first in range(0, 300, 3):
        for number in range(first, first + 3):
            write_step(stream, number)
        stream.finish()
        assert [next(follower).number for _ in range(3)] == [first, first + 1, first + 2]
        stream.resume()
    stream.finish()
    assert numbers(follower) == []


def test_after(store):
    stream = store.stream("s")
    for number in range(4):
        write_step(stream, number)
    stream.finish()
    assert [numbers(stream.follow(after=after)) for after in (-1, 1, 3)] == [[0, 1, 2, 3], [2, 3], []]


def test_a_follower_goes_on_after_a_timeout(store):
    stream = store.stream("s")
    write_step(stream, 0)
    follower = stream.follow(timeout=0.05)
    assert next(follower).number == 0
    assert_waits(follower)
    write_step(stream, 1)
    assert next(follower).number == 1


@pytest.mark.parametrize("mode", ["a", "r"])
def test_an_earlier_close_ends_it_unless_it_waits_for_finish(out, mode):
    with millpond.open(out) as store:
        write_step(store.stream("s"), 0)
    stream = millpond.open(out, mode=mode).stream("s")
    assert numbers(stream.follow()) == [0]
    impatient, patient = stream.follow(until="finish", timeout=0.05), stream.follow(until="finish")
    assert next(impatient).number == 0
    assert_waits(impatient)

    with millpond.open(out) as store:
        write_step(store.stream("s"), 1)
        store.stream("s").finish()
    assert numbers(patient) == [0, 1]


def test_it_holds_back_keep_from_the_call_on(store):
    stream = store.stream("s", keep=1)
    follower = stream.follow()
    for number in range(5):
        write_step(stream, number)
    stream.finish()
    assert [step["n"][()] for step in follower] == [0, 1, 2, 3, 4]
    follower.close()
    assert stream.steps() == [4]


def test_with_skip_it_holds_nothing_back(store):
    stream = store.stream("s", keep=1)
    with stream.follow(skip=True) as follower:
        for number in range(5):
            write_step(stream, number)
        stream.finish()
        assert stream.steps() == [4]
        assert numbers(follower) == [4]


def test_from_the_directory_a_missed_step_is_an_error_unless_skipped(out, puppet):
    with millpond.open(out) as store:
        write_step(store.stream("s", keep=1), 0)
    reader = puppet().open(mode="r")
    reader("strict, skipping = (s.follow(skip=skip, until='finish') for skip in (False, True))")
    assert reader("next(strict).number, next(skipping).number") == (0, 0)

    # Awake, it would find the writer's server, which would keep the steps for it.
    reader.stop()
    with millpond.open(out) as store:
        for number in (1, 2, 3):
            write_step(store.stream("s"), number)
        store.stream("s").finish()
    reader.wake()
    with pytest.raises(millpond.NotFound, match="skip"):
        reader("next(strict)")
    assert reader("[step.number for step in skipping]") == [3]


def test_a_name_keeps_its_place_and_its_steps_across_restarts(out):
    with millpond.open(out) as store:
        stream = store.stream("s", keep=1)
        follower = stream.follow(name="plots")
        for number in range(4):
            write_step(stream, number)
        assert [next(follower).number for _ in range(2)] == [0, 1]
        follower.close()

    with millpond.open(out) as store:
        stream = store.stream("s")
        assert numbers(stream.follow(name="plots")) == [2, 3]
    with millpond.open(out) as store:
        stream = store.stream("s")
        assert numbers(stream.follow(name="plots")) == []
        for number in (4, 5):
            write_step(stream, number)
        assert 4 in stream
        stream.unfollow("plots")
        assert stream.steps() == [5]


def test_rewritten_steps_are_new_to_a_follower(store):
    stream = store.stream("s")
    follower = stream.follow()
    for number in range(3):
        write_step(stream, number)
        assert next(follower).number == number
    stream.rewind(0)
    write_step(stream, 1, again=True)
    stream.finish()
    assert [(step.number, list(step)) for step in follower] == [(1, ["again"])]


ENDINGS = {
    "falls off the end": ("pass", 0, None),
    "exits inside with": ("with store: sys.exit(0)", 0, None),
    "fails inside with": ("with store: sys.exit(3)", 3, millpond.WriterLost),
    "raises inside with": ("with store: 1 / 0", 1, millpond.WriterLost),
    "raises": ("1 / 0", 1, millpond.WriterLost),
    "is killed": ("os.kill(os.getpid(), 9)", -9, millpond.WriterLost),
}


@pytest.mark.parametrize(("ending", "status", "error"), ENDINGS.values(), ids=ENDINGS)
def test_how_the_writer_ends_decides_how_the_follower_does(python, out, ending, status, error):
    cli("up", out)
    try:
        with millpond.open(out, mode="r") as store:
            follower = store.stream("s").follow()
            code = f"""
                import millpond, os, sys
                store = millpond.open("out")
                with store.stream("s").write(0) as w:
                    w.put("a", 1)
                w.wait()
                {ending}
            """
            python(code).finish(status)
            assert next(follower)["a"][()] == 1
            with pytest.raises(error or StopIteration):
                next(follower)
    finally:
        cli("down", out)


def test_bad_arguments(store):
    for options in ({"after": -2}, {"after": 1.5}, {"name": ""}, {"until": "ever"}, {"timeout": "soon"}):
        with pytest.raises(millpond.Invalid):
            store.stream("s").follow(**options)
