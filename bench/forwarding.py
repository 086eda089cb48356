"""The benchmark of `forward`, over a limited link in a network namespace of its own."""

import os
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import cluster_probes as probes
from cluster_launch import LOOPBACK, Cluster, Host, Process, clients, next_line, started
from table import Row

MIB = 1 << 20
LINK_BITS = 5 * 10**9
STEP_BYTES, STEPS = 128 * MIB, 8
CONNECTIONS = 4


@dataclass(frozen=True)
class Link:
    """Commands with this prefix that listen on `here` are reached through `there`."""

    prefix: list[str]
    here: str
    there: str


@contextmanager
def limited_link(host: Host, delay_ms: int) -> Iterator[Link]:
    is_root = os.geteuid() == 0
    unshare = ["unshare", "--net", *([] if is_root else ["--map-root-user"])]
    with ExitStack() as stack:
        holder = stack.enter_context(started([*unshare, "sh", "-c", "echo; exec cat"]))
        next_line(holder, "the namespace")
        prefix = ["nsenter", f"--target={holder.pid}", "--net"]
        prefix += [] if is_root else ["--user", "--preserve-credentials"]
        link, device, commands = Link(prefix, LOOPBACK, LOOPBACK), "lo", ["ip link set lo up"]
        if delay_ms:
            delay = [*prefix, host.rank_program.with_name("delay"), delay_ms / 2]
            next_line(stack.enter_context(started(delay)), "the delay")
            link, device = Link(prefix, "10.9.0.1", "10.9.0.2"), "tun0"
            commands += ["ip address add 10.9.0.1/24 dev tun0", "ip link set tun0 up mtu 65000"]
        commands.append(f"tc qdisc add dev {device} root tbf rate {LINK_BITS}bit burst 4m latency 30ms")
        for command in commands:
            subprocess.run([*prefix, *command.split()], check=True)
        yield link


def await_line(process: Process, text: str) -> str:
    while text not in (line := next_line(process, f"the wait for {text!r}")):
        pass
    return line


def rate(sending: Cluster, link: Link) -> float:
    """Bytes a second from the link's making until the sender hears that a new store has committed all."""
    host = sending.host
    with host.cluster(1, memory=STEPS * STEP_BYTES + 256 * MIB, spill=0) as receiving:

        def command(cluster: Cluster, verb: str, *words: object) -> list[object]:
            return [*link.prefix, host.command, verb, cluster.directory, *words]

        def key(cluster: Cluster) -> str:
            return subprocess.check_output(list(map(str, command(cluster, "key"))), text=True).strip()

        receive = command(
            receiving, "receive", "--from", key(sending), f"--accept={link.here}:0", "--drain=lazy"
        )
        with started(receive, receiving.environment(0), subprocess.STDOUT) as receiver:
            port = await_line(receiver, "accepting").rpartition(":")[2].strip()
            to = ["--to", f"{key(receiving)}@{link.there}:{port}", f"--connections={CONNECTIONS}"]
            send = command(sending, "forward", f"of-{STEP_BYTES}", *to)
            with started(send, sending.environment(0), subprocess.STDOUT) as sender:
                await_line(sender, "linked with")
                began = time.monotonic()
                await_line(sender, "has every step")
                seconds = time.monotonic() - began
        receiving.require_buffered(STEPS * STEP_BYTES)
        with clients(receiving, 1, STEP_BYTES) as reader:
            reader.do("open-keeping")
            for step in range(STEPS):
                reader.do("check", step)
    return STEPS * STEP_BYTES / seconds


def forward(host: Host, rounds: int) -> list[Row]:
    rows = []
    with host.cluster(1, memory=STEPS * STEP_BYTES + 256 * MIB, spill=0) as sending:
        with clients(sending, 1, STEP_BYTES) as writer:
            writer.do("open-keeping")
            writer.do("stream", STEPS)
            writer.do("close")
        for delay_ms in (0, 20):
            with limited_link(host, delay_ms) as link:
                peer = (link.prefix, link.here, link.there, CONNECTIONS)
                ours, plain = zip(
                    *((rate(sending, link), probes.iperf3(*peer)) for _ in range(rounds)), strict=True
                )
            name = f"Forwarding over 5 Gbit/s, {delay_ms} ms round trip"
            row = Row.of(name, ours, "MiB/s").beside("the link", LINK_BITS / 8)
            rows += [
                row if delay_ms else row.ratio_at_least(0.9),
                Row.of("… iperf3 on that link", plain, "MiB/s"),
            ]
    return rows
