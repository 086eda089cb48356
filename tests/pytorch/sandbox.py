"""The fixtures of these checks."""

import faulthandler
import itertools
import multiprocessing
import time
from datetime import timedelta

import pytest
import torch._dynamo  # noqa: F401  Or else each fork would import it at its first DTensor.
import torch.distributed as dist

import millpond

DEADLINE_SECONDS = 100


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def stream():
    with millpond.open("out", timeout=DEADLINE_SECONDS) as store:
        yield store.stream("s")


@pytest.fixture
def ranks(tmp_path):
    """ranks(size, function) runs `function(rank, stream)` in forks that share a process group and a store."""
    runs = itertools.count()

    def member(rank, size, run, function):
        faulthandler.dump_traceback_later(DEADLINE_SECONDS - 5, file=2)
        meeting, timeout = f"file://{tmp_path}/meeting{run}", timedelta(seconds=DEADLINE_SECONDS)
        dist.init_process_group("gloo", meeting, timeout, size, rank)
        with millpond.open("out", group="g", rank=rank, size=size, run=run, timeout=timeout) as store:
            function(rank, store.stream("s"))
        dist.barrier()

    def ranks(size, function, status=0):
        fork, run = multiprocessing.get_context("fork"), next(runs)
        processes = [fork.Process(target=member, args=(rank, size, run, function)) for rank in range(size)]
        for process in processes:
            process.start()
        deadline = time.monotonic() + DEADLINE_SECONDS
        while time.monotonic() < deadline:
            statuses = {process.exitcode for process in processes}
            if None not in statuses or statuses - {None, status}:
                break
            time.sleep(0.01)
        for process in processes:
            process.kill()
        assert [process.exitcode for process in processes] == [status] * size

    return ranks
