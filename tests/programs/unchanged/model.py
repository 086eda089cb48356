"""PyTorch's checkpoints: `write` saves them, and `read` loads and checks them."""

import os
import sys

import torch

torch.manual_seed(1)
state = torch.nn.Sequential(torch.nn.Linear(700, 500), torch.nn.Linear(500, 10)).state_dict()
if sys.argv[1] == "write":
    torch.save(state, "model.tmp")
    os.replace("model.tmp", "model.pt")
    with open("by_handle.pt", "wb") as file:
        torch.save(state, file)
else:
    for name in ("model.pt", "by_handle.pt"):
        loaded = torch.load(name)
        assert all(torch.equal(loaded[key], tensor) for key, tensor in state.items())
        print(name, list(loaded))
