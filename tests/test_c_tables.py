"""Tables through the C library. The programs are tests/c/table*.c."""

import re

import pytest

from c.fixtures import LEAK_CHECK
from support import ROOT

pytest_plugins = ["c.fixtures"]

SCENARIOS = [
    (source, name)
    for source in ["tables.c", "table_keys.c"]
    for name in re.findall(r"SCENARIO\((\w+)\)", (ROOT / "tests/c" / source).read_text())
]


@pytest.mark.parametrize(("source", "scenario"), SCENARIOS)
def test_scenario(build, spawn, memory_dir, source, scenario):
    program = spawn([build(source), scenario])
    assert (program.finish(), program.stderr) == ("", "")
    assert list(memory_dir.iterdir()) == []


def test_indexes_and_records_leak_nothing(build, spawn):
    program = spawn([*LEAK_CHECK, build("tables.c"), "indexes"])
    assert (program.finish(), program.stderr) == ("", "")


def test_every_rank_reads_what_all_ranks_put(build, mpirun):
    assert mpirun(3, build("table_ranks.c", compiler="mpicc")).finish().split() == ["1500"] * 3
