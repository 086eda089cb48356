"""The examples of tables check their own answers; these run them and check what they leave."""

import re
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest

import millpond
from support import ROOT

pytest_plugins = ["c.fixtures"]

EXAMPLES = ROOT / "examples"


def test_the_lammps_atoms_are_indexed(build, mpirun, spawn, out):
    lammps = EXAMPLES / "lammps"
    melt = build(lammps / "melt.c", "-isystem", "/usr/include/lammps", "-llammps", compiler="mpicc")
    mpirun(2, melt, lammps / "in.melt", out, 100, "--dump").finish()
    printed = spawn([sys.executable, lammps / "index.py", out]).finish()
    counts = [int(count) for count in re.findall(r": (\d+) atoms, as NumPy finds", printed)]
    assert len(counts) == 5 and min(counts) >= 10

    # LAMMPS wrote this itself. A type's mass is its number.
    dump = np.loadtxt("saving.100.dump", skiprows=9)
    with closing(sqlite3.connect(out / "by_id.db")) as db:
        query = "SELECT key, energy, cell_0, cell_1, cell_2 FROM records JOIN by_energy USING (id)"
        found = np.array(db.execute(f"{query} JOIN by_cell USING (id) ORDER BY key").fetchall())
    assert found[:, 0].tolist() == dump[:, 0].tolist()
    assert found[:, 1] == pytest.approx(dump[:, 1] * (dump[:, 8:] ** 2).sum(axis=1) / 2)
    assert found[:, 2:].tolist() == (dump[:, 5:8] // 2.5).tolist()


def test_the_file_index(mpirun, out, memory_dir):
    printed = mpirun(3, sys.executable, EXAMPLES / "file_index/file_index.py", out).finish()
    assert 0 < int(re.search(r"All 900 reads were right, of which (\d+) began in a hole", printed)[1]) < 900
    values = [value for _, value in millpond.open(out, mode="r").table("extents").scan()]
    ranks, _, lengths = np.frombuffer(b"".join(values), "<i8").reshape(-1, 3).T
    assert ranks.tolist() == [0, 1, 2] * 10_000
    assert lengths.sum() == sum(log.stat().st_size for log in out.glob("log.*"))
    assert list(memory_dir.iterdir()) == []
