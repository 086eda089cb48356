"""Installs the C library as a user would, and compiles programs against it through pkg-config."""

import os
import shlex
import subprocess
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

import millpond
from manual import all_blocks
from support import ROOT, wait_for

STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]
LEAK_CHECK = ["valgrind", "-q", "--error-exitcode=9", "--leak-check=full"]
LEAK_CHECK += ["--show-leak-kinds=definite", "--errors-for-leak-kinds=definite"]


def output_of(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, f"{command}:\n{result.stdout}{result.stderr}"
    return result.stdout


def install(*variables):
    """Installs what `make test-python` has built. To build again would wait for any other cargo that runs."""
    output_of("make", "-C", ROOT, "--assume-old=c", "install", "MPICC=", *variables)


def pkg_config(prefix, *query):
    environment = os.environ | {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    return shlex.split(output_of("pkg-config", *query, "millpond", env=environment))


def kill_after_step(job, path, stream, number):
    """SIGKILLs a job once it has committed that step or a later one."""

    def reached():
        assert job.running(), job.stderr
        with suppress(millpond.NotFound), millpond.open(path, mode="r") as store:
            return any(step >= number for step in store.stream(stream).steps())

    wait_for(reached, f"step {number}")
    job.kill()


@pytest.fixture(scope="session")
def prefix(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("c") / "a user's prefix"
    install(f"PREFIX={prefix}")
    return prefix


@pytest.fixture(scope="session")
def build(prefix, tmp_path_factory):
    """Compiles a source, whose path is relative to tests/c, and gives the program."""

    @cache
    def build(source, *flags, compiler="cc", link=True):
        program = tmp_path_factory.mktemp("program") / Path(source).stem
        library = pkg_config(prefix, "--cflags", *["--libs"] * link)
        command = [compiler, "-std=c99", *STRICT, "-O1", "-g", "-pthread", "-o", program]
        output_of(*command, ROOT / "tests/c" / source, *flags, *library)
        return program

    return build


@pytest.fixture
def run_manual(spawn, mpirun, tmp_path):
    """Runs a page's programs in order, in one folder. A text block right after one is what it prints."""

    def run(page, language, suffix, compile):
        programs = [block for block in all_blocks(f"docs/{page}") if block.language == language]
        assert programs
        for number, (_, code, expected) in enumerate(programs):
            source = tmp_path / f"block{number}{suffix}"
            source.write_text(code)
            if "millpond_mpi" in code:
                # The second run resumes.
                for size in (3, 2):
                    output = mpirun(size, compile(source, mpi=True)).finish()
            else:
                output = spawn([compile(source, mpi=False)]).finish()
            assert output == expected

    return run
