"""Someone who is not root, has a home outside the checkout, and has none of the tests' environment."""

import os
import pwd
import re
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import zarr

from manual import blocks
from support import IS_ROOT, ROOT, Process, drained_steps

JOBS = ROOT / "tests/packages"
# How this machine reaches package registries, and how the tests build.
INHERITED = re.compile(r"PIP_.*|SSL_CERT_.*|(?i:.*_proxy)|CARGO_(PROFILE.*|INCREMENTAL|BUILD_JOBS)")
# The job runs on three ranks, and after its death on two.
MPIRUN = "mpirun --oversubscribe --bind-to none -n $((3 - MILLPOND_ATTEMPT))"


class User:
    def __init__(self, home, memory):
        self.home = home
        self._account = pwd.getpwnam("nobody") if IS_ROOT else pwd.getpwuid(os.geteuid())
        self.give(home)
        self.give(memory)
        self.variables = {name: value for name, value in os.environ.items() if INHERITED.fullmatch(name)} | {
            "HOME": home,
            "TMPDIR": self.folder("tmp"),
            "PATH": f"{home}/.local/bin:/usr/bin:/bin",
            "MILLPOND_MEMORY_DIR": memory,
            "OMPI_MCA_mpi_yield_when_idle": 1,
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "self,vader",
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_MCA_btl_vader_backing_directory": memory,
        }
        assert self.run("id -u") != "0\n"

    def give(self, path):
        if IS_ROOT:
            owner = f"{self._account.pw_uid}:{self._account.pw_gid}"
            subprocess.run(["chown", "--recursive", "--no-dereference", owner, path], check=True)

    def folder(self, name):
        (self.home / name).mkdir()
        self.give(self.home / name)
        return self.home / name

    def run(self, script, cwd=None, offline=False, **variables):
        """Runs shell commands, all of which must succeed, and gives what they printed."""
        command = ["unshare", "--net", *["--map-current-user"] * (not IS_ROOT)] * offline
        if IS_ROOT:
            ids = [f"--reuid={self._account.pw_uid}", f"--regid={self._account.pw_gid}"]
            command += ["setpriv", *ids, "--clear-groups"]
        command += ["env", "-i", *(f"{name}={value}" for name, value in (self.variables | variables).items())]
        with tempfile.TemporaryDirectory() as logs:
            process = Process([*command, "sh", "-ec", script], Path(logs, "log"), cwd=cwd or self.home)
            try:
                return process.finish()
            finally:
                process.kill()

    def run_main_job(self, program, cwd, setup=""):
        """The jobs beside this file die by SIGKILL with step 5 in the buffer only, and go on to step 9."""
        script = f"{setup}\nmillpond run out --memory 64M --retries 1 -- sh -c 'exec {program}'"
        printed = re.findall(r"^(?:resumed|killed|finished).*", self.run(script, cwd), re.MULTILINE)
        assert printed == ["resumed -1", "killed after 5", "resumed 5", "finished"]
        assert drained_steps(cwd / "out", "heat") == [7, 8, 9]
        assert (cwd / "out/heat/9").stat().st_uid == self._account.pw_uid
        expected = np.zeros(600)
        for number in range(10):
            expected = 2 * expected + np.arange(600) + number
        np.testing.assert_array_equal(zarr.open_array(cwd / "out/heat/9/T", mode="r")[...], expected)

    def build_main_job(self, language, folder, way):
        """Builds it as the language's page says, with "cmake" or "pkg-config", and gives its command."""
        page, suffix = {"C": ("docs/c.md", ".c"), "Fortran": ("docs/fortran.md", ".f90")}[language]
        shutil.copy(JOBS / f"job{suffix}", folder / f"heat{suffix}")
        (folder / "CMakeLists.txt").write_text(*blocks(page, "cmake", "Build"))
        self.give(folder)
        self.run(next(script for script in blocks(page, "sh", "Build") if way in script), folder)
        return f"{MPIRUN} {'build' if way == 'cmake' else '.'}/heat"

    def run_python_job(self, venv):
        folder = self.folder(f"job of {venv.name}")
        shutil.copy(JOBS / "job.py", folder)
        self.give(folder)
        setup = f'. "{venv}/bin/activate"\n[ "$(command -v millpond)" = "{venv}/bin/millpond" ]'
        self.run_main_job("python job.py", folder, setup)
        # The command finds the preload library in the package.
        script = "millpond run files --memory 64M --posix -- sh -c 'echo text > files/a; cat /proc/self/maps'"
        assert "libmillpond_posix.so" in self.run(f"{setup}\n{script}", folder)
        assert (folder / "files/a").read_text() == "text\n"


@contextmanager
def new_user():
    # pytest's own folders are closed to other users.
    with (
        tempfile.TemporaryDirectory(prefix="test-home-") as home,
        tempfile.TemporaryDirectory(prefix="test-millpond-", dir="/dev/shm") as memory,
    ):
        yield User(Path(home), Path(memory))


@pytest.fixture
def user():
    with new_user() as user:
        yield user
