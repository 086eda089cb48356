"""Tensors given to `put`. This Python has no ml_dtypes."""

import pytest
import torch

import millpond


def stored(stream, value):
    with stream.write(len(stream)) as w:
        w.put("a", value)
    w.wait()
    return stream[w.number]["a"]


def test_views_and_tensors_with_gradients(stream):
    grid = torch.arange(12.0).reshape(3, 4)
    z = torch.complex(grid, grid + 1)
    tensors = [grid.T[::2], grid[0].expand(2, 4), grid[1, 2], grid[:0], grid > 3, grid.half(), z.conj()]
    tensors += [z.conj().imag, torch.nn.Parameter(grid), torch.nn.Parameter(grid) * 2]
    for tensor in tensors:
        back = torch.from_numpy(stored(stream, tensor).read())
        torch.testing.assert_close(back, tensor, rtol=0, atol=0)


class OnlyDLPack:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


@pytest.mark.parametrize("wrap", [torch.nn.Parameter, OnlyDLPack])
def test_bfloat16(stream, wrap):
    variable = stored(stream, wrap(torch.tensor([[1, 0], [-2, 0]], dtype=torch.bfloat16).T))
    assert "bfloat16" in repr(variable)
    millpond._arrays.numpy_type.cache_clear()
    with pytest.warns(RuntimeWarning, match="ml_dtypes"):
        assert variable[0].tolist() == [0x3F80, 0xC000]


def test_what_has_no_dense_elements_is_refused(stream):
    refused = {
        "meta": torch.empty(2, device="meta"),
        "to_dense": torch.eye(2).to_sparse(),
        "Float8": torch.zeros(2, dtype=torch.float8_e5m2),
        "detach": [torch.ones(2, requires_grad=True)],
    }
    for cause, value in refused.items():
        with pytest.raises(millpond.Invalid, match=f'"a".*{cause}'), stream.write(0) as w:
            w.put("a", value)
