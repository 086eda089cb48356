"""The pipeline's processes: three servers for each store, the simulation, and three analysers."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
NODES = ["n0", "n1", "n2"]
ANALYSERS = 3
DEADLINE_SECONDS = 90


class Processes:
    """Leaving a `with` block kills those that are left, and deletes their node-local folders."""

    def __init__(self, raw: Path, results: Path, watch: Callable[[], None]) -> None:
        """`watch` is called again and again during every wait."""
        self.raw, self.results, self._watch = raw, results, watch
        self.servers: dict[tuple[Path, str], subprocess.Popen] = {}
        self.analysers: list[subprocess.Popen] = []
        self._simulation: subprocess.Popen | None = None
        self._names = (f"analyser {number}" for number in itertools.count(1))
        self._log = raw.parent / "simulation.log"
        self._log.write_text("")
        memory_dir = os.environ.get("MILLPOND_MEMORY_DIR", "/dev/shm")
        self._local = Path(tempfile.mkdtemp(prefix="pipeline-", dir=memory_dir))
        # The programs run on a node of their own, so none of them takes over a killed server's buffer.
        settings = {"memory_dir": self._local, "memory": "32M", "spill": 0, "node": "compute"}
        settings["failure_timeout"] = "3s"
        self._env = os.environ | {f"MILLPOND_{name.upper()}": str(value) for name, value in settings.items()}

    def start_servers(self) -> None:
        for node in NODES:
            for store in (self.raw, self.results):
                self._serve(store, node)
            self.wait_for(lambda node=node: all(self._is_up(s, node) for s in (self.raw, self.results)), node)
        self.wait_for(lambda: self._is_steady(self.raw) and self._is_steady(self.results), "the servers")
        self.wait_for(self.is_settled, "transactions in doubt")

    def start_programs(self, first_step: int) -> None:
        with self._log.open("a") as log:
            options = {"stdin": subprocess.PIPE, "stdout": log}
            self._simulation = self._start(HERE / "simulate.py", self.raw, first_step, **options)
        # After a wipe, and until the stream has a writer again, a claim raises WriterLost.
        self.wait_for(lambda: self.step_count() > first_step, "the simulation's first step")
        self.analysers = [self._analyse() for _ in range(ANALYSERS)]

    def step_count(self) -> int:
        return max(self._fates(), default=-1) + 1

    def drained(self) -> set[int]:
        """The raw steps that the simulation has seen drain."""
        return {number for number, fate in self._fates().items() if fate == "drained"}

    def kill_analyser(self, position: int) -> None:
        """And start another."""
        self._kill(self.analysers[position])
        self.analysers[position] = self._analyse()

    def kill_server(self, store: Path, node: str, with_folders: bool) -> None:
        """And start another. It returns when the store could bear the next loss."""
        (folders,) = (server["paths"] for server in self._servers(store) if self._is(server, store, node))
        self._kill(self.servers[store, node])
        for folder in folders if with_folders else []:
            shutil.rmtree(folder, ignore_errors=True)
        self._serve(store, node)
        self.wait_for(lambda: self._is_steady(store), f"the servers of {store}")

    def wipe(self) -> None:
        """As if every node lost its power at once."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in self._all():
                process.send_signal(number)
        for process in self._all():
            process.communicate()
        self.servers, self.analysers, self._simulation = {}, [], None
        for folder in self._local.iterdir():
            shutil.rmtree(folder)

    def finish(self) -> None:
        """End the simulation, let the analysers catch up, and stop the servers."""
        self._simulation.stdin.close()
        self._simulation.stdin = None
        programs = [self._simulation, *self.analysers]
        self.wait_for(lambda: all(process.poll() == 0 for process in programs), "the programs to end")
        self.wait_for(self.is_settled, "transactions in doubt")
        for store in (self.results, self.raw):
            self._command("down", store)

    def is_settled(self) -> bool:
        return not (self.in_doubt(self.raw) or self.in_doubt(self.results))

    def in_doubt(self, store: Path) -> list[str]:
        return json.loads(self._command("status", store, "--json"))["in_doubt"]

    def wait_for(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + DEADLINE_SECONDS
        while not condition():
            self._watch()
            for process in self._all():
                if process.poll():
                    sys.exit(f"{process.args} failed with the status {process.returncode}.")
            if time.monotonic() > deadline:
                states = "".join(self._command("status", store) for store in (self.raw, self.results))
                sys.exit(f"Waited {DEADLINE_SECONDS} s for {what}.\n{states}")
            time.sleep(0.02)

    def __enter__(self) -> "Processes":
        return self

    def __exit__(self, *exception: object) -> None:
        self.wipe()
        self._local.rmdir()

    def _fates(self) -> dict[int, str]:
        lines = self._log.read_text().split("\n")[:-1]
        return {int(number): fate for number, fate in map(str.split, lines)}

    def _all(self) -> list[subprocess.Popen]:
        return [*self.servers.values(), *self.analysers, *filter(None, [self._simulation])]

    def _start(self, *args: object, **options) -> subprocess.Popen:
        return subprocess.Popen([sys.executable, *map(str, args)], env=self._env, **options)

    def _serve(self, store: Path, node: str) -> None:
        command = ("-m", "millpond", "serve", store, "--node", node)
        self.servers[store, node] = self._start(*command, stdout=subprocess.DEVNULL)

    def _analyse(self) -> subprocess.Popen:
        return self._start(HERE / "analyse.py", self.raw, self.results, next(self._names))

    def _kill(self, process: subprocess.Popen) -> None:
        process.kill()
        if process.wait() != -signal.SIGKILL:
            sys.exit(f"{process.args} had ended with the status {process.returncode}.")

    def _command(self, *args: str | Path) -> str:
        return subprocess.check_output([sys.executable, "-m", "millpond", *args], env=self._env, text=True)

    def _servers(self, store: Path) -> list[dict]:
        """Those that are up."""
        if not (store / ".millpond/servers").exists():
            return []
        servers = json.loads(self._command("status", store, "--json"))["servers"]
        return [server for server in servers if server["state"] == "up"]

    def _is(self, server: dict, store: Path, node: str) -> bool:
        return server["pid"] == self.servers[store, node].pid

    def _is_up(self, store: Path, node: str) -> bool:
        return any(self._is(server, store, node) for server in self._servers(store))

    def _is_steady(self, store: Path) -> bool:
        servers = self._servers(store)
        return sum(server["voter"] for server in servers) == len(NODES) and any(s["steady"] for s in servers)
