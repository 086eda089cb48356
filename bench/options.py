"""The command-line options that all benchmarks take."""

import argparse
from pathlib import Path


def parse(parser: argparse.ArgumentParser, known: list[str]) -> argparse.Namespace:
    """Add the common options to `parser`, and parse. `known` names the sections."""
    parser.add_argument("--programs", type=Path, required=True, help="where the programs were built")
    parser.add_argument("--disk", type=Path, required=True, help="a folder on the disk to measure")
    parser.add_argument("--tmpfs", type=Path, default=Path("/dev/shm"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help=f"some of: {', '.join(known)}")
    given = parser.parse_args()
    given.only = given.only.replace(",", " ").split() or known
    if unknown := set(given.only) - set(known):
        parser.error(f"{unknown.pop()!r} is not a section; there are: {', '.join(known)}")
    if given.rounds < 1:
        parser.error("--rounds must be 1 or more")
    return given
