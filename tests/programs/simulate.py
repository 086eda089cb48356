#!/usr/bin/env python3
"""Ranks that say where they run, resume the lazy stream "s", and write it up to step 5."""

import os
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import millpond
from mishaps import checked, commit, status


def first_of(*names, default):
    return next((os.environ[name] for name in names if name in os.environ), default)


def say(text):
    os.write(1, f"{text}\n".encode())


rank = int(first_of("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", default=0))
size = int(first_of("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", default=1))
attempt = int(first_of("MILLPOND_ATTEMPT", default=0))
say(f"attempt {attempt}: rank {rank} on {first_of('MILLPOND_NODE', 'SLURMD_NODENAME', default='here')}")

with millpond.open("out", group="simulate", rank=rank, size=size) as store:
    stream, done = store.stream("s", keep=2, drain="lazy"), -1
    if last := stream.resume():
        done = checked(last)
        say(f"resumed {done}")
    if rank == 0 and "SHOW_SERVERS" in os.environ:
        say("servers on " + " ".join(sorted(it["node"] for it in status()["servers"] if it["state"] == "up")))
    if "--until-stopped" in sys.argv:
        done = 0
        while not store.should_stop():
            done += 1
            time.sleep(0.002 * (rank + 1))
        commit(stream, done)
        say(f"stopped at step {done}, at {time.time()}")
    elif "--stall" in sys.argv and attempt == 0:
        commit(stream, 0, 1, 2)
        if "--last-words" in sys.argv:
            signal.signal(signal.SIGTERM, lambda *_: (input(), commit(stream, 3), sys.exit(0)))
        if rank == 0:
            say(f"stalled as {os.getpid()}")
        # Until it is killed. A peer's death would end a rank of an MPI program in the same way.
        while not Path("give-up").exists():
            time.sleep(0.02)
        sys.exit(1)
    else:
        commit(stream, *range(done + 1, 6))
