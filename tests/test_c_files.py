"""Files through the C library. test_c.py runs the scenarios of tests/c/files.c."""

import numpy as np

from c.fixtures import LEAK_CHECK

pytest_plugins = ["c.fixtures"]


def test_files_and_their_lists_leak_nothing(build, spawn):
    program = spawn([*LEAK_CHECK, build("files.c"), "names"])
    assert (program.finish(), program.stderr) == ("", "")


def test_an_abandoned_file_keeps_its_earlier_version_and_a_warning_says_so(build, spawn):
    program = spawn([build("files.c"), "abandoning"])
    assert program.finish() == "" and "its earlier version stays" in program.stderr


def test_ranks_write_a_file_each_and_one_together(build, mpirun, out):
    mpirun(3, build("file_ranks.c", compiler="mpicc")).finish()
    assert np.fromfile(out / "shared", np.int64).tolist() == list(range(3000))
    assert [path.read_text() for path in sorted(out.glob("rank.*"))] == ["rank.0", "rank.1", "rank.2"]


def test_the_program_in_the_manual_runs(build, run_manual):
    run_manual("files.md", "c", ".c", lambda source, mpi: build(source))
