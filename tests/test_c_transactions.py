"""Transactions through the C library. The program is tests/c/transactions.c."""

import re

import pytest

from deals import serve
from support import ROOT

pytest_plugins = ["c.fixtures"]

SCENARIOS = re.findall(r"SCENARIO\((\w+)\)", (ROOT / "tests/c/transactions.c").read_text())


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(build, spawn, memory_dir, scenario):
    program = spawn([build("transactions.c"), scenario])
    assert (program.finish(), program.stderr) == ("", "")
    assert list(memory_dir.iterdir()) == []


def test_a_standby_replaces_the_server(build, spawn):
    old, new = serve(spawn, "out", node="old"), serve(spawn, "out", "--standby", node="new")
    assert spawn([build("transactions.c")]).finish() == f"new {new.pid}\n"
    old.finish()
    assert new.running()
