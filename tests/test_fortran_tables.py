"""Tables through the Fortran module. test_fortran.py runs the scenarios of tests/fortran/table*.f90."""

from c.fixtures import LEAK_CHECK

pytest_plugins = ["c.fixtures", "fortran.fixtures"]


def test_fortran_reads_every_type_of_key_that_c_wrote(build, fortran, spawn):
    spawn([build("table_keys.c"), "orders"]).finish()
    assert spawn([fortran("table_keys.f90")]).finish() == "read\n"


def test_keys_and_index_keys_leak_nothing(fortran, spawn):
    program = spawn([*LEAK_CHECK, fortran("tables.f90"), "indexes"])
    assert (program.finish(), program.stderr) == ("", "")
