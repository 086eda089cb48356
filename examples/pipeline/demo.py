"""Run a simulation and three competing analysers, kill processes at random, and check the results."""

import argparse
import itertools
import random
import sys
import time
from pathlib import Path

import numpy as np
from plot import draw
from processes import ANALYSERS, NODES, Processes
from science import distil, fields

import millpond


def in_directory(stream: Path) -> set[int]:
    """The steps that any Zarr reader finds."""
    return {int(step.name) for step in stream.glob("[0-9]*") if (step / "zarr.json").exists()}


def listed(store: Path, stream: str) -> set[int]:
    with millpond.open(store, mode="r") as opened:
        return set(opened.stream(stream))


class Run:
    def __init__(self, folder: Path, seed: int) -> None:
        folder.mkdir(parents=True)
        self.folder, self.random, self.looks = folder, random.Random(seed), 0
        self.raw, self.results = folder / "simulation", folder / "results"
        self.processes = Processes(self.raw, self.results, watch=self.check_directories)

    def check_directories(self) -> None:
        """A raw step leaves its directory only when its result is in the other. So look in that order."""
        drained = self.processes.drained()
        removed = drained - in_directory(self.raw / "raw")
        if lost := removed - in_directory(self.results / "spectra"):
            sys.exit(f"The directories show the removal of {sorted(lost)}, and not their results.")
        self.looks += 1

    def go_on_a_while(self) -> None:
        """Until there is a new result, and then to a random moment."""
        before = len(in_directory(self.results / "spectra"))
        self.processes.wait_for(lambda: len(in_directory(self.results / "spectra")) > before, "a result")
        moment = time.monotonic() + self.random.uniform(0, 0.5)
        self.processes.wait_for(lambda: time.monotonic() > moment, "the moment")

    def kill_some(self, count: int) -> None:
        victims = list(itertools.islice(itertools.cycle([None, self.raw, None, self.results]), count))
        self.random.shuffle(victims)
        for store in victims:
            self.go_on_a_while()
            step = f"Step {self.processes.step_count():4}"
            if store is None:
                print(f"{step}: killing an analyser.")
                self.processes.kill_analyser(self.random.randrange(ANALYSERS))
            else:
                node, with_folders = self.random.choice(NODES), self.random.random() < 0.5
                print(f"{step}: killing server {node} of {store.name}{', and its buffer' * with_folders}.")
                self.processes.kill_server(store, node, with_folders)

    def wipe_and_restart(self) -> None:
        self.go_on_a_while()
        self.processes.wipe()
        self.check_directories()
        count = self.processes.step_count()
        raw, results = listed(self.raw, "raw"), listed(self.results, "spectra")
        if lost := self.processes.drained() - raw - results:
            sys.exit(f"After the wipe, the steps {sorted(lost)} are in neither store.")
        doubts = sum(len(self.processes.in_doubt(store)) for store in (self.raw, self.results))
        print(f"Step {count:4}: killed every process, and wiped all node-local folders.")
        print(f"           {len(raw)} raw steps, {len(results)} results, {doubts} parts in doubt;", end=" ")
        print("no removal without its result.")
        self.processes.start_servers()
        last = max(listed(self.raw, "raw") | listed(self.results, "spectra"))
        self.processes.start_programs(first_step=last + 1)

    def check_results(self) -> None:
        """A second result for a step would have ended its analyser with `Exists`, and so this run."""
        count = self.processes.step_count()
        if left := in_directory(self.raw / "raw") | listed(self.raw, "raw"):
            sys.exit(f"The raw steps {sorted(left)} were not removed.")
        with millpond.open(self.results, mode="r") as store:
            spectra = store.stream("spectra")
            if wrong := set(spectra) ^ set(range(count)):
                sys.exit(f"Results are missing, or too many: {sorted(wrong)}.")
            for number, v in zip(range(count), fields(), strict=False):
                if not np.allclose(spectra[number]["power"], distil(v), rtol=1e-12, atol=0):
                    sys.exit(f"The result of step {number} is wrong.")
            makers = {spectra[number].attrs["analyser"] for number in spectra}
        print(f"Each of {count} steps has its result exactly once, from {len(makers)} analysers in all.")
        print(f"No raw step was lost: {self.looks} looks at the directories found each one or its result.")


def run_once(folder: Path, seed: int, kills: int, wipe: bool) -> None:
    print(f"Seed {seed}, in {folder}")
    run = Run(folder, seed)
    with run.processes as processes:
        processes.start_servers()
        processes.start_programs(first_step=0)
        run.kill_some(kills)
        if wipe:
            run.wipe_and_restart()
        run.go_on_a_while()
        processes.finish()
    run.check_results()
    draw(run.results, folder / "spectra.png")
    print(f"The picture is {folder / 'spectra.png'}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for the two stores and the picture")
    parser.add_argument("--seed", type=int, default=0, help="picks the victims and the moments")
    parser.add_argument("--kills", type=int, default=8, help="half are analysers, and half servers")
    parser.add_argument("--wipe", action="store_true", help="then wipe all node-local folders, and restart")
    parser.add_argument("--soak", type=int, metavar="RUNS", help="run so many seeds, each in a subfolder")
    options = parser.parse_args()
    if options.folder.exists():
        parser.error(f"{options.folder} exists; remove it, or name another folder")
    sys.stdout.reconfigure(line_buffering=True)
    for seed in range(options.seed, options.seed + (options.soak or 1)):
        folder = options.folder / str(seed) if options.soak else options.folder
        run_once(folder, seed, options.kills, options.wipe)


if __name__ == "__main__":
    main()
