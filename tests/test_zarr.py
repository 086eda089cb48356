"""Other programs read a drained step, in a process that cannot import Millpond."""

import math
import pickle
from pathlib import Path

import numpy as np

from samples import ELEMENT_TYPES, assert_same, random_array

READER = """
    import pickle, sys
    sys.modules["millpond"] = None
    import xarray, zarr

    step = zarr.open_group("out/s", mode="r")["7"]
    arrays = {name: node for name, node in step.members(max_depth=None) if isinstance(node, zarr.Array)}
    dataset = xarray.open_zarr("out/s/7", consolidated=False, chunks=None)
    found = {
        "zarr": {name: array[...] for name, array in arrays.items()},
        "xarray": {name: variable.values for name, variable in dataset.variables.items()},
        "dims": {name: variable.dims for name, variable in dataset.variables.items()},
        "attrs": [dict(step.attrs), dataset.attrs],
        "bfloat16": dict(arrays["bfloat16"].attrs),
    }
    with open("found", "wb") as file:
        pickle.dump(found, file)
"""


def test_zarr_and_xarray_read_every_element_type(ranks, python, out):
    blocked = {name: random_array(name, (7, 5)) for name in ELEMENT_TYPES}
    whole = {"scalar": np.array(2.5), "empty": np.zeros((0, 2)), "mesh/é x": np.arange(3)}

    def write(member):
        rows = member.share(7)
        with member.open(out) as store, store.stream("s").write(7) as w:
            for name, array in blocked.items():
                w.put(name, array[rows], shape=array.shape, start=(rows.start, 0), dims=("y", "x"))
            for name, array in whole.items():
                w.put(name, array)
            w.put("holed", [1.0], shape=6, start=2 * member.rank, fill=math.nan)
            w.append("large", np.arange(1 << 22) + (member.rank << 22))
            w.attrs.update(time=0.5, tree={"a": [1, None]})

    ranks(3, write)
    python(READER).finish()
    found = pickle.loads(Path("found").read_bytes())

    expected = {**blocked, **whole, "holed": np.array([1, math.nan] * 3), "large": np.arange(3 << 22)}
    expected["bfloat16"] = blocked["bfloat16"].view("u2")
    assert sorted(found["zarr"]) == sorted(expected)
    for name, array in expected.items():
        assert_same(found["zarr"][name], array)
        if "/" not in name:
            assert_same(found["xarray"][name], array)
    assert "bfloat16" in found["bfloat16"].values()
    assert (found["dims"]["int8"], found["dims"]["holed"]) == (("y", "x"), ("holed_0",))
    for attrs in found["attrs"]:
        assert (attrs["time"], attrs["tree"]) == (0.5, {"a": [1, None]})
