"""Time blocked per checkpoint of a sharded GPT and its optimizer, beside a warm copy and PyTorch's files."""

import copy
import functools
import gc
import os
import pickle
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from time import perf_counter as now
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.tensor import DTensor

import millpond
import millpond.torch
from harness.plan import Plan, folder_in, touch
from harness.rows import Row

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples/training"))
from model import CONTEXT, sharded

RANKS = 2
WARM_UP_ROUNDS = 2
TARGET = 1.25

# Starts a checkpoint. What it returns waits for the checkpoint's end, and loads it into a state.
Way = Callable[[], Callable[[dict[str, Any]], None]]


def local_tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, dict):
        for item in value.values():
            yield from local_tensors(item)
    elif isinstance(value, torch.Tensor):
        yield value.to_local() if isinstance(value, DTensor) else value


def trained_state(layers: int, width: int) -> dict[str, Any]:
    model = sharded(layers, width)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randint(256, (1, CONTEXT + 1))).backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


class Rank:
    def __init__(self, state: dict[str, Any], stream: millpond.Stream, files: Path) -> None:
        self.state, self.spare = state, copy.deepcopy(state)
        self.pairs = list(zip(local_tensors(self.state), local_tensors(self.spare), strict=True))
        self.stream, self.files = stream, files
        self.number = 0
        self.background = dist.new_group(backend="gloo")

    def timed(self, call: Callable[[], Any]) -> tuple[float, Any]:
        """Changes every tensor first, as a training step does."""
        for tensor, _ in self.pairs:
            tensor.add_(1)
        dist.barrier()
        start = now()
        result = call()
        seconds = torch.tensor(now() - start, dtype=torch.float64)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item(), result

    def warm_copy(self) -> None:
        for tensor, spare in self.pairs:
            spare.copy_(tensor)

    def direct(self) -> Callable[[dict[str, Any]], None]:
        with self.stream.write(self.number) as writer:
            millpond.torch.save(self.state, writer)
        return functools.partial(self.load_step, writer.wait)

    def through_save(self) -> Callable[[dict[str, Any]], None]:
        dcp.save(self.state, storage_writer=millpond.torch.StorageWriter(self.stream, self.number))
        return functools.partial(self.load_step, lambda: None)

    def through_async_save(self) -> Callable[[dict[str, Any]], None]:
        writer = millpond.torch.StorageWriter(self.stream, self.number)
        future = dcp.async_save(self.state, storage_writer=writer, process_group=self.background)
        return functools.partial(self.load_step, future.result)

    def load_step(self, wait: Callable[[], object], state: dict[str, Any]) -> None:
        wait()
        self.stream.store.drain()
        with self.stream[self.number] as step:
            millpond.torch.load(state, step)

    def to_files(self, stager: DefaultStager | None) -> Callable[[dict[str, Any]], None]:
        writer = dcp.FileSystemWriter(self.files, sync_files=False)
        future = dcp.async_save(
            self.state, storage_writer=writer, process_group=self.background, async_stager=stager
        )

        def load(state: dict[str, Any]) -> None:
            future.result()
            dcp.load(state, checkpoint_id=self.files)
            if dist.get_rank() == 0:
                shutil.rmtree(self.files)

        return load

    def measure(self, ways: dict[str, Way], rounds: int) -> tuple[dict[str, list[float]], list[float]]:
        """The samples of each way, and those of the copy."""
        samples, copies = defaultdict(list), []
        for turn in range(-WARM_UP_ROUNDS, rounds):
            if dist.get_rank() == 0:
                print(f"round {turn + 1} of {rounds}" if turn >= 0 else "warming up", file=sys.stderr)
            for name, way in ways.items():
                self.number += 1
                copied, _ = self.timed(self.warm_copy)
                blocked, load = self.timed(way)
                load(self.spare)
                if not all(torch.equal(*pair) for pair in self.pairs):
                    sys.exit(f"{name} came back wrong")
                if turn >= 0:
                    samples[name].append(blocked)
                    copies.append(copied)
        return samples, copies


def run(rank: int, folder: Path, plan: Plan) -> None:
    cores = sorted(os.sched_getaffinity(0))
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    state = trained_state(plan.layers, plan.width)
    # A full collection over PyTorch's own objects would take longer than the copy, wherever it fell.
    gc.freeze()
    with millpond.open(folder / "store", group="bench", rank=rank, size=RANKS) as store, torch.no_grad():
        me = Rank(state, store.stream("checkpoints", keep=2), folder / "files")
        # The server's threads have started by now, and so are not bound with this one.
        me.stream.resume()
        os.sched_setaffinity(0, [cores[rank % len(cores)]])
        # Without pinned or shared memory, or a thread. Used again, it keeps its pages.
        stager = DefaultStager(StagingOptions(False, False, False, False))
        targeted = {"`millpond.torch.save`": me.direct, "`async_save` to Millpond": me.through_async_save}
        others = {
            "`dcp.save` to Millpond, until committed": me.through_save,
            "`async_save` to files": lambda: me.to_files(None),
            "`async_save` to files, one stager for all": lambda: me.to_files(stager),
        }
        samples, copies = me.measure(targeted | others, plan.rounds)
        os.sched_setaffinity(0, cores)
    if rank == 0:
        rows = {
            name: Row.of(name, times).beside("a warm copy", median(copies)) for name, times in samples.items()
        }
        for name in targeted:
            rows[name].ratio_at_most(TARGET)
        mebibytes = sum(tensor.nbytes for tensor, _ in me.pairs) >> 20
        warm = Row.of(f"A warm copy, {RANKS} ranks × {mebibytes} MiB in {len(me.pairs)} tensors", copies)
        (folder / "rows").write_bytes(pickle.dumps([warm, *rows.values()]))
    dist.destroy_process_group()


def blocked(plan: Plan) -> list[Row]:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    touch(plan.layers * plan.width**2 * 1000)
    with folder_in(plan.disk) as folder:
        torch.multiprocessing.start_processes(run, (folder, plan), RANKS, start_method="fork")
        return pickle.loads((folder / "rows").read_bytes())


SECTIONS = {"blocked": blocked}
