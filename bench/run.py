"""Runs one suite of benchmarks, prints its tables and saves its rows.

`make bench-SUITE` builds what this needs. A suite is a module of suites/. Its `SECTIONS` has a function for
each name, which takes the `Plan` and gives rows. Its `prepare`, if it has one, comes first.
"""

import argparse
import importlib
import signal
import sys
import time
import traceback
from pathlib import Path
from types import ModuleType

from harness import results
from harness.plan import MIB, Failure, Plan
from harness.rows import tables

# Options that change what a figure means, and so are saved with it.
SHAPING = ("size", "bind", "layers", "width")


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def new_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=results.SUITES)
    parser.add_argument("--only", default="", help="some of its sections, with commas between them")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--results", type=Path, help="the folder to save the rows in")
    parser.add_argument("--programs", type=Path, default="build/bench", help="where the programs were built")
    parser.add_argument("--peers", type=Path, default="build/bench/peers", help="ADIOS2, HDF5 and Open MPI")
    parser.add_argument("--disk", type=Path, required=True, help="a folder on the disk to measure")
    parser.add_argument("--tmpfs", type=Path, default="/dev/shm")
    parser.add_argument("--size", type=positive, default=256, help="cluster, files: the MiB of one rank")
    parser.add_argument("--bind", choices=["core", "none"], default="core", help="node")
    parser.add_argument(
        "--servers", type=positive, nargs="+", default=[1, 2, 4, 8, 16, 32], help="transactions"
    )
    parser.add_argument("--layers", type=positive, default=6, help="torch")
    parser.add_argument("--width", type=positive, default=768, help="torch")
    return parser


def plan_of(given: argparse.Namespace, suite: ModuleType) -> Plan:
    only = tuple(given.only.replace(",", " ").split() or suite.SECTIONS)
    if unknown := set(only) - set(suite.SECTIONS):
        raise Failure(f"{unknown.pop()!r} is not a section; there are: {', '.join(suite.SECTIONS)}")
    if given.size % 8:
        raise Failure("--size must be a multiple of 8")
    given.disk.mkdir(parents=True, exist_ok=True)
    return Plan(
        only=only,
        size=given.size * MIB,
        servers=tuple(given.servers),
        **{name: getattr(given, name) for name in ("rounds", "bind", "layers", "width")},
        **{name: getattr(given, name).resolve() for name in ("programs", "peers", "disk", "tmpfs")},
    )


def measure(suite: ModuleType, name: str, plan: Plan, options: str) -> results.Section:
    """A section that fails has no rows, and the others go on."""
    section, began = results.Section(results.machine(plan.disk), plan.rounds, options), time.monotonic()
    try:
        section.rows = list(suite.SECTIONS[name](plan))
    except Exception as error:
        section.failure = str(error) or repr(error)
        if not isinstance(error, Failure):
            traceback.print_exc()
    print(
        f"{name}: {'FAILED' if section.failure else 'done'} in {time.monotonic() - began:.0f} s",
        file=sys.stderr,
    )
    return section


def show(sections: dict[str, results.Section], plan: Plan) -> None:
    for table in tables({name: section.rows for name, section in sections.items()}):
        print(f"\n{table}")
    met = [not row.is_missed for section in sections.values() for row in section.rows if row.target]
    print(f"\n{sum(met)} of {len(met)} measured targets met, on {results.machine(plan.disk)}.")
    for name, section in sections.items():
        if section.failure:
            print(f"FAILED, so no figure: {name}: {section.failure}")


def main() -> int:
    parser = new_parser()
    given = parser.parse_args()
    suite = importlib.import_module(f"suites.{given.suite}")
    # Unwinding ends the servers and removes their folders.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        plan = plan_of(given, suite)
        if hasattr(suite, "prepare"):
            suite.prepare(plan)
    except (Failure, OSError) as error:
        parser.error(str(error))
    changed = {name: value for name in SHAPING if (value := getattr(given, name)) != parser.get_default(name)}
    options = " ".join(f"{name.upper()}={value}" for name, value in changed.items())

    sections = {}
    for name in plan.only:
        sections[name] = measure(suite, name, plan, options)
        if given.results:
            saved = results.load(given.results, given.suite) | sections
            results.save(given.results, given.suite, {it: saved[it] for it in suite.SECTIONS if it in saved})
    show(sections, plan)
    return any(section.failure for section in sections.values())


if __name__ == "__main__":
    sys.exit(main())
