"""Streams as xarray datasets."""

import pickle
from pathlib import Path

import ml_dtypes
import netCDF4
import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import millpond
from support import drained_steps, wait_for

nan = np.nan


def write(stream, number, variables, dims=None, **attrs):
    with stream.write(number) as w:
        for name, value in variables.items():
            w.put(name, value, dims=(dims or {}).get(name))
        w.attrs = attrs
    w.wait()


def dataset(group="s", **options):
    return xr.open_dataset("out", engine="millpond", group=group, **options)


def through_netcdf(ds, **options):
    ds.to_netcdf("copy.nc", **options)
    return xr.load_dataset("copy.nc", **options)


def field(number):
    return np.arange(12.0).reshape(3, 4) + number


def test_a_stream_reads_the_same_live_and_drained(out):
    with millpond.open(out) as store:
        for n in (0, 10, 20):
            write(store.stream("s", drain="lazy"), n, {"T": field(n), "n": n}, {"T": ("y", "x")}, time=n / 10)
        live, unread = dataset().load(), dataset()
        assert drained_steps(out, "s") == []
    expected = xr.Dataset(
        {"T": (("step", "y", "x"), [field(0), field(10), field(20)]), "n": ("step", [0, 10, 20])},
        {"step": [0, 10, 20], "time": ("step", [0.0, 1.0, 2.0])},
    )
    for ds in (live, unread, dataset(), dataset(decode_cf=False), xr.open_dataset(out)):
        xr.testing.assert_identical(ds, expected)
    xr.testing.assert_identical(through_netcdf(dataset()), expected)


def test_only_the_asked_box_is_read(out):
    big = np.arange(6 << 20, dtype=np.float32).reshape(6, -1)
    with millpond.open(out) as store:
        for n in range(2):
            write(store.stream("s"), n, {"a": big + n})
    for chunk in [*out.glob("s/0/a/c.*"), out / "s/1/a/c.0.0"]:
        chunk.unlink()
    a = dataset()["a"]
    assert_array_equal(a.sel(step=1)[5, 7:9], big[5, 7:9] + 1)
    with pytest.raises(millpond.Corrupt):
        a.sel(step=1)[0, 7:9].load()


def test_an_open_dataset_holds_no_step(out, memory_dir):
    with millpond.open(out, memory="32M", timeout=20) as store:
        stream = store.stream("s", keep=1)
        opened = []
        for n in range(12):
            write(stream, n, {"a": np.full(1 << 20, n)})
            opened.append(dataset())
            assert opened[-1]["a"][0, 5] == n
        with pytest.raises(millpond.NotFound, match=r'step 3 of "s" has been displaced.*open it again'):
            opened[3]["a"].load()
    wait_for(lambda: not list(memory_dir.iterdir()), "the buffer to go")
    assert opened[-1]["a"].sum() == 11 << 20


def test_opening_while_steps_are_displaced(store, python):
    write(store.stream("s", keep=2), 0, {"x": [1, 2]}, {"x": "x"})
    writer = python("""
        import millpond, time
        with millpond.open("out") as store:
            for n in range(1, 100):
                with store.stream("s").write(n) as w:
                    w.put("x", [1, 2], dims="x")
                w.wait()
                time.sleep(0.02)
    """)
    while writer.running():
        assert dataset().sizes["step"] in (1, 2)
    writer.finish()


@pytest.mark.parametrize(("value", "time"), [([1, 2, 3], 0), ([3, 4], 1)])
def test_a_step_that_was_written_again_is_an_error(store, value, time):
    write(store.stream("s"), 0, {"a": [1, 2]}, time=0)
    ds = dataset()
    store.stream("s").rewind(-1)
    write(store.stream("s"), 0, {"a": value}, time=time)
    with pytest.raises(millpond.Conflict, match="written again"):
        ds.load()


def terms(length):
    index = st.integers(-length, length - 1)
    return index | st.slices(length) | st.lists(index, min_size=1, max_size=4)


def test_indexing_agrees_with_an_array_in_memory(store):
    shapes = [(5, 6), (2, 6), None, (5, 3), (0, 6)]
    whole = np.full((len(shapes), 5, 6), nan)
    for n, shape in enumerate(shapes):
        variables = {"even": np.arange(30).reshape(5, 6) * n}
        if shape:
            variables["ragged"] = np.random.default_rng(n).random(shape)
            whole[n, : shape[0], : shape[1]] = variables["ragged"]
        write(store.stream("s"), n, variables)
    ds = dataset(cache=False)
    even = np.arange(30).reshape(5, 6) * np.arange(5)[:, None, None]

    @settings(max_examples=100)
    @given(st.tuples(terms(5), terms(5), terms(6)))
    def check(key):
        for name, array in (("ragged", whole), ("even", even)):
            expected = xr.Variable(ds[name].dims, array)[key].values
            assert_array_equal(ds[name].variable[key].values, expected, strict=True)

    check()
    points = xr.DataArray([4, 0, 1], dims="point")
    assert_array_equal(ds["even"][points, points, points], even[[4, 0, 1], [4, 0, 1], [4, 0, 1]])


def test_gaps_and_changing_types_promote(store):
    write(store.stream("s"), 0, {"id": [1, 2, 3], "flag": True, "mixed": np.int8(1)})
    write(store.stream("s"), 1, {"id": [4], "mixed": 0.5})
    ds = through_netcdf(dataset())
    assert_array_equal(ds["id"], [[1, 2, 3], [4, nan, nan]])
    assert_array_equal(ds["flag"], [1, nan])
    assert_array_equal(ds["mixed"], [1, 0.5])


def test_integers_are_never_rounded(store):
    write(store.stream("s"), 0, {"id": [2**53 + 1]})
    write(store.stream("s"), 1, {"id": [1, 2]})
    with pytest.raises(millpond.Invalid, match=r"would round.*steps=0"):
        dataset().load()
    assert dataset(steps=0)["id"].item() == 2**53 + 1


def test_a_variable_whose_axes_change_can_be_left_out(store):
    write(store.stream("s"), 0, {"g/a": [1, 2], "b": 1}, time=0)
    write(store.stream("s"), 1, {"g/a": [[1, 2]], "b": 2}, time=1)
    with pytest.raises(millpond.Invalid, match=r"in step 1 and .* in step 0.*drop_variables='g.a'"):
        dataset()
    assert set(dataset(drop_variables="g.a").variables) == {"step", "time", "b"}
    assert set(dataset(drop_variables=["g/a", "time", "unknown"]).variables) == {"step", "b"}


def test_choosing_steps(store):
    for n in range(0, 50, 10):
        write(store.stream("s"), n, {"a": n})
    for steps, expected in [(20, [20]), ([40, 0], [0, 40]), (slice(-2, None), [30, 40]), ([], [])]:
        assert dataset(steps=steps)["step"].values.tolist() == expected
    with pytest.raises(millpond.NotFound, match="15"):
        dataset(steps=[10, 15])
    for bad in ("last", 1.5, slice("a")):
        with pytest.raises(millpond.Invalid, match="steps"):
            dataset(steps=bad)


def test_every_element_type_reaches_netcdf(store):
    types = [
        "bool",
        "float16",
        "float32",
        "float64",
        *(f"{u}int{8 << n}" for u in ("", "u") for n in range(4)),
    ]
    variables = {name: np.array([0, 1, 100]).astype(name) for name in types}
    brain = np.array([1.5, -3e38, nan], ml_dtypes.bfloat16)
    write(store.stream("s"), 0, {**variables, "brain": brain, "one": brain[0], "none": np.zeros((0, 2))})
    ds = dataset()
    assert [ds[name].dtype for name in types] == types
    back = through_netcdf(ds)
    for name, array in variables.items():
        assert_array_equal(back[name][0], array.astype("f4") if name == "float16" else array, strict=True)
    assert_array_equal(back["brain"][0], brain.astype(np.float32), strict=True)
    assert (back["one"].item(), back["none"].shape) == (1.5, (1, 0, 2))

    write(store.stream("z"), 0, {"z": [1 + 2j], "small": np.complex64(3j)})
    xr.testing.assert_identical(through_netcdf(dataset("z"), auto_complex=True), dataset("z"))
    assert dataset("z")["z"].item() == 1 + 2j


def test_attributes_reach_netcdf(store):
    same = {"title": "é", "dt": 0.5, "ok": True, "box": [1, 2], "no": None, "a/b": {"k": [1]}, "big": 2**70}
    write(store.stream("s"), 0, {"a": 1}, **same, phase="warm", step=0, a=7, seed=2**63 + 1)
    write(store.stream("s"), 1, {"a": 2}, **same, phase=["x", 1], step=1, late=3)
    for ds in (dataset(), through_netcdf(dataset())):
        assert {name: np.asarray(value).tolist() for name, value in ds.attrs.items()} == {
            **{"title": "é", "dt": 0.5, "ok": 1, "box": [1, 2], "no": "null", "big": str(2**70)},
            "a.b": ds.attrs["a.b"],
        }
        assert ds.attrs["a.b"].replace(" ", "") == '{"k":[1]}'
        assert set(ds.coords) == {"step", "dt", "ok", "phase", "step_", "a_", "late", "seed"}
        assert [text.replace(" ", "") for text in ds["phase"].values] == ["warm", '["x",1]']
        assert ds["seed"].values.tolist() == [str(2**63 + 1), ""]
        assert_array_equal(ds["late"], [nan, 3])
        assert_array_equal(ds["a"], [1, 2])


def test_groups_and_names_that_collide(store):
    variables = {"e/x": [1, 2], "ion/x": [3], "e.x": 4, "step": 5, "v": [6], "m": np.eye(2)}
    write(store.stream("s"), 0, variables, {"v": "step", "m": ("i", "i")})
    ds = through_netcdf(dataset())
    assert {name: (v.dims[1:], v.values[0].tolist()) for name, v in ds.items()} == {
        "e.x": ((), 4),
        "e.x_": (("e.x_0",), [1, 2]),
        "ion.x": (("ion.x_0",), [3]),
        "step__": ((), 5),
        "v": (("step_",), [6]),
        "m": (("i", "i_"), [[1, 0], [0, 1]]),
    }
    assert {name: v.dims for name, v in dataset("/s/ion/").items()} == {"x": ("step", "x_0")}
    with netCDF4.Dataset("copy.nc") as file:
        assert not file.groups


def test_a_variable_named_after_its_dimension_labels_it_unless_it_moves(store):
    dims = {"x": "x", "y": "y", "T": ("y", "x")}
    write(store.stream("s"), 0, {"x": [0.0, 0.5, 1.0, 1.5], "y": [1, 2, 3], "T": field(0)}, dims)
    write(store.stream("s"), 1, {"y": [2, 3, 4], "T": field(1)}, dims)
    ds = through_netcdf(dataset())
    assert_array_equal(ds["T"].sel(x=0.5, step=1), field(1)[:, 1])
    assert_array_equal(ds["y_"], [[1, 2, 3], [2, 3, 4]])


def test_a_missing_or_omitted_group(store):
    with pytest.raises(millpond.NotFound, match="none yet"):
        dataset(None)
    write(store.stream("s"), 0, {"a": 1})
    assert dataset(None)["a"].item() == 1
    store.stream("empty", keep=1)
    assert dict(dataset("empty").sizes) == {"step": 0}
    with pytest.raises(millpond.Invalid, match="several streams; give group= one of 'empty', 's'"):
        dataset(None)
    with pytest.raises(millpond.NotFound, match="no stream 't'; give group= one of 'empty', 's'"):
        dataset("t")
    with pytest.raises(millpond.NotFound, match="group 'mesh'"):
        dataset("s/mesh")
    with pytest.raises(millpond.NotFound, match="nowhere"):
        xr.open_dataset("nowhere", engine="millpond", group="s")
    assert not Path("nowhere").exists()


def test_dask_and_other_processes(store, python):
    for n in range(3):
        write(store.stream("s", drain="lazy"), n, {"T": field(n)})
    with dataset(chunks={}) as ds:
        assert ds["T"].chunks == ((1, 1, 1), (3,), (4,))
        assert_array_equal(through_netcdf(ds)["T"], [field(0), field(1), field(2)])
    assert_array_equal(ds["T"].mean("step"), field(1))
    Path("lazy").write_bytes(pickle.dumps(dataset(cache=False)))
    code = """
        import os, pickle
        ds = pickle.load(open("lazy", "rb"))
        os.chdir("/")
        print(ds["T"][2, 0, 1].item())
        if os.fork() == 0:
            print(ds["T"][1, 0, 1].item())
            os._exit(0)
        os.wait()
    """
    assert python(code).finish() == "3.0\n2.0\n"
