"""Ranks that are killed leave the same files as in a run without Millpond."""

import os
import random
import sys
import time
from pathlib import Path

import pytest

from replays import PROGRAMS, kill_rank, report
from support import wait_for

pytest_plugins = ["replays"]

STEPS = 10
# The second death is in the replay of the first.
DEATHS = {"DEATHS": "5 2 9"}
SET_UPS = {
    "disk": [],
    "disk, three nodes": ["--servers=3"],
    "buffer": ["--posix"],
    "buffer, three nodes": ["--posix", "--servers=3"],
}


def contents(folder):
    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        # Ranks append to it in any order.
        if path.name == "common":
            return sorted(path.read_text().splitlines())
        return path.is_dir() or (path.stat().st_mode, path.read_bytes())

    return {path.name: content(path) for path in Path(folder).iterdir() if path.name[0] not in "._"}


@pytest.fixture
def compare(plain, logged):
    """Runs a program calmly and then with deaths, in the store's directory, and returns the second job."""

    def compare(mpi, size, *argv, flags=(), env=DEATHS, disturb=lambda job: None):
        for folder in ("calm", "out"):
            Path(folder).mkdir()
            Path(folder, "given.py").write_text("FACTOR = 3\n")
        calm = plain(mpi, size, "env", "-C", "calm", *argv, env={"EARLY": "1"})
        job = logged(mpi, size, "env", "-C", "out", *argv, flags=flags, env={"EARLY": "1"} | env)
        disturb(job)
        calm.finish()
        job.finish()
        expected, found = contents("calm"), contents("out")
        assert sorted(found) == sorted(expected)
        assert [name for name in expected if found[name] != expected[name]] == []
        assert "nothing was buffered" not in job.stderr
        return job

    return compare


@pytest.mark.parametrize("set_up", ["disk", "buffer, three nodes"])
def test_c(compare, mpi, set_up):
    job = compare(mpi, 3, mpi.build("files/writers.c"), STEPS, flags=SET_UPS[set_up])
    assert report(job)["restarts"] == 3


@pytest.mark.in_turn("set_up", SET_UPS)
def test_kills_by_a_timer(compare, open_mpi, set_up, seed):
    draw = random.Random(f"{set_up} {seed}")

    def disturb(job):
        # Links are not buffered, so they show how far the ranks are.
        for step in sorted(draw.sample(range(2, 20, 2), 3)):
            link = Path(f"out/link.0.{step}")
            wait_for(lambda link=link: link.is_symlink() or not job.running(), link.name)
            time.sleep(draw.uniform(0, 0.01))
            kill_rank(job, draw.randrange(3))

    program = open_mpi.build("files/writers.c")
    job = compare(open_mpi, 3, program, 24, flags=SET_UPS[set_up], env={"PAUSE_US": "1000"}, disturb=disturb)
    assert report(job)["restarts"] > 0


@pytest.mark.parametrize("set_up", ["disk, three nodes", "buffer"])
@pytest.mark.parametrize("language", ["cpp", "f90", "py"])
def test_other_languages(compare, open_mpi, language, set_up):
    source, compiler = f"files/writers.{language}", {"cpp": "mpicxx", "f90": "mpifort"}.get(language)
    program = [open_mpi.build(source, compiler=compiler)] if compiler else [sys.executable, PROGRAMS / source]
    job = compare(open_mpi, 2, *program, STEPS, flags=SET_UPS[set_up])
    assert report(job)["restarts"] == 3


@pytest.mark.parametrize("set_up", ["disk", "buffer"])
def test_files_that_are_open_across_a_checkpoint(compare, open_mpi, memory_dir, set_up):
    program = open_mpi.build("files/resumes.c")
    env = {"DEATHS": "5 4 9", "CHECKPOINTS": str(memory_dir)}
    job = compare(open_mpi, 2, program, STEPS, flags=SET_UPS[set_up], env=env)
    assert job.stdout.split() == ["resumed:3", "resumed:6"]


@pytest.mark.parametrize(
    ("way", "reason"),
    [
        ("thread", "a thread other than the first changes it"),
        ("stdout", "a standard stream appends to it"),
        ("mapping", "mapped into memory"),
        ("input", "it has changed since it was read"),
        ("pid", "it was not opened to write here before"),
    ],
)
def test_a_replay_stops_rather_than_do_harm(logged, open_mpi, way, reason):
    if way == "input":
        Path("file").write_bytes(bytes(2 << 20))
        os.utime("file", (0, 0))
    job = logged(open_mpi, 1, open_mpi.build("files/unsafe.c", "-pthread"), way, env={"DEATHS": "1"})
    job.finish(status=1)
    assert reason in job.stderr
    assert Path("file").read_text() == Path("later").read_text() == "once\n"
