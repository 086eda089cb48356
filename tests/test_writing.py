"""What one process can put in a step, and what it is refused."""

import gc
import math
import weakref

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import millpond
from samples import ELEMENT_TYPES, assert_same, random_array, write_step


@pytest.fixture
def stream(store):
    return store.stream("s")


@pytest.fixture
def check(store, out):
    """Checks that step 0 holds just these arrays: in the buffer, then in the directory alone."""

    def check(**expected):
        def compare(step):
            assert sorted(step) == sorted(expected)
            for name, array in expected.items():
                assert_same(step[name][...], array)

        compare(store.stream("s")[0])
        store.close()
        with millpond.open(out, mode="r") as reopened:
            assert not reopened.live
            compare(reopened.stream("s")[0])

    return check


def test_every_element_type(stream, check):
    arrays = {name: random_array(name, (5, 7)) for name in ELEMENT_TYPES}
    write_step(stream, 0, **arrays)
    check(**arrays)


@pytest.mark.parametrize("copy", [True, False])
def test_any_layout_in_memory(stream, check, copy):
    base = random_array("float64", (40, 50, 60))
    arrays = {
        "sliced": base[3:30:2, 1:, ::7],
        "transposed": base.transpose(2, 0, 1),
        "reversed": base[::-1, :, ::-1],
        "fortran": np.asfortranarray(base),
        "broadcast": np.broadcast_to(base[0, 0], (9, 60)),
        "unaligned": random_array("uint8", 801)[1:].view("f8"),
        "field": np.rec.fromarrays([np.arange(9, dtype="i1"), np.arange(9.0)])["f1"],
        "0-d": np.array(2.5),
        "empty": np.empty((3, 0, 2), "i2"),
        "many axes": base.reshape(2, 2, 10, 5, 10, 3, 20).T,
    }
    for name in ELEMENT_TYPES:
        array = random_array(name, (6, 11))
        arrays[f"big-endian {name}"] = array.view(array.dtype.newbyteorder(">"))[:, ::2]
    with stream.write(0) as w:
        for name, array in arrays.items():
            w.put(name, array, copy=copy)
    w.wait()
    check(**arrays)


@given(st.data())
def test_random_views_come_back_equal(stream, data):
    shape = data.draw(hnp.array_shapes(min_dims=0, max_dims=5, min_side=0, max_side=7))
    base = random_array(data.draw(st.sampled_from(ELEMENT_TYPES)), shape)
    base = base.view(base.dtype.newbyteorder(data.draw(st.sampled_from("<>"))))
    view = base[(*(data.draw(st.slices(length)) for length in shape), ...)]
    view = view.transpose(data.draw(st.permutations(range(view.ndim))))
    number = len(stream)
    write_step(stream, number, a=view)
    assert_same(stream[number]["a"][...], view)


def test_python_values(stream, check):
    values = {"int": 7, "float": 0.5, "bool": True, "complex": 1j, "list": [[1, 2], [3, 4]]}
    values |= {"numpy": np.float32(3), "large": 2**64 - 1, "view": memoryview(np.arange(3, dtype="i2"))}
    write_step(stream, 0, **values, raw=b"ab\0", mutable=bytearray(b"c"), none=b"")
    bytes_ = {"raw": [97, 98, 0], "mutable": [99], "none": []}
    check(**values, **{name: np.array(value, "u1") for name, value in bytes_.items()})


def test_an_array_may_change_right_after_put(stream, check):
    array = np.arange(1 << 20)
    with stream.write(0) as w:
        w.put("a", array)
        array[:] = -1
    w.wait()
    check(a=np.arange(1 << 20))


def test_blocks_make_a_global_array(stream, check):
    whole = random_array("int32", (6, 8))
    with stream.write(0) as w:
        w.put("a", whole[2:, 3:], shape=(6, 8), start=(2, 3))
        w.put("a", whole[2:, :3], shape=np.array([6, 8]), start=[np.int8(2), 0])
        w.put("a", whole[:2], shape=(6, 8))
        w.put("row", whole[0, 4:], shape=8, start=4)
        w.put("row", whole[0, :4], shape=8, start=0)
    w.wait()
    check(a=whole, row=whole[0])


def test_append_joins_in_the_order_of_the_calls(stream, check):
    rows = random_array("float32", (9, 3))
    with stream.write(0) as w:
        for part in (rows[:4], rows[4:4], rows[4:]):
            w.append("rows", part)
        w.append("log", b"one ")
        w.append("log", b"two", copy=False)
    w.wait()
    check(rows=rows, log=np.frombuffer(b"one two", "u1"))


def test_without_a_copy_the_array_is_held_until_it_is_copied(stream, check):
    kept, dropped = np.arange(1 << 21), np.arange(1 << 21)
    alive = weakref.ref(dropped)
    with stream.write(0) as w:
        w.put("kept", kept, copy=False)
        w.put("dropped", dropped, copy=False)
        del dropped
        w.wait("copied")
        kept[:] = 0
    w.wait()
    assert alive() is None
    check(kept=np.arange(1 << 21), dropped=np.arange(1 << 21))


def test_reserve_gives_an_array_in_the_buffer(stream, check):
    arrays = {name: random_array(name, (4, 3)) for name in ELEMENT_TYPES}
    with stream.write(0) as w:
        for name, array in arrays.items():
            top = w.reserve(name, array.dtype, (1, 3), shape=(4, 3), start=(0, 0))
            top[...] = array[:1]
            w.reserve(name, name, (3, 3), shape=(4, 3), start=(1, 0))[...] = array[1:]
        w.reserve("whole", float, 5)[...] = 1
        w.reserve("scalar", int, ())[...] = 2
        w.reserve("empty", "f4", (0, 2))
    with pytest.raises(ValueError, match="read-only"):
        top[0, 0] = 1
    with pytest.raises(ValueError, match="WRITEABLE"):
        top.flags.writeable = True
    w.wait()
    check(**arrays, whole=np.ones(5), scalar=2, empty=np.empty((0, 2), "f4"))


def test_a_reserved_array_outlives_its_step_and_its_store(out):
    with millpond.open(out, memory="16M") as store:
        stream = store.stream("s", keep=1)
        with stream.write(0) as w:
            view = w.reserve("a", "i8", 1 << 17)[::2]
            view[:] = 7
        for number in range(1, 40):
            write_step(stream, number, a=np.full(1 << 17, number))
    del store, stream, w
    gc.collect()
    assert (view == 7).all()


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        ("f8", math.nan),
        ("f4", 0.1),
        (">f4", -math.inf),
        ("f4", 10**30),
        ("i2", -3.0),
        ("u8", 2**64 - 1),
        ("?", True),
        ("c8", 1 + 2j),
        (ml_dtypes.bfloat16, np.float32(1.5)),
    ],
)
def test_holes_read_as_the_fill(stream, check, dtype, fill):
    expected = np.full((3, 4), fill, dtype)
    expected[1, 1:3] = 0
    with stream.write(0) as w:
        w.put("a", np.zeros((1, 2), dtype), shape=(3, 4), start=(1, 1), fill=fill)
    w.wait()
    check(a=expected)


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *[("u1", fill) for fill in (256, -1, 0.5, math.nan, math.inf, "0", [0], 2**70)],
        *[("?", 2), ("i8", 2**63), ("f2", 1e6), ("f8", 1j), ("f8", 10**400), ("c8", 1e300j)],
    ],
)
def test_a_fill_must_fit_the_type(stream, dtype, fill):
    with stream.write(0) as w, pytest.raises(millpond.Invalid, match="fill="):
        w.put("a", np.zeros(1, dtype), shape=2, fill=fill)


def test_dimension_names(stream):
    with stream.write(0) as w:
        w.put("T", np.zeros((2, 3)), dims=("y", "x"))
        w.append("xs", np.zeros(3), dims="x")
        w.put("plain", np.zeros((2, 3)))
        with pytest.raises(millpond.Invalid):
            w.put("short", np.zeros((2, 3)), dims=("y",))
    w.wait()
    dims = {name: variable.dims for name, variable in stream[0].items()}
    assert dims == {"T": ("y", "x"), "xs": ("x",), "plain": ("plain_0", "plain_1")}


def test_one_dimension_name_cannot_have_two_lengths(stream):
    with pytest.raises((millpond.Invalid, millpond.Aborted), match='"x"'):
        with stream.write(0) as w:
            w.put("a", np.zeros(2), dims=["x"])
            w.put("b", np.zeros(3), dims=["x"])
        w.wait()
    assert stream.steps() == []


def test_attrs(stream, store, out):
    plain = {"text": "é\n", "big": 2**80, "none": None, "tree": {"a": [1, 2.5, True]}, "inf": -math.inf}
    with stream.write(0) as w:
        w.attrs["replaced"] = 1
        w.attrs = {"deleted": 2}
        w.attrs.update(plain, nan=math.nan, f=np.float32(0.1), i=np.uint64(2**63), mixed=(np.bool_(True),))
        assert w.attrs.pop("deleted") == 2
        assert w.attrs["tree"] == plain["tree"]
    with pytest.raises(millpond.Invalid):
        w.attrs["late"] = 1
    w.wait()
    buffered = stream[0].attrs
    store.close()
    for attrs in (buffered, millpond.open(out, mode="r").stream("s")[0].attrs):
        assert math.isnan(attrs.pop("nan"))
        assert attrs == {**plain, "f": np.float32(0.1), "i": 2**63, "mixed": [True]}


def test_attrs_are_checked_at_assignment(stream):
    loop = []
    loop.append(loop)
    with stream.write(0) as w:
        for value in (1j, b"x", {1}, object(), {1: "a"}, loop, np.datetime64(1, "ns"), "\ud800"):
            with pytest.raises(millpond.Invalid, match='"a"'):
                w.attrs["a"] = value
        for name in (1, ""):
            with pytest.raises(millpond.Invalid):
                w.attrs[name] = 1
    w.wait()
    assert dict(w.attrs) == stream[0].attrs == {}


def test_names_are_text_and_slashes_make_groups(stream, check):
    arrays = {name: np.arange(3) for name in ["mesh/x", "mesh/fine/x", "température $(x); y", "n" * 255]}
    write_step(stream, 0, **arrays)
    check(**arrays)


def test_a_block_outside_its_shape_is_named_and_loses_nothing(stream, check):
    write_step(stream, 0, a=[1, 2])
    message = r'"a" in step 1 .*outside the shape \[4, 4\]'
    with pytest.raises(millpond.Invalid, match=message), stream.write(1) as w:
        w.put("a", np.zeros((2, 4)), shape=(4, 4), start=(3, 0))
    assert stream.steps() == [0]
    check(a=[1, 2])


def test_a_refused_put_leaves_the_step_usable(stream, check):
    with stream.write(0) as w:
        w.put("a", 1)
        w.put("g/b", 2)
        for name in ["", "..", "../x", "/x", "x/", "zarr.json", "a/b", "g", "n" * 256, "x\0", "\ud800", 3]:
            with pytest.raises(millpond.Invalid):
                w.put(name, 0)
        for value in ["text", None, [[1], [1, 2]], 2**64, np.zeros(1, "M8[s]"), np.zeros(1, "i4,i4")]:
            with pytest.raises(millpond.Invalid, match='"x"'):
                w.put("x", value)
        with pytest.raises(millpond.Invalid, match="mask"):
            w.put("x", np.ma.array([1, 2], mask=[0, 1]))
        for shape, start in [(4, 3), (1, 0), ((4, 4), (0, 0)), (4, (0, 0)), (None, 1)]:
            with pytest.raises(millpond.Invalid, match='"x"'):
                w.put("x", np.zeros(2), shape=shape, start=start)
        for shape, start in [(-4, 0), (4, -1), (4.0, 0), (4, 0.0), ("4", 0), (2**64, 0), (2**62, 0)]:
            with pytest.raises(millpond.Invalid):
                w.put("x", np.zeros(2), shape=shape, start=start)
        for dtype, count in [("nonsense", 1), (str, 1), ("f8", -1)]:
            with pytest.raises(millpond.Invalid):
                w.reserve("x", dtype, count)
        with pytest.raises(millpond.Invalid):
            w.append("x", 1.0)
    w.wait()
    check(**{"a": 1, "g/b": 2})


@pytest.mark.parametrize("number", [-1, 1.0, "1", None, True, 2**63])
def test_step_numbers_are_natural_numbers(stream, number):
    for call in (stream.write, stream.__getitem__):
        with pytest.raises(millpond.Invalid, match="step number"):
            call(number)


def test_commit_and_wait_by_hand(stream, out):
    w = stream.write(np.int64(2**63 - 1))
    w.put("a", 1)
    assert not w.done()
    assert stream.steps() == []
    w.commit()
    w.commit()
    w.wait("drained", timeout="1 min")
    assert w.done()
    assert (out / "s" / str(w.number) / "zarr.json").exists()
    for call in (lambda: w.put("b", 1), w.abort, lambda: w.wait("flushed"), lambda: w.wait(timeout=-1)):
        with pytest.raises(millpond.Invalid):
            call()


def test_an_aborted_step_is_absent_and_can_be_written_again(stream):
    with pytest.raises(ZeroDivisionError), stream.write(0) as w:
        w.put("a", 1)
        w.put("b", 1 / 0)
    with pytest.raises(millpond.Aborted, match="ZeroDivisionError"):
        w.wait()
    with stream.write(0) as w:
        w.abort("it diverged")
    with pytest.raises(millpond.Aborted, match="it diverged") as caught:
        w.wait()
    assert w.done()
    assert caught.value.step == 0
    stream.write(0).put("dropped", 1)
    assert stream.steps() == []
    with pytest.raises(millpond.Aborted, match="dropped before it was committed"):
        write_step(stream, 0)
    write_step(stream, 0)
    assert list(stream[0]) == ["n"]
