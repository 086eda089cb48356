"""The soak's five hosts, with their servers and programs."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from networks import Network
from soak.facts import EXCUSED, progress
from support import Process

NODES = range(5)
FAILURE_TIMEOUT = 3
PATIENCE = 120
SETTINGS = {"failure_timeout": FAILURE_TIMEOUT, "timeout": 60, "listen": "eth0", "copies": 2, "spill": "48M"}
# Each program, by what it notes, with the nodes of its processes.
PROGRAMS = {
    "job": [0, 1, 2],
    "reader": [3],
    "outsider": [4],
    "producer": [3],
    "analyser": [0, 4],
    "follower": [1],
    "clerk": [2, 4],
    "scribe": [3],
    "receive": [4],
    "forward": [2],
}
SERVER_BYTES_MAX = 400 << 20


def mount(path, size):
    Path(path).mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", f"-osize={size}", "none", path], check=True)


class Site:
    alarms = re.compile(r"panicked|internal error|(?:is|are) lost|damaged")

    def __init__(self):
        self._numbers, self._attempts, self._all = itertools.count(), itertools.count(), []
        for folder in ("facts", "logs"):
            Path(folder).mkdir()
        mount("out", "1G")
        for node in NODES:
            mount(f"memory{node}", "128M")
            mount(f"spill{node}", "128M")
        self.network = Network(lambda argv: self.spawn("network", argv), len(NODES))
        self.servers, self.programs = {}, {}

    def spawn(self, name, argv, node=None):
        settings = SETTINGS | {"node": f"n{node}", "memory_dir": Path(f"memory{node}").absolute()}
        settings |= {"spill_dir": Path(f"spill{node}").absolute()}
        variables = {f"MILLPOND_{name.upper()}": value for name, value in settings.items()}
        variables |= {"PYTHONPATH": Path(__file__).parent.parent, "OPENBLAS_NUM_THREADS": 1}
        log = Path("logs", f"{next(self._numbers):05}-{name}")
        self._all.append(
            Process([*([] if node is None else self.network.on(node)), *argv], log, env=variables)
        )
        self._all[-1].log = log
        return self._all[-1]

    def command(self, *words, node=0):
        done = self.spawn("command", ["millpond", *words], node)
        output = done.finish(timeout=PATIENCE)
        self._all.remove(done)
        for log in Path("logs").glob(f"{done.log.name}.*"):
            log.unlink()
        return output

    def serve(self, node):
        self.servers[node] = self.spawn(f"server{node}", ["millpond", "serve", "out", "--memory=24M"], node)

    def status(self):
        if not Path("out/.millpond/servers").exists():
            return []
        return json.loads(self.command("status", "out", "--json"))["servers"]

    def root(self):
        return next((int(server["node"][1]) for server in self.status() if server["root"]), 0)

    def _argv(self, name, node, rank, attempt):
        if name in ("forward", "receive"):
            key = self.command("key", "far" if name == "forward" else "out").strip()
            if name == "forward":
                return ["millpond", name, "out", "results", "--until=finish", f"--to={key}@10.9.0.5:7000"]
            far = ["--node=far", "--memory=16M", "--memory-dir=far-memory", "--spill=0"]
            return ["millpond", name, "far", f"--from={key}", "--accept=10.9.0.5:7000", *far]
        place = [rank, len(PROGRAMS[name]), attempt] if name == "job" else []
        return [sys.executable, "-m", "soak.workloads", name, f"n{node}", *place]

    def revive(self, only=PROGRAMS):
        """Starts the programs that have ended. The job's ranks end and start together."""
        for name in only:
            ranks = [(name, rank) for rank in range(len(PROGRAMS[name]))]
            ended = [key for key in ranks if key not in self.programs or not self.programs[key].running()]
            attempt = next(self._attempts) if ended else None
            for key in ranks if ended and name == "job" else ended:
                if key in self.programs:
                    self.programs[key].kill()
                    self.judge(self.programs[key], name)
                node = PROGRAMS[name][key[1]]
                self.programs[key] = self.spawn(name, self._argv(name, node, key[1], attempt), node)

    def judge(self, process, name):
        excuses = {0, -9, EXCUSED, *([1] if name in ("forward", "receive") else [])}
        assert process.popen.poll() in {None, *excuses}, f"{process.log} has failed:\n{process.stderr}"
        assert not self.alarms.search(process.stderr), f"{process.log} has said:\n{process.stderr}"
        if name not in ("server", "forward", "receive"):
            others = re.sub(r"(?m)^(excused|millpond: warning): .*\n?", "", process.stderr)
            assert not process.stdout + others, f"{process.log} has printed:\n{process.stdout}{others}"

    def on(self, node):
        return [process for (name, rank), process in self.programs.items() if PROGRAMS[name][rank] == node]

    def wait_for(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not condition():
            assert time.monotonic() < deadline, (
                f"waited {PATIENCE} s for {what}:\n{self.command('status', 'out')}"
            )
            time.sleep(0.2)

    def is_steady(self):
        for node, server in self.servers.items():
            assert server.running(), f"the server on n{node} has ended:\n{server.stderr}"
            self.judge(server, "server")
        servers = [server for server in self.status() if server["state"] == "up" and server["voter"]]
        return len(servers) == len(NODES) and any(server["steady"] for server in servers)

    def settle(self):
        """Until every copy is in its place again, and every program has done something new."""
        self.wait_for(self.is_steady, "the servers to be steady")
        before = {name: progress(name) for name in PROGRAMS if name not in ("forward", "receive")}
        for name, was in before.items():
            self.wait_for(
                lambda it=name, was=was: self.revive() or progress(it) > was, f"the {name} to go on"
            )
        self.wait_for(self.is_steady, "the servers to be steady")
        self.check_bounds()

    def check_bounds(self):
        for server in self.status():
            assert server["memory_used"] <= server["memory"] and server["spill_used"] <= 48 << 20, server
        for node, server in self.servers.items():
            own = int(re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1]) << 10
            assert own < SERVER_BYTES_MAX, f"the server on n{node} takes {own >> 20} MiB"
            for path in Path(f"memory{node}").glob("millpond-*/**/*"):
                with contextlib.suppress(FileNotFoundError):
                    assert (path.stat().st_mode | path.parent.stat().st_mode) & 0o077 == 0, (
                        f"others can reach {path}"
                    )

    def end(self):
        for process in self._all:
            if process.running():
                process.kill()

    @staticmethod
    def leftovers():
        return [
            name for node in NODES for tier in ("memory", "spill") for name in os.listdir(f"{tier}{node}")
        ]
