"""Millpond's time blocked from Python: one rank, with the modes, data and samples of speed.c."""

import os
import sys
import time
from time import perf_counter as now

import numpy as np
from numpy.typing import NDArray

import millpond

RANKS = 2
ELEMENTS = (256 << 20) // 8
WARM_UP_STEPS = 4
TIMED_STEPS = 3


class Rank:
    def __init__(self, barrier_file: str, rank: int) -> None:
        self.rank = rank
        self.arrivals = np.asarray(np.memmap(barrier_file, dtype=np.int64))
        self.indexes = np.arange(ELEMENTS, dtype=np.float64)
        self.array, self.copy = self.indexes.copy(), self.indexes.copy()
        self.shape, self.start = (RANKS * ELEMENTS,), (rank * ELEMENTS,)

    def barrier(self) -> None:
        """Sleeps until both are here, then spins so that both leave at once."""
        for sleeping in (True, False):
            self.arrivals[self.rank] += 1
            while self.arrivals[1 - self.rank] < self.arrivals[self.rank]:
                if sleeping:
                    time.sleep(0.0002)

    def start_together(self) -> float:
        self.barrier()
        return now()

    def sample(self, name: str, seconds: float) -> None:
        self.barrier()
        os.write(1, f"sample {self.rank} {name} {seconds}\n".encode())

    def compute(self, array: NDArray[np.float64], step: int) -> None:
        np.add(self.indexes, (step * RANKS + self.rank) * ELEMENTS, out=array)

    def sample_memcpy(self) -> None:
        self.compute(self.array, -2)
        start = self.start_together()
        np.copyto(self.copy, self.array)
        self.sample("memcpy", now() - start)

    def write(self, stream: millpond.Stream, step: int, mode: str) -> tuple[millpond.Writer, float]:
        """Writes a step, and gives the seconds blocked."""
        self.compute(self.array, step)
        computing = 0.0
        start = self.start_together()
        with stream.write(step) as writer:
            if mode == "reserve":
                block = writer.reserve("a", np.float64, (ELEMENTS,), shape=self.shape, start=self.start)
                reserved = now()
                self.compute(block, step)
                computing = now() - reserved
            else:
                writer.put("a", self.array, shape=self.shape, start=self.start, copy=mode != "later")
        return writer, now() - start - computing

    def run(self, mode: str, directory: str) -> None:
        warm_up, timed = (0, 1) if mode == "first" else (WARM_UP_STEPS, TIMED_STEPS)
        with millpond.open(directory, group="bench", rank=self.rank, size=RANKS) as store:
            stream = store.stream("steps", keep=2)
            for step in range(warm_up + timed):
                self.sample_memcpy()
                writer, blocked = self.write(stream, step, mode)
                self.sample("blocked" if step >= warm_up else "warm-up", blocked)
                writer.wait("drained")
                stream[step]["a"].read(out=self.copy, start=self.start)
                if not np.array_equal(self.copy, self.array):
                    sys.exit(f"step {step} came back wrong")
            self.barrier()


if __name__ == "__main__":
    Rank(sys.argv[1], int(sys.argv[2])).run(sys.argv[3], sys.argv[4])
