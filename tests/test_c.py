"""The C library in one process. The programs are in tests/c."""

import re

import ml_dtypes
import numpy as np
import pytest

import millpond
from support import ROOT

pytest_plugins = ["c.fixtures"]

FILLS = {
    np.bool_: True,
    np.int8: -3,
    np.int16: -300,
    np.int32: -70000,
    np.int64: -(2**53) - 1,
    np.uint8: 255,
    np.uint16: 65535,
    np.uint32: 70000,
    np.uint64: 2**64 - 1,
    np.float16: 0.1,
    ml_dtypes.bfloat16: 0.1,
    np.float32: 0.1,
    np.float64: -np.inf,
    np.complex64: 1.5,
    np.complex128: 1.5 - 2j,
}


def scenarios(source):
    return [
        (source, name) for name in re.findall(r"SCENARIO\((\w+)\)", (ROOT / "tests/c" / source).read_text())
    ]


@pytest.mark.parametrize(
    ("source", "scenario"), scenarios("handles.c") + scenarios("protect.c") + scenarios("files.c")
)
def test_scenario(build, spawn, memory_dir, source, scenario):
    program = spawn([build(source), scenario])
    assert (program.finish(), program.stderr) == ("", "")
    assert list(memory_dir.iterdir()) == []


def test_bad_input_gets_a_status_and_a_message(build, spawn):
    program = spawn([build("bad_input.c")])
    assert (program.finish(), program.stderr) == ("", "")


def test_a_program_runs_clean_under_valgrind(build, spawn):
    program = spawn(["valgrind", "-q", "--error-exitcode=9", build("protect.c"), "count_and_resume_agree"])
    assert (program.finish(), program.stderr) == ("", "")


def test_python_reads_every_type_and_fill(build, spawn, out):
    spawn([build("arrays.c"), "every_type", ""]).finish()
    with millpond.open(out, mode="r") as store:
        step = store.stream("s")[0]
        for element, fill in FILLS.items():
            dtype = np.dtype(element)
            array = step[dtype.name][...]
            assert array.dtype == dtype
            assert array.tobytes() == (b"\1\0\1" * 11)[: 2 * dtype.itemsize] + np.array(fill, dtype).tobytes()


def test_python_reads_every_layout(build, spawn, out):
    spawn([build("arrays.c"), "every_layout", ""]).finish()
    flat = np.arange(24.0)
    grid = flat.reshape(4, 6)
    expected = {
        "whole": grid,
        "by_shape": grid,
        "six_axes": flat.reshape(1, 2, 1, 3, 2, 2),
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3)),
        "halo": grid[1:-1, 2:-2],
        "mesh/é": flat,
        "transposed": grid.T,
        "reversed": flat[::-1],
        "field": np.array([10, 20, 30], np.float32),
        "rows": grid,
        "later": grid[1:-1, 2:-2],
        "reserved": np.pad(flat, 1, constant_values=-1),
    }
    with millpond.open(out, mode="r") as store:
        step = store.stream("s")[7]
        assert sorted(step.keys()) == sorted(expected)
        for name, array in expected.items():
            np.testing.assert_array_equal(step[name][...], array, err_msg=name, strict=True)
        assert step["whole"].dims == ("y", "x")
        box = {"sides": [1, 2.5], "open": None}
        assert step.attrs == {"seed": 2**63 - 1, "time": 0.1, "note": 'a "é"\n', "box": box}


def test_c_reads_what_python_wrote_from_the_buffer_and_the_directory(build, spawn, out):
    with millpond.open(out) as store:
        with store.stream("s", drain="lazy").write(3) as w:
            w.put("a", np.arange(24.0).reshape(4, 6), dims=("y", "x"))
            w.put("n", np.int64(5))
            w.attrs.update(seed=2**63 - 1, time=0.1, note='"é"')
        w.wait()
        spawn([build("arrays.c"), "read_back", "mode=r"]).finish()
    spawn([build("arrays.c"), "read_back", "mode=r"]).finish()


def test_the_programs_in_the_manual_run(build, run_manual):
    run_manual("c.md", "c", ".c", lambda source, mpi: build(source, compiler="mpicc" if mpi else "cc"))
