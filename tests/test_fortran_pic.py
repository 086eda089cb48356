"""examples/pic: its physics, its reader, and a kill."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import millpond
from c.fixtures import kill_after_step
from support import ROOT

pytest_plugins = ["c.fixtures", "fortran.fixtures"]

EXAMPLE = ROOT / "examples/pic"
# Even, for two equal beams, and no multiple of three ranks.
PARTICLES = 4096


@pytest.fixture
def out():
    """In memory: syncing and removing hundreds of small steps on a disk would take most of the time."""
    with tempfile.TemporaryDirectory(prefix="test-pic-", dir="/dev/shm") as folder:
        yield Path(folder, "out")


@pytest.fixture
def pic(fortran, mpirun):
    program = fortran(EXAMPLE / "plasma.f90", EXAMPLE / "pic.f90", mpi=True)
    return lambda ranks, path, steps: mpirun(ranks, program, path, steps, PARTICLES)


def test_a_reader_follows_the_instability_as_it_grows(out, pic, spawn):
    reader = spawn([sys.executable, EXAMPLE / "watch.py", out, "pic.png"])
    pic(2, out, 200).finish()
    assert [line.split(":")[0] for line in reader.finish().splitlines()] == [f"step {n}" for n in range(201)]
    assert Path("pic.png").read_bytes().startswith(b"\x89PNG")

    with millpond.open(out, mode="r") as store:
        diagnostics, saved = store.stream("diagnostics"), store.stream("restart")[200]
        early, late = diagnostics[120].attrs, diagnostics[200].attrs
        counts, (x, v) = diagnostics[200]["phase_space"][...], saved["particles"][...].T
    # Linear theory's rate for two cold beams.
    rate = np.log(late["field_energy"] / early["field_energy"]) / (late["time"] - early["time"]) / 2
    assert rate == pytest.approx(8**-0.5, rel=0.1)
    expected, *_ = np.histogram2d(v, x, bins=(48, 64), range=[(-3, 3), (0, late["length"])])
    np.testing.assert_array_equal(counts, expected)


def test_killed_it_resumes_at_another_rank_count_with_the_same_particles(out, pic):
    kill_after_step(pic(3, out, 10**9), out, "restart", 20)
    # A run to step 0 only resumes.
    saved = int(pic(1, out, 0).finish().removeprefix("resumed from step "))
    assert saved >= 20
    last = saved + 20
    assert pic(2, out, last).finish() == f"resumed from step {saved}\n"
    other = out.with_name("unbroken")
    assert pic(1, other, last).finish() == ""

    with millpond.open(out, mode="r") as resumed, millpond.open(other, mode="r") as unbroken:
        assert resumed.stream("diagnostics").steps() == list(range(last + 1))
        for number in (saved, last):
            ours, theirs = resumed.stream("restart")[number], unbroken.stream("restart")[number]
            assert ours["ids"][...].tolist() == list(range(1, PARTICLES + 1))
            assert ours["particles"].shape == (PARTICLES, 2)
            assert ours["particles"][...].tobytes() == theirs["particles"][...].tobytes()
