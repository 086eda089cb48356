"""Hosts in network namespaces of their own."""

import os
import subprocess


class Network:
    """Hosts on a bridge, which has a namespace of its own and no way out."""

    def __init__(self, spawn, count):
        user = [] if os.geteuid() == 0 else ["--map-root-user"]
        self._switch = self._hold(spawn, ["unshare", "--net", *user])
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
        holder = spawn([*prefix, "sh", "-c", "echo ready; exec sleep 1000"])
        holder.wait_for_output("ready")
        return holder

    @staticmethod
    def _enter(holder):
        user = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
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
