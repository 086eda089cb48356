"""mpirun -n 4 python refine.py STORE: write a mesh whose finer levels follow a moving hot spot."""

import sys

import numpy as np
from mpi4py import MPI

import millpond

STEPS = 12
# The unit square is cut into strips, one for each rank. A strip has these cells on level 0.
ROWS, COLUMNS = 8, 32
# A strip is refined where neighbouring cells differ by more than this.
JUMP_MAX = 0.1
# A level is written only if its cells are fine enough to halve the jump.
GAIN_MIN = 1.9

comm = MPI.COMM_WORLD


def temperature(number: int, rank: int, ratio: int) -> np.ndarray:
    """A rank's strip with `ratio` times as many cells along each axis. It stands for a solver."""
    y = (rank + (np.arange(ROWS * ratio)[:, None] + 0.5) / (ROWS * ratio)) / comm.size
    x = (np.arange(COLUMNS * ratio) + 0.5) / (COLUMNS * ratio)
    centre, width = (number + 0.5) / STEPS, 0.07 - 0.004 * number
    return np.exp(-((y - centre) ** 2 + (x - centre) ** 2) / (2 * width**2))


def jump(T: np.ndarray) -> float:
    return max(np.abs(np.diff(T, axis=axis)).max() for axis in (0, 1))


def write_step(mesh: millpond.Stream, number: int) -> None:
    with mesh.write(number) as w:
        coarse = temperature(number, comm.rank, 1)
        w.put("level0/T", coarse, shape=(ROWS * comm.size, COLUMNS), start=(ROWS * comm.rank, 0))

        # From here on only the ranks that refine take part. The others have committed already.
        refining = comm.Split(0 if jump(coarse) > JUMP_MAX else MPI.UNDEFINED)
        if refining == MPI.COMM_NULL:
            return
        ranks, coarse_jump = refining.allgather(comm.rank), refining.allreduce(jump(coarse), MPI.MAX)
        ratio = 2
        while not write_level1(w, ranks, ratio, coarse_jump):
            ratio *= 2

        # By count, which needs no list. The step is of use without this level, so it is optional.
        is_rough = jump(temperature(number, comm.rank, ratio)) > JUMP_MAX
        count = refining.allreduce(int(is_rough))
        refining.Free()
        if is_rough:
            with w.sub("level2", count=count, optional=True) as level:
                put_strip(level, "level2", 2 * ratio)


def write_level1(w: millpond.Writer, ranks: list[int], ratio: int, coarse_jump: float) -> bool:
    """False if any of `ranks` finds its cells too coarse. All learn of it from the sub-transaction."""
    with w.sub("level1", ranks=ranks) as level:
        if jump(put_strip(level, "level1", ratio)) * GAIN_MIN > coarse_jump:
            level.abort(f"a ratio of {ratio} is too small")
    try:
        level.wait()
    except millpond.Aborted:
        return False
    return True


def put_strip(level: millpond.Writer, name: str, ratio: int) -> np.ndarray:
    T = temperature(level.number, comm.rank, ratio)
    level.append(f"{name}/T", T[None])
    level.append(f"{name}/strips", [comm.rank])
    level.attrs[name] = {"ratio": ratio}
    return T


def describe(step: millpond.Step) -> str:
    """Its levels, once they are found right."""
    strips = [temperature(step.number, rank, 1) for rank in range(comm.size)]
    assert np.array_equal(step["level0/T"], np.concatenate(strips))
    line = f"step {step.number:2}: level0 from all"
    for name, level in sorted(step.attrs.items()):
        ranks = step[f"{name}/strips"][...].tolist()
        assert np.array_equal(step[f"{name}/T"], [temperature(step.number, r, level["ratio"]) for r in ranks])
        line += f", {name} at ratio {level['ratio']} from {ranks}"
    return line


def main(path: str) -> None:
    with millpond.open(path, comm) as store:
        mesh = store.stream("mesh")
        mesh.rewind(-1)
        for number in range(STEPS):
            write_step(mesh, number)
    if comm.rank == 0:
        mesh = millpond.open(path, mode="r").stream("mesh")
        for number in range(STEPS):
            print(describe(mesh[number]))


if __name__ == "__main__":
    main(sys.argv[1])
