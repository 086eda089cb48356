"""The Fortran module. The programs are in tests/fortran."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import millpond
from c.fixtures import output_of
from deals import serve
from support import ROOT

pytest_plugins = ["c.fixtures", "fortran.fixtures"]

PROGRAMS = sorted((ROOT / "tests/fortran").glob("*.f90"))
SCENARIOS = [
    (path.name, name) for path in PROGRAMS for name in re.findall(r"case \('(\w+)'\)", path.read_text())
]
# Fortran's a(i, j, k) = 100 i + 10 j + k, as Python should see it.
A = np.fromfunction(lambda k, j, i: 100 * i + 10 * j + k + 111, (2, 3, 4), dtype=np.int32)


@pytest.mark.parametrize(("source", "scenario"), SCENARIOS)
def test_scenario(fortran, spawn, memory_dir, source, scenario):
    program = spawn([fortran(source), scenario])
    assert (program.finish(), program.stderr) == ("", "")
    assert list(memory_dir.iterdir()) == []


def written_by(program, out):
    program.finish()
    with millpond.open(out, mode="r") as store:
        step = store.stream("s")[0]
        return {name: (step[name][...], step[name].dims) for name in step.keys()}  # noqa: SIM118


def test_python_reads_every_type_and_its_fill(fortran, spawn, out):
    expected = {
        **dict.fromkeys(["int8", "int16", "int32", "int64"], (A // 10, -7)),
        **dict.fromkeys(["float32", "float64"], (A // 10, -1 / 3)),
        **dict.fromkeys(["complex64", "complex128"], (A // 10 - 1j * A, 0.5 + 2j)),
        **dict.fromkeys(["bool", "logical"], (A % 3 == 0, True)),
        "uint8": (A // 10, 7),
    }
    written = written_by(spawn([fortran("arrays.f90"), "types"]), out)
    assert written.keys() == expected.keys()
    for name, (block, fill) in expected.items():
        whole = np.full((2, 3, 5), fill, name.replace("logical", "bool"))
        whole[..., :4] = block
        assert_array_equal(written[name][0], whole, name, strict=True)


def test_python_reads_every_layout_with_the_axes_reversed(fortran, spawn, out):
    expected = {
        "whole": A,
        "scalar": np.int32(231),
        "empty": A[:, :0],
        "strided": A[1, :, 1::2],
        "backwards": A[:, ::-2, ::-1],
        "transposed": A[0].T,
        "picked": A[1, 1, [3, 0]],
        "component": np.int32([7, 8, 9]),
        "deep": A.reshape(6, *[1] * 6, 2, *[1] * 6, 2)[::2],
        "flags": A[1, :, ::2] % 3 == 0,
        "halo": A[:, 1:-1, 1:-1],
        "blocks": A,
        "appended": np.concatenate([A[0, :, ::3], A[1, :1, ::3]]),
        "appended_flags": A[0, :, 1] % 3 == 0,
        "nocopy": A[..., 1:-1],
        "append_nocopy": A[1],
        "reserved": np.concatenate([np.full((1, 4), -1, np.int32), A[0]]),
        "reserved_scalar": np.int32(5),
    }
    written = written_by(spawn([fortran("arrays.f90"), "layouts"]), out)
    assert written.keys() == expected.keys()
    for name, array in expected.items():
        assert_array_equal(written[name][0], array, name, strict=True)
    assert (written["whole"][1], written["appended"][1]) == (("z", "y", "x"), ("row", "corner"))


def test_fortran_reads_what_python_wrote(fortran, spawn, out):
    with millpond.open(out) as store, store.stream("s").write(0) as w:
        w.put("a", A, dims=("z", "y", "x"))
        w.put("part", A[0], shape=(5, 9), start=(1, 2), fill=0)
        for name in ["bool", "uint8", "int8", "int16", "int64"]:
            w.put(name, np.arange(4).astype(name))
        for name in ["float32", "float64", "complex64", "complex128"]:
            w.put(name, np.arange(4).astype(name))
    assert spawn([fortran("arrays.f90"), "read"]).finish() == ""


def test_a_failure_without_a_status_stops_the_program_with_the_message(fortran, spawn):
    program = spawn([fortran("bad_input.f90")])
    assert program.finish(status=1) == f"{millpond.__version__}\n"
    assert 'millpond: "a": `start` is [0, 1], but counts from 1' in program.stderr


@pytest.mark.parametrize("call", ["millpond_protect(stream", "millpond_put_nocopy(writer"])
def test_an_array_that_could_be_a_temporary_cannot_be_kept(modules, call):
    def compiles(array):
        Path("keep.f90").write_text(f"""
            use millpond
            type(millpond_stream) :: stream
            type(millpond_writer) :: writer
            real, target :: t(4)
            real :: plain(4)
            call {call}, 'x', {array})
            end""")
        command = ["gfortran", "-std=f2018", "-fsyntax-only", f"-I{modules}", "keep.f90"]
        return subprocess.run(command, capture_output=True).returncode == 0

    arrays = ["t", "t(2:3)", "plain", "2*t", "(t)", "t([1, 3])"]
    assert [array for array in arrays if compiles(array)] == ["t", "t(2:3)"]


def test_a_standby_replaces_the_server(fortran, spawn):
    old, new = serve(spawn, "out", node="old"), serve(spawn, "out", "--standby", node="new")
    assert spawn([fortran("transactions.f90")]).finish() == f"new {new.pid}\n"
    old.finish()


def test_integer_communicators(fortran, mpirun, out):
    mpirun(3, fortran("ranks.f90", mpi=True)).finish()
    with millpond.open(out, mode="r") as store:
        assert store.stream("even")[0]["grid"][...].tolist() == [[0, 2], [10, 12]]
        assert store.stream("odd")[0]["grid"][...].tolist() == [[1], [11]]
        assert (store.stream("even").steps(), store.stream("odd").steps()) == ([0], [0, 1])


def header():
    return re.sub(r"/\*.*?\*/", "", (ROOT / "bindings/c/include/millpond.h").read_text(), flags=re.DOTALL)


def test_the_module_calls_every_function_of_the_header(modules):
    used = set(re.findall(r"\bmillpond_\w+", output_of("nm", "--undefined-only", modules / "millpond.o")))
    # More general forms do the work of these.
    special = {"millpond_put", "millpond_read", "millpond_table_put", "millpond_table_get"}
    assert set(re.findall(r"(millpond_\w+)\(", header())) - used == special


def test_the_constants_are_those_of_the_header():
    pattern = r"(MILLPOND_\w+) = (\d+)"
    ours = (ROOT / "bindings/fortran/constants.inc").read_text()
    assert re.findall(pattern, ours) == re.findall(pattern, header()) != []


def test_the_programs_in_the_manual_run(fortran, run_manual):
    run_manual("fortran.md", "fortran", ".f90", fortran)
