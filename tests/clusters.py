"""The `cluster` fixture: servers on this host, each of which stands for a node."""

import json
import shutil
import signal
from pathlib import Path

import pytest

from mishaps import status
from support import as_flags, cli, wait_for


class Cluster:
    """The servers of the store "out", on the nodes n0, n1 and so on."""

    def __init__(self, spawn, puppet, defaults):
        self._spawn, self._puppet, self._defaults = spawn, puppet, defaults
        self.servers, self._paths = {}, {}
        self.settings = {}

    def start(self, count, **settings):
        self.settings = {"memory": "64M", **self._defaults, **settings}
        for number in range(count):
            self.add(number)
        self.await_voters(count)
        return self

    def add(self, number, prefix=(), **settings):
        self.launch(number, prefix, **settings)
        self._await_up(number)

    def restart(self):
        """Start all servers again together, on the buffers that they left."""
        for step in (self.launch, self._await_up):
            for number in self.servers:
                step(number)

    def launch(self, number, prefix=(), **settings):
        flags = as_flags({**self.settings, "node": f"n{number}", **settings})
        self.servers[number] = self._spawn([*prefix, "millpond", "serve", "out", *flags])

    def _await_up(self, number):
        process = self.servers[number]

        def is_up():
            assert process.running(), process.stderr
            return Path("out/.millpond/servers").exists() and self.status(number).get("state") == "up"

        wait_for(is_up, f"n{number} to serve")
        self._paths[number] = self.status(number)["paths"]

    def await_voters(self, count):
        """Until the catalog is as safe as this many servers can make it."""

        def is_steady():
            servers = [server for server in status()["servers"] if server["state"] == "up"]
            voters = sum(server["voter"] for server in servers)
            return len(servers) == count and voters >= min(count, 3) and any(s["steady"] for s in servers)

        wait_for(is_steady, "the catalog's voters")

    def status(self, number):
        servers = json.loads(cli("status", "out", "--json", check=False).stdout or "{}").get("servers", [])
        return next((server for server in servers if server["pid"] == self.servers[number].pid), {})

    def root(self):
        return wait_for(lambda: [number for number in self.servers if self.status(number).get("root")])[0]

    def folder(self, number):
        return Path(self._paths[number][0])

    def lose(self, *numbers):
        """Kill these at once, and delete their folders."""
        for number in numbers:
            self.servers[number].send_signal(signal.SIGKILL)
        for number in numbers:
            self.servers.pop(number).wait()
            spilled = (self.folder(number) / "spill").resolve()
            for path in [spilled, *self._paths[number]]:
                shutil.rmtree(path, ignore_errors=True)

    def writers(self, nodes, stream=None, **settings):
        """A group with a rank on each of these nodes. Each has `store`, and its stream `s`."""
        ranks = [self._puppet() for _ in nodes]
        for rank, (writer, node) in enumerate(zip(ranks, nodes, strict=True)):
            options = {**self.settings, "node": f"n{node}", **settings}
            options |= {"group": "job", "rank": rank, "size": len(ranks)}
            writer.begin(
                f"store = millpond.open('out', **{options}); s = store.stream('s', **{stream or {}})"
            )
        for writer in ranks:
            writer.result()
        return ranks


@pytest.fixture
def cluster(spawn, puppet, pytestconfig):
    defaults = {"transport": pytestconfig.getoption("transport")}
    if interface := pytestconfig.getoption("verbs"):
        defaults["listen"] = interface
    return Cluster(spawn, puppet, defaults)
