"""Steps and variables, with NumPy as the oracle."""

import gc
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import millpond
from millpond import _indexing
from samples import assert_same, random_array, write_step

CUBE = np.arange(5 * 6 * 7, dtype="i4").reshape(5, 6, 7)


@pytest.fixture(params=["buffer", "directory"])
def step(request, store, out):
    """A step whose "cube" is in four blocks."""
    stream = store.stream("s", drain="lazy")
    with stream.write(3) as w:
        for i, rows in ((0, slice(2)), (2, slice(2, None))):
            for k, columns in ((0, slice(3)), (3, slice(3, None))):
                w.put("cube", CUBE[rows, :, columns], shape=CUBE.shape, start=(i, 0, k))
        w.put("scalar", 2.5)
        w.put("empty", np.zeros((0, 3)))
    w.wait()
    if request.param == "buffer":
        return stream[3]
    store.close()
    return millpond.open(out, mode="r").stream("s")[3]


def assert_indexes_like_numpy(variable, array, key):
    try:
        expected = array[key]
    except IndexError:
        with pytest.raises(IndexError):
            variable[key]
    else:
        got = variable[key]
        assert type(got) is type(expected)
        assert_same(got, expected)


index_shapes = st.sampled_from([(), (1,), (3,), (2, 1), (2, 3)])
terms = st.one_of(
    st.integers(-6, 5),
    st.slices(7),
    st.sampled_from([None, ..., True]),
    hnp.arrays("i8", index_shapes, elements=st.integers(-5, 4)),
    st.lists(st.integers(0, 4), min_size=3, max_size=3),
    hnp.arrays(bool, st.sampled_from([(5,), (6,), (7,), (5, 6), (6, 7)])),
)


@settings(max_examples=600)
@given(
    key=hnp.basic_indices(CUBE.shape, allow_newaxis=True) | st.lists(terms, max_size=4).map(tuple),
    box_bytes=st.sampled_from([4, 100, 10_000]),
)
def test_indexing_follows_numpy(step, monkeypatch, key, box_bytes):
    monkeypatch.setattr(_indexing, "BOX_BYTES_MAX", box_bytes)
    assert_indexes_like_numpy(step["cube"], CUBE, key)


def test_corners_of_indexing(step):
    for key in [(), ..., None, 0, [], False, slice(None, None, -1), (..., 1), np.uint8([2, 0]), 1.5, "a"]:
        for name, array in {"cube": CUBE, "scalar": np.array(2.5), "empty": np.zeros((0, 3))}.items():
            assert_indexes_like_numpy(step[name], array, key)
    assert_indexes_like_numpy(step["cube"], CUBE, (slice(None), [1, 2], ..., [3, 4]))
    with pytest.raises(millpond.Invalid, match="index 5 is outside axis 0"):
        step["cube"][5]
    with pytest.raises(millpond.Invalid, match="zero"):
        step["cube"][::0]


def test_a_sparse_read_does_not_hold_its_bounding_box(store):
    side = 1 << 14
    stream = store.stream("s")
    with stream.write(0) as w:
        w.put("a", np.ones((1, 1), "u1"), shape=(side, side), start=(8000, 8000), fill=3)
    w.wait()
    variable, diagonal = stream[0]["a"], np.arange(side)
    tracemalloc.start()
    try:
        strided, points = variable[::1000, ::1000], variable[diagonal, diagonal]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < variable.nbytes / 4
    assert (strided[8, 8], strided.sum()) == (1, 3 * 17 * 17 - 2)
    assert_same(points, np.where(diagonal == 8000, 1, 3).astype("u1"))


def test_a_variable_acts_like_an_array(step):
    cube, scalar = step["cube"], step["scalar"]
    assert (cube.name, cube.shape, cube.dtype, len(cube)) == ("cube", CUBE.shape, CUBE.dtype, 5)
    assert (cube.ndim, cube.size, cube.nbytes) == (CUBE.ndim, CUBE.size, CUBE.nbytes)
    assert millpond.Block(rank=0, start=(2, 0, 3), shape=(3, 6, 4)) in cube.blocks
    assert_same(np.asarray(cube), CUBE)
    assert_same(np.array(cube, dtype="f8"), CUBE.astype("f8"))
    assert_same(list(cube), CUBE)
    assert_same(cube.of_rank(0), CUBE)
    assert (float(scalar), int(scalar), bool(scalar), scalar.shape) == (2.5, 2, True, ())
    for call in (len, iter):
        with pytest.raises(TypeError):
            call(scalar)
    with pytest.raises(millpond.Invalid):
        float(cube)
    cube[...][:] = 0
    assert_same(cube[...], CUBE)


def test_read_fills_the_callers_array(step):
    cube = step["cube"]
    with_halo = np.full((4, 5, 6), -1, "i4")
    inner = with_halo[1:-1, 1:-1, 1:-1]
    assert cube.read(out=inner, start=(1, 2, 1)) is inner
    assert_same(with_halo, np.pad(CUBE[1:3, 2:5, 1:5], 1, constant_values=-1))
    for out in (np.empty(CUBE.shape, "i4", order="F"), np.empty(CUBE.shape, ">i4")[::-1]):
        cube.read(out=out)
        assert (out == CUBE).all()
    assert_same(cube.read(start=(4, 0, 2)), CUBE[4:, :, 2:])


def test_read_refuses_what_does_not_fit(step):
    right = np.zeros((2, 2, 2), "i4")
    for out, start in [
        (right, (4, 0, 0)),
        (right, (-1, 0, 0)),
        (right, (0, 0)),
        (right[0], None),
        (right.astype("f4"), None),
        (np.broadcast_to(right, right.shape), None),
        (right.tolist(), None),
        (None, (6, 0, 0)),
    ]:
        with pytest.raises(millpond.Invalid):
            step["cube"].read(out=out, start=start)
    assert not right.any()


def test_a_step_is_a_mapping(step):
    assert (step.number, step.ranks, step.attrs, len(step)) == (3, 1, {}, 3)
    assert list(step) == list(step.keys()) == ["cube", "empty", "scalar"]
    assert "cube" in step
    assert "cub" not in step
    assert step.get("cub") is None
    with pytest.raises(millpond.NotFound, match='"cub"'):
        step["cub"]


def test_a_closed_step_cannot_be_read(step):
    with step:
        cube = step["cube"]
    step.close()
    with pytest.raises(millpond.Invalid, match="closed"):
        cube[...]


def test_empty_streams_and_steps_are_true(store):
    stream = store.stream("s")
    assert stream
    assert (stream.steps(), stream.latest(), stream.resume()) == ([], None, None)
    with stream.write(0) as w:
        pass
    w.wait()
    assert stream.resume()
    assert list(stream[0]) == []


def test_a_stream_is_indexed_by_step_number(store):
    stream = store.stream("s")
    for number in (10, 2, 100):
        write_step(stream, number)
    assert stream.steps() == list(stream) == [2, 10, 100]
    assert (10 in stream, 3 in stream, -1 in stream, len(stream)) == (True, False, False, 3)
    assert stream.latest().number == stream.resume().number == 100
    assert stream[10]["n"][()] == 10
    with pytest.raises(millpond.NotFound, match='no step 3 in "s"') as caught:
        stream[3]
    assert caught.value.step == 3


def test_an_open_step_stays_readable_after_keep_has_dropped_it(out):
    with millpond.open(out, memory="16M") as store:
        stream = store.stream("s", keep=1)
        first = random_array("uint8", 1 << 20)
        write_step(stream, 0, a=first)
        variable = stream[0]["a"]
        for number in range(1, 40):
            write_step(stream, number, a=np.zeros(1 << 20, "u1")).wait("drained")
        assert stream.steps() == [39]
        assert_same(variable[...], first)


def test_a_variable_keeps_its_store_open(out, memory_dir):
    stream = millpond.open(out).stream("s", drain="lazy")
    write_step(stream, 0)
    variable = stream[0]["n"]
    del stream
    gc.collect()
    assert variable[()] == 0
    assert not (out / "s/0").exists()
    del variable
    assert (out / "s/0").exists()
    assert list(memory_dir.iterdir()) == []
