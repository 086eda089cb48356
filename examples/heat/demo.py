"""Run a heat solver on 4 processes, kill it, resume it on 3, and compare with an undisturbed run."""

import argparse
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import time
from multiprocessing.connection import Connection, wait
from pathlib import Path

import numpy as np
from solver import CHECKPOINT_EVERY, N, Report, Strip, solve

import millpond

KILL_AFTER_STEP = 500
STEPS = 1200


class Job:
    """The solver on `size` plain processes."""

    def __init__(self, size: int, directory: Path, last_step: int, plain_files: Path | None = None) -> None:
        context = multiprocessing.get_context("spawn")
        links = [(None, None), *(context.Pipe() for _ in range(size - 1)), (None, None)]
        self._ranks, self._reports = [], []
        for rank in range(size):
            receiver, sender = context.Pipe(duplex=False)
            place = (rank, size, links[rank][1], links[rank + 1][0])
            arguments = (sender, place, directory, last_step, plain_files)
            self._ranks.append(context.Process(target=_rank_main, args=arguments, daemon=True))
            self._ranks[-1].start()
            self._reports.append(receiver)

    def running(self) -> bool:
        return not wait([rank.sentinel for rank in self._ranks], timeout=0)

    def kill(self) -> None:
        # Stop all first, or the last to die could notice the others' end and drain the buffer.
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for rank in self._ranks:
                os.kill(rank.pid, number)
        for rank in self._ranks:
            rank.join()

    def finish(self) -> list[Report]:
        try:
            reports = [receiver.recv() for receiver in self._reports]
        except EOFError:
            sys.exit("The solver failed.")
        for rank in self._ranks:
            rank.join()
        return reports


def _rank_main(report_to: Connection, place: tuple, *arguments) -> None:
    report_to.send(solve(Strip(*place), *arguments))


def command(*args: str | Path) -> str:
    return subprocess.check_output([sys.executable, "-m", "millpond", *args], text=True)


def heat_of(directory: Path) -> millpond.Stream:
    return millpond.open(directory, mode="r").stream("heat")


def start_afresh(directory: Path) -> None:
    with millpond.open(directory) as store:
        store.stream("heat").rewind(-1)


def run_and_kill(directory: Path) -> int:
    """Returns the highest step that was seen committed before the kill."""
    print(f"1. Solving on 4 processes: a {N} x {N} plate, a checkpoint every {CHECKPOINT_EVERY} steps.")
    job = Job(4, directory, last_step=sys.maxsize)
    while max(heat_of(directory), default=0) < KILL_AFTER_STEP:
        if not job.running():
            sys.exit("The solver failed.")
        time.sleep(0.05)
    (listing,) = json.loads(command("ls", directory, "heat", "--json"))
    job.kill()

    numbers = [step["number"] for step in listing["steps"] if step["buffered"] and not step["drained"]]
    if not numbers or any((directory / "heat").glob("*/zarr.json")):
        sys.exit("A checkpoint has reached the directory, so the restart would not show the buffer.")
    print(f"   Killed all 4 with SIGKILL. Checkpoints {numbers} were only in the buffer, none on disk.")
    return max(numbers)


def draw(path: Path, panels: list[tuple[str, np.ndarray, int]]) -> None:
    """Each panel is a title, a plate and the number of ranks that computed it."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 4.4), layout="constrained")
    for axes, (title, T, size) in zip(figure.subplots(1, len(panels)), panels, strict=True):
        image = axes.imshow(T, cmap="inferno", vmin=0, vmax=max(T.max() for _, T, _ in panels))
        axes.set(title=title, xticks=[], yticks=[(rank + 0.5) * N / size for rank in range(size)])
        axes.set_yticklabels(f"rank {rank}" for rank in range(size))
        axes.tick_params(length=0)
        for rank in range(1, size):
            axes.axhline(N * rank // size, color="white", linewidth=0.7, linestyle="--")
    figure.colorbar(image, ax=figure.axes, label="temperature", shrink=0.85)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the two stores and the picture go")
    folder = parser.parse_args().folder
    interrupted, undisturbed = folder / "interrupted", folder / "undisturbed"
    start_afresh(interrupted)
    start_afresh(undisturbed)

    last_step = max(STEPS, run_and_kill(interrupted) + STEPS - KILL_AFTER_STEP - 2 * CHECKPOINT_EVERY)

    print("2. Starting again on 3 processes.")
    reports = Job(3, interrupted, last_step).finish()
    (resumed_step,) = {report.resumed_step for report in reports}
    if resumed_step is None or resumed_step < KILL_AFTER_STEP:
        sys.exit(f"The solver resumed from step {resumed_step}, so a checkpoint was lost.")
    print(f"   They resumed step {resumed_step} from the buffer, and ran on to step {last_step}.")

    print("3. Solving undisturbed on 4 processes.")
    timed = Job(4, undisturbed, last_step, plain_files=folder).finish()
    result, expected = (heat_of(store)[last_step]["T"][...] for store in (interrupted, undisturbed))
    if result.tobytes() != expected.tobytes():
        sys.exit(f"The results differ in {np.count_nonzero(result != expected)} cells.")
    print("   The two results are equal, bit for bit.")

    ours = statistics.median(seconds for report in timed for seconds in report.millpond_seconds)
    plain = statistics.median(seconds for report in timed for seconds in report.file_seconds)
    print(f"\nTime that a rank is blocked by a checkpoint of its {result.nbytes / 4 / 2**20:g} MiB (median):")
    print(f"   Millpond                {ours * 1000:6.2f} ms")
    print(f"   a plain file, no fsync  {plain * 1000:6.2f} ms, {plain / ours:.1f} times as long")

    panels = [
        (f"Killed: step {resumed_step}", np.concatenate([report.resumed_T for report in reports]), 4),
        (f"Resumed on 3: step {last_step}", result, 3),
        (f"Undisturbed: step {last_step}, the same bits", expected, 4),
    ]
    draw(folder / "heat.png", panels)
    print(f"\nThe picture is {folder / 'heat.png'}")


if __name__ == "__main__":
    main()
