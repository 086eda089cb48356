"""Commits of one writer, and of thousands of clients."""

from collections.abc import Callable
from functools import partial
from statistics import median

from harness.launch import Ranks, clients, new_cluster
from harness.plan import KIB, MIB, Plan
from harness.rows import Row, counted

CLIENTS_PER_SERVER = 128
WARM_UP_STEPS = 8
PHASES = ("Begin", "New one ready", "Votes, until the old one is asked", "Outcome", "Old one told to stop")


def title(servers: int) -> str:
    return f"{servers * CLIENTS_PER_SERVER} clients, {counted(servers, 'server')}"


def staging(plan: Plan, servers: int) -> list[Row]:
    whole, bare = [], []
    with (
        new_cluster(plan, servers, copies=1, spill=0) as cluster,
        clients(cluster, CLIENTS_PER_SERVER, MIB) as ranks,
    ):
        ranks.do("open")
        ranks.do("warm-copy")
        for step in range(WARM_UP_STEPS + 2 * plan.rounds):
            copied, written = ranks.do("memcpy").seconds, ranks.do("write", step).seconds
            ranks.do("check", step)
            if step >= WARM_UP_STEPS:
                bare.append(copied)
                whole.append(written)
        cluster.require_buffered(servers * CLIENTS_PER_SERVER * MIB)
    less = [written - copied for written, copied in zip(whole, bare, strict=True)]
    row = Row.of(f"{title(servers)}: 1 MiB each, less the bare transfer", less).beside("that", median(bare))
    return [row.at_most(300) if servers * CLIENTS_PER_SERVER == 4096 else row]


def votes(plan: Plan, servers: int) -> list[Row]:
    with new_cluster(plan, servers, spill=0) as cluster, clients(cluster, CLIENTS_PER_SERVER, 64) as ranks:
        ranks.do("open")
        times = [ranks.do("write", step).seconds for step in range(WARM_UP_STEPS + 2 * plan.rounds)]
        ranks.do("check", len(times) - 1)
    return [Row.of(f"{title(servers)}: 64 bytes each, with copies", times[WARM_UP_STEPS:])]


def replace(ranks: Ranks, provider: Ranks, number: int) -> list[float]:
    """The seconds of each of the phases."""
    begun, offered = ranks.do("begin", number), provider.do("offer", number)
    voted, asked = ranks.do("vote", number), provider.do("asked", number)
    ranks.send("outcome", number)
    emptied = provider.do("emptied", number)
    known = ranks.receive("outcome")
    stopped = provider.do("stop", number)
    return [
        begun.seconds,
        offered.seconds,
        asked.done - voted.began,
        known.done - emptied.began,
        stopped.seconds,
    ]


def reconfiguration(plan: Plan, servers: int) -> list[Row]:
    with (
        new_cluster(plan, servers, spill=0) as cluster,
        clients(cluster, CLIENTS_PER_SERVER, 0) as ranks,
        clients(cluster, 0, 0, servers=1) as provider,
    ):
        ranks.do("open")
        times = [replace(ranks, provider, number) for number in range(2 + 2 * plan.rounds)][2:]
    by_phase = zip(PHASES, zip(*times, strict=True), strict=True)
    return [Row.of(title(servers), samples, column=phase) for phase, samples in by_phase]


def lone(plan: Plan, servers: int) -> list[Row]:
    with new_cluster(plan, servers, spill=0) as cluster, clients(cluster, 1, 4 * KIB, servers=1) as writer:
        writer.do("open")
        times = [writer.do("lone", round).blocked for round in range(1 + plan.rounds)][1:]
    row = Row.of(f"A lone writer's commit, {counted(servers, 'server')}", times, "µs")
    return [row.at_most(200 if servers == 1 else 1000)]


def for_each(
    measure: Callable[[Plan, int], list[Row]], plan: Plan, counts: tuple[int, ...] = ()
) -> list[Row]:
    return [row for servers in counts or plan.servers for row in measure(plan, servers)]


SECTIONS = {
    "lone": partial(for_each, lone, counts=(1, 3)),
    **{each.__name__: partial(for_each, each) for each in (staging, votes, reconfiguration)},
}
