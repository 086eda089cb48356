"""Starts servers, and ranks that obey commands. Each node has a name of its own, and all are on loopback."""

import json
import resource
import select
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.plan import Failure, Plan, environment_with, folder_in, require

LOOPBACK = "127.0.0.1"
WAIT_SECONDS_MAX = 60

Process = subprocess.Popen[bytes]
Status = dict[str, Any]


def allow_many_files() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def started(
    command: Sequence[object], environment: dict[str, str] | None = None, stderr: int | None = None
) -> Iterator[Process]:
    """Killed at the end, so that a server drains nothing that nobody will read."""
    pipe, words = subprocess.PIPE, list(map(str, command))
    with subprocess.Popen(
        words, bufsize=0, stdin=pipe, stdout=pipe, stderr=stderr, env=environment
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def next_line(process: Process, what: str) -> str:
    assert process.stdout
    require(select.select([process.stdout], [], [], WAIT_SECONDS_MAX)[0], f"{what} took {WAIT_SECONDS_MAX} s")
    if line := process.stdout.readline():
        return line.decode()
    raise Failure(f"{what} failed with status {process.wait()}")


def json_of(command: Sequence[object], environment: dict[str, str] | None = None) -> Any:
    words = list(map(str, command))
    return json.loads(subprocess.check_output(words, env=environment, timeout=WAIT_SECONDS_MAX))


@dataclass(frozen=True)
class Timing:
    """From the first rank's beginning to the last rank's end."""

    began: float
    returned: float
    done: float

    @property
    def blocked(self) -> float:
        return self.returned - self.began

    @property
    def seconds(self) -> float:
        return self.done - self.began


@dataclass(frozen=True)
class Ranks:
    """Processes that read a command and a number, and answer with a `Timing`'s three times."""

    processes: list[Process]

    def send(self, command: str, step: int = 0) -> None:
        for process in self.processes:
            assert process.stdin
            process.stdin.write(f"{command} {step}\n".encode())

    def receive(self, what: str) -> Timing:
        lines = [next_line(process, f"rank {rank}'s {what}") for rank, process in enumerate(self.processes)]
        began, returned, done = zip(*(map(float, line.split()) for line in lines), strict=True)
        return Timing(min(began), max(returned), max(done))

    def do(self, command: str, step: int = 0) -> Timing:
        self.send(command, step)
        return self.receive(f"{command} of step {step}")

    def write(self, step: int, command: str = "put") -> Timing:
        self.do("fill", step)
        return self.do(command, step)

    def read_back(self, step: int, command: str = "get") -> Timing:
        # A read that fills nothing must not pass.
        self.do("fill", -1)
        timing = self.do(command, step)
        self.do("check", step)
        return timing


@contextmanager
def new_ranks(
    commands: Sequence[Sequence[object]], environments: Sequence[dict[str, str]]
) -> Iterator[Ranks]:
    with ExitStack() as stack:
        yield Ranks([stack.enter_context(started(*it)) for it in zip(commands, environments, strict=True)])


@dataclass(frozen=True)
class Cluster:
    plan: Plan
    directory: Path
    memory_dir: Path
    settings: dict[str, object]
    servers: list[Process]

    def environment(self, node: int) -> dict[str, str]:
        return environment_with(**self.settings, node=f"n{node}")

    def status(self) -> Status:
        status: Status = json_of([self.plan.command, "status", self.directory, "--json"], self.environment(0))
        return status

    def serving(self) -> list[Status]:
        return [server for server in self.status()["servers"] if server["state"] == "up"]

    def await_steady(self) -> None:
        deadline = time.monotonic() + WAIT_SECONDS_MAX
        while len(up := self.serving()) < len(self.servers) or not any(server["steady"] for server in up):
            require(time.monotonic() < deadline, f"the servers were not steady in {WAIT_SECONDS_MAX} s")
            time.sleep(0.05)

    def require_buffered(self, size: int) -> list[Status]:
        """A figure counts only if our servers, and no others, still hold that much, none of it overflowed."""
        up, undrained = self.serving(), self.status()["undrained_bytes"]
        ours = {server.pid for server in self.servers}
        require({server["pid"] for server in up} == ours, "the servers changed during the run")
        require(not any(server["overflow_used"] for server in up), "the buffer overflowed to the directory")
        require(undrained >= size, f"only {undrained} of {size} bytes were left undrained")
        return up


@contextmanager
def new_cluster(plan: Plan, servers: int, **settings: object) -> Iterator[Cluster]:
    with plan.scratch() as folder, folder_in(plan.tmpfs) as memory_dir, ExitStack() as stack:
        settings |= {"listen": LOOPBACK, "memory_dir": memory_dir, "spill_dir": folder / "spill"}
        cluster = Cluster(plan, folder / "store", memory_dir, settings, [])
        for node in range(servers):
            command = [plan.command, "serve", cluster.directory]
            cluster.servers.append(stack.enter_context(started(command, cluster.environment(node))))
            next_line(cluster.servers[-1], f"server {node}'s start")
        # Or each would warn of those that are killed before it.
        stack.callback(lambda: [server.kill() for server in cluster.servers])
        cluster.await_steady()
        yield cluster


def clients(cluster: Cluster, per_server: int, size: int, servers: int = 0) -> AbstractContextManager[Ranks]:
    """A process on each server's node, or on so many nodes. Each of its clients writes `size` bytes."""
    nodes = range(servers or len(cluster.servers))
    program, shared = cluster.plan.programs / "clients", [per_server, per_server * len(nodes), size]
    commands = [[program, cluster.directory, node * per_server, *shared] for node in nodes]
    return new_ranks(commands, [cluster.environment(node) for node in nodes])
