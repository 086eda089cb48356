"""One rank of a 2-D heat solver: a torch spirals outwards over a square plate whose edge stays cold.

Each rank owns a strip of rows. Only `solve` has to do with Millpond.
"""

import math
import time
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import millpond

N = 1024
CHECKPOINT_EVERY = 50

_DIFFUSIVITY = 0.2
_TORCH_RADIUS = 24
_offsets = np.arange(-_TORCH_RADIUS, _TORCH_RADIUS + 1) / _TORCH_RADIUS
_TORCH = np.maximum(0, 1 - _offsets[:, None] ** 2 - _offsets**2) ** 2


class Strip:
    """Rows lo to hi of the plate, with pipes to the ranks above and below."""

    def __init__(self, rank: int, size: int, above: Connection | None, below: Connection | None) -> None:
        self.rank, self.size = rank, size
        self.lo, self.hi = N * rank // size, N * (rank + 1) // size
        self._padded = np.zeros((self.hi - self.lo + 2, N + 2))
        self.T = self._padded[1:-1, 1:-1]
        self._edges = [(pipe, own, halo) for pipe, own, halo in ((above, 1, 0), (below, -2, -1)) if pipe]

    def advance(self, n: int) -> None:
        """Take time step n. Each cell's arithmetic is the same however the plate is divided."""
        P = self._padded
        for pipe, own, _ in self._edges:
            pipe.send_bytes(P[own])
        for pipe, _, halo in self._edges:
            pipe.recv_bytes_into(P[halo])
        self.T += _DIFFUSIVITY * (P[:-2, 1:-1] + P[2:, 1:-1] + P[1:-1, :-2] + P[1:-1, 2:] - 4 * self.T)

        angle = 0.55 * math.sqrt(n)
        radius = min(22 * angle, N / 2 - 2 * _TORCH_RADIUS)
        top = round(N / 2 + radius * math.sin(angle)) - _TORCH_RADIUS
        left = round(N / 2 + radius * math.cos(angle)) - _TORCH_RADIUS
        for row in range(max(top, self.lo), min(top + len(_TORCH), self.hi)):
            self.T[row - self.lo, left : left + len(_TORCH)] += _TORCH[row - top]


@dataclass
class Report:
    resumed_step: int | None = None
    resumed_T: np.ndarray | None = None
    millpond_seconds: list[float] = field(default_factory=list)
    file_seconds: list[float] = field(default_factory=list)


def solve(strip: Strip, directory: Path, last_step: int, plain_files: Path | None) -> Report:
    """Go on from the newest checkpoint, if any. For comparison, also write each to `plain_files`."""
    report = Report()
    with millpond.open(directory, group="heat", rank=strip.rank, size=strip.size, memory="56M") as store:
        # A lazy stream stays in memory until the job ends, so a restart can only be served from there.
        heat = store.stream("heat", keep=2, drain="lazy")
        done = 0
        if last := heat.resume():
            last["T"].read(out=strip.T, start=(strip.lo, 0))
            done = last.number
            report.resumed_step, report.resumed_T = done, strip.T.copy()

        for n in range(done + 1, last_step + 1):
            strip.advance(n)
            if n % CHECKPOINT_EVERY == 0:
                began = time.perf_counter()
                with heat.write(n) as w:
                    w.put("T", strip.T, shape=(N, N), start=(strip.lo, 0), dims=("y", "x"))
                report.millpond_seconds.append(time.perf_counter() - began)
            elif plain_files and n % CHECKPOINT_EVERY == CHECKPOINT_EVERY // 2:
                report.file_seconds.append(_time_plain_file(plain_files / f"rank{strip.rank}", strip.T))
    return report


def _time_plain_file(path: Path, T: np.ndarray) -> float:
    """The file gets its best case: contiguous data, one write and no fsync."""
    data = T.tobytes()
    began = time.perf_counter()
    path.write_bytes(data)
    seconds = time.perf_counter() - began
    path.unlink()
    return seconds
