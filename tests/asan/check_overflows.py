"""`make test-asan` can fail: each library is caught when its caller's buffer is shorter than it was told."""

import subprocess

import pytest

from asan.plugin import PREFIX
from support import ROOT

pytest_plugins = ["c.fixtures", "puppets", "clusters", "preloading", "replays"]

HERE = ROOT / "tests/asan"


def assert_caught(process, reports, access, function):
    assert process.wait() != 0
    stack = reports()[0].partition("allocated by")[0]
    assert "heap-buffer-overflow" in stack and f"{access} of size" in stack and function in stack, stack


@pytest.mark.parametrize("name", ["libmillpond.so", "libmillpond_posix.so", "libmillpond_rank.so"])
def test_a_library_checks_its_own_loads_and_stores(name):
    needed = subprocess.check_output(["nm", "-D", "--undefined-only", PREFIX / "lib" / name], text=True)
    assert "__asan_report_load8" in needed and "__asan_report_store8" in needed


def test_the_c_library(build, spawn, reports):
    assert_caught(spawn([build(HERE / "short_put.c")]), reports, "READ", "millpond_put")


def test_the_posix_library(build, served, reports):
    program = build(HERE / "short_read.c", link=False)
    assert_caught(served.start(program), reports, "WRITE", "millpond_posix")


def test_the_mpi_layer(logged, open_mpi, reports):
    job = logged(open_mpi, 1, open_mpi.build(HERE / "short_send.c"))
    assert_caught(job, reports, "READ", "millpond_rank")
