"""The soak's faults. Each is over when it returns, and none is more than two copies can carry."""

import contextlib
import os
import random
import shutil
import signal
import time
from pathlib import Path

from soak.hosts import FAILURE_TIMEOUT, NODES, Site


def linger(draw):
    """Shorter or longer than it takes to be given up for dead."""
    time.sleep(draw.uniform(0, 2.5 * FAILURE_TIMEOUT))


def kill_program(site: Site, draw: random.Random, node):
    draw.choice(site.on(node)).kill()


def kill_server(site, draw, node):
    site.servers[node].kill()
    linger(draw)
    site.serve(node)


def kill_all(site, draw, _):
    victims = [*site.programs.values(), *site.servers.values()]
    for process in victims:
        process.send_signal(signal.SIGSTOP)
    for process in victims:
        process.kill()
    for node in draw.sample(NODES, len(NODES)):
        site.serve(node)


def wipe(site, draw, node):
    for process in [site.servers[node], *site.on(node)]:
        process.kill()
    for folder in [*Path(f"memory{node}").iterdir(), *Path(f"spill{node}").iterdir()]:
        shutil.rmtree(folder)
    linger(draw)
    site.serve(node)


def pause(site, draw, node):
    victims = draw.choice(
        [[site.servers[node]], [draw.choice(site.on(node))], [site.servers[node], *site.on(node)]]
    )
    for process in victims:
        process.send_signal(signal.SIGSTOP)
    linger(draw)
    for process in victims:
        process.send_signal(signal.SIGCONT)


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


FAULTS = {
    fault.__name__: fault for fault in (kill_program, kill_server, kill_all, wipe, pause, partition, fill)
}
