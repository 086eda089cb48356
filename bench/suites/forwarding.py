"""The staging suite's section `forward`, over a limited link in a network namespace of its own."""

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from harness import probes
from harness.launch import (
    LOOPBACK,
    Cluster,
    Process,
    clients,
    new_cluster,
    next_line,
    started,
)
from harness.plan import MIB, Plan
from harness.rows import Row

LINK_BITS = 5 * 10**9
STEP_BYTES, STEPS = 64 * MIB, 16
CONNECTIONS = 4


@dataclass(frozen=True)
class Link:
    """Commands with this prefix that listen on `here` are reached through `there`."""

    prefix: list[str]
    here: str
    there: str


@contextmanager
def limited_link(plan: Plan, delay_ms: int) -> Iterator[Link]:
    is_root = os.geteuid() == 0
    unshare = ["unshare", "--net", *([] if is_root else ["--map-root-user"])]
    with ExitStack() as stack:
        holder = stack.enter_context(started([*unshare, "sh", "-c", "echo; exec cat"]))
        next_line(holder, "the namespace")
        prefix = ["nsenter", f"--target={holder.pid}", "--net"]
        prefix += [] if is_root else ["--user", "--preserve-credentials"]
        link, device, commands = Link(prefix, LOOPBACK, LOOPBACK), "lo", ["ip link set lo up"]
        if delay_ms:
            delay = [*prefix, plan.programs / "delay", delay_ms / 2]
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


@contextmanager
def forwarding(sending: Cluster, receiving: Cluster, link: Link) -> Iterator[None]:
    def command(cluster: Cluster, verb: str, *words: object) -> list[object]:
        return [*link.prefix, cluster.plan.command, verb, cluster.directory, *words]

    def key(cluster: Cluster) -> str:
        return subprocess.check_output(list(map(str, command(cluster, "key"))), text=True).strip()

    receive = command(receiving, "receive", "--from", key(sending), f"--accept={link.here}:0")
    with started(receive, receiving.environment(0), subprocess.STDOUT) as receiver:
        port = await_line(receiver, "accepting").rpartition(":")[2].strip()
        to = ["--to", f"{key(receiving)}@{link.there}:{port}", f"--connections={CONNECTIONS}"]
        send = command(sending, "forward", f"of-{STEP_BYTES}", *to)
        with started(send, sending.environment(0), subprocess.STDOUT) as sender:
            await_line(sender, "linked with")
            yield


def rates(plan: Plan, link: Link) -> tuple[list[float], list[float]]:
    """Bytes a second from the first write here until a follower there has the last step, and of iperf3."""
    ours, plain = [], []
    with (
        new_cluster(plan, 1, memory=(STEPS + 4) * STEP_BYTES, spill=0) as sending,
        new_cluster(plan, 1, memory=8 * STEP_BYTES, spill=0) as receiving,
        clients(sending, 1, STEP_BYTES) as writer,
        clients(receiving, 1, STEP_BYTES) as reader,
    ):
        writer.do("open")
        reader.do("open")
        reader.do("subscribe")
        with forwarding(sending, receiving, link):
            for round_ in range(1 + plan.rounds):
                reader.send("await", STEPS)
                began, done = writer.do("stream", STEPS).began, reader.receive("following").done
                reader.do("check-last")
                if round_:
                    ours.append(STEPS * STEP_BYTES / (done - began))
                    plain.append(probes.iperf3(link.prefix, link.here, link.there, CONNECTIONS))
            receiving.require_buffered(STEP_BYTES)
    return ours, plain


def forward(plan: Plan) -> list[Row]:
    rows = []
    for delay_ms in (0, 20):
        with limited_link(plan, delay_ms) as link:
            ours, plain = rates(plan, link)
        row = Row.of(f"Forwarding over 5 Gbit/s, {delay_ms} ms of delay", ours, "MiB/s")
        row.beside("the link", LINK_BITS / 8)
        rows += [
            row if delay_ms else row.ratio_at_least(0.9),
            Row.of("… iperf3 on that link", plain, "MiB/s"),
        ]
    return rows
