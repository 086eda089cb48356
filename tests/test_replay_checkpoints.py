"""Stencils with checkpoints under `run --log-messages`: a killed rank goes on from its own. See `--runs`."""

import random
import sys
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import millpond
from c.fixtures import pkg_config
from replays import PROGRAMS, draw_victims, kill_rank, lose_node, report
from support import drained_steps, wait_for

pytest_plugins = ["c.fixtures", "replays"]

RANKS, CELLS = 4, 4096
STEPS, PERIOD, MICROSECONDS = 1200, 20, 2000
ARGUMENTS = [STEPS, PERIOD, MICROSECONDS]
SET_UPS = {"one node": [], "tcp": ["--transport=tcp"], "three nodes": ["--servers=3"]}


@cache
def solution():
    """The cells at each checkpoint."""
    cells, found = np.arange(1, RANKS * CELLS + 1, dtype=np.uint64), {}
    for step in range(STEPS):
        cells = 3 * np.roll(cells, 1) + 6364136223846793005 * cells + (np.roll(cells, -1) >> 7) + 1
        if (step + 1) % PERIOD == 0:
            found[step] = cells
    return found


@pytest.fixture
def stencil(mpi, prefix):
    return mpi.build("stencil.c", *pkg_config(prefix, "--cflags", "--libs"))


def await_step(job, number):
    def reached():
        with suppress(millpond.NotFound), millpond.open("out", mode="r") as store:
            return not job.running() or any(step >= number for step in store.stream("state").steps())

    wait_for(reached, f"step {number}")


def disturb(job, seed):
    """Each round of kills comes soon after some checkpoint."""
    draw = random.Random(seed)
    rounds = draw_victims(draw, RANKS)
    for victims, step in zip(rounds, sorted(draw.sample(range(STEPS // 2), len(rounds))), strict=True):
        await_step(job, step)
        time.sleep(draw.uniform(0, PERIOD * MICROSECONDS / 1e6))
        for rank in victims:
            kill_rank(job, rank)
            time.sleep(draw.uniform(0, 0.3) * (len(set(victims)) == 1))


def resumes():
    """Each rank's steps, one for each life that came as far."""
    return [list(map(int, Path(f"resumed.{rank}").read_text().split())) for rank in range(RANKS)]


def check(job, memory_dir):
    last, weights = solution()[STEPS - 1], np.arange(3, 2 * RANKS * CELLS + 2, 2, dtype=np.uint64)
    assert job.finish() == f"checksum {(last * weights).sum():016x}\n"
    assert "checkpoint" not in job.stderr
    with millpond.open("out", mode="r") as store:
        assert store.streams() == ["probes", "state"]
        assert np.array_equal(store.stream("state").latest()["cells"], last)
        probes = {step.number: step["first"][...].tolist() for step in store.stream("probes").follow()}
    assert probes == {step: cells[::CELLS].tolist() for step, cells in solution().items()}
    assert drained_steps("out", "state") == [STEPS - 1]
    assert not list(memory_dir.iterdir())


def check_restarts(job, first=-1):
    assert report(job)["restarts"] > 0
    assert all(steps[0] == first for steps in resumes())
    later = [step for steps in resumes() for step in steps[1:]]
    assert later and all(step > first for step in later)


@pytest.mark.in_turn("set_up", SET_UPS)
def test_a_stencil_in_c(logged, mpi, stencil, memory_dir, set_up, seed):
    job = logged(mpi, RANKS, stencil, *ARGUMENTS, flags=SET_UPS[set_up])
    disturb(job, f"{set_up} {seed}")
    check(job, memory_dir)
    check_restarts(job)


def test_a_stencil_in_python(logged, open_mpi, memory_dir, seed):
    flags = list(SET_UPS.values())[seed % 3]
    job = logged(open_mpi, RANKS, sys.executable, PROGRAMS / "stencil.py", *ARGUMENTS, flags=flags)
    disturb(job, seed)
    check(job, memory_dir)
    check_restarts(job)


def test_a_restarted_rank_hears_due_at_the_same_calls(logged, open_mpi):
    job = logged(open_mpi, 2, sys.executable, PROGRAMS / "paced.py")
    for rank, step in enumerate((100, 400)):
        await_step(job, step)
        assert kill_rank(job, rank)
    job.finish()
    with millpond.open("out", mode="r") as store:
        counts = store.stream("state").latest()["count"][...].tolist()
    assert counts[0] == counts[1] > 3 and report(job)["restarts"] == 2


def test_without_a_checkpoint_of_its_own_a_rank_resumes_as_the_job_did(logged, mpi, stencil, memory_dir):
    logged(mpi, RANKS, stencil, 3 * PERIOD, PERIOD).finish()
    job = logged(mpi, RANKS, stencil, STEPS, STEPS, MICROSECONDS)
    wait_for(lambda: len(resumes()[2]) == 2, "the second job's resume")
    kill_rank(job, 2)
    job.finish()
    assert resumes()[2] == [-1, 3 * PERIOD - 1, 3 * PERIOD - 1]
    with millpond.open("out", mode="r") as store:
        assert np.array_equal(store.stream("state").latest()["cells"], solution()[STEPS - 1])


@pytest.mark.in_turn("servers", [2, 3])
def test_a_stencil_loses_a_node(logged, mpi, stencil, memory_dir, servers, seed):
    job = logged(mpi, RANKS, stencil, *ARGUMENTS, flags=[f"--servers={servers}", "--failure-timeout=1s"])
    draw = random.Random(f"{servers} {seed}")
    await_step(job, draw.randrange(2 * PERIOD, STEPS // 2))
    # The root's node goes in half of the runs.
    lose_node(job, seed // 2 % 2 * draw.randrange(1, servers), servers, draw.uniform(0, 0.1))
    check(job, memory_dir)
    check_restarts(job)
