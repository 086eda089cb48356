"""Runs the benchmarks and prints their table. `make bench` builds what this needs, and starts it."""

import argparse
import os
import shutil
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import options
import sections
import table
from launch import RANKS, Machine, Samples

ROOM_BYTES = 3 << 30


def arguments(known: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=Path, required=True, help="the prefix of ADIOS2, HDF5 and Open MPI")
    parser.add_argument("--bind", choices=["core", "none"], default="core")
    given = options.parse(parser, known)
    if len(os.sched_getaffinity(0)) < RANKS:
        parser.error(f"the benchmarks need {RANKS} cores")
    for folder in (given.disk, given.tmpfs):
        if not folder.is_dir() or shutil.disk_usage(folder).free < ROOM_BYTES:
            parser.error(f"{folder} must be a folder with {ROOM_BYTES >> 30} GiB free")
    return given


def main() -> None:
    cases = list(sections.cases())
    given = arguments(list(dict.fromkeys(case.section for case in cases)))
    machine = Machine(given.programs, given.peers, given.disk, given.tmpfs, given.bind == "core")
    pooled: dict[sections.Case, Samples] = {
        case: defaultdict(list) for case in cases if case.section in given.only
    }

    # A virtual machine's pages are slow the first time that anything uses them.
    np.ones(2 * ROOM_BYTES if os.sysconf("SC_AVPHYS_PAGES") > 1 << 21 else ROOM_BYTES, np.uint8)
    for round_ in range(given.rounds):
        print(f"round {round_ + 1} of {given.rounds}:", end="", file=sys.stderr)
        for case, samples in pooled.items():
            if round_ == 0 or not case.once:
                print("", case.section, end="", file=sys.stderr, flush=True)
                for name, values in case.run(machine).items():
                    samples[name] += values
        print(file=sys.stderr)

    rows = [row for case, samples in pooled.items() for row in case.rows(samples)]
    table.show(rows, "2 ranks × 256 MiB", given.rounds)


if __name__ == "__main__":
    main()
