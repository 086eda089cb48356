"""What tests share, besides the fixtures in conftest.py."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
DEADLINE_SECONDS = 60
IS_ROOT = os.geteuid() == 0
# What `unshare` needs from any other user.
MAP_ROOT = [] if IS_ROOT else ["--map-root-user"]


def wait_for(condition, what="the condition", timeout=DEADLINE_SECONDS):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.01)
    return value


def paths_under(folder):
    """By name. It keeps out of a store's own folder, in which things vanish while its servers run."""
    found = {}
    for parent, folders, files in os.walk(folder):
        if Path(parent) == Path(folder) and ".millpond" in folders:
            folders.remove(".millpond")
        found |= {str(Path(parent, name).relative_to(folder)): Path(parent, name) for name in folders + files}
    return found


def kill(*pids, number=signal.SIGKILL):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def wipe(*folders):
    """Removes them, even while a dying process still makes files there."""
    for folder in map(Path, folders):
        wait_for(lambda at=folder: shutil.rmtree(at, ignore_errors=True) or not at.exists(), "it to go")


def cli(*args, check=True):
    """Run the `millpond` command to its end."""
    command = ["millpond", *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS)
    assert not check or done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stderr}"
    return done


def as_flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def before_summary(stderr):
    """What `millpond run` printed there, without its last line and any about the drain's progress."""
    *lines, summary = stderr.splitlines(keepends=True)
    assert " committed, " in summary, stderr
    return "".join(line for line in lines if not line.startswith("millpond: draining: "))


def listed_steps(path, stream):
    """What `millpond ls` says of each step, by number."""
    (listing,) = json.loads(cli("ls", path, stream, "--json").stdout)
    return {step["number"]: step for step in listing["steps"]}


def drained_steps(path, stream):
    """The steps that other programs see in the directory."""
    return sorted(int(found.parent.name) for found in Path(path, stream).glob("*/zarr.json"))


class Process:
    """A child in a session of its own. Its output goes to files, so it never blocks on a pipe."""

    def __init__(self, argv, log, env=None, **options):
        self.argv = [str(word) for word in argv]
        self._stdout, self._stderr = log.with_suffix(".stdout"), log.with_suffix(".stderr")
        options.setdefault("stdin", subprocess.DEVNULL)
        env = {**os.environ, **{name: str(value) for name, value in (env or {}).items()}}
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.popen = subprocess.Popen(
                self.argv, stdout=stdout, stderr=stderr, env=env, start_new_session=True, **options
            )
        self.pid = self.popen.pid

    @property
    def stdout(self):
        """What it has printed so far."""
        return self._stdout.read_text(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_text(errors="replace")

    def running(self):
        return self.popen.poll() is None

    def wait(self, timeout=None):
        """Its exit status. With no `timeout`, the test's own is the limit."""
        return self.popen.wait(timeout)

    def finish(self, status=0, timeout=None):
        """Wait for it to exit with `status`, and return what it printed."""
        got = self.wait(timeout)
        assert got == status, f"{self.argv} exited with {got}:\n{self.stdout}\n{self.stderr}"
        return self.stdout

    def wait_for_output(self, text):
        wait_for(lambda: text in self.stdout or not self.running(), f"{self.argv} to print {text!r}")
        assert text in self.stdout, f"{self.argv} ended before it printed {text!r}:\n{self.stderr}"

    def send_line(self):
        self.popen.stdin.write(b"\n")
        self.popen.stdin.flush()

    def send_signal(self, number):
        self.popen.send_signal(number)

    def kill(self):
        """SIGKILL it and all that it started, such as mpirun's ranks, and wait until they are dead."""

        def all_dead():
            members = self._session()
            kill(*members)
            return not members

        wait_for(all_dead, f"{self.argv} to die")
        self.popen.wait()

    def _session(self):
        members = []
        for pid in all_pids():
            with contextlib.suppress(OSError):
                if os.getsid(pid) == self.pid and _has_live_thread(pid):
                    members.append(pid)
        return members


def all_pids():
    return map(int, filter(str.isdigit, os.listdir("/proc")))


def process_stat(pid):
    """The kernel's fields after the name: the state, the parent's id, and so on."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def _has_live_thread(pid):
    # A process shows as a zombie once its first thread is gone, but holds its locks until its last is.
    state = process_stat(pid)[0]
    return state not in "ZX" or len(os.listdir(f"/proc/{pid}/task")) > 1
