"""Train a small GPT with FSDP, and resume it on any number of processes.

torchrun --nproc-per-node 2 train.py out --text book.txt    # kill it at any time
torchrun --nproc-per-node 3 train.py out --text book.txt
"""

import argparse
import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from model import CONTEXT, sharded
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor

import millpond
import millpond.torch

BATCH = 12


def batch(text: torch.Tensor, step: int) -> torch.Tensor:
    """This rank's rows of a batch that depends on the step alone."""
    starts = torch.randint(len(text) - CONTEXT, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    return text[starts.tensor_split(dist.get_world_size())[dist.get_rank()] + torch.arange(CONTEXT + 1)]


def contents(value: Any) -> Iterator[bytes]:
    if isinstance(value, dict):
        for key in sorted(value):
            yield from (key.encode(), *contents(value[key]))
    elif isinstance(value, list):
        for item in value:
            yield from contents(item)
    elif isinstance(value, torch.Tensor):
        yield (value.full_tensor() if isinstance(value, DTensor) else value).numpy().tobytes()
    else:
        yield repr(value).encode()


def fingerprints(state: dict[str, Any]) -> str:
    """Hashes of the gathered state, only to show that it comes back equal."""
    hashes = {name: hashlib.sha256(b"".join(contents(part))).hexdigest() for name, part in state.items()}
    return ", ".join(f"{name} {digits[:16]}" for name, digits in hashes.items())


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def train(checkpoints: millpond.Stream, text: torch.Tensor, args: argparse.Namespace) -> None:
    model = sharded(args.layers, args.width)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)

    def state() -> dict[str, Any]:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "schedule": schedule.state_dict()}

    done = 0
    if last := checkpoints.resume():
        loaded = state()
        millpond.torch.load(loaded, last)
        set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
        schedule.load_state_dict(loaded["schedule"])
        done = last.number
        say(f"resumed step {done} of {last.ranks} on {dist.get_world_size()}: {fingerprints(state())}")

    for step in range(done + 1, args.steps + 1):
        loss = model(batch(text, step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % args.every == 0 or step == args.steps:
            say(f"step {step}, loss {loss.item():.3f}: {fingerprints(state())}")
            with checkpoints.write(step) as w:
                millpond.torch.save(state(), w)
                w.attrs["loss"] = loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("directory", help="the store")
    parser.add_argument("--text", type=Path, default=Path(__file__).resolve().parents[2] / "LICENSE")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--every", type=int, default=20, help="steps between checkpoints")
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--width", type=int, default=128, help="a multiple of 32")
    args = parser.parse_args()
    if not args.text.is_file() or args.text.stat().st_size <= CONTEXT:
        parser.error(f"{args.text} is no file of more than {CONTEXT} bytes")
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8).long()

    dist.init_process_group("gloo")
    with millpond.open(
        args.directory, group="train", rank=dist.get_rank(), size=dist.get_world_size()
    ) as store:
        train(store.stream("checkpoints", keep=2), text, args)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
