"""Several servers, beside memcpy, iperf3 and fio."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from harness import probes
from harness.launch import (
    Cluster,
    Ranks,
    new_cluster,
    new_ranks,
)
from harness.plan import KIB, MIB, Plan, require, touch
from harness.rows import Row, counted

WARM_UP_STEPS = 3
STEPS_AROUND_A_KILL = 10
SPILL_RANKS, SPILL_PUT_BYTES = 2, 16 * KIB
BURST_RANKS = 4
# The most that a section holds at once, in memory or on disk, as a multiple of a rank's size.
ROOM_SIZES = 12


@contextmanager
def filled_ranks(
    plan: Plan, path: Path, environments: list[dict[str, str]], size: int, put: int, options: str = ""
) -> Iterator[Ranks]:
    """A rank for each environment. Each holds `size` bytes, and writes them `put` at a time."""
    count = len(environments)
    commands = [
        [plan.programs / "cluster_rank", path, rank, count, size, put, options] for rank in range(count)
    ]
    with new_ranks(commands, environments) as ranks:
        ranks.do("fill")
        yield ranks


@contextmanager
def ranks_on(cluster: Cluster, count: int, size: int, put: int, keep: object = "all") -> Iterator[Ranks]:
    """Dealt out to the nodes in turn, and yet to `open`. Their steps stay in the buffer."""
    environments = [cluster.environment(rank % len(cluster.servers)) for rank in range(count)]
    with filled_ranks(
        cluster.plan, cluster.directory, environments, size, put, f"keep={keep} drain=lazy"
    ) as ranks:
        yield ranks
        ranks.do("close")


def room_for(size: int) -> int:
    """A `memory` that holds this much beside the bookkeeping and the leases."""
    return size + size // 8 + 16 * MIB


def two_copies(plan: Plan, peer: str) -> tuple[list[float], list[float], list[float]]:
    """One rank's seconds blocked and until committed, and between its steps the peer's rates."""
    blocked, committed, rates = [], [], []
    with (
        new_cluster(plan, 2, copies=2, memory=room_for(3 * plan.size), spill=0) as cluster,
        ranks_on(cluster, 1, plan.size, plan.size, keep=1) as rank,
    ):
        rank.do("warm-copy")
        rank.do("open")
        for step in range(WARM_UP_STEPS):
            rank.write(step)
        for step in range(WARM_UP_STEPS, WARM_UP_STEPS + plan.rounds * (3 if peer == "memcpy" else 1)):
            if peer == "memcpy":
                rates.append(plan.size / rank.write(step, "memcpy").seconds)
                rank.do("check-copy")
            else:
                rates.append(probes.iperf3())
            timing = rank.write(step)
            blocked.append(timing.blocked)
            committed.append(timing.seconds)
            rank.read_back(step)
        held = [server["memory_used"] for server in cluster.require_buffered(plan.size)]
        require(min(held) >= plan.size, f"the servers hold {held} bytes, which is not two copies")
    return blocked, committed, rates


def blocked(plan: Plan) -> list[Row]:
    seconds, _, rates = two_copies(plan, "memcpy")
    row = Row.of("Blocked per step, copies=2, one rank", seconds)
    return [row.beside("memcpy", plan.size / median(rates)).ratio_at_most(1.2)]


def replication(plan: Plan) -> list[Row]:
    _, seconds, rates = two_copies(plan, "iperf3")
    link = Row.of("iperf3, one stream", rates, "MiB/s")
    replicated = Row.of(
        "Replication, from write to committed", [plan.size / each for each in seconds], "MiB/s"
    )
    return [link, replicated.beside("iperf3", link.value).ratio_at_least(0.8)]


def interleaved(plan: Plan, memory: int, timed_step: int = 0) -> tuple[float, float]:
    """The rate of one step, and the bytes that were spilled meanwhile as a share of it.

    After earlier steps have filled the memory, the rate counts no more bytes than were spilled.
    """
    total = SPILL_RANKS * plan.size
    with (
        new_cluster(plan, 1, memory=memory, spill=room_for(4 * total)) as cluster,
        ranks_on(cluster, SPILL_RANKS, plan.size, SPILL_PUT_BYTES) as ranks,
    ):
        ranks.do("open")
        for step in range(timed_step):
            ranks.write(step)
        before = cluster.require_buffered(timed_step * total)[0]["spill_used"]
        seconds = ranks.write(timed_step).seconds
        spilled = cluster.require_buffered((timed_step + 1) * total)[0]["spill_used"] - before
        ranks.read_back(timed_step)
    require(spilled >= total - memory, f"only {spilled} of {total} bytes were spilled")
    moved = min(spilled, total) if timed_step else total
    return moved / seconds, spilled / total


def direct(plan: Plan) -> float:
    with (
        plan.scratch() as folder,
        filled_ranks(plan, folder / "shared", [{}] * SPILL_RANKS, plan.size, SPILL_PUT_BYTES) as ranks,
    ):
        seconds = ranks.write(0, "put-file").seconds
        ranks.read_back(0, "get-file")
    return SPILL_RANKS * plan.size / seconds


def spill(plan: Plan) -> list[Row]:
    total = SPILL_RANKS * plan.size
    tiers = {
        "spilling": partial(interleaved, plan, max(total // 8, 4 * MIB), timed_step=1),
        "half spilled": partial(interleaved, plan, total // 2),
        "all in memory": partial(interleaved, plan, room_for(total)),
    }
    sequential, unbuffered = [], []
    runs: dict[str, list[tuple[float, float]]] = {tier: [] for tier in tiers}
    for _ in range(plan.rounds):
        sequential.append(probes.fio(plan, total))
        for tier, run in tiers.items():
            runs[tier].append(run())
        unbuffered.append(direct(plan))
    require(not any(share for _, share in runs["all in memory"]), "a step that fits in memory was spilled")

    disk, rows = Row.of("fio, sequential", sequential, "MiB/s"), []
    for tier, results in runs.items():
        rates, shares = zip(*results, strict=True)
        rows.append(Row.of(f"16 KiB interleaved puts, {tier} ({median(shares):.0%} to disk)", rates, "MiB/s"))
    rows.append(Row.of("The same writes to a shared file, synced", unbuffered, "MiB/s"))
    for row in rows:
        row.beside("fio", disk.value)
    rows[0].ratio_at_least(0.97)
    return [disk, *rows]


def kill_one(plan: Plan, root: bool) -> tuple[float, float]:
    """The seconds until a step begun after the kill commits, and the longest of the steps after that."""
    with new_cluster(plan, 3, copies=2, memory="64M") as cluster, ranks_on(cluster, 3, MIB, MIB) as ranks:
        ranks.do("open")
        for step in range(STEPS_AROUND_A_KILL):
            ranks.write(step)
        pids = {server["pid"] for server in cluster.require_buffered(MIB) if server["root"] == root}
        victims = [server for server in cluster.servers if server.pid in pids]
        require(victims, "there is no such server to kill")

        ranks.do("fill", STEPS_AROUND_A_KILL)
        ranks.send("put", STEPS_AROUND_A_KILL)
        killed = time.clock_gettime(time.CLOCK_MONOTONIC)
        victims[0].kill()
        victims[0].wait()
        ranks.receive("step during the kill")
        end = 2 * STEPS_AROUND_A_KILL + 2
        first, *later = [ranks.write(step) for step in range(STEPS_AROUND_A_KILL + 1, end)]
        for step in range(end):
            ranks.read_back(step)
    return first.done - killed, max(timing.seconds for timing in later)


def failover(plan: Plan) -> Iterator[Row]:
    for victim, root in [("the root", True), ("another server", False)]:
        pauses, slowest = zip(*(kill_one(plan, root) for _ in range(plan.rounds)), strict=True)
        yield Row.of(f"Commits again after SIGKILL of {victim}", pauses).at_most(1000)
        yield Row.of("… the slowest of the next steps", slowest)


def oversize(plan: Plan) -> list[Row]:
    memory = plan.size // 4
    size = 10 * memory
    with (
        new_cluster(plan, 1, memory=memory, spill=room_for(2 * size)) as cluster,
        ranks_on(cluster, 1, size, size) as rank,
    ):
        before = probes.private_bytes(rank.processes[0])
        gauges: list[Callable[[], int]] = [
            lambda: probes.allocated_bytes(cluster.memory_dir),
            lambda: probes.private_bytes(cluster.servers[0]),
            lambda: probes.private_bytes(rank.processes[0]) - before,
        ]
        with probes.peaks(gauges) as peaks:
            rank.do("open")
            written, read = rank.write(0), rank.read_back(0)
        # So tight a memory may make it drain early. The buffer then still has the step, and serves the read.
        spilled = cluster.require_buffered(0)[0]["spill_used"]
    require(spilled >= size - memory, f"only {spilled} of {size} bytes are in the spill tier")
    return [
        Row.of("A step of ten times the memory, written", [size / written.seconds], "MiB/s"),
        Row.of("… read back", [size / read.seconds], "MiB/s"),
        Row.of("… peak of the files in memory", peaks[:1], "MiB").beside("memory", memory).ratio_at_most(1),
        Row.of("… peak beyond them, the server", peaks[1:2], "MiB").at_most(32),
        Row.of("… peak beyond them, the client", peaks[2:], "MiB").at_most(32),
    ]


def burst(plan: Plan, servers: int, placement: str) -> Row:
    size = plan.size // 8
    total, rates = BURST_RANKS * size, []
    settings = {"copies": 1, "placement": placement, "transport": "tcp", "spill": 0, "pool": room_for(size)}
    with (
        new_cluster(plan, servers, memory=room_for(3 * total), **settings) as cluster,
        ranks_on(cluster, BURST_RANKS, size, MIB, keep=1) as ranks,
    ):
        ranks.do("open")
        for step in range(WARM_UP_STEPS):
            ranks.write(step)
        for step in range(WARM_UP_STEPS, WARM_UP_STEPS + plan.rounds):
            rates.append(total / ranks.write(step).seconds)
            ranks.read_back(step)
        held = [server["memory_used"] for server in cluster.require_buffered(total)]
    fullest = f" ({max(held) / sum(held):.0%} on the fullest)" if servers > 1 else ""
    return Row.of(f"Bursts over TCP, {placement}, {counted(servers, 'server')}{fullest}", rates, "MiB/s")


def bursts(plan: Plan) -> list[Row]:
    return [burst(plan, servers, way) for way in ("local", "ketama", "isolated") for servers in (1, 2, 4)]


def prepare(plan: Plan) -> None:
    plan.require_room(ROOM_SIZES * plan.size)
    touch(ROOM_SIZES * plan.size)


SECTIONS = {each.__name__: each for each in (blocked, replication, spill, failover, oversize, bursts)}
