"""Whether processor time and memory grow faster than the ranks, variables, steps or servers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from statistics import median

from harness import probes
from harness.launch import WAIT_SECONDS_MAX, Cluster, Process, Ranks, allow_many_files, new_cluster, new_ranks
from harness.plan import Plan, require
from harness.rows import Row

FACTOR, TARGET = 10, 1.25
POLL_SECONDS = 0.01

# Seconds and bytes, by the name and unit of their row.
Costs = dict[tuple[str, str], float]


@dataclass(frozen=True)
class Work:
    servers: int = 1
    processes: int = 1
    clients_each: int = 1
    variables: int = 1
    steps: int = 1
    steps_read: int = 1
    # If given, each batch of so many steps is drained before the next, and reads come from the directory.
    batch: int = 0
    transport: str = "auto"


def total(gauge: Callable[[Process], float], processes: Sequence[Process]) -> float:
    return sum(map(gauge, processes))


@contextmanager
def charged(costs: Costs, what: str, processes: Sequence[Process]) -> Iterator[None]:
    before = total(probes.processor_seconds, processes)
    yield
    costs[f"time {what}", "µs"] += total(probes.processor_seconds, processes) - before


def exercise(work: Work, cluster: Cluster, ranks: Ranks, costs: Costs) -> None:
    first = Ranks(ranks.processes[:1])

    def phase(what: str, who: Ranks, command: str, number: int = 0) -> None:
        with charged(costs, what, [*cluster.servers, *ranks.processes]):
            who.do(command, number)

    if work.clients_each > 1:
        phase("to open", ranks, "open")
    else:
        ranks.do("open")
    batch = work.batch or work.steps
    for written in range(batch, work.steps + 1, batch):
        phase("to write and commit", ranks, "write", written)
        require(cluster.status()["undrained_bytes"], "the steps have left the buffer")
        if work.batch:
            phase("to drain", first, "drain")
    costs["memory of the buffer", "KiB"] = probes.allocated_bytes(cluster.memory_dir)
    if work.steps_read > 1:
        phase("to list 100 times", first, "list")
    phase("to read", ranks, "read", work.steps_read)
    if not work.batch:
        phase("to drain", first, "drain")
    ranks.do("close")


def costs_of(plan: Plan, work: Work) -> Costs:
    costs: Costs = defaultdict(float)
    with new_cluster(plan, work.servers, spill=0, transport=work.transport) as cluster:
        shape = [work.clients_each, work.processes * work.clients_each, work.variables]
        commands = [
            [plan.programs / "scale", cluster.directory, at * work.clients_each, *shape]
            for at in range(work.processes)
        ]
        with new_ranks(
            commands, [cluster.environment(at % work.servers) for at in range(work.processes)]
        ) as ranks:
            ranks.do("nothing")
            sides = {"servers": cluster.servers, "clients": ranks.processes}
            gauges = [partial(total, probes.private_bytes, processes) for processes in sides.values()]
            # What a process needs to exist is taken off, unless the work is to have more servers.
            idle = [0 if work.servers > 1 else gauges[0](), gauges[1]()]
            with (
                probes.peaks(gauges, POLL_SECONDS) as peaks,
                charged(costs, "of the servers in all that", cluster.servers),
                charged(costs, "of the clients in all that", ranks.processes),
            ):
                exercise(work, cluster, ranks, costs)
            for side, peak, before in zip(sides, peaks, idle, strict=True):
                costs[f"peak memory of the {side}", "KiB"] = peak - before

            for server in cluster.servers:
                server.terminate()
            for server in cluster.servers:
                server.wait(WAIT_SECONDS_MAX)
            with charged(costs, "to reopen and read the directory", ranks.processes[:1]):
                Ranks(ranks.processes[:1]).do("reopen")
    return costs


def growth(noun: str, count: int, work_of: Callable[[int], Work], plan: Plan) -> Iterator[Row]:
    # On a disk, what the file system spends would hide what Millpond does.
    plan, counts = replace(plan, disk=plan.tmpfs), (count, FACTOR * count)
    rounds = [[costs_of(plan, work_of(each)) for each in counts] for _ in range(plan.rounds)]
    for name, unit in sorted(rounds[0][0], key=lambda key: key[1] != "µs"):
        few, many = ([costs[at][name, unit] / counts[at] for costs in rounds] for at in (0, 1))
        row = Row.of(f"Each of {counts[1]:,} {noun}: {name}", many, unit)
        yield row.beside(f"that of {count:,}", median(few)).ratio_at_most(TARGET)


def crowd(transport: str, ranks: int) -> Work:
    return Work(processes=ranks // 100, clients_each=100, steps=5, transport=transport)


def prepare(_plan: Plan) -> None:
    allow_many_files()


SECTIONS = {
    "ranks": partial(growth, "ranks", 200, partial(crowd, "tcp")),
    "neighbours": partial(growth, "ranks on one node", 200, partial(crowd, "auto")),
    "variables": partial(growth, "variables", 2000, lambda n: Work(variables=n, steps=2)),
    "steps": partial(growth, "kept steps", 1000, lambda n: Work(steps=n, steps_read=n, batch=1000)),
    # A lazy stream drains by itself from 4,096 steps.
    "backlog": partial(growth, "undrained steps", 400, lambda n: Work(steps=n, steps_read=n)),
    "servers": partial(
        growth, "servers", 6, lambda n: Work(servers=n, processes=n, clients_each=8, steps=10)
    ),
}
