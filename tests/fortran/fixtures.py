"""Compiles programs against the installed Fortran module."""

import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from c.fixtures import output_of, pkg_config
from support import ROOT

# Optimised, since that is when a compiler acts on what it assumes of an array that the library keeps.
STRICT = ["-std=f2018", "-Wall", "-Wextra", "-Werror", "-O2"]


@pytest.fixture(scope="session")
def modules(prefix, tmp_path_factory):
    """The folder with the compiled modules."""
    folder = tmp_path_factory.mktemp("modules")
    (installed,) = pkg_config(prefix, "--variable=fortrandir")
    shutil.copytree(prefix / "include/millpond-fortran", folder, dirs_exist_ok=True)
    (folder / "millpond.o").write_bytes(
        subprocess.check_output(["ar", "p", prefix / "lib/libmillpond_fortran.a"])
    )
    output_of("mpifort", *STRICT, "-c", f"{installed}/millpond_mpi.f90", cwd=folder)
    output_of("gfortran", *STRICT, "-c", ROOT / "tests/fortran/checks.f90", cwd=folder)
    return folder


@pytest.fixture(scope="session")
def fortran(prefix, modules, tmp_path_factory):
    """Compiles sources, whose paths are relative to tests/fortran, and gives the program."""

    @cache
    def fortran(*sources, mpi=False):
        folder = tmp_path_factory.mktemp("program")
        program = folder / Path(sources[-1]).stem
        objects = [modules / name for name in ["millpond.o", "checks.o", *["millpond_mpi.o"] * mpi]]
        files = [ROOT / "tests/fortran" / source for source in sources]
        command = ["mpifort" if mpi else "gfortran", *STRICT, f"-I{modules}", "-o", program]
        output_of(*command, *files, *objects, *pkg_config(prefix, "--libs"), cwd=folder)
        return program

    return fortran
