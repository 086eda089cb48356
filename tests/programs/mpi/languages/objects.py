"""mpi4py, with objects and with arrays. With DIE_1 in the environment, rank 1 is killed once."""

import os
import random
import signal
import threading
import time

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rank, size = world.rank, world.size
after, before = (rank + 1) % size, (rank - 1) % size


def point_to_point():
    request = world.isend({"from": rank}, after, tag=3)
    status = MPI.Status()
    assert world.recv(status=status) == {"from": before}
    assert (status.source, status.tag) == (before, 3)
    request.wait()
    got = np.empty(100_000)
    MPI.Request.Waitall([world.Irecv(got, before), world.Isend(np.full(100_000, float(rank)), after)])
    assert (got == before).all()


def collectives():
    assert world.bcast("word" if rank == 0 else None) == "word"
    assert world.allreduce([rank]) == list(range(size))
    assert world.alltoall([(rank, to) for to in range(size)]) == [(source, rank) for source in range(size)]

    def keep_left(left, right, _datatype):
        right[:] = left

    op = MPI.Op.Create(keep_left, commute=False)
    values = np.full(5, rank + 7)
    world.Iallreduce(MPI.IN_PLACE, values, op).Wait()
    op.Free()
    assert (values == 7).all()


def communicators():
    half = world.Split(rank % 2, -rank)
    key = MPI.Comm.Create_keyval(copy_fn=lambda _comm, _key, value: [*value, "copied"])
    half.Set_attr(key, ["set"])
    copy = half.Dup()
    assert copy.Get_attr(key) == ["set", "copied"]
    assert copy.allgather(rank) == list(range(rank % 2, size, 2))[::-1]
    copy.Free()
    half.Free()
    ring = world.Create_cart([size], periods=[True])
    assert ring.neighbor_allgather(rank) == [before, after]
    ring.Free()


def files():
    file = MPI.File.Open(world, "ranks", MPI.MODE_RDWR | MPI.MODE_CREATE | MPI.MODE_DELETE_ON_CLOSE)
    file.Write_at_all(8 * rank, np.array([rank], np.int64))
    file.Sync()
    world.Barrier()
    got = np.empty(size, np.int64)
    file.Read_at_all(0, got)
    file.Close()
    assert got.tolist() == list(range(size))
    try:
        MPI.File.Open(world, "absent")
    except MPI.Exception as error:
        assert error.Get_error_class() == MPI.ERR_NO_SUCH_FILE
    else:
        raise AssertionError("opened a file that is not there")


def ambient():
    assert not threading.Event().wait(0.01)
    time.sleep(0.01)
    clocks = [MPI.Wtime(), time.time(), time.monotonic(), time.process_time()]
    mine = [*clocks, random.random(), np.random.default_rng().random(), os.urandom(8), hash("salted")]
    first = world.allgather(mine)
    if f"DIE_{rank}" in os.environ and os.environ["MILLPOND_REPLAY_LIFE"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    assert world.allgather(mine) == first


for part in point_to_point, collectives, communicators, files, ambient:
    part()
    if rank == 0:
        print(part.__name__.replace("_", " "), flush=True)
