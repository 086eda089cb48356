"""Checkpoints when that is due. Every rank must count the same checkpoints."""

import time

from mpi4py import MPI

import millpond

comm = MPI.COMM_WORLD
with millpond.open("out", comm, mtbf="5s") as store:
    state, step, count, stop = store.stream("state", keep=1), 0, 0, False
    if last := state.resume():
        step, count = last.number, int(last["count"][comm.rank])
    while not stop:
        step += 1
        time.sleep(0.002)
        comm.Barrier()
        stop = store.should_stop() or step == 1500
        if stop or state.due():
            count += 1
            with state.write(step) as w:
                w.put("count", [count], shape=comm.size, start=comm.rank)
