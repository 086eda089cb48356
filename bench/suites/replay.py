"""Message logging, beside plain MPI."""

import os
import re
import resource
import subprocess
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from harness.plan import MIB, Plan, require
from harness.rows import Row

MELT = Path(__file__).resolve().parents[2] / "examples/lammps/in.melt"
HPCC_EXAMPLE = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
LAMMPS_STEPS = 4000
# Open MPI's transports, and Millpond's flags.
CARRIERS = {
    "shared memory": ("self,vader", []),
    "TCP": ("self,tcp", ["--transport=tcp"]),
    "the MPI's TCP": ("self,tcp", ["--transport=tcp", "--mpi-transport"]),
    "libfabric's TCP": ("self,tcp", ["--transport=fabric"]),
    "two nodes": ("self,tcp", ["--servers=2"]),
}
Run = Callable[..., str]


@dataclass
class Bench:
    plan: Plan
    folder: Path

    def run(self, carrier: str, is_logged: bool, *argv: object, flags: Sequence[str] = ()) -> str:
        transports, own_flags = CARRIERS[carrier]
        logged = [self.plan.command, "run", "out", "--log-messages", *own_flags, *flags, "--"]
        command = [*logged * is_logged, "mpirun.openmpi", "--bind-to", "core", "-n", 2, *argv]
        mca = {"pml": "ob1", "btl": transports, "btl_tcp_if_include": "lo", "oob_tcp_if_include": "lo"}
        variables = {f"OMPI_MCA_{name}": value for name, value in mca.items()}
        variables |= dict.fromkeys(["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"], "1")
        variables |= {"OPENBLAS_NUM_THREADS": "1", "MILLPOND_SPILL_DIR": str(self.folder)}
        done = subprocess.run(
            list(map(str, command)),
            cwd=self.folder,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        require(done.returncode == 0, f"{command} failed:\n{done.stderr}")
        require(not is_logged or "logged:" in done.stderr, "the layer was not at work")
        return done.stdout + done.stderr

    def compare(
        self, name: str, unit: str, carrier: str, measure: Callable[[Run], float], *flags: str
    ) -> Row:
        """With the layer, beside plain MPI. They take turns."""
        runs = [partial(self.run, carrier, is_logged, flags=flags) for is_logged in (False, True)]
        plain, ours = zip(*([measure(run) for run in runs] for _ in range(self.plan.rounds)), strict=True)
        return Row.of(name, ours, unit).beside("plain", median(plain))

    def netpipe(self, size: int, repeats: int, run: Run) -> float:
        """The seconds of half a round trip."""
        output = run("NPopenmpi", "-l", size, "-u", size, "-p", 0, "-n", repeats)
        require("message events:" not in output or "message events: 0 " in output, "NetPIPE logged events")
        bytes_, megabits, _ = (self.folder / "np.out").read_text().split()
        return int(bytes_) * 8 / float(megabits) / MIB


def latency(bench: Bench) -> Iterator[Row]:
    for carrier in CARRIERS:
        repeats = 200_000 if carrier == "shared memory" else 20_000
        row = bench.compare(f"NetPIPE, 8 bytes: {carrier}", "µs", carrier, partial(bench.netpipe, 8, repeats))
        yield row.at_most_more(0.1, 1.1)


def wildcard(bench: Bench) -> Iterator[Row]:
    def measure(rounds: int, run: Run) -> float:
        return float(run(bench.plan.programs / "wildcard", rounds).split()[0])

    row = bench.compare("Irecv and Waitany: one node", "µs", "shared memory", partial(measure, 500_000))
    yield row.at_most_more(0.3)
    yield bench.compare(
        "Irecv and Waitany: two nodes", "µs", "two nodes", partial(measure, 5000)
    ).ratio_at_most(3)


def bandwidth(bench: Bench) -> Iterator[Row]:
    def measure(run: Run) -> float:
        return 4 * MIB / bench.netpipe(4 * MIB, 60, run)

    logs = {"in memory": "--message-memory=2G", "spilling": "--message-memory=64M"}
    cases = [
        *product(["shared memory", "TCP"], logs),
        *product(["the MPI's TCP", "libfabric's TCP"], ["in memory"]),
    ]
    for carrier, log in cases:
        name = f"NetPIPE, 4 MiB: {carrier}, log {log}"
        yield bench.compare(name, "MiB/s", carrier, measure, logs[log]).ratio_at_least(0.85)


def figure(pattern: str, text: str) -> float:
    (found,) = re.findall(pattern, text)
    return float(found)


def applications(bench: Bench) -> Iterator[Row]:
    (bench.folder / "in.bench").write_text(f"include {MELT}\nrun {LAMMPS_STEPS}\n")
    example = HPCC_EXAMPLE.read_text().replace("1000         Ns", "2000         Ns")
    (bench.folder / "hpccinf.txt").write_text(example.replace("2            Ps", "1            Ps"))

    def lammps(run: Run) -> float:
        return figure(r"Loop time of (\S+)", run("lmp", "-log", "none", "-in", "in.bench"))

    def hpl(run: Run) -> float:
        run("hpcc")
        results = (bench.folder / "hpccoutf.txt").read_text()
        (bench.folder / "hpccoutf.txt").unlink()
        require("Success=1" in results, "hpcc failed its checks")
        return figure(r"HPL_time=(\S+)", results)

    for name, measure in (("LAMMPS", lammps), ("HPL", hpl)):
        yield bench.compare(name, "ms", "shared memory", measure).ratio_at_most(1.03)
        yield bench.compare(f"{name}: two nodes", "ms", "two nodes", measure).ratio_at_most(1.03)


def failure(bench: Bench) -> Iterator[Row]:
    # Half way, rank 0 runs a script that kills it.
    (bench.folder / "strike").write_text('[ -e struck ] || { touch struck; kill -9 "$VICTIM"; }\n')
    halves = f"include {MELT}\nrun {LAMMPS_STEPS // 2}\nshell sh strike\nrun {LAMMPS_STEPS // 2}\n"
    (bench.folder / "in.struck").write_text(halves)
    (bench.folder / "in.half").write_text(halves.partition("shell")[0])
    command = ["sh", "-c", 'VICTIM=$$ exec "$@"', "sh", "lmp", "-log", "none", "-in"]

    def processor_seconds(is_logged: bool, script: str = "in.struck") -> float:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        bench.run("shared memory", is_logged, *command, script)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

    ours, theirs = [], []
    for _ in range(bench.plan.rounds):
        (bench.folder / "struck").unlink(missing_ok=True)
        ours.append(processor_seconds(True) - processor_seconds(True))
        # All that a killed job had done is done again.
        theirs.append(processor_seconds(False, "in.half"))
    yield Row.of("Processor time for one failure", ours).beside("restarting the job", median(theirs))


def in_new_folder(section: Callable[[Bench], Iterator[Row]], plan: Plan) -> list[Row]:
    with plan.scratch() as folder:
        return list(section(Bench(plan, folder)))


SECTIONS = {
    each.__name__: partial(in_new_folder, each)
    for each in (latency, wildcard, bandwidth, applications, failure)
}
