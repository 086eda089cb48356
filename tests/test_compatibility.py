"""What each format version stored still opens whole, and programs written against it still work."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import zarr

from compatibility.record import PLACE, interface
from mishaps import OWN_MOUNTS
from support import ROOT

pytest_plugins = ["c.fixtures", "fortran.fixtures"]

VERSIONS = sorted((ROOT / "tests/compatibility").glob("[0-9]*"))
each_version = pytest.mark.parametrize("version", VERSIONS, ids=lambda version: version.name)


@each_version
def test_nothing_has_left_the_interface(version):
    recorded = (version / "interface.txt").read_text().splitlines()
    assert {line.split()[0] for line in recorded} == {"c", "command", "python"}
    assert not set(recorded) - set(interface())


@each_version
@pytest.mark.parametrize("language", ["py", "c", "f90"])
def test_a_killed_jobs_store_is_resumed(spawn, request, version, language):
    source = version / f"program.{language}"
    compiler = {"c": "build", "f90": "fortran"}.get(language)
    program = [request.getfixturevalue(compiler)(source)] if compiler else [sys.executable, source]
    script = f"""here=$PWD; {PLACE}
    tar --extract --file "$0"; test ! -e out/heat/2; test ! -e out/restart.2
    "$@"
    millpond verify out; test -z "$(ls memory)"; cp -a out "$here"
    """
    job = spawn([*OWN_MOUNTS, "sh", "-exc", script, version / "store.tar.gz", *program])
    job.finish()
    assert "warning" not in job.stderr
    for n in (1, 2, 3):
        assert np.array_equal(zarr.open_array(f"out/heat/{n}/T")[...], np.arange(12).reshape(3, 4) + 100 * n)
    assert [Path(f"out/restart.{n}").read_text() for n in (1, 2)] == ["version 1", "version 2"]
    with closing(sqlite3.connect("out/atoms.db")) as file:
        assert file.execute("SELECT key, mass FROM by_mass JOIN records USING (id)").fetchall() == [
            (1, 10),
            (2, 20),
        ]
