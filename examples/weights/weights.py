"""Put a real model's weights through a step, and check that they come back equal.

Needs `pip install huggingface_hub safetensors`, and downloads 350 MB the first time.
"""

import argparse
import sys
import time

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import millpond


def compare(step: millpond.Step, weights: dict[str, np.ndarray], source: str) -> None:
    if step.keys() != weights.keys():
        sys.exit(f"the {source} has other tensors than were written")
    for name, tensor in weights.items():
        back = step[name][...]
        if (back.dtype, back.shape) != (tensor.dtype, tensor.shape) or back.tobytes() != tensor.tobytes():
            sys.exit(f"{name} came back changed from the {source}")
    print(f"All came back equal from the {source}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="the store; each run adds a step and keeps only that")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="one with a model.safetensors")
    args = parser.parse_args()
    weights = load_file(hf_hub_download(args.model, "model.safetensors"))

    with millpond.open(args.directory) as store:
        # Lazy, so that the first comparison is certain to read the buffer.
        stream = store.stream("weights", keep=1, drain="lazy")
        number = max(stream, default=-1) + 1
        began = time.perf_counter()
        with stream.write(number) as w:
            w.attrs["model"] = args.model
            for name, tensor in weights.items():
                # Nothing changes the tensors meanwhile, so they can be copied in the background.
                w.put(name, tensor, copy=False)
        blocked = time.perf_counter() - began
        mebibytes = sum(tensor.nbytes for tensor in weights.values()) / 2**20
        print(f"Handed over {len(weights)} tensors, {mebibytes:.0f} MiB, in {blocked * 1000:.1f} ms.")
        w.wait()
        compare(stream[number], weights, "buffer")

    with millpond.open(args.directory, mode="r") as store:
        compare(store.stream("weights")[number], weights, "directory")


if __name__ == "__main__":
    main()
