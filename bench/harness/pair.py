"""Starts two ranks that run by themselves, and gathers their samples."""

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

from harness.plan import Plan, environment_with, folder_in, require

RANKS = 2
RUN_SECONDS_MAX = 900

Samples = dict[str, list[float]]


@contextmanager
def new_job(plan: Plan, on: Literal["disk", "tmpfs"] = "disk", memory: str = "") -> Iterator["Job"]:
    """A directory and a folder for the buffer, both new, and removed afterwards."""
    with folder_in(getattr(plan, on)) as directory, folder_in(plan.tmpfs) as memory_dir:
        environment = environment_with(memory_dir=memory_dir, memory=memory)
        yield Job(plan, str(directory), environment | {"OPENBLAS_NUM_THREADS": "1"})
    os.sync()


@dataclass(frozen=True)
class Job:
    plan: Plan
    directory: str
    environment: dict[str, str]

    @contextmanager
    def server(self) -> Iterator[None]:
        """A server in a process of its own."""
        run = partial(subprocess.run, env=self.environment, check=True, stdout=subprocess.DEVNULL)
        run([self.plan.command, "up", self.directory])
        try:
            yield
        finally:
            run([self.plan.command, "down", self.directory])

    def run(self, program: str, mode: str = "-") -> Samples:
        """Each sample is the higher of the two ranks' values."""
        with ExitStack() as stack:
            barrier = stack.enter_context(tempfile.NamedTemporaryFile(dir=self.plan.tmpfs))
            barrier.truncate(8 * RANKS)
            output = stack.enter_context(tempfile.TemporaryFile("a+", dir=self.plan.tmpfs))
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
        plan, cores = self.plan, sorted(os.sched_getaffinity(0))
        command = [str(plan.programs / program)]
        if program.endswith(".py"):
            command = [sys.executable, str(Path(__file__).parent.parent / "programs" / program)]
        if program == "adios2":
            mpirun = shutil.which("mpirun", path=plan.peers / "bin") or "mpirun"
            root = ["--allow-run-as-root"] if os.geteuid() == 0 else []
            options = f"-n {RANKS} --bind-to {plan.bind} --mca pml ob1 --mca btl self,sm"
            launcher = [mpirun, *root, *options.split()]
            yield [*launcher, *command, barrier, "0", mode, self.directory], cores
            return
        for rank in range(RANKS):
            yield (
                [*command, barrier, str(rank), mode, self.directory],
                [cores[rank]] if plan.bind == "core" else cores,
            )


def _wait(processes: Sequence["subprocess.Popen[bytes]"], expected: int, name: str) -> None:
    """A rank that fails leaves the other at a barrier, so this watches both."""
    deadline = time.monotonic() + RUN_SECONDS_MAX
    while (statuses := {process.poll() for process in processes}) != {expected}:
        failed = statuses - {expected, None}
        require(not failed, f"{name} failed with status {', '.join(map(str, failed))}")
        require(time.monotonic() < deadline, f"{name} did not end within {RUN_SECONDS_MAX} s")
        time.sleep(0.2)


def _parse(output: str) -> Samples:
    values: dict[str, list[list[float]]] = defaultdict(lambda: [[] for _ in range(RANKS)])
    for line in output.splitlines():
        if line.startswith("sample "):
            _, rank, name, value = line.split()
            values[name][int(rank)].append(float(value))
    return {name: [max(pair) for pair in zip(*ranks, strict=True)] for name, ranks in values.items()}
