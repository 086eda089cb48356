"""Runs the cluster benchmarks and prints their table. `make bench-cluster` builds what this needs."""

import argparse
import shutil
import subprocess
import sys
import time

import options
import table
from cluster_launch import Failure, host_of
from cluster_sections import MIB, Plan, cases

# The most that a section holds at once, in memory or on disk, as a multiple of --size.
ROOM_SIZES = 12


def arguments(known: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=256, help="MiB a rank; 16 is a quick check")
    given = options.parse(parser, known)
    if given.size < 8 or given.size % 8:
        parser.error("--size must be a positive multiple of 8")
    for folder in (given.disk, given.tmpfs):
        if not folder.is_dir() or shutil.disk_usage(folder).free < ROOM_SIZES * given.size * MIB:
            parser.error(f"{folder} must be a folder with {ROOM_SIZES * given.size} MiB free")
    return given


def main() -> int:
    given = arguments(list(dict.fromkeys(case.section for case in cases())))
    plan = Plan(host_of(given, "cluster_rank"), given.size * MIB, given.rounds)

    # A virtual machine's pages are slow the first time that anything uses them.
    _ = b"\1" * (ROOM_SIZES * plan.size)
    del _
    rows: list[table.Row] = []
    failures = []
    for case in cases():
        if case.section not in given.only:
            continue
        began, outcome = time.monotonic(), "done"
        try:
            rows += case.run(plan, case.name)
        except (Failure, OSError, subprocess.SubprocessError) as error:
            outcome = "FAILED"
            failures.append(f"FAILED, so no figure: {case.name}: {error}")
        print(f"{case.name}: {outcome} in {time.monotonic() - began:.1f} s", file=sys.stderr)

    table.show(rows, f"Size {given.size} MiB", plan.rounds)
    for failure in failures:
        print(failure)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
