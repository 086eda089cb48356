"""What the tests of `run --posix` share."""

import json
import subprocess
from pathlib import Path

import pytest

from support import ROOT, cli, paths_under

PROGRAMS = ROOT / "tests/programs/unchanged"
MPIRUN = "mpirun --oversubscribe --bind-to none"
LMP = 'lmp -log none -var examples "$EXAMPLES"'
# A script's word for stopping until the test has looked.
PAUSE = 'pause() { echo "paused $1"; read -r _; }\n'


def buffered_files(path="out"):
    """What `millpond ls` says of each file, by name."""
    listed = json.loads(cli("ls", path, "--json").stdout)
    return {entry["name"]: entry for entry in listed if entry["kind"] == "file"}


def contents(folder):
    """Each regular file's mode and bytes, as a program sees them that is not preloaded."""
    return {
        name: (path.stat().st_mode, path.read_bytes())
        for name, path in paths_under(folder).items()
        if not path.name.startswith(".") and path.is_file()
    }


@pytest.fixture
def script(spawn, mpi_variables):
    """script(text, *flags) starts bash in `out`, under `millpond run . --posix` unless `plain`."""

    def script(text, *flags, folder="out", plain=False, env=None):
        Path(folder).mkdir(exist_ok=True)
        run = [] if plain else ["millpond", "run", ".", "--posix", *flags, "--"]
        variables = {
            "PROGRAMS": PROGRAMS,
            "EXAMPLES": ROOT / "examples/lammps",
            **mpi_variables,
            **(env or {}),
        }
        command = [*run, "bash", "-euo", "pipefail", "-c", PAUSE + text]
        return spawn(command, cwd=folder, env=variables, stdin=subprocess.PIPE)

    return script
