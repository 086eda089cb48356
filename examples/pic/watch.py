"""watch.py STORE PICTURE: follow the simulation's diagnostics, and keep a picture of them up to date."""

import sys
import time
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import millpond

REDRAW_SECONDS = 2


def open_once_there(path: str) -> millpond.Store:
    while True:
        try:
            return millpond.open(path, mode="r")
        except millpond.NotFound:
            time.sleep(0.1)


def draw(history: list[dict[str, float]], phase_space: np.ndarray, picture: Path) -> None:
    now = history[-1]
    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    # Fortran's counts(x, v) is [v, x] here, which is how an image is laid out.
    extent = (0, now["length"], -now["speed_max"], now["speed_max"])
    left.imshow(phase_space, origin="lower", extent=extent, aspect="auto", cmap="magma")
    left.set(title=f"Electrons at time {now['time']:.1f}", xlabel="position", ylabel="velocity")
    times = [then["time"] for then in history]
    for kind in ("field", "kinetic"):
        right.semilogy(times, [then[f"{kind}_energy"] for then in history], label=kind)
    right.set(title="Energy", xlabel="time")
    right.legend()
    # A viewer never sees half a picture.
    unfinished = picture.with_name(f".{picture.name}")
    figure.savefig(unfinished, dpi=110)
    unfinished.replace(picture)


def watch(path: str, picture: Path) -> None:
    history: list[dict[str, float]] = []
    due = 0.0
    with open_once_there(path) as store:
        try:
            for step in store.stream("diagnostics").follow():
                phase_space = step["phase_space"][...]
                # A simulation that resumes writes its last steps again.
                history[step.number :] = [dict(step.attrs)]
                print(f"step {step.number}: field energy {step.attrs['field_energy']:.3e}", flush=True)
                if time.monotonic() >= due:
                    draw(history, phase_space, picture)
                    due = time.monotonic() + REDRAW_SECONDS
        finally:
            if history:
                draw(history, phase_space, picture)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    try:
        watch(sys.argv[1], Path(sys.argv[2]))
    except millpond.Error as error:
        sys.exit(f"watch.py: {error}")
