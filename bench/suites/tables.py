"""Tables, beside Redis, Cassandra and RocksDB."""

import os
import select
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from statistics import median

from harness import probes
from harness.launch import Cluster, Process, new_cluster, next_line, started
from harness.plan import MIB, Plan, folder_in, require
from harness.rows import Row
from suites import table_peers

RECORDS = 100_000
BULK_RECORDS = 500_000
THREADS = 16
SECONDS = 0.5
WARM_UP_SECONDS = 10
COMMAND_SECONDS_MAX = 900
CASES = list(product("ABCDEF", ("uniform", "zipfian")))
# These come last, so that all databases have the same records for the others.
INSERTING = "DE"
TABLE_MEMORY = 256 * MIB
WAYS = {"node": "on the node", "tcp": "over TCP", "fabric": "over libfabric"}
# For each way and number of threads, its peers, and the ratios to reach.
TARGETS: dict[tuple[str, int], dict[str, float | None]] = {
    ("node", 1): {"Redis": 3, "RocksDB": None},
    ("tcp", 1): {"Redis": 1},
    ("tcp", THREADS): {"Redis": 1, "Cassandra": 10},
    ("fabric", 1): {},
    ("fabric", THREADS): {},
}


@dataclass(frozen=True)
class Driver:
    """A process of `ycsb`."""

    process: Process

    def ask(self, *words: object) -> float:
        assert self.process.stdin and self.process.stdout
        self.process.stdin.write(f"{' '.join(map(str, words))}\n".encode())
        select.select([self.process.stdout], [], [], COMMAND_SECONDS_MAX)
        return float(next_line(self.process, f"ycsb's {words[0]}"))

    def rates(self, case: tuple[str, str], threads: int, rounds: int) -> list[float]:
        return [self.ask("run", *case, threads, SECONDS) for _ in range(rounds)]


@contextmanager
def driving(
    plan: Plan, kind: str, place: object, environment: dict[str, str] | None = None
) -> Iterator[Driver]:
    with started([plan.programs / "ycsb", kind, place], environment) as process:
        yield Driver(process)


@contextmanager
def millpond(
    plan: Plan, servers: int = 1, transport: str = "auto", **settings: object
) -> Iterator[tuple[Driver, Cluster]]:
    with (
        new_cluster(
            replace(plan, disk=plan.tmpfs), servers, spill="8G", transport=transport, **settings
        ) as cluster,
        driving(plan, "millpond", cluster.directory, cluster.environment(0)) as driver,
    ):
        yield driver, cluster


def measure(
    driver: Driver, thread_counts: tuple[int, ...], rounds: int
) -> dict[tuple[int, tuple[str, str]], list[float]]:
    """The workloads take turns, so that one flush or one slow spell of the machine spoils no figure."""
    rates = defaultdict(list)
    for cases in ([it for it in CASES if it[0] not in INSERTING], [it for it in CASES if it[0] in INSERTING]):
        for _, case, threads in product(range(rounds), cases, thread_counts):
            rates[threads, case] += driver.rates(case, threads, 1)
    return rates


def warm_up(driver: Driver) -> None:
    """Until two windows in a row are within 5% of the best before them, since Java compiles as it goes."""
    best, level = 0.0, 0
    while level < 2:
        driver.ask("run", "E", "uniform", THREADS, 1)
        rate = driver.ask("run", "F", "uniform", THREADS, WARM_UP_SECONDS)
        best, level = max(best, rate), level + 1 if rate < best * 1.05 else 0


def require_fabric(cluster: Cluster, rates: dict[tuple[int, tuple[str, str]], list[float]]) -> None:
    """A call that the fabric does not take goes over TCP, so the server's count must bear the figures out."""
    server, operations = cluster.serving()[0], RECORDS + SECONDS * sum(map(sum, rates.values()))
    print(
        f"{server['transport']}: {server['fabric_calls']:,} calls, {operations:,.0f} operations",
        file=sys.stderr,
    )
    require(server["fabric_calls"] >= 0.99 * operations, "calls have gone over TCP instead of libfabric")


def ycsb(plan: Plan) -> list[Row]:
    rates = {}
    for name in (*WAYS, "Redis", "Cassandra", "RocksDB"):
        with ExitStack() as stack:
            if name in WAYS:
                driver, cluster = stack.enter_context(
                    millpond(plan, transport="auto" if name == "node" else name)
                )
            else:
                place: object = stack.enter_context(
                    {
                        "Redis": table_peers.redis(plan.tmpfs),
                        "Cassandra": table_peers.cassandra(plan.tmpfs, plan.programs),
                        "RocksDB": folder_in(plan.tmpfs),
                    }[name]
                )
                driver = stack.enter_context(driving(plan, name.lower(), place))
            driver.ask("load", RECORDS, THREADS)
            if name == "Cassandra":
                warm_up(driver)
            counts = {"node": (1,), "RocksDB": (1,), "Cassandra": (THREADS,)}.get(name, (1, THREADS))
            rates[name] = measure(driver, counts, plan.rounds)
            if name == "fabric":
                require_fabric(cluster, rates[name])
        print(f"{name}: done", file=sys.stderr)

    rows = []
    for case, ((way, threads), peers) in product(sorted(CASES), TARGETS.items()):
        name, column, ours = " ".join(case), f"{threads} {WAYS[way]}", rates[way][threads, case]
        rows.append(Row.of(name, ours, "k/s", column))
        for peer, target in peers.items():
            row = Row.of(name, ours, "k/s", f"{column} to {peer}").beside(
                peer, median(rates[peer][threads, case])
            )
            rows.append(row.ratio_at_least(target) if target else row)
    return rows


def bulk(plan: Plan) -> list[Row]:
    ours, theirs = [], []
    for _ in range(plan.rounds):
        with millpond(plan) as (driver, _):
            ours.append((driver.ask("bulk-put", BULK_RECORDS), driver.ask("bulk-get", BULK_RECORDS)))
        theirs.append(table_peers.db_bench(plan.tmpfs, BULK_RECORDS))
    return [
        Row.of(f"{call} of {BULK_RECORDS:,}", [own[column] for own in ours], "k/s")
        .beside("db_bench", median(peer[column] for peer in theirs))
        .ratio_at_least(2)
        for column, call in enumerate(("put_many", "get_many"))
    ]


def memory_of(cluster: Cluster) -> int:
    """The server's own memory, and the files of its tables in the memory folder."""
    own = probes.private_bytes(cluster.servers[0], ("RssAnon:",))
    files = [entry for folder in cluster.memory_dir.iterdir() for entry in os.scandir(folder)]
    return own + sum(entry.stat().st_blocks * 512 for entry in files if entry.name.startswith("table-"))


def growth(plan: Plan) -> list[Row]:
    cases, rates, memory = [(name, spread) for name, spread in CASES if name in "AC"], {}, []
    for records in (RECORDS, 10 * RECORDS):
        with millpond(plan, table_memory=TABLE_MEMORY) as (driver, cluster):
            driver.ask("load", records, THREADS)
            for case in cases:
                rates[records, case] = driver.rates(case, 1, 4 * plan.rounds)
                memory.append(float(memory_of(cluster)))
    rows = [
        Row.of(f"{' '.join(case)}, {10 * RECORDS:,} records", rates[10 * RECORDS, case], "k/s")
        .beside(f"{RECORDS:,}", median(rates[RECORDS, case]))
        .ratio_at_least(0.7)
        for case in cases
    ]
    return [*rows, Row.highest("The server's most memory", memory, "MiB").at_most(TABLE_MEMORY // MIB)]


def scaling(plan: Plan) -> list[Row]:
    rows, shares = [], []
    for kind, servers in product(("Strong", "Weak"), (1, 2, 4, 8)):
        records, threads = (RECORDS, THREADS) if kind == "Strong" else (RECORDS // 4 * servers, 2 * servers)
        with millpond(plan, servers, "tcp") as (driver, cluster):
            driver.ask("load", records, threads)
            driver.ask("run", "C", "uniform", threads, 2)
            cluster.await_steady()
            row = Row.of(
                f"{kind}, {servers}: A uniform", driver.rates(("A", "uniform"), threads, plan.rounds), "k/s"
            )
            require(len(cluster.serving()) == servers, "the servers changed during the run")
            if servers == 1:
                alone = row.value
                rows.append(row)
            else:
                rows.append(row.beside("1 server", alone))
                shares.append(driver.ask("share", servers))
    return [*rows, Row.highest("The fullest server's records, over the mean", shares, "").at_most(1.25)]


SECTIONS = {each.__name__: each for each in (ycsb, bulk, growth, scaling)}
