"""Programs under the preload library, whose files stay in the buffer until a test asks for a drain."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from support import ROOT, cli, paths_under

CALLS = ROOT / "tests/programs/calls"
LIBRARY = (
    ROOT
    / "target"
    / os.environ.get("CARGO_PROFILE", "release").replace("dev", "debug")
    / "libmillpond_posix.so"
)


def tree(folder="out"):
    """What a program finds that is not preloaded: each file's bytes, by name."""
    return {
        name: path.read_bytes()
        for name, path in paths_under(folder).items()
        if name != "zarr.json" and path.is_file() and not path.is_symlink()
    }


def drained():
    cli("drain", "out")
    return tree()


def go_on(process, until=None):
    """Ends a program's `pause()`, and waits for what it prints next."""
    process.send_line()
    return process.wait_for_output(until) if until else process.finish()


class Preloaded:
    """Starts programs in the store "out"."""

    def __init__(self, spawn):
        self._spawn = spawn
        self.variables = {
            "LD_PRELOAD": LIBRARY,
            "MILLPOND_POSIX": Path("out").resolve(),
            "MILLPOND_POSIX_DRAIN": "lazy",
            "MILLPOND_NODE": "n0",
            "PYTHONPATH": CALLS,
            "PYTHONDONTWRITEBYTECODE": 1,
            # Or each import would look in the store.
            "PYTHONSAFEPATH": 1,
        }

    def start(self, *argv, env=None, cwd="out", **options):
        return self._spawn(argv, env={**self.variables, **(env or {})}, cwd=cwd, **options)

    def python(self, code, *args, **options):
        """The code has all of tests/programs/calls/at_hand.py."""
        code = "from at_hand import *\n" + textwrap.dedent(code)
        return self.start(sys.executable, "-S", "-u", "-c", code, *args, **options)

    def paused(self, code, *args, **options):
        """Runs Python code up to its first `pause()`."""
        process = self.python(code, *args, stdin=subprocess.PIPE, **options)
        process.wait_for_output("paused")
        return process

    def run(self, code, *args, **options):
        """Runs Python code, which must succeed and warn of nothing."""
        process = self.python(code, *args, **options)
        output = process.finish()
        assert process.stderr == ""
        return output


@pytest.fixture
def preloaded(spawn):
    """The test starts the servers."""
    assert LIBRARY.exists(), "`make c` builds it"
    return Preloaded(spawn)


@pytest.fixture
def served(preloaded, cluster):
    """The same, with one server."""
    cluster.start(1)
    return preloaded
