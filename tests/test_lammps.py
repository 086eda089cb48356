"""LAMMPS is checkpointed, killed, and resumed at another rank count."""

import re
from pathlib import Path

import numpy as np
import pytest

import millpond
from c.fixtures import kill_after_step
from support import ROOT

pytest_plugins = ["c.fixtures"]

EXAMPLE = ROOT / "examples/lammps"
ATOMS = 4 * 9 * 8 * 7


def atoms_in(dump):
    """The columns are id, type, three image flags, three positions and three velocities."""
    return np.loadtxt(dump, skiprows=9)


@pytest.mark.parametrize(("before", "after"), [(4, 3), (1, 2)])
def test_lammps_resumes_with_exactly_the_saved_atoms(build, mpirun, out, before, after):
    melt = build(EXAMPLE / "melt.c", "-isystem", "/usr/include/lammps", "-llammps", compiler="mpicc")
    first = mpirun(before, melt, EXAMPLE / "in.melt", out, 10**9, "--dump")
    kill_after_step(first, out, "atoms", 300)
    last = int(re.findall(r"saving step (\d+)", first.stdout)[-1]) + 500
    output = mpirun(after, melt, EXAMPLE / "in.melt", out, last, "--dump").finish()
    saved = int(re.match(r"restored step (\d+)", output)[1])
    assert 300 <= saved < last

    # LAMMPS wrote both files itself, with enough digits to tell any two doubles apart.
    assert Path(f"restored.{saved}.dump").read_bytes() == Path(f"saving.{saved}.dump").read_bytes()
    restored = atoms_in(f"restored.{saved}.dump")
    assert restored[:, 0].tolist() == list(range(1, ATOMS + 1))
    assert set(restored[:, 1]) == {1, 2}
    assert restored[:, 2:5].any(), "no atom has crossed the boundary, so image flags went untested"

    reports = re.findall(rf"(\w+) step (\d+): {ATOMS} atoms on {after} ranks, energy (\S+)", output)
    events = [(event, int(step)) for event, step, _ in reports]
    assert events == [("restored", saved), *(("saving", n) for n in range(saved + 100, last + 1, 100))]
    assert float(reports[-1][2]) == pytest.approx(float(reports[0][2]), abs=0.01)

    final = atoms_in(f"saving.{last}.dump")
    assert (final[:, 5:] != restored[:, 5:]).all()
    with millpond.open(out, mode="r") as store:
        step = store.stream("atoms")[last]
        stored = np.hstack([step["x"][...], step["v"][...]])[np.argsort(step["id"][...])]
    assert stored.tobytes() == final[:, 5:].tobytes()
