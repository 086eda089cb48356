"""Fortran, C++ and mpi4py under `run --log-messages`, with a rank killed. The programs check themselves."""

import sys
from pathlib import Path

import pytest

from replays import PROGRAMS, report

pytest_plugins = ["replays"]

PARTS = ["point to point", "collectives", "communicators", "files", "ambient"]


@pytest.fixture
def same_with_a_kill(plain, logged):
    def check(mpi, parts, *argv):
        assert plain(mpi, 2, *argv).finish().splitlines() == parts
        job = logged(mpi, 3, *argv, env={"DIE_1": "read"})
        assert job.finish().splitlines() == parts
        assert report(job)["restarts"] == 1

    return check


@pytest.mark.parametrize("binding", ["MPIF_H", "USE_MPI", "USE_F08"])
def test_fortran(mpi, same_with_a_kill, binding):
    # mpif.h declares no interfaces, so gfortran objects to one call with buffers of two types.
    flags = [f"-D{binding}", "-ffree-line-length-none", "-fallow-argument-mismatch", "-w"]
    try:
        program = mpi.build("languages/bindings.F90", *flags, compiler="mpif90")
    except AssertionError as error:
        if not mpi.is_debian and "different version of GNU Fortran" in str(error):
            pytest.skip("this MPI's modules need a newer gfortran")
        raise
    same_with_a_kill(mpi, PARTS, program)


def test_cpp(mpi, same_with_a_kill):
    program = mpi.build("languages/standard.cpp", "-pthread", compiler="mpicxx")
    same_with_a_kill(mpi, ["collectives", "ambient"], program)


def test_mpi4py(mpi, same_with_a_kill, monkeypatch, tmp_path):
    libraries = Path(mpi.name, "lib")
    if mpi.is_debian:
        # The wheel asks for MPICH by the name that it has everywhere but in Debian.
        libraries = tmp_path
        (libraries / "libmpi.so.12").symlink_to(next(Path("/usr/lib").glob("*/libmpich.so.12")))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))
    monkeypatch.setenv("MPI4PY_MPIABI", "openmpi" if mpi.is_open_mpi else "mpich")
    same_with_a_kill(mpi, PARTS, sys.executable, "-m", "mpi4py", PROGRAMS / "languages/objects.py")
