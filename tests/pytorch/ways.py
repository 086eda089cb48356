"""Each way to save, until the step has committed, and to load."""

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from millpond.torch import StorageReader, StorageWriter, load, save


def direct_save(state, stream, number):
    with stream.write(number) as w:
        save(state, w)
    w.wait()


def dcp_save(state, stream, number):
    dcp.save(state, storage_writer=StorageWriter(stream, number))


def async_save(state, stream, number):
    dcp.async_save(state, storage_writer=StorageWriter(stream, number)).result()


def dcp_load(state, step):
    dcp.load(state, storage_reader=StorageReader(step))


SAVES = [direct_save, dcp_save, async_save]
LOADS = [load, dcp_load]


def assert_same(got, expected):
    """Equal in structure, types and bits."""
    if isinstance(expected, dict):
        assert got.keys() == expected.keys()
        for key in expected:
            assert_same(got[key], expected[key])
    elif isinstance(expected, list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, torch.Tensor):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert bits(got) == bits(expected)
    else:
        assert got == expected


def bits(tensor):
    local = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    return local.detach().flatten().clone().view(torch.uint8).numpy().tobytes()
