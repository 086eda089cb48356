"""Files through the Fortran module. test_fortran.py runs the scenarios of tests/fortran/files.f90."""

import numpy as np

pytest_plugins = ["c.fixtures", "fortran.fixtures"]


def test_every_type_is_written_as_by_stream_access(fortran, spawn, out, tmp_path):
    spawn([fortran("files.f90"), "types"]).finish()
    written = (out / "types").read_bytes()
    assert written == (tmp_path / "plain").read_bytes()
    assert np.frombuffer(written, np.int32, 4).tolist() == [1, 3, 4, 6]


def test_a_file_is_replaced_by_a_commit_and_not_by_a_writer_that_abandons_it(fortran, spawn, out):
    program = spawn([fortran("files.f90")])
    assert program.finish() == "" and "its earlier version stays" in program.stderr
    assert (out / "f").read_text() == "new"


def test_the_program_in_the_manual_runs(fortran, run_manual):
    run_manual("files.md", "fortran", ".f90", fortran)
