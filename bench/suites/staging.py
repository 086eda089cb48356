"""Staging nodes and streaming, beside iperf3 and ADIOS2's SST."""

import time
from statistics import median

from harness import probes
from harness.launch import Ranks, allow_many_files, clients, new_cluster, started
from harness.plan import KIB, MIB, Plan
from harness.rows import Row
from suites.forwarding import forward

WARM_UP_STEPS = 4
CLIENTS_PER_PROCESS = 128
CROWD_BYTES = 512 * MIB
REMOTE_PERIOD_SECONDS = 2


def sweep(plan: Plan) -> list[Row]:
    link, rows = [], []
    for mib in (1, 4, 16, 40, 100):
        count, rates = 800 // mib, []
        with (
            new_cluster(plan, 1, memory="1G", spill=0, transport="tcp", pool="256M") as cluster,
            clients(cluster, 1, mib * MIB) as rank,
        ):
            rank.do("open")
            rank.do("stream", count)
            for _ in range(plan.rounds):
                link.append(probes.iperf3())
                rates.append(count * mib * MIB / rank.do("stream", count).seconds)
                rank.do("check-last")
            cluster.require_buffered(mib * MIB)
        row = Row.of(f"Client to server, blocks of {mib} MiB", rates, "MiB/s").beside(
            "iperf3", median(link[-plan.rounds :])
        )
        rows.append(row.ratio_at_least(0.9) if mib >= 4 else row)
    return rows


def crowd(plan: Plan) -> list[Row]:
    rows = []
    for count in (128, 2048):
        size = CROWD_BYTES // count
        with (
            new_cluster(
                plan, 1, memory=3 * CROWD_BYTES, spill=0, transport="tcp", pool=max(size, MIB)
            ) as cluster,
            clients(cluster, CLIENTS_PER_PROCESS, size, count // CLIENTS_PER_PROCESS) as ranks,
        ):
            ranks.do("open")
            ranks.do("stream", 2)
            for interval in (0.1, 2):
                copying, waiting = [], []
                for _ in range(plan.rounds):
                    copying.append(ranks.do("put").seconds / count)
                    time.sleep(interval)
                    waiting.append(ranks.do("settle").seconds)
                ranks.do("check-last")
                name = f"{count} clients of {size // KIB} KiB, {interval:g} s apart"
                rows += [Row.of(f"{name}: copying, each", copying), Row.of("… waiting", waiting)]
            cluster.require_buffered(CROWD_BYTES)
    return rows


def remote(plan: Plan) -> list[Row]:
    with (
        new_cluster(plan, 1, memory="256M", spill=0, transport="tcp", pool="128M") as cluster,
        clients(cluster, 1, 40 * MIB) as rank,
    ):
        rank.do("open")
        rank.do("lend")
        rank.do("stream", WARM_UP_STEPS)
        work = int(10**8 * REMOTE_PERIOD_SECONDS / rank.do("compute", 10**8).seconds)
        rank.do("warm-copy")
        alone, copies, times = [], [], {"put": [], "put-later": []}
        for _ in range(plan.rounds):
            alone.append(rank.do("compute", work).seconds)
            copies.append(rank.do("memcpy").seconds / REMOTE_PERIOD_SECONDS)
            for command, own in times.items():
                own.append((rank.do(command).seconds, rank.do("compute", work).seconds))
                rank.do("settle")
                if command == "put":
                    rank.do("check-last")
    rows = [Row.of("A memcpy of 40 MiB every 2 s", copies, "%")]
    for name, own, limit in (("", times["put"], 0.3), (", copy=False", times["put-later"], 0.02)):
        shares = [blocked / REMOTE_PERIOD_SECONDS for blocked, _ in own]
        rows.append(
            Row.of(f"A remote rank writes 40 MiB every 2 s{name}: blocked", shares, "%").at_most(limit)
        )
        rows.append(
            Row.of("… its run time for a step", list(map(sum, own))).beside("no output", median(alone))
        )
    return rows


def small(plan: Plan) -> list[Row]:
    with (
        new_cluster(plan, 1, memory="1G", spill=0, transport="tcp", pool="256M") as cluster,
        clients(cluster, 1, KIB) as light,
        clients(cluster, 1, 64 * MIB) as bulk,
    ):
        for ranks in (light, bulk):
            ranks.do("open")
        idle = [light.do("lone-slowest", number).blocked for number in range(plan.rounds)]
        bulk.do("stream", 16)
        bulk.send("stream", 10**9)
        busy = [light.do("lone-slowest", plan.rounds + number).blocked for number in range(plan.rounds)]
        cluster.require_buffered(64 * MIB)
    name = "A 1 KiB stream's delay, 99th percentile"
    return [Row.of(f"{name}, alone", idle), Row.of("… beside a bulk stream", busy).at_most(5)]


def steps_a_second(writer: Ranks, reader: Ranks, count: int) -> float:
    """From the first write to the last read, after as many steps to warm up."""
    for _ in range(2):
        reader.send("follow", count)
        began, done = writer.do("stream", count).began, reader.receive("following").done
    reader.do("check-taken")
    return count / (done - began)


def by_millpond(plan: Plan, size: int, count: int) -> float:
    with (
        new_cluster(plan, 1, memory=64 * MIB + 2 * count * size, spill=0) as cluster,
        clients(cluster, 1, size) as writer,
        clients(cluster, 1, size) as reader,
    ):
        writer.do("open")
        reader.do("open")
        reader.do("subscribe")
        return steps_a_second(writer, reader, count)


def by_sst(plan: Plan, size: int, count: int) -> float:
    with plan.scratch() as folder:
        command = [plan.programs / "sst", folder / "stream", size]
        with started([*command, "write"]) as writing, started([*command, "read"]) as reading:
            Ranks([writing, reading]).do("open")
            return steps_a_second(Ranks([writing]), Ranks([reading]), count)


def follow(plan: Plan) -> list[Row]:
    rows = []
    for name, size, count, target in (("64 MiB", 64 * MIB, 12, 5), ("1 KiB", KIB, 4000, 1)):
        pairs = [(by_millpond(plan, size, count), by_sst(plan, size, count)) for _ in range(plan.rounds)]
        ours, theirs = zip(*pairs, strict=True)
        row = Row.of(f"Writer to live reader, steps of {name}", ours, "steps/s")
        rows.append(row.beside("SST", median(theirs)).ratio_at_least(target))
    return rows


def prepare(_plan: Plan) -> None:
    allow_many_files()


SECTIONS = {each.__name__: each for each in (sweep, forward, crowd, remote, small, follow)}
