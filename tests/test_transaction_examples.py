"""The examples of transactions check their own results; these run them and check what they leave."""

import re
import sys

import matplotlib.image
import numpy as np
import pytest

import millpond
from support import ROOT, drained_steps

EXAMPLES = ROOT / "examples"


def run_pipeline(spawn, memory_dir, *flags):
    printed = spawn([sys.executable, EXAMPLES / "pipeline/demo.py", "demo", *flags]).finish()
    count = int(re.search(r"Each of (\d+) steps has its result exactly once", printed)[1])
    assert drained_steps("demo/results", "spectra") == list(range(count)) != []
    assert drained_steps("demo/simulation", "raw") == []
    assert matplotlib.image.imread("demo/spectra.png").std() > 0
    assert list(memory_dir.iterdir()) == []
    return printed


@pytest.mark.timeout(300)
def test_the_pipeline_while_analysers_and_servers_are_killed(spawn, memory_dir):
    printed = run_pipeline(spawn, memory_dir, "--kills=4")
    assert (printed.count("killing an analyser"), printed.count("killing server")) == (2, 2)


@pytest.mark.timeout(300)
@pytest.mark.parametrize("seed", range(3))
def test_the_pipeline_when_all_node_local_folders_are_wiped(spawn, memory_dir, seed):
    printed = run_pipeline(spawn, memory_dir, "--kills=0", "--wipe", f"--seed={seed}")
    assert "no removal without its result" in printed


def test_refinement_writes_levels_from_changing_ranks(mpirun, out):
    printed = mpirun(4, sys.executable, "-m", "mpi4py", EXAMPLES / "refinement/refine.py", out).finish()
    mesh = millpond.open(out, mode="r").stream("mesh")
    steps = [mesh[number] for number in mesh]
    assert len(steps) == len(printed.splitlines()) == 12
    for level in ("level1", "level2"):
        subsets = {tuple(step[f"{level}/strips"][...]) for step in steps if level in step.attrs}
        assert len(subsets) >= 3 and all(len(subset) < 4 for subset in subsets)
    # A ratio above 2 comes from a sub-transaction that was aborted and written again.
    assert {step.attrs["level1"]["ratio"] for step in steps} == {2, 4}
    assert not any(step.missing for step in steps)


def test_a_server_and_a_service_are_replaced_under_load(spawn, out, memory_dir):
    printed = spawn([sys.executable, EXAMPLES / "replacement/demo.py", out]).finish()
    counts = re.search(r"answered (\d+) requests and the new one (\d+); 0 failed", printed)
    assert "Servers: new (standby), old (up)." in printed and "Servers: new (up)." in printed
    field = millpond.open(out, mode="r").stream("field")
    assert len(field) == int(counts[1]) + int(counts[2])
    assert all(np.all(field[number]["x"][...] == number) for number in field)
    assert list(memory_dir.iterdir()) == []
