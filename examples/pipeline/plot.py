"""plot.py RESULTS PICTURE: draw the spectra, and which analyser made each."""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import millpond


def draw(results: str | Path, picture: str | Path) -> None:
    with millpond.open(results, mode="r") as store:
        spectra = store.stream("spectra")
        steps = [spectra[number] for number in spectra]
        power = np.array([step["power"][1:] for step in steps])
    figure = Figure(figsize=(9, 6), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True)
    numbers = [step.number for step in steps]
    image = top.pcolormesh(numbers, np.arange(1, power.shape[1] + 1), power.T, norm="log", cmap="magma")
    top.set(title="Power spectrum of each step", ylabel="wavenumber")
    figure.colorbar(image, ax=top)
    bottom.scatter(numbers, [step.attrs["analyser"] for step in steps], marker="|")
    bottom.set(title="The process whose result committed", xlabel="step")
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    draw(*sys.argv[1:])
