"""The MPI layer's point-to-point calls, groups and communicators, and that no call gets past it."""

import os
import re
import subprocess

import pytest

from replays import COMPILERS, PROGRAMS, report
from support import ROOT

pytest_plugins = ["replays"]

CHAPTERS = (
    "messages requests probes datatypes groups communicators intercommunicators topologies attributes errors"
)
OUTPUT = [*CHAPTERS.split(), "set last", "set first", "finalized"]

# Handles that the real MPI knows only by a stand-in, or not at all.
HANDLES = re.compile(r"\bMPIX?_(Comm|Group|Request|Message|File|Win|Session|Stream)\b")
# Calls that are right on a stand-in, since they concern no other process.
LOCAL = re.compile(
    r"""MPI_( \w+_(c2f|toint) | (Pack|Pack_size|Unpack)(_c)?
            | Comm_[gs]et_(errhandler|info|name) | Errhandler_[gs]et | Comm_get_parent
            | Comm_(set|delete)_attr | Attr_(put|delete) | Comm_(attach|detach|flush)_buffer(_c)? )""",
    re.VERBOSE,
)
HEADERS = "#include <mpi.h>\n#ifdef OPEN_MPI\n#include <mpi-ext.h>\n#endif\n"


def output(*argv, **options):
    return subprocess.check_output(argv, text=True, env=os.environ | COMPILERS, **options)


def calls(mpi):
    return mpi.build(*sorted((PROGRAMS / "calls").glob("*.c")), "-ldl")


def test_the_checks_hold_for_the_mpi_alone(plain, mpi):
    assert plain(mpi, 4, calls(mpi)).finish().splitlines() == OUTPUT


def test_and_for_the_layer(logged, mpi):
    assert logged(mpi, 4, calls(mpi), "layered").finish().splitlines() == OUTPUT


def test_and_in_a_replay(logged, mpi):
    job = logged(mpi, 4, calls(mpi), "layered", "dying")
    assert job.finish().splitlines() == OUTPUT
    assert report(job)["restarts"] == 4


def test_every_call_that_takes_a_virtual_handle_is_served_or_refused(mpi):
    sources = sorted((ROOT / "preload/mpi").glob("*.c"))
    layer = mpi.build(*sources, "-std=gnu11", "-O0", "-fPIC", "-shared", "-fvisibility=hidden")
    exported = set(output("nm", "-D", "--defined-only", "--format=just-symbols", layer).split())

    header = output(mpi.tool("mpicc"), "-E", "-P", "-x", "c", "-", input=HEADERS)
    declared = dict(re.findall(r"\b(P?MPIX?_[A-Z][a-z]\w*)\s*\(([^;{()]*)\)", header))
    needed = {
        name
        for name, parameters in declared.items()
        if HANDLES.search(parameters) and not LOCAL.fullmatch(name.removeprefix("P"))
    }
    assert len(needed) > 500 and {"MPI_Send", "PMPI_Put", "MPI_Group_free", "MPI_File_open"} <= needed
    assert sorted(needed - exported) == []


STOPS = {
    "abort": (7, "MPI_Abort: the program ended the job with code 7"),
    "rank": (1, "MPI_Send: there is no rank 5 among 2"),
    "truncation": (1, "MPI_Sendrecv: a message of 8 bytes does not fit the receive's 4"),
    "window": (1, "MPI_Win_create: one-sided communication cannot be replayed"),
    "threads": (1, "MPI_Recv was called while another thread was in MPI_Recv"),
}


@pytest.mark.parametrize("way", STOPS)
def test_the_job_ends_and_says_why(logged, mpi, way):
    status, message = STOPS[way]
    job = logged(mpi, 2, mpi.build("stops.c", "-pthread"), way)
    assert job.finish(status) == ""
    assert f"rank 1: {message}" in job.stderr and "rank 1: rank 1" not in job.stderr
