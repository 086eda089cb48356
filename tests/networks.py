"""Hosts in network namespaces of their own."""

import json
import os
import re
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from support import DEADLINE_SECONDS, IS_ROOT, MAP_ROOT, all_pids, kill, wait_for, wipe


class Network:
    """Hosts on a bridge, which has a namespace of its own and no way out."""

    def __init__(self, spawn, count):
        self._switch = self._hold(spawn, ["unshare", "--net", *MAP_ROOT])
        self._ip(self._switch, "link add bridge0 up type bridge")
        self.hosts = [
            self._hold(spawn, [*self._enter(self._switch), "unshare", "--net"]) for _ in range(count)
        ]
        for number, host in enumerate(self.hosts):
            self._ip(self._switch, f"link add port{number} type veth peer name eth0 netns {host.pid}")
            self._ip(self._switch, f"link set port{number} master bridge0 up")
            self._ip(host, f"address add 10.9.0.{number + 1}/24 dev eth0")
            self._ip(host, "link set eth0 up")
            self._ip(host, "link set lo up")

    @staticmethod
    def _hold(spawn, prefix):
        holder = spawn([*prefix, "sh", "-c", "echo ready; exec sleep infinity"])
        holder.wait_for_output("ready")
        return holder

    @staticmethod
    def _enter(holder):
        user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", f"--target={holder.pid}", "--net", *user]

    def _ip(self, holder, command):
        subprocess.run([*self._enter(holder), "ip", *command.split()], check=True)

    def on(self, number):
        """The prefix for a command on that host."""
        return self._enter(self.hosts[number])

    def plug(self, number, plugged):
        self._ip(self._switch, f"link set port{number} {'master bridge0' if plugged else 'nomaster'}")

    def add_dead_end(self, number):
        """Give a host another address, ahead of eth0's. What the other hosts send there vanishes."""
        self._ip(self.hosts[number], f"address add 10.8.{number}.1/32 dev lo")
        for other in self.hosts[:number] + self.hosts[number + 1 :]:
            self._ip(other, f"route add 10.8.{number}.0/24 via 10.9.0.254")


class Machine:
    """One host with no neighbours. Leaving the `with` kills all that is in it, daemons too."""

    def __init__(self, spawn, variables):
        self._spawn, self._network = spawn, Network(spawn, 1)
        self._variables = {name: str(value) for name, value in variables.items()}
        self._space = os.readlink(f"/proc/{self._network.hosts[0].pid}/ns/net")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        wait_for(lambda: self.strike(self.processes()) or not self.processes(), "its processes to die")

    def start(self, *argv, **options):
        return self._spawn([*self._network.on(0), *argv], env=self._variables, **options)

    def output(self, *argv, check=True):
        command, options = [*self._network.on(0), *map(str, argv)], {"env": os.environ | self._variables}
        done = subprocess.run(command, capture_output=True, text=True, timeout=DEADLINE_SECONDS, **options)
        assert not check or done.returncode == 0, done.stderr
        return done.stdout

    def servers(self):
        """The status of each server of `out` that answers, by node."""
        listed = json.loads(self.output("millpond", "status", "out", "--json"))["servers"]
        return {server["node"]: server for server in listed if server["state"] != "unreachable"}

    def processes(self):
        """Their ids. Only this test has entered the namespace."""
        found = []
        for pid in all_pids():
            with suppress(OSError):
                found += [pid] * (os.readlink(f"/proc/{pid}/ns/net") == self._space)
        return found

    def having(self, variable):
        """Those whose environment has an entry that matches."""
        found = []
        for pid in self.processes():
            with suppress(OSError):
                entries = os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()).split("\0")
                found += [pid] * any(re.fullmatch(variable, entry) for entry in entries)
        return found

    @staticmethod
    def strike(pids, folders=()):
        """Kills them so that none sees another die, and removes the folders."""
        kill(*pids, number=signal.SIGSTOP)
        kill(*pids)
        wipe(*folders)
