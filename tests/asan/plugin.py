"""`--sanitized=FOLDER` runs tests against the libraries there, which were built with AddressSanitizer.

All C that the tests compile gets it too, the MPI layer included. A report from any process fails its test.
"""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from support import ROOT

PREFIX = ROOT / "build/asan/prefix"
# These use Valgrind, which cannot run such a program, or run no library of ours.
LEFT_OUT = re.compile("valgrind|leak_nothing|for_the_mpi_alone|without_the_layer|is_served_or_refused")
# It has no folder, since the sanitizer would make that through our `mkdir` before instrumented code can run.
REPORT = "asan-report"
COMPILER = """#!/bin/sh
unset LD_PRELOAD
exec gcc -fsanitize=address -fno-omit-frame-pointer -g1 "$@"
"""
PKG_CONFIG = f"""Name: millpond
Description: With AddressSanitizer
Version: 0
Cflags: -I"{ROOT}/bindings/c/include"
Libs: -L"{PREFIX}/lib" -Wl,-rpath,"{PREFIX}/lib" -lmillpond
"""


def pytest_addoption(parser):
    parser.addoption("--sanitized", metavar="FOLDER", type=Path, required=True)


def pytest_sessionstart(session):
    """Lays the libraries out as an installation does, beside the ordinary command."""
    if hasattr(session.config, "workerinput"):
        return
    from preloading import LIBRARY

    shutil.rmtree(PREFIX, ignore_errors=True)
    for folder in ("bin", "lib/pkgconfig", "share/millpond"):
        (PREFIX / folder).mkdir(parents=True)
    built = session.config.getoption("sanitized").resolve()
    for name in ("libmillpond.so", "libmillpond.so.0"):
        (PREFIX / "lib" / name).symlink_to(built / "libmillpond_c.so")
    for name in ("libmillpond_posix.so", "libmillpond_rank.so"):
        (PREFIX / "lib" / name).symlink_to(built / name)
    (PREFIX / "lib/pkgconfig/millpond.pc").write_text(PKG_CONFIG)
    (PREFIX / "share/millpond/mpi").symlink_to(ROOT / "preload/mpi")
    shutil.copy(LIBRARY.with_name("millpond"), PREFIX / "bin")
    (PREFIX / "bin/cc").write_text(COMPILER)
    (PREFIX / "bin/cc").chmod(0o755)


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not LEFT_OUT.search(item.name)]


@pytest.fixture(scope="session", autouse=True)
def runtime():
    """The sanitizer's library. From here on the `prefix` fixture installs ours."""
    import c.fixtures

    c.fixtures.install = lambda variable: Path(variable.removeprefix("PREFIX=")).symlink_to(PREFIX)
    return subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()


@pytest.fixture(autouse=True)
def reports(request, runtime, memory_dir, monkeypatch, tmp_path):
    """reports() takes the sanitizer's reports so far."""

    def reports():
        texts = {path: path.read_text() for path in sorted(tmp_path.rglob(f"{REPORT}.*"))}
        for path in texts:
            path.unlink()
        return [text for text in texts.values() if "ERROR" in text]

    # Python and the MPIs leak. Valgrind looks for our leaks, in `make test`.
    monkeypatch.setenv("ASAN_OPTIONS", f"log_path={REPORT}:detect_leaks=0:allocator_may_return_null=1")
    monkeypatch.setenv("PATH", str(PREFIX / "bin"), prepend=os.pathsep)
    for name in ("OMPI_CC", "MPICH_CC"):
        monkeypatch.setenv(name, str(PREFIX / "bin/cc"))
    if "logged" in request.fixturenames:
        monkeypatch.setenv("LD_PRELOAD", runtime)
    if "preloaded" in request.fixturenames:
        variables = request.getfixturevalue("preloaded").variables
        variables["LD_PRELOAD"] = f"{runtime}:{PREFIX}/lib/libmillpond_posix.so"
    yield reports
    if errors := reports():
        pytest.fail("\n".join(errors), pytrace=False)
