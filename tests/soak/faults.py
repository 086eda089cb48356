"""The soak's faults. Each is over when it returns, and none is more than two copies can carry."""

import contextlib
import mmap
import os
import random
import shutil
import signal
import sys
import time
from pathlib import Path

from soak.facts import note, noted
from soak.hosts import FAILURE_TIMEOUT, NODES, PATIENCE, Site
from soak.workloads import CELLS, pattern


def linger(draw):
    """Shorter or longer than it takes to be given up for dead."""
    time.sleep(draw.uniform(0, 2.5 * FAILURE_TIMEOUT))


def kill_program(site: Site, draw: random.Random, node):
    draw.choice(site.on(node)).kill()


def kill_server(site, draw, node):
    site.servers[node].kill()
    linger(draw)
    site.serve(node)


@contextlib.contextmanager
def stopped(processes):
    for process in processes:
        process.send_signal(signal.SIGSTOP)
    yield
    for process in processes:
        process.send_signal(signal.SIGCONT)


def erase(node):
    for folder in [*Path(f"memory{node}").iterdir(), *Path(f"spill{node}").iterdir()]:
        shutil.rmtree(folder)


def kill_all(site, draw, _, erased=()):
    victims = [*site.programs.values(), *site.servers.values()]
    with stopped(victims):
        for process in victims:
            process.kill()
    for node in erased:
        erase(node)
    for node in draw.sample(NODES, len(NODES)):
        site.serve(node)


def wipe(site, draw, node):
    for process in [site.servers[node], *site.on(node)]:
        process.kill()
    erase(node)
    linger(draw)
    site.serve(node)


def pause(site, draw, node):
    victims = draw.choice(
        [[site.servers[node]], [draw.choice(site.on(node))], [site.servers[node], *site.on(node)]]
    )
    with stopped(victims):
        linger(draw)


def partition(site, draw, node):
    site.network.plug(node, False)
    linger(draw)
    site.network.plug(node, True)


def fill(site, draw, node):
    """Programs may free room at any time, so it is taken again and again."""
    filler = Path(draw.choice(["out", f"memory{node}", f"spill{node}"]), "filler")
    print(f"    {filler}", flush=True)
    deadline = time.monotonic() + draw.uniform(0, 3 * FAILURE_TIMEOUT)
    with filler.open("wb") as file:
        while time.monotonic() < deadline:
            room = os.statvfs(filler)
            with contextlib.suppress(OSError):
                os.posix_fallocate(file.fileno(), filler.stat().st_size, room.f_bavail * room.f_frsize)
            time.sleep(0.1)
    filler.unlink()


def rot(site, draw, node):
    """Flips a bit in one node's copies of the last checkpoint, from which the job must then resume."""
    for rank in range(3):
        site.programs["job", rank].kill()
    number, attempt = max(noted("job"), key=lambda fact: fact[::-1])
    cells = pattern(number, attempt, length=CELLS)
    starts = [draw.randrange(CELLS // 3 - 8) + CELLS * rank // 3 for rank in range(3)]
    for holder in [node, *NODES]:
        (pool,) = Path(f"memory{holder}").glob("*/pool")
        # Nobody may put anything else there between the search and the flip.
        with (
            stopped([site.servers[holder], *site.on(holder)]),
            pool.open("r+b") as file,
            mmap.mmap(file.fileno(), 0) as mapped,
        ):
            found = {mapped.find(cells[start : start + 8].tobytes()) for start in starts} - {-1}
            for at in found:
                mapped[at] ^= 4
        if found:
            return note("rot", number, attempt)


STRANGER = """
import os, socket, sys
host, port = sys.argv[1].split(":")
with socket.create_connection((host, int(port)), timeout=60) as link:
    link.sendall(os.urandom(200))
    try:
        assert len(link.makefile("rb").read()) < 100, "a stranger has been answered"
    except ConnectionError:
        pass
"""


def stranger(site, draw, node):
    (address,) = (server["address"] for server in site.status() if server["node"] == f"n{node}")
    site.spawn("stranger", [sys.executable, "-c", STRANGER, address], draw.choice(NODES)).finish(
        timeout=PATIENCE
    )


FAULTS = {
    fault.__name__: fault
    for fault in (kill_program, kill_server, kill_all, wipe, pause, partition, fill, rot, stranger)
}
