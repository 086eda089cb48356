"""Starts a benchmark's two ranks, and gathers their samples."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

RANKS = 2
RUN_SECONDS_MAX = 900

Samples = dict[str, list[float]]


@dataclass(frozen=True)
class Machine:
    programs: Path
    peers: Path
    disk: Path
    tmpfs: Path
    bind: bool

    @contextmanager
    def job(self, on: Literal["disk", "tmpfs"] = "disk", memory: str = "") -> Iterator["Job"]:
        """A directory and a folder for the buffer, both new, and removed afterwards."""
        with (
            tempfile.TemporaryDirectory(prefix="bench-", dir=getattr(self, on)) as directory,
            tempfile.TemporaryDirectory(prefix="bench-", dir=self.tmpfs) as memory_dir,
        ):
            plain = {name: value for name, value in os.environ.items() if not name.startswith("MILLPOND_")}
            settings = {"MILLPOND_MEMORY_DIR": memory_dir, "MILLPOND_MEMORY": memory}
            yield Job(self, directory, plain | settings | {"OPENBLAS_NUM_THREADS": "1"})
        os.sync()


@dataclass(frozen=True)
class Job:
    machine: Machine
    directory: str
    environment: dict[str, str]

    @contextmanager
    def server(self) -> Iterator[None]:
        """A server in a process of its own."""
        command = self.machine.programs / "prefix/bin/millpond"
        run = partial(subprocess.run, env=self.environment, check=True, stdout=subprocess.DEVNULL)
        run([command, "up", self.directory])
        try:
            yield
        finally:
            run([command, "down", self.directory])

    def run(self, program: str, mode: str = "-") -> Samples:
        """Each sample is the higher of the two ranks' values."""
        with ExitStack() as stack:
            barrier = stack.enter_context(tempfile.NamedTemporaryFile(dir=self.machine.tmpfs))
            barrier.truncate(8 * RANKS)
            output = stack.enter_context(tempfile.TemporaryFile("a+", dir=self.machine.tmpfs))
            processes = []
            for command, cores in self._commands(program, barrier.name, mode):
                bind = partial(os.sched_setaffinity, 0, cores)
                process = subprocess.Popen(command, env=self.environment, stdout=output, preexec_fn=bind)
                stack.callback(process.wait)
                stack.callback(process.terminate)
                processes.append(process)
            _wait(processes, -signal.SIGKILL if mode == "crash" else 0, f"{program} {mode}")
            output.seek(0)
            return _parse(output.read())

    def _commands(self, program: str, barrier: str, mode: str) -> Iterator[tuple[list[str], list[int]]]:
        machine, cores = self.machine, sorted(os.sched_getaffinity(0))
        command = [str(machine.programs / program)]
        if program.endswith(".py"):
            command = [sys.executable, str(Path(__file__).with_name(program))]
        if program == "adios2":
            mpirun = shutil.which("mpirun", path=machine.peers / "bin") or "mpirun"
            binding = ["--bind-to", "core" if machine.bind else "none"]
            root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
            launcher = [
                mpirun,
                "-n",
                str(RANKS),
                *binding,
                *root,
                "--mca",
                "pml",
                "ob1",
                "--mca",
                "btl",
                "self,sm",
            ]
            yield [*launcher, *command, barrier, "0", mode, self.directory], cores
            return
        for rank in range(RANKS):
            yield (
                [*command, barrier, str(rank), mode, self.directory],
                [cores[rank]] if machine.bind else cores,
            )


def _wait(processes: Sequence["subprocess.Popen[bytes]"], expected: int, name: str) -> None:
    """A rank that fails leaves the other at a barrier, so this watches both."""
    deadline = time.monotonic() + RUN_SECONDS_MAX
    while (statuses := {process.poll() for process in processes}) != {expected}:
        if failed := statuses - {expected, None}:
            sys.exit(f"bench: {name} failed with status {failed.pop()}")
        if time.monotonic() > deadline:
            sys.exit(f"bench: {name} did not end within {RUN_SECONDS_MAX} s")
        time.sleep(0.2)


def _parse(output: str) -> Samples:
    values: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in range(RANKS)])
    for line in output.splitlines():
        if line.startswith("sample "):
            _, rank, name, value = line.split()
            values[name][int(rank)].append(float(value))
    return {name: [max(pair) for pair in zip(*ranks, strict=True)] for name, ranks in values.items()}
