"""Runs the transaction benchmarks and prints their table. docs/benchmarks.md gives the method."""

import argparse
import sys
from statistics import median

import options
import table
from cluster_launch import Host, Ranks, clients, host_of
from table import Row

KIB, MIB = 1 << 10, 1 << 20
CLIENTS_PER_SERVER = 128
WARM_UP_STEPS = 8
PHASES = ("begin", "new one ready", "votes, until the old one is asked", "outcome", "old one told to stop")


def title(servers: int) -> str:
    return f"{servers * CLIENTS_PER_SERVER} clients, {servers} server{'s' if servers > 1 else ''}"


def staging(host: Host, servers: int, rounds: int) -> list[Row]:
    whole, bare = [], []
    with (
        host.cluster(servers, copies=1, spill=0) as cluster,
        clients(cluster, CLIENTS_PER_SERVER, MIB) as ranks,
    ):
        ranks.do("open")
        ranks.do("warm-copy")
        for step in range(WARM_UP_STEPS + 2 * rounds):
            copied, written = ranks.do("memcpy").seconds, ranks.do("write", step).seconds
            ranks.do("check", step)
            if step >= WARM_UP_STEPS:
                bare.append(copied)
                whole.append(written)
        cluster.require_buffered(servers * CLIENTS_PER_SERVER * MIB)
    less = [written - copied for written, copied in zip(whole, bare, strict=True)]
    row = Row.of(f"{title(servers)}: 1 MiB each, less the bare transfer", less).beside("that", median(bare))
    return [row.at_most(300) if servers * CLIENTS_PER_SERVER == 4096 else row]


def votes(host: Host, servers: int, rounds: int) -> list[Row]:
    with host.cluster(servers, spill=0) as cluster, clients(cluster, CLIENTS_PER_SERVER, 64) as ranks:
        ranks.do("open")
        times = [ranks.do("write", step).seconds for step in range(WARM_UP_STEPS + 2 * rounds)]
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


def reconfiguration(host: Host, servers: int, rounds: int) -> list[Row]:
    with (
        host.cluster(servers, spill=0) as cluster,
        clients(cluster, CLIENTS_PER_SERVER, 0) as ranks,
        clients(cluster, 0, 0, servers=1) as provider,
    ):
        ranks.do("open")
        times = [replace(ranks, provider, number) for number in range(2 + 2 * rounds)][2:]
    by_phase = zip(PHASES, zip(*times, strict=True), strict=True)
    return [Row.of(f"{title(servers)}, reconfiguration: {phase}", samples) for phase, samples in by_phase]


def lone(host: Host, servers: int, rounds: int) -> list[Row]:
    with host.cluster(servers, spill=0) as cluster, clients(cluster, 1, 4 * KIB, servers=1) as writer:
        writer.do("open")
        times = [writer.do("lone", round).blocked for round in range(1 + rounds)][1:]
    row = Row.of(f"A lone writer's commit, {servers} server{'s' if servers > 1 else ''}", times, "µs")
    return [row.at_most(200 if servers == 1 else 1000)]


def main() -> int:
    sections = {"lone": lone, "staging": staging, "votes": votes, "reconfiguration": reconfiguration}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32])
    given = options.parse(parser, list(sections))
    host = host_of(given, "clients")
    rows: list[Row] = []
    for name in given.only:
        for servers in (1, 3) if name == "lone" else given.servers:
            rows += sections[name](host, servers, given.rounds)
            print(f"{name} with {servers}: done", file=sys.stderr)
    table.show(rows, "Transactions", given.rounds)
    return 0


if __name__ == "__main__":
    sys.exit(main())
