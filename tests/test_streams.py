"""A stream's options, retention, draining and rewinding."""

import numpy as np
import pytest

import millpond
from samples import write_step
from support import drained_steps, listed_steps, wait_for


def test_options_are_stored_and_omitting_one_changes_nothing(out):
    with millpond.open(out) as store:
        assert store.stream("s").options == {"keep": "all", "drain": "eager", "priority": 0}
        store.stream("s", keep=np.int64(2), drain="lazy")
        write_step(store.stream("s", priority=-5), 0)
    with millpond.open(out) as store:
        assert store.streams() == ["s"]
        assert store.stream("s").options == {"keep": 2, "drain": "lazy", "priority": -5}
        assert store.stream("s", keep="all").options == {"keep": "all", "drain": "lazy", "priority": -5}


def test_bad_options_and_names(store):
    for option, value in [("keep", 0), ("keep", -1), ("keep", 1.5), ("keep", True), ("drain", "soon")]:
        with pytest.raises(millpond.Invalid, match=option):
            store.stream("s", **{option: value})
    for name in ["", "..", "a/b", "zarr.json", ".millpond", "n" * 256, None]:
        with pytest.raises(millpond.Invalid):
            store.stream(name)
    assert store.streams() == []


def test_keep_retains_the_highest_steps(store, out):
    stream = store.stream("s", keep=3)
    for number in range(0, 100, 10):
        write_step(stream, number)
    assert stream.steps() == [70, 80, 90]
    with pytest.raises(millpond.NotFound):
        stream[60]
    store.drain()
    assert drained_steps(out, "s") == [70, 80, 90]
    assert store.stream("s", keep=1).steps() == [90]
    store.close()
    assert drained_steps(out, "s") == [90]


def test_an_eager_stream_drains_unasked(store, out):
    write_step(store.stream("s"), 0)
    wait_for(lambda: drained_steps(out, "s") == [0])


def test_a_lazy_stream_drains_only_when_asked(store, out):
    lazy, eager = store.stream("lazy", drain="lazy"), store.stream("eager")
    first = write_step(lazy, 0)
    write_step(eager, 0)
    wait_for(lambda: drained_steps(out, "eager"))
    assert drained_steps(out, "lazy") == []
    listed = listed_steps(out, "lazy")[0]
    assert (listed["buffered"], listed["drained"]) == (True, False)

    for number, ask in enumerate([lambda: first.wait("drained"), store.drain, store.close]):
        if number:
            write_step(lazy, number)
        assert number not in drained_steps(out, "lazy")
        ask()
        assert number in drained_steps(out, "lazy")


def test_a_lazy_stream_drains_when_room_is_needed(out):
    with millpond.open(out, memory="8M", timeout=60) as store:
        stream = store.stream("s", drain="lazy")
        for number in range(30):
            write_step(stream, number, a=np.full(1 << 20, number, "u1"))
        wait_for(lambda: drained_steps(out, "s"))
        assert [set(stream[number]["a"][::4096]) for number in stream] == [{n} for n in range(30)]


def test_a_step_that_displaces_another_satisfies_its_drain(store, out):
    stream = store.stream("s", keep=1, drain="lazy")
    displaced = write_step(stream, 0)
    write_step(stream, 1)
    displaced.wait("drained")
    assert drained_steps(out, "s") == [1]


def test_a_step_that_exists_is_refused(store):
    stream = store.stream("s")
    write_step(stream, 5, a=1)
    with pytest.raises(millpond.Exists, match="rewind") as caught:
        write_step(stream, 5, a=2)
    assert caught.value.step == 5
    write_step(stream, 4)
    assert (stream.steps(), stream[5]["a"][()]) == ([4, 5], 1)


def test_a_rerun_from_scratch_does_not_displace_kept_checkpoints(ranks, out):
    def from_scratch(member):
        try:
            with member.open(out) as store:
                stream = store.stream("s", keep=2)
                for number in range(5):
                    with stream.write(number) as w:
                        w.append("a", [member.rank])
        except millpond.Exists as error:
            return error

    assert ranks(2, from_scratch) == [None, None]
    for error in ranks(3, from_scratch):
        assert error.step == 0
        assert "rewind" in str(error)
    stream = millpond.open(out, mode="r").stream("s")
    assert (stream.steps(), stream[4].ranks) == ([3, 4], 2)


@pytest.mark.parametrize("drain", ["eager", "lazy"])
def test_rewind_drops_the_steps_above(store, out, drain):
    stream = store.stream("s", drain=drain)
    for number in range(4):
        write_step(stream, number)
    store.drain()
    write_step(stream, 4)
    stream.rewind(9)
    assert stream.steps() == [0, 1, 2, 3, 4]
    stream.rewind(1)
    assert stream.steps() == [0, 1]
    assert set(drained_steps(out, "s")) <= {0, 1}
    write_step(stream, 2, again=True)
    store.close()

    with millpond.open(out) as store:
        stream = store.stream("s")
        assert (stream.steps(), list(stream[2])) == ([0, 1, 2], ["again"])
        with pytest.raises(millpond.Invalid):
            stream.rewind(-2)
        stream.rewind(-1)
        assert stream.steps() == drained_steps(out, "s") == []
