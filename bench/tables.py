"""Runs the table benchmarks and prints their tables. docs/benchmarks.md gives the method."""

import argparse
import os
import select
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from statistics import median

import options
import table
import table_peers
from cluster_launch import Cluster, Host, Process, host_of, next_line, require, started
from table import Row

MIB = 1 << 20
RECORDS = 100_000
BULK_RECORDS = 500_000
THREADS = 16
SECONDS = 0.5
WARM_UP_SECONDS = 10
COMMAND_SECONDS_MAX = 900
# The workloads that insert come last, so that all databases have the same records for the others.
CASES = list(product("ABCFDE", ("uniform", "zipfian")))
TABLE_MEMORY = 256 * MIB
WAYS = {"node": "on the node", "tcp": "over TCP", "fabric": "over libfabric"}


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
    host: Host, kind: str, place: object, environment: dict[str, str] | None = None
) -> Iterator[Driver]:
    with started([host.rank_program, kind, place], environment) as process:
        yield Driver(process)


@contextmanager
def millpond(
    host: Host, servers: int = 1, transport: str = "auto", **settings: object
) -> Iterator[tuple[Driver, Cluster]]:
    with (
        host.cluster(servers, spill="8G", transport=transport, **settings) as cluster,
        driving(host, "millpond", cluster.directory, cluster.environment(0)) as driver,
    ):
        yield driver, cluster


def measure(
    driver: Driver, thread_counts: tuple[int, ...], rounds: int
) -> dict[tuple[int, tuple[str, str]], list[float]]:
    return {
        (threads, case): driver.rates(case, threads, rounds) for case in CASES for threads in thread_counts
    }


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


def ycsb(host: Host, rounds: int) -> list[Row]:
    rates = {}
    for name in (*WAYS, "Redis", "Cassandra", "RocksDB"):
        with ExitStack() as stack:
            if name in WAYS:
                driver, cluster = stack.enter_context(
                    millpond(host, transport="auto" if name == "node" else name)
                )
            else:
                place: object = stack.enter_context(
                    {
                        "Redis": table_peers.redis(host.tmpfs),
                        "Cassandra": table_peers.cassandra(host.tmpfs, host.rank_program.parent),
                        "RocksDB": table_peers.folder_in(host.tmpfs),
                    }[name]
                )
                driver = stack.enter_context(driving(host, name.lower(), place))
            driver.ask("load", RECORDS, THREADS)
            if name == "Cassandra":
                warm_up(driver)
            counts = {"node": (1,), "RocksDB": (1,), "Cassandra": (THREADS,)}.get(name, (1, THREADS))
            rates[name] = measure(driver, counts, rounds)
            if name == "fabric":
                require_fabric(cluster, rates[name])
        print(f"{name}: done", file=sys.stderr)

    rows = []
    comparisons = [
        ("node", 1, "Redis", 3),
        ("node", 1, "RocksDB", 0),
        ("tcp", 1, "Redis", 1),
        ("tcp", THREADS, "Redis", 1),
        ("tcp", THREADS, "Cassandra", 10),
        ("fabric", 1, "Redis", 0),
        ("fabric", THREADS, "Redis", 0),
    ]
    for (way, threads, peer, target), case in product(comparisons, sorted(CASES)):
        title = f"{' '.join(case)}, {threads} {WAYS[way]}"
        row = Row.of(title, rates[way][threads, case], "k/s").beside(peer, median(rates[peer][threads, case]))
        rows.append(row.ratio_at_least(target) if target else row)
    return rows


def bulk(host: Host, rounds: int) -> list[Row]:
    ours, theirs = [], []
    for _ in range(rounds):
        with millpond(host) as (driver, _):
            ours.append((driver.ask("bulk-put", BULK_RECORDS), driver.ask("bulk-get", BULK_RECORDS)))
        theirs.append(table_peers.db_bench(host.tmpfs, BULK_RECORDS))
    return [
        Row.of(f"{call} of {BULK_RECORDS:,}", [own[column] for own in ours], "k/s")
        .beside("db_bench", median(peer[column] for peer in theirs))
        .ratio_at_least(2)
        for column, call in enumerate(("put_many", "get_many"))
    ]


def memory_of(cluster: Cluster) -> int:
    """The server's own memory, and the files of its tables in the memory folder."""
    status = Path(f"/proc/{cluster.servers[0].pid}/status").read_text().splitlines()
    own = next(int(line.split()[1]) << 10 for line in status if line.startswith("RssAnon"))
    files = [entry for folder in cluster.memory_dir.iterdir() for entry in os.scandir(folder)]
    return own + sum(entry.stat().st_blocks * 512 for entry in files if entry.name.startswith("table-"))


def growth(host: Host, rounds: int) -> list[Row]:
    cases, rates, memory = [(name, spread) for name, spread in CASES if name in "AC"], {}, []
    for records in (RECORDS, 10 * RECORDS):
        with millpond(host, table_memory=TABLE_MEMORY) as (driver, cluster):
            driver.ask("load", records, THREADS)
            for case in cases:
                rates[records, case] = driver.rates(case, 1, 4 * rounds)
                memory.append(float(memory_of(cluster)))
    rows = [
        Row.of(f"{' '.join(case)}, {10 * RECORDS:,} records", rates[10 * RECORDS, case], "k/s")
        .beside(f"{RECORDS:,}", median(rates[RECORDS, case]))
        .ratio_at_least(0.7)
        for case in cases
    ]
    return [*rows, Row("The server's most memory", max(memory), "MiB", memory).at_most(TABLE_MEMORY // MIB)]


def scaling(host: Host, rounds: int) -> list[Row]:
    rows: list[Row] = []
    for kind, servers in product(("Strong", "Weak"), (1, 2, 4, 8)):
        records, threads = (RECORDS, THREADS) if kind == "Strong" else (RECORDS // 4 * servers, 2 * servers)
        with millpond(host, servers, "tcp") as (driver, cluster):
            driver.ask("load", records, threads)
            driver.ask("run", "C", "uniform", threads, 2)
            cluster.await_steady()
            row = Row.of(
                f"{kind}, {servers}: A uniform", driver.rates(("A", "uniform"), threads, rounds), "k/s"
            )
            require(len(cluster.serving()) == servers, "the servers changed during the run")
            if servers == 1:
                alone = row.value
                rows.append(row)
            else:
                share = Row.of(f"{kind}, {servers}: largest share", [driver.ask("share", servers)], "")
                rows += [row.beside("1 server", alone), share.at_most(1.25)]
    return rows


def main() -> int:
    sections = {"ycsb": ycsb, "bulk": bulk, "growth": growth, "scaling": scaling}
    given = options.parse(argparse.ArgumentParser(description=__doc__), list(sections))
    host = replace(host_of(given, "ycsb"), disk=given.tmpfs)
    table.show(
        [row for name in given.only for row in sections[name](host, given.rounds)], "Tables", given.rounds
    )
    return 0


if __name__ == "__main__":
    sys.exit(main())
