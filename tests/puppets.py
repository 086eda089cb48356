"""The `puppet` fixture: a process that a test leads call by call, and can stop or kill between any two."""

import json
import pickle
import signal
import subprocess
import sys
import textwrap

import pytest

from mishaps import thread_states
from support import ROOT, wait_for


class Puppet:
    """Calling it runs source there, and returns or raises what that did.

    The source sees the names of mishaps.py and support.py, and what earlier calls defined.
    """

    def __init__(self, process):
        self.process = process
        self.pid = process.pid
        self._calls = 0

    def __call__(self, source):
        self.begin(source)
        return self.result()

    def begin(self, source):
        """Return once it has started on `source`."""
        self._calls += 1
        self._source = textwrap.dedent(source)
        print(json.dumps(self._source), file=self.process.popen.stdin, flush=True)
        self._await("begun")

    def result(self):
        value, error = pickle.loads(bytes.fromhex(self._await("outcome").split()[1]))
        if error is not None:
            raise error
        return value

    def is_busy(self):
        return len(self._lines("outcome")) < self._calls

    def _lines(self, word):
        return [line for line in self.process.stdout.split("\n")[:-1] if line.startswith(word)]

    def _await(self, word):
        wait_for(lambda: len(self._lines(word)) == self._calls or not self.process.running(), self._source)
        assert len(self._lines(word)) == self._calls, (
            f"it exited with {self.process.wait()} in {self._source}"
        )
        return self._lines(word)[-1]

    def open(self, path="out", stream=None, **options):
        """Define `store`, and `s` as its stream "s" with the options `stream`."""
        self(f"store = millpond.open({str(path)!r}, **{options}); s = store.stream('s', **{stream or {}})")
        return self

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        wait_for(lambda: thread_states(self.pid) == {"T"}, "it to stop")

    def wake(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        """Kill it, but not its children."""
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def exit(self):
        """Let the interpreter end as it does after a program's last line."""
        self.process.popen.stdin.close()
        self.process.finish()

    @property
    def stderr(self):
        return self.process.stderr


@pytest.fixture
def puppet(spawn):
    """puppet(*prefix) starts a Puppet, under the command `prefix` if there is one."""
    started = []

    def puppet(*prefix, env=None):
        argv = [*prefix, sys.executable, ROOT / "tests/programs/puppet.py"]
        env = {"PYTHONPATH": ROOT / "tests", **(env or {})}
        started.append(spawn(argv, env=env, stdin=subprocess.PIPE, text=True))
        return Puppet(started[-1])

    yield puppet
    for process in started:
        process.kill()
        process.popen.stdin.close()


@pytest.fixture
def crash(puppet):
    """crash(path) is a run that drains steps 0 and 1 of "s", commits step 2, and is killed."""

    def crash(path="out", prefix=(), **options):
        writer = puppet(*prefix).open(path, {"drain": "lazy"}, **options)
        writer("commit(s, 0, 1, until='drained'); commit(s, 2)")
        writer.kill()

    return crash
