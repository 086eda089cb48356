"""Seeded random calls give what a real directory gives. POSIX_SEEDS=200 and --timeout=0 try more."""

import os
import sys
from pathlib import Path

import pytest

from preloading import CALLS, drained, tree

pytest_plugins = ["puppets", "clusters", "preloading"]

SEEDS = int(os.environ.get("POSIX_SEEDS", 8))


def metadata(folder):
    """Of all that the seeds have left: the mode, a link's target, and a time that a call has set."""
    paths = Path(folder).glob("[0-9]*/**/*")
    return {
        path.relative_to(folder): (
            (status := path.lstat()).st_mode,
            path.is_symlink() and path.readlink(),
            path.is_file() and status.st_mtime < 1e9 and status.st_mtime_ns,
        )
        for path in paths
    }


@pytest.mark.parametrize(
    ("first", "servers", "node", "drain"),
    [(0, 1, "n0", "lazy"), (1000, 1, "n0", "eager"), (2000, 3, "remote", "lazy"), (3000, 3, "n2", "eager")],
)
def test_results_errors_and_the_tree_match(preloaded, cluster, spawn, first, servers, node, drain):
    cluster.start(servers)
    Path("plain").mkdir()
    program = [sys.executable, "-S", "-B", CALLS / "random_calls.py", first, first + SEEDS - 1]
    *expected, _ = spawn(program, cwd="plain").finish().splitlines()
    process = preloaded.start(*program, env={"MILLPOND_POSIX_DRAIN": drain, "MILLPOND_NODE": node})
    process.wait()
    *found, served_calls = process.stdout.splitlines()
    for number, (line, wanted) in enumerate(zip(found, expected, strict=False)):
        if line != wanted:
            earlier = [line for line in expected[:number] if line.split()[1] == wanted.split()[1]]
            pytest.fail("\n".join([*earlier, f"expected {wanted}", f"but got  {line}"]), pytrace=False)
    assert (process.wait(), process.stderr, len(found)) == (0, "", len(expected))
    assert int(served_calls) > 40 * SEEDS
    assert drained() == tree("plain")
    assert metadata("out") == metadata("plain")
