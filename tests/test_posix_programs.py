"""Real programs, unchanged, leave the same files with and without Millpond, and read them from the buffer."""

import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from c.fixtures import output_of
from posix_runs import LMP, MPIRUN, PROGRAMS, buffered_files, contents
from support import before_summary

pytest_plugins = ["posix_runs"]


@dataclass(frozen=True)
class Program:
    write: str
    read: str
    # Some of what `read` must print.
    prints: str
    build: str = ""
    # The files that may be in the directory at once.
    handed_over: tuple[str, ...] = ()


def with_tasks(command, prints, build=""):
    return Program(f"{command} write", f"{command} read", prints, build)


STRICT = "-Wall -Wextra -Werror -o program"
HDF5 = "$(pkg-config --cflags --libs hdf5-openmpi)"
FIO = 'fio --output-format=terse "$PROGRAMS/verified.fio"'
# These blocks have the time in their headers, so the file is removed once it has been verified.
FIO_CRC = "fio --name=crc --size=2m --rw=randwrite --bs=8k --verify=crc32c --verify_state_save=0"
CASES = {
    "lammps": Program(
        f'{MPIRUN} -n 3 {LMP} -screen none -in "$PROGRAMS/in.write" < /dev/null',
        f'{MPIRUN} -n 3 {LMP} -in "$PROGRAMS/in.read" < /dev/null | grep ^result',
        "result parallel 40",
    ),
    "hdf5": Program(
        f"{MPIRUN} -n 3 ../program write < /dev/null",
        f"{MPIRUN} -n 2 ../program read < /dev/null",
        "chunked is right",
        f'mpicc {STRICT} "$PROGRAMS/hdf5.c" {HDF5}',
    ),
    "netcdf": Program(
        'ncgen -k classic -o classic.nc "$PROGRAMS/grid.cdl"; nccopy -k netCDF-4 -d 1 classic.nc four.nc',
        "for file in classic.nc four.nc; do ncdump $file | uniq -c; done",
        "1.5, 2.5, 3.5, 4.5",
    ),
    "numpy": with_tasks(f'{shlex.quote(sys.executable)} "$PROGRAMS/arrays.py"', "(1000, 600)"),
    # Debian's build needs no CUDA libraries.
    "torch": with_tasks('/usr/bin/python3 "$PROGRAMS/model.py"', "by_handle.pt ['0.weight'"),
    "fortran": with_tasks("../program", "400004", f'gfortran {STRICT} "$PROGRAMS/records.f90"'),
    "ofstream": with_tasks(
        "../program", "ended 20000100000", f'c++ -std=c++17 {STRICT} "$PROGRAMS/streams.cpp"'
    ),
    "fio": Program(
        f"{FIO} > /dev/null; {FIO_CRC} --output=/dev/null",
        f"{FIO} --verify_only | cut -d';' -f3,5,6; {FIO_CRC} --verify_only --output=/dev/null; rm crc.0.0",
        "shared;0;2048",
    ),
    "shell": Program(
        """
        cp -r "$PROGRAMS" tree
        cp ../program big
        cp -p big big.tmp
        mv big.tmp tree/big
        cp ../program ../outside
        mv ../outside moved
        chmod 640 moved
        tar --sort=name --mtime=@0 -cf tree.tar tree
        mkdir unpacked
        tar -C unpacked -xf tree.tar
        rm tree/grid.cdl
        echo first > lines
        echo second >> lines
        cat lines big > joined
        """,
        """
        ls . tree
        ls -lR --time-style=+ unpacked/tree | grep -v ^total
        cat tree/in.* unpacked/tree/grid.cdl lines
        cat big tree/big moved joined | cksum
        tar -tvf tree.tar
        cp unpacked/tree/big ../outside
        cmp ../outside ../program
        wc -l < lines
        """,
        "first\nsecond\n",
        "seq 500000 > program",
        # Redirections, and a file that was renamed from outside the store.
        handed_over=("lines", "joined", "moved"),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_program_does_the_same_with_and_without_millpond(script, name):
    program = CASES[name]
    output_of("sh", "-c", f"PROGRAMS={shlex.quote(str(PROGRAMS))}\n{program.build}")
    printed = script(f"{program.write}\n{program.read}", folder="plain", plain=True).finish()
    expected = contents("plain")
    assert program.prints in printed
    withheld = set(expected) - set(program.handed_over)
    assert withheld

    for servers in (1, 3):
        out = Path(f"on {servers}")
        text = f"{program.write}\npause written\n{program.read}\npause read"
        job = script(text, "--drain=lazy", f"--servers={servers}", folder=out)
        for moment in ("written", "read"):
            job.wait_for_output(f"paused {moment}\n")
            assert set(contents(out)) <= set(program.handed_over), f"on {servers}, once {moment}"
            sizes = {name: file["bytes"] for name, file in buffered_files(out).items() if name in withheld}
            assert sizes == {name: len(expected[name][1]) for name in withheld}
            job.send_line()
        assert job.finish() == f"paused written\n{printed}paused read\n"
        assert "millpond:" not in before_summary(job.stderr)
        left = contents(out)
        assert sorted(left) == sorted(expected)
        assert [name for name in left if left[name] != expected[name]] == [], f"on {servers}"
