"""What the tests of `run --log-messages` share. `--mpi=PREFIX` runs them on other MPIs than Debian's two."""

import json
import os
import re
import signal
import subprocess
import time
from contextlib import suppress
from functools import cache
from itertools import cycle
from pathlib import Path

import pytest

from support import ROOT, cli, kill, process_stat, wait_for, wipe

PROGRAMS = ROOT / "tests/programs/mpi"
DEBIAN = ["openmpi", "mpich"]
# conda-forge's wrappers name compilers that its MPIs do not bring.
COMPILERS = {"CC": "cc", "CXX": "c++", "FC": "gfortran"}
COMPILERS = {f"{mpi}_{name}": value for mpi in ("OMPI", "MPICH") for name, value in COMPILERS.items()}


class Mpi:
    """One of Debian's by its name, or any other by its prefix."""

    def __init__(self, name, folder):
        self.name, self._folder = name, folder
        self.is_debian = name in DEBIAN
        self.is_open_mpi = name == "openmpi" or Path(name, "bin/ompi_info").exists()
        self.build = cache(self._build)

    def tool(self, name):
        return f"{name}.{self.name}" if self.is_debian else f"{self.name}/bin/{name}"

    def libraries(self):
        """The variables with which a program that was linked to Debian's loads this one."""
        return {} if self.is_debian else {"LD_LIBRARY_PATH": f"{self.name}/lib"}

    def launcher(self, size):
        flags = ["--oversubscribe", "--bind-to", "none"] if self.is_open_mpi else []
        return [self.tool("mpirun"), *flags, "-n", size]

    def _build(self, source, *flags, compiler="mpicc"):
        """Compiles a source under tests/programs/mpi, once. More sources and libraries go with the flags."""
        program = self._folder.mktemp("mpi") / Path(source).stem
        strict = ["-O1", "-Wall", "-Wextra", "-Werror"]
        command = [self.tool(compiler), *strict, "-o", program, PROGRAMS / source, *flags]
        command += [] if self.is_debian else [f"-Wl,-rpath,{self.name}/lib"]
        done = subprocess.run(
            command, capture_output=True, text=True, cwd=program.parent, env=os.environ | COMPILERS
        )
        assert done.returncode == 0, done.stderr
        return program


def pytest_generate_tests(metafunc):
    if "mpis" in metafunc.fixturenames and "mpi" in metafunc.fixturenames:
        names = [os.path.abspath(path) for path in metafunc.config.getoption("mpi")] or DEBIAN
        if metafunc.definition.get_closest_marker("debians_binary"):
            names = [name for name in names if Mpi(name, None).is_open_mpi]
        metafunc.parametrize("mpi", names, indirect=True, ids=[Path(name).name for name in names])
    if "logged" in metafunc.fixturenames and "seed" in metafunc.fixturenames:
        runs = metafunc.config.getoption("runs")
        if turns := metafunc.definition.get_closest_marker("in_turn"):
            name, values = turns.args
            cases = zip(cycle(values), range(max(runs, len(values))))
            metafunc.parametrize([name, "seed"], list(cases))
        else:
            metafunc.parametrize("seed", range(runs))


@pytest.fixture(scope="session")
def mpis(tmp_path_factory):
    return cache(lambda name: Mpi(name, tmp_path_factory))


@pytest.fixture
def mpi(request, mpis):
    """Each MPI in turn."""
    return mpis(request.param)


@pytest.fixture
def open_mpi(mpis):
    """Debian's, which our mpi4py is built with."""
    return mpis("openmpi")


@pytest.fixture
def plain(spawn, mpi_variables):
    """plain(mpi, size, *argv) starts a program without Millpond."""

    def plain(mpi, size, *argv, env=None, **options):
        variables = mpi_variables | {"UCX_TLS": "self,sm", "FI_PROVIDER": "shm"} | (env or {})
        return spawn([*mpi.launcher(size), *argv], env=variables, **options)

    return plain


@pytest.fixture
def logged(spawn, mpi_variables):
    """logged(mpi, size, *argv, flags=[...]) starts it under `millpond run out --log-messages`."""

    def logged(mpi, size, *argv, flags=(), env=None, **options):
        run = [
            "millpond",
            "run",
            "out",
            "--log-messages",
            "--memory=32M",
            "--message-memory=4M",
            *flags,
            "--",
        ]
        # One build of the layer serves all tests.
        variables = mpi_variables | {"XDG_CACHE_HOME": ROOT / "build/cache"} | (env or {})
        return spawn([*run, *mpi.launcher(size), *argv], env=variables, **options)

    yield logged
    wait_for(lambda: kill(*processes()) or not processes(), "the job's processes to die")


def processes():
    """The variables of all that this test has started, by id. MPICH's ranks have sessions of their own."""
    found = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with suppress(OSError):
            entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
            if f"MILLPOND_MEMORY_DIR={os.environ['MILLPOND_MEMORY_DIR']}" in entries:
                found[pid] = dict(entry.partition("=")[::2] for entry in entries)
    return found


def programs(job):
    """The process id of each rank's program, as far as they run. A script's program is its last child."""
    ranks = {pid: found.get("MILLPOND_REPLAY_RANK") for pid, found in sorted(processes().items())}
    return {int(rank): pid for pid, rank in ranks.items() if rank and job.running()}


def draw_victims(draw, size):
    """Rounds of kills: rank 0, two ranks at once, and one twice in a row, so also in its replay."""
    twice = draw.randrange(size)
    # A fourth death at one point, such as in MPI_Init, ends the job.
    rounds = [[0], draw.sample(range(twice == 0, size), 2), [twice] * 2]
    draw.shuffle(rounds)
    return rounds


def kill_rank(job, rank):
    """SIGKILLs the rank's program, once there is one. False if the job ends first."""
    while pid := wait_for(lambda: not job.running() or programs(job).get(rank), f"rank {rank}"):
        if pid is True:
            return False
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda: programs(job).get(rank) != pid, f"rank {rank} to die")
            return True


def parent_of(pid):
    return int(process_stat(pid)[1])


def lose_node(job, node, servers, delay):
    """SIGKILLs the node's ranks, supervisors and server, and removes their folders. Gives the ranks' ids."""
    victims = [pid for rank, pid in programs(job).items() if rank % servers == node]
    # The job must not finish while the server is looked for.
    kill(*victims, number=signal.SIGSTOP)
    listed = json.loads(cli("status", "out", "--json").stdout)["servers"]
    (server,) = (it for it in listed if f"--slot\0{node}\0" in Path(f"/proc/{it['pid']}/cmdline").read_text())
    folders = [processes()[victims[0]]["MILLPOND_REPLAY_SITE"], *server["paths"]]
    supervisors = [*map(parent_of, victims)]
    kill(*victims, number=signal.SIGCONT)
    time.sleep(delay)
    kill(*supervisors, *victims, server["pid"])
    wipe(*folders)
    return victims


def report(job):
    """The closing report's figures, by name."""
    lines = "\n".join(re.findall(r"^millpond: ((?:ranks|receives): .*)", job.stderr, re.MULTILINE))
    figures = {name: float(value) for name, value in re.findall(r"(\w[a-z ]*): ([\d.]+)", lines)}
    assert figures, job.stderr
    return figures
