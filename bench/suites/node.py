"""Two ranks on one node, beside memcpy, plain files, HDF5 and ADIOS2."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from statistics import median
from typing import Literal

from harness.pair import RANKS, Samples, new_job
from harness.plan import GIB, Plan, require, touch
from harness.rows import Row

# Room for two kept steps and the one being written.
MEMORY = "2G"
ROOM_BYTES = 3 * GIB
LANGUAGES = {"C": "speed", "Python": "speed.py"}


@dataclass(frozen=True)
class Case:
    """Fresh processes that are run once in each round, and the rows that their pooled samples make."""

    section: str
    run: Callable[[Plan], Samples]
    rows: Callable[[Samples], list[Row]]
    once: bool = False


def job(
    program: str,
    mode: str = "-",
    on: Literal["disk", "tmpfs"] = "disk",
    memory: str = "",
    server: bool = False,
) -> Callable[[Plan], Samples]:
    def run(plan: Plan) -> Samples:
        with new_job(plan, on, memory) as job, job.server() if server else nullcontext():
            return job.run(program, mode)

    return run


def versus_memcpy(name: str, samples: Samples, key: str = "blocked") -> Row:
    return Row.of(name, samples[key]).beside("memcpy", median(samples["memcpy"]))


def put(language: str) -> Case:
    def rows(samples: Samples) -> list[Row]:
        steady = versus_memcpy(f"Blocked per step, {language}", samples).ratio_at_most(1.15)
        if "first" not in samples:
            return [steady]
        return [steady, versus_memcpy(f"First step, default settings, {language}", samples, "first")]

    return Case("put", job(LANGUAGES[language], "put"), rows)


def first(language: str) -> Case:
    return Case(
        "first",
        job(LANGUAGES[language], "first", memory=MEMORY),
        lambda samples: [
            versus_memcpy(f"First step, memory={MEMORY}, {language}", samples).ratio_at_most(1.5)
        ],
    )


def later(language: str) -> Case:
    def rows(samples: Samples) -> list[Row]:
        blocked = Row.of(f"Blocked with copy=False, {language}", samples["blocked"]).at_most(1)
        return (
            [blocked, versus_memcpy("… until copied", samples, "other")] if "other" in samples else [blocked]
        )

    return Case("later", job(LANGUAGES[language], "later", memory=MEMORY), rows)


def reserve(language: str) -> Case:
    def rows(samples: Samples) -> list[Row]:
        blocked = Row.of(f"Blocked with reserve, {language}", samples["blocked"]).at_most(1)
        if "other" not in samples:
            return [blocked]
        computing = Row.of("… computing into the block", samples["other"])
        return [blocked, computing.beside("own array", median(samples["compute"]))]

    return Case("reserve", job(LANGUAGES[language], "reserve", memory=MEMORY), rows)


def busy() -> Case:
    return Case(
        "busy",
        job("speed", "busy", memory=MEMORY),
        lambda samples: [versus_memcpy("Blocked per step, back to back beside the drain, C", samples)],
    )


def peer(name: str, program: str, on: Literal["disk", "tmpfs"], mode: str = "-") -> Case:
    section = "files" if program == "files" else "peers"
    return Case(section, job(program, mode, on), lambda samples: [versus_memcpy(f"{name}, {on}", samples)])


def resume(name: str, ending: str) -> Case:
    def run(plan: Plan) -> Samples:
        with new_job(plan, memory=MEMORY) as job, job.server() if ending == "leave" else nullcontext():
            job.run("speed", ending)
            return job.run("speed", "resume")

    def rows(samples: Samples) -> list[Row]:
        resumed = versus_memcpy(f"Resume from {name}", samples, "resume").ratio_at_most(1.5)
        return [resumed, Row.of("… the open before it", samples["open"])]

    return Case("resume", run, rows)


def drain() -> Case:
    def rows(samples: Samples) -> list[Row]:
        one = Row.of("write and fsync, one file", samples["one-file"])
        two = Row.of("write and fsync, a file for each rank", samples["two-files"])
        drained = Row.of("Drain", samples["drain"]).beside("the faster", min(one.value, two.value))
        return [one, two, drained.speed_at_least(0.8)]

    return Case("drain", job("speed", "drain", memory=MEMORY), rows)


def small(name: str, mode: str) -> Case:
    return Case(
        "small",
        job("speed", mode, memory="256M"),
        lambda samples: [Row.of(f"4 KiB put from C, {name}", samples["put"], "µs").at_most(2)],
    )


def memory(name: str, server: bool) -> Case:
    return Case(
        "memory",
        job("footprint", "peak", memory=MEMORY, server=server),
        lambda samples: [Row.of(f"Memory beyond the pool, {name}", samples["bytes"], "MiB").at_most(32)],
    )


def flat() -> Case:
    def row(name: str, values: list[float], unit: str, growth: float) -> Row:
        half = len(values) // 2
        highest = Row.of(f"10,000 steps: {name}", values, unit)
        highest.value = max(values[half:])
        return highest.beside("the first half's", max(values[:half])).ratio_at_most(growth)

    def rows(samples: Samples) -> list[Row]:
        return [
            row("memory beyond the pool", samples["memory"], "MiB", 1.1),
            row("node-local files", samples["buffer"], "MiB", 1.1),
            row("descriptors", samples["descriptors"], "", 1),
            row("disk", samples["disk"], "KiB", 1.1),
        ]

    return Case("flat", job("footprint", "flat"), rows, once=True)


def cases() -> Iterator[Case]:
    for make in (put, first, later, reserve):
        yield from map(make, LANGUAGES)
    yield busy()
    yield peer("write over an old file", "files", "tmpfs", "overwrite")
    for name, program in [("write", "files"), ("HDF5", "hdf5"), ("ADIOS2 BP5, tuned", "adios2")]:
        yield peer(name, program, "tmpfs")
        yield peer(name, program, "disk")
    yield resume("a live server's buffer", "leave")
    yield resume("a buffer adopted after SIGKILL", "crash")
    yield drain()
    yield small("blocks of one variable", "blocks")
    yield small("a variable each", "names")
    yield memory("a client", server=True)
    yield memory("the embedded server's host", server=False)
    yield flat()


@cache
def pooled(plan: Plan) -> tuple[dict[Case, Samples], dict[str, Exception]]:
    """The samples of each case, and each section's failure. All sections take turns within a round."""
    samples: dict[Case, Samples] = {case: defaultdict(list) for case in cases() if case.section in plan.only}
    failures: dict[str, Exception] = {}
    for round_ in range(plan.rounds):
        print(f"round {round_ + 1} of {plan.rounds}:", end="", file=sys.stderr)
        for case, own in samples.items():
            if case.section in failures or (case.once and round_):
                continue
            print("", case.section, end="", file=sys.stderr, flush=True)
            try:
                for name, values in case.run(plan).items():
                    own[name] += values
            except Exception as error:
                failures[case.section] = error
        print(file=sys.stderr)
    return samples, failures


def section(name: str, plan: Plan) -> list[Row]:
    samples, failures = pooled(plan)
    if name in failures:
        raise failures[name]
    return [row for case, own in samples.items() if case.section == name for row in case.rows(own)]


def prepare(plan: Plan) -> None:
    require(len(os.sched_getaffinity(0)) >= RANKS, f"these benchmarks need {RANKS} cores")
    plan.require_room(ROOM_BYTES)
    touch(2 * ROOM_BYTES if os.sysconf("SC_AVPHYS_PAGES") > 1 << 21 else ROOM_BYTES)


SECTIONS = {case.section: partial(section, case.section) for case in cases()}
