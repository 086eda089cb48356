"""stencil.c in Python, with the same arguments, streams and checksum. It waits for every other checkpoint."""

import os
import sys
import time

import numpy as np
from mpi4py import MPI

import millpond

CELLS = 4096
steps, period, pause = map(int, sys.argv[1:])
comm = MPI.COMM_WORLD
left, right, start = (comm.rank - 1) % comm.size, (comm.rank + 1) % comm.size, CELLS * comm.rank
places = np.arange(start + 1, start + CELLS + 1, dtype=np.uint64)
cells = np.pad(places, 1)

with millpond.open("out", comm) as store:
    state, probes = store.stream("state", keep=1), store.stream("probes")
    done = -1
    if last := state.resume():
        cells[1:-1] = last["cells"][start : start + CELLS]
        done = last.number
    probes.rewind(done)
    # By a child, since the layer would replay the rank's own write.
    os.system(f"echo {done} >> resumed.{comm.rank}")

    for step in range(done + 1, steps):
        comm.Sendrecv(cells[1:2], left, 0, cells[-1:], right, 0)
        comm.Sendrecv(cells[-2:-1], right, 1, cells[:1], left, 1)
        cells[1:-1] = 3 * cells[:-2] + 6364136223846793005 * cells[1:-1] + (cells[2:] >> 7) + 1
        time.sleep(pause / 1e6)
        if (step + 1) % period == 0:
            with probes.write(step) as w:
                w.put("first", cells[1:2], shape=comm.size, start=comm.rank)
            with state.write(step) as w:
                w.put("cells", cells[1:-1], shape=CELLS * comm.size, start=start)
            if (step + 1) % (2 * period) == 0:
                w.wait()

    total = comm.reduce(int((cells[1:-1] * (2 * places + 1)).sum()))
    if comm.rank == 0:
        print(f"checksum {total % 2**64:016x}")
