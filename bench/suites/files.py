"""An unchanged program under `run --posix`, beside tmpfs and the disk."""

import os
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from harness.launch import Cluster, Ranks, new_cluster, new_ranks
from harness.plan import KIB, MIB, Plan, folder_in, require
from harness.rows import Row, counted

RANKS = 2
WARM_UP_FILES = 2
CALLS_PER_BATCH, BATCHES_PER_ROUND = 2000, 40
CALLS = {
    "stat": "stat",
    "stat-relative": "stat, relative",
    "open": "open and close",
    "open-relative": "open and close, relative",
    "fopen": "fopen, fgetc and fclose",
    "pwrite": "pwrite of 4 KiB",
    "pread": "pread of a byte",
}


@dataclass(frozen=True)
class Load:
    """Each rank writes `size` bytes, `piece` at a time."""

    size: int
    piece: int
    shared: bool

    def __str__(self) -> str:
        piece = f"{self.piece // MIB} MiB" if self.piece >= MIB else f"{self.piece // KIB} KiB"
        return f"{'shared file' if self.shared else 'a file each'}, {piece}"

    def rate(self, seconds: float) -> float:
        return RANKS * self.size / seconds

    def ranks(
        self, plan: Plan, folder: Path, environments: list[dict[str, str]] | None = None
    ) -> AbstractContextManager[Ranks]:
        rest = [self.size, self.piece, "shared" if self.shared else "own"]
        commands = [[plan.programs / "posix", folder, rank, *rest] for rank in range(RANKS)]
        return new_ranks(commands, environments or [dict(os.environ)] * RANKS)

    @contextmanager
    def buffered(
        self, plan: Plan, servers: int, *flags: str, **settings: object
    ) -> Iterator[tuple[Cluster, Ranks]]:
        memory = 4 * RANKS * self.size // servers
        with new_cluster(plan, servers, memory=memory, spill=0, **settings) as cluster:
            environments = [preloaded(cluster, rank % servers, *flags) for rank in range(RANKS)]
            with self.ranks(plan, cluster.directory, environments) as ranks:
                yield cluster, ranks


def preloaded(cluster: Cluster, node: int, *flags: str) -> dict[str, str]:
    """The environment that `run --posix` gives its program."""
    command = [str(cluster.plan.command), "run", str(cluster.directory), "--posix", *flags, "--", "env", "-0"]
    listed = subprocess.run(command, env=cluster.environment(node), capture_output=True, check=True).stdout
    return dict(entry.split("=", 1) for entry in os.fsdecode(listed).split("\0") if entry)


def drain(cluster: Cluster) -> float:
    command, began = [cluster.plan.command, "drain", cluster.directory], time.monotonic()
    subprocess.run(command, env=cluster.environment(0), stdout=subprocess.DEVNULL, check=True)
    return time.monotonic() - began


def plain_file(ranks: Ranks, step: int, command: str = "put") -> float:
    seconds = ranks.write(step, command).seconds
    ranks.read_back(step)
    ranks.do("remove", step)
    os.sync()
    return seconds


def buffered_file(cluster: Cluster, ranks: Ranks, step: int) -> float:
    def opened() -> int:
        return sum(server["files_written"] for server in cluster.require_buffered(0))

    before = opened()
    seconds = ranks.write(step).seconds
    require(opened() > before, "the file did not go through the buffer")
    ranks.read_back(step)
    drain(cluster)
    ranks.do("remove", step)
    drain(cluster)
    os.sync()
    return seconds


def rates(name: str, load: Load, times: list[float]) -> Row:
    return Row.of(name, [load.rate(seconds) for seconds in times], "MiB/s")


def local(plan: Plan) -> Iterator[Row]:
    copies = []
    for load in (Load(plan.size, piece, shared) for shared in (True, False) for piece in (16 * KIB, 4 * MIB)):
        ours, theirs = [], []
        with (
            load.buffered(plan, 1) as (cluster, ranks),
            folder_in(plan.tmpfs) as folder,
            load.ranks(plan, folder) as plain,
        ):
            for step in range(WARM_UP_FILES + plan.rounds):
                theirs.append(plain_file(plain, step))
                ours.append(buffered_file(cluster, ranks, step))
                copied = plain.do("memcpy").seconds
                plain.do("check-copy", step)
                copies += [copied] * (step >= WARM_UP_FILES)
        tmpfs = rates("tmpfs", load, theirs[WARM_UP_FILES:]).value
        yield (
            rates(f"On the node: {load}", load, ours[WARM_UP_FILES:]).beside("tmpfs", tmpfs).ratio_at_least(3)
        )
        yield rates("… the processes' first file", load, ours[:1]).beside("tmpfs", tmpfs)
    yield rates("memcpy", load, copies)


def remote(plan: Plan) -> Iterator[Row]:
    for load in (Load(plan.size, MIB, shared) for shared in (True, False)):
        ours, synced, cached = [], [], []
        with (
            load.buffered(plan, 2, transport="tcp", copies=1) as (cluster, ranks),
            plan.scratch() as folder,
            load.ranks(plan, folder) as plain,
        ):
            buffered_file(cluster, ranks, 0)
            for step in range(1, 1 + plan.rounds):
                synced.append(plain_file(plain, step, "put-synced"))
                cached.append(plain_file(plain, step))
                ours.append(buffered_file(cluster, ranks, step))
        row = rates(f"Over TCP to 2 servers: {load}", load, ours)
        yield row.beside("the disk", rates("", load, synced).value)
        yield rates("… to the disk's cache, with no fsync", load, cached)


def draining(plan: Plan) -> Iterator[Row]:
    load = Load(plan.size, 16 * KIB, shared=True)
    for servers in (1, 2):
        ours, theirs = [], []
        with (
            load.buffered(plan, servers, "--drain=lazy", copies=1) as (cluster, ranks),
            load.ranks(plan, cluster.directory) as plain,
        ):
            for step in range(0, 2 * plan.rounds, 2):
                theirs.append(plain_file(plain, step, "put-synced"))
                ranks.write(step + 1)
                cluster.require_buffered(RANKS * plan.size)
                ours.append(drain(cluster))
                plain.read_back(step + 1)
                ranks.do("remove", step + 1)
                drain(cluster)
                os.sync()
        row = rates(f"Drain by {counted(servers, 'server')}: {load}", load, ours)
        yield row.beside("direct writes", rates("", load, theirs).value)


def elsewhere(plan: Plan) -> Iterator[Row]:
    load, times = Load(MIB, MIB, shared=False), defaultdict(list)
    with new_cluster(plan, 1, spill=0) as cluster, ExitStack() as stack:
        folder = stack.enter_context(folder_in(plan.tmpfs))
        Path(folder, "elsewhere").write_bytes(bytes(4 * KIB))
        stack.callback(os.chdir, Path.cwd())
        os.chdir(folder)
        environments = [dict(os.environ), preloaded(cluster, 0)]
        both = stack.enter_context(load.ranks(plan, cluster.directory, environments))
        without, within = (Ranks([process]) for process in both.processes)
        within.do("hold")
        require(cluster.serving()[0]["files_written"], "the library is not at work")
        for process in both.processes:
            os.sched_setaffinity(process.pid, [max(os.sched_getaffinity(0))])
        for _ in range(plan.rounds * BATCHES_PER_ROUND):
            for call in CALLS:
                for is_preloaded, process in enumerate((without, within)):
                    times[call, is_preloaded].append(
                        process.do(call, CALLS_PER_BATCH).seconds / CALLS_PER_BATCH
                    )
    for call, name in CALLS.items():
        row = Row.of(f"Other paths: {name}", times[call, True], "µs")
        yield row.beside("without", median(times[call, False])).ratio_at_most(1.05)


SECTIONS = {"local": local, "remote": remote, "drain": draining, "elsewhere": elsewhere}
