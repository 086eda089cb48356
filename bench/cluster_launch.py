"""Starts the servers and ranks of a cluster benchmark, each node under a name of its own, all on loopback."""

import argparse
import json
import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

LOOPBACK = "127.0.0.1"
WAIT_SECONDS_MAX = 60

Process = subprocess.Popen[bytes]
Status = dict[str, Any]


class Failure(Exception):
    """A benchmark has no figure."""


def require(condition: object, why: str) -> None:
    if not condition:
        raise Failure(why)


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
    """Processes of cluster_rank.c, which has the commands."""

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


@dataclass(frozen=True)
class Host:
    command: Path
    rank_program: Path
    disk: Path
    tmpfs: Path

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A new folder on the disk, whose removal is over before the next benchmark begins."""
        with tempfile.TemporaryDirectory(prefix="bench-", dir=self.disk) as folder:
            yield Path(folder).resolve()
        os.sync()

    @contextmanager
    def ranks(
        self, path: Path, environments: Sequence[dict[str, str]], size: int, put: int, options: str = ""
    ) -> Iterator[Ranks]:
        """A rank for each environment. Each holds `size` bytes, and writes them `put` at a time."""
        with ExitStack() as stack:
            shared = [len(environments), size, put, options]
            ranks = Ranks(
                [
                    stack.enter_context(started([self.rank_program, path, rank, *shared], environment))
                    for rank, environment in enumerate(environments)
                ]
            )
            ranks.do("fill")
            yield ranks

    @contextmanager
    def cluster(self, servers: int, **settings: object) -> Iterator["Cluster"]:
        with ExitStack() as stack:
            folder = stack.enter_context(self.scratch())
            memory_dir = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir=self.tmpfs))
            settings |= {"listen": LOOPBACK, "memory_dir": memory_dir, "spill_dir": folder / "spill"}
            cluster = Cluster(self, folder / "store", Path(memory_dir), settings, [])
            for node in range(servers):
                command = [self.command, "serve", cluster.directory]
                cluster.servers.append(stack.enter_context(started(command, cluster.environment(node))))
                next_line(cluster.servers[-1], f"server {node}'s start")
            # Or each would warn of those that are killed before it.
            stack.callback(lambda: [server.kill() for server in cluster.servers])
            cluster.await_steady()
            yield cluster


@dataclass(frozen=True)
class Cluster:
    host: Host
    directory: Path
    memory_dir: Path
    settings: dict[str, object]
    servers: list[Process]

    def environment(self, node: int) -> dict[str, str]:
        plain = {name: value for name, value in os.environ.items() if not name.startswith("MILLPOND_")}
        settings = self.settings | {"node": f"n{node}"}
        return plain | {f"MILLPOND_{name.upper()}": str(value) for name, value in settings.items()}

    def status(self) -> Status:
        status: Status = json_of([self.host.command, "status", self.directory, "--json"], self.environment(0))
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
    def ranks(self, count: int, size: int, put: int, keep: object = "all") -> Iterator[Ranks]:
        """Dealt out to the nodes in turn, and yet to `open`. Their steps stay in the buffer."""
        environments = [self.environment(rank % len(self.servers)) for rank in range(count)]
        with self.host.ranks(self.directory, environments, size, put, f"keep={keep} drain=lazy") as ranks:
            yield ranks
            ranks.do("close")


@contextmanager
def clients(cluster: Cluster, per_server: int, size: int, servers: int = 0) -> Iterator[Ranks]:
    """A process on each server's node, or on so many nodes. Each of its clients writes `size` bytes."""
    nodes = range(servers or len(cluster.servers))
    with ExitStack() as stack:
        shared = [per_server, per_server * len(nodes), size]
        program = [cluster.host.rank_program, cluster.directory]
        processes = [
            stack.enter_context(started([*program, node * per_server, *shared], cluster.environment(node)))
            for node in nodes
        ]
        yield Ranks(processes)


def host_of(given: argparse.Namespace, rank_program: str) -> Host:
    # Unwinding ends the servers and removes their folders.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    programs = given.programs.resolve()
    return Host(programs / "prefix/bin/millpond", programs / rank_program, given.disk, given.tmpfs)
