"""Each test runs in an empty folder, has a memory_dir of its own, and leaves no process behind."""

import itertools
import os
import pickle
import shutil
import sys
import tempfile
import textwrap
from pathlib import Path

import cloudpickle
import hypothesis
import pytest

import millpond
from support import ROOT, Process, wait_for

pytest.register_assert_rewrite("c.fixtures", "posix_runs", "preloading", "replays", "sites")
hypothesis.settings.register_profile(
    "millpond",
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture, hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("millpond")


@pytest.fixture(autouse=True)
def memory_dir(tmp_path, tmp_path_factory, monkeypatch):
    """The folder that MILLPOND_MEMORY_DIR names, for this process and its children."""
    for name in list(os.environ):
        if name.startswith(("MILLPOND_", "SLURM", "TORCHELASTIC_")):
            monkeypatch.delenv(name)
    folder = Path(tempfile.mkdtemp(prefix="test-millpond-", dir="/dev/shm"))
    monkeypatch.setenv("MILLPOND_MEMORY_DIR", str(folder))
    # Tests of the spill tier turn it on.
    monkeypatch.setenv("MILLPOND_SPILL", "0")
    monkeypatch.setenv("MILLPOND_SPILL_DIR", str(tmp_path_factory.mktemp("spill")))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    monkeypatch.chdir(tmp_path)
    yield folder
    # A server that a killed command had started may still be removing its own part.
    wait_for(lambda: shutil.rmtree(folder, ignore_errors=True) or not folder.exists(), f"{folder} to go")


@pytest.fixture
def out(tmp_path):
    """The path for a store, which does not exist yet."""
    return tmp_path / "out"


@pytest.fixture
def store(out):
    """A store at `out` that this process writes alone."""
    with millpond.open(out, timeout=60) as store:
        yield store


@pytest.fixture
def spawn(tmp_path_factory, memory_dir):
    """spawn(argv, env={more variables}, **popen_options) starts a Process, which ends with the test."""
    logs = tmp_path_factory.mktemp("logs")
    started = []

    def spawn(argv, **options):
        started.append(Process(argv, logs / str(len(started)), **options))
        return started[-1]

    yield spawn
    for process in started:
        process.kill()
        # pytest shows this for a test that failed.
        print(f"{process.argv}\n{process.stderr}", file=sys.stderr)


@pytest.fixture
def python(spawn):
    """python(code, *args) starts an unbuffered interpreter."""
    return lambda code, *args, **options: spawn(
        [sys.executable, "-u", "-c", textwrap.dedent(code), *args], **options
    )


@pytest.fixture
def mpi_variables():
    """What lets Open MPI's launcher run as any user and on any number of cores."""
    with tempfile.TemporaryDirectory(
        prefix="test-mpi-", dir="/dev/shm", ignore_cleanup_errors=True
    ) as scratch:
        yield {
            "OMPI_ALLOW_RUN_AS_ROOT": 1,
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1,
            "OMPI_MCA_mpi_yield_when_idle": 1,
            # Stay off the network, and keep what a killed job leaves where it is removed.
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader",
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_MCA_btl_vader_backing_directory": scratch,
            "OMPI_MCA_orte_tmpdir_base": scratch,
        }


@pytest.fixture
def mpirun(spawn, mpi_variables):
    """mpirun(size, *argv) starts Open MPI's launcher."""

    def mpirun(size, *argv, env=None, **options):
        launcher = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", size]
        started.append(spawn([*launcher, *argv], env=mpi_variables | (env or {}), **options))
        return started[-1]

    started = []
    yield mpirun
    for process in started:
        process.kill()


class Ranks:
    """Runs `function(member)` in processes of their own; see member.py. Closures are fine."""

    def __init__(self, spawn, mpirun, folder):
        self._spawn, self._mpirun = spawn, mpirun
        self._jobs = (folder / f"job{number}" for number in itertools.count())

    def __call__(self, size, function, mpi=False):
        """Run all ranks to their end, joined by name or under mpirun, and return their results."""
        return self.start(size, function, mpi).results()

    def start(self, size, function, mpi=False, only=None, **options):
        """Start all ranks, or `only` those listed."""
        job = next(self._jobs)
        job.write_bytes(cloudpickle.dumps(function))
        main = [ROOT / "tests/member.py", job]
        ranks = range(size) if only is None else only
        if mpi:
            # With -m mpi4py, one rank's exception ends the others.
            processes = [self._mpirun(size, sys.executable, "-u", "-m", "mpi4py", *main, **options)]
        else:
            processes = [self._spawn([sys.executable, "-u", *main, rank, size], **options) for rank in ranks]
        return Job(processes, [Path(f"{job}.{rank}") for rank in ranks])


class Job:
    def __init__(self, processes, result_files):
        self.processes = processes
        self._result_files = result_files

    def results(self):
        for process in self.processes:
            process.finish()
        return [pickle.loads(file.read_bytes()) for file in self._result_files]

    def kill(self):
        for process in self.processes:
            process.kill()


@pytest.fixture
def ranks(spawn, mpirun, tmp_path_factory):
    return Ranks(spawn, mpirun, tmp_path_factory.mktemp("jobs"))


def pytest_addoption(parser):
    parser.addoption("--transport", default="auto", help="the setting of the `cluster` fixture's servers")
    parser.addoption("--verbs", metavar="INTERFACE", help="an interface with RDMA, for those servers")
    parser.addoption("--mpi", metavar="PREFIX", action="append", default=[], help="an MPI for --log-messages")
    parser.addoption("--runs", type=int, default=1, help="how many seeds the kills of MPI ranks have")
