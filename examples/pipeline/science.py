"""The pipeline's arithmetic: a Gray–Scott reaction, and what is distilled from each of its steps."""

from collections.abc import Iterator

import numpy as np

N = 96
UPDATES_PER_STEP = 25
FEED, KILL = 0.037, 0.06


def fields() -> Iterator[np.ndarray]:
    """The concentration of the second species, step after step. Every run gives the same."""
    u, v = np.ones((N, N)), np.zeros((N, N))
    for y, x in np.random.default_rng(0).integers(N - 8, size=(6, 2)):
        u[y : y + 8, x : x + 8], v[y : y + 8, x : x + 8] = 0.5, 0.25
    while True:
        yield v
        for _ in range(UPDATES_PER_STEP):
            reaction = u * v * v
            u = u + 0.16 * _laplacian(u) - reaction + FEED * (1 - u)
            v = v + 0.08 * _laplacian(v) + reaction - (FEED + KILL) * v


def distil(v: np.ndarray) -> np.ndarray:
    """The power at each wavenumber."""
    k = np.fft.fftfreq(N, 1 / N)
    rings = np.hypot(k[:, None], k).round().astype(int)
    return np.bincount(rings.ravel(), (np.abs(np.fft.fft2(v)) ** 2).ravel())[: N // 2]


def _laplacian(a: np.ndarray) -> np.ndarray:
    return sum(np.roll(a, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * a
