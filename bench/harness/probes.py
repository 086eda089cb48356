"""Measures from outside Millpond: the link, the disk, and the time and memory of processes."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from harness.launch import (
    LOOPBACK,
    Process,
    free_port,
    json_of,
    next_line,
    started,
)
from harness.plan import Plan, require


def iperf3(
    prefix: Sequence[object] = (), here: str = LOOPBACK, there: str = LOOPBACK, streams: int = 1
) -> float:
    """Bytes a second that TCP delivers, without pacing, as Millpond's streams do. `there` leads to `here`."""
    port = free_port()
    with started(
        [*prefix, "iperf3", "--server", "--one-off", "--forceflush", "-B", here, "-p", port]
    ) as server:
        while "listening" not in next_line(server, "iperf3's server"):
            pass
        options = [
            f"--time={1 if here == there else 3}",
            f"--parallel={streams}",
            "--length=1M",
            "--congestion=reno",
            "--json",
        ]
        report = json_of([*prefix, "iperf3", "--client", there, "-p", port, *options])
    require("error" not in report, f"iperf3: {report.get('error')}")
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8


def fio(plan: Plan, size: int) -> float:
    """Bytes a second of a sequential write to a new file, past the page cache and synced."""
    options = ["--rw=write", "--bs=1M", "--direct=1", "--ioengine=libaio", "--iodepth=16", "--end_fsync=1"]
    with plan.scratch() as folder:
        directory = str(folder).replace(":", r"\:")
        where = ["--name=sequential", f"--directory={directory}", f"--size={size}"]
        written = json_of(["fio", "--output-format=json", *where, *options])["jobs"][0]["write"]
    require(written["io_bytes"] == size, f"fio wrote {written['io_bytes']} of {size} bytes")
    return float(written["bw_bytes"])


def processor_seconds(process: Process) -> float:
    """Of all its threads, to the nanosecond. The clock is the one that `clock_getcpuclockid` names."""
    return time.clock_gettime(~process.pid << 3 | 2)


def private_bytes(process: Process, kinds: tuple[str, ...] = ("RssAnon:", "VmPTE:")) -> int:
    """Resident memory that is neither shared memory nor a file's, and page tables."""
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(kinds))


def allocated_bytes(folder: Path) -> int:
    total = 0
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):
            total += path.lstat().st_blocks * 512
    return total


@contextmanager
def peaks(gauges: Sequence[Callable[[], int]], seconds: float = 0.002) -> Iterator[list[int]]:
    """The highest reading of each gauge while the block runs."""
    highest, over = [gauge() for gauge in gauges], threading.Event()

    def poll() -> None:
        while not over.wait(seconds):
            highest[:] = [max(peak, gauge()) for peak, gauge in zip(highest, gauges, strict=True)]

    with ThreadPoolExecutor(1) as pool:
        polling = pool.submit(poll)
        try:
            yield highest
        finally:
            over.set()
        polling.result()
