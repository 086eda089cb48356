"""One rank's share of a checkpoint, and putting it into a step."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.tensor import DTensor

from .. import _arrays, _native
from .._errors import Invalid
from .._writer import Writer
from . import _format

_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_WHOLE: _native._Placement = (False, None, None, None, None)


class _Block(NamedTuple):
    item: WriteItem
    name: str
    placement: _native._Placement


class Share:
    """What a final plan gives this rank to write. It holds no tensor, and serves any number of steps."""

    def __init__(self, plan: SavePlan) -> None:
        paths: dict[str, Any] = plan.planner_data if isinstance(plan.planner_data, dict) else {}
        self._blocks: list[_Block] = []
        lines = []
        for item in plan.items:
            key, data = item.index.fqn, item.tensor_data
            placement, is_first = _WHOLE, True
            if data is not None and data.size.numel() == 0:
                placement = (False, list(data.size), [0] * len(data.size), None, None)
            elif data is not None and data.chunk.sizes != data.size:
                if data.chunk.sizes.numel() == 0:
                    continue
                placement = (False, list(data.size), list(data.chunk.offsets), None, None)
                is_first = not any(data.chunk.offsets)
            self._blocks.append(_Block(item, _format.variable_name(key), placement))
            if is_first:
                path = paths.get(key)
                path = (
                    path if isinstance(path, tuple) and all(isinstance(p, str | int) for p in path) else None
                )
                lines.append(_format.index_line(key, data and data.properties.dtype, path))
        self._index = b"".join(lines)

    def put(self, planner: SavePlanner, writer: Writer, copy: bool) -> None:
        writer.attrs[_format.VERSION_ATTRIBUTE] = _format.VERSION
        writer.append(_format.INDEX, self._index)
        with torch.no_grad():
            for item, name, placement in self._blocks:
                data = _resolve(planner, item)
                if item.tensor_data is None:
                    data = data.getvalue()
                elif data.shape == item.tensor_data.chunk.sizes:
                    data = _format.storable(data)
                else:
                    planned = tuple(item.tensor_data.chunk.sizes)
                    raise Invalid(
                        f"this rank's shard of {item.index.fqn!r} has the shape {tuple(data.shape)}, "
                        f"where its placement gives {planned}"
                    )
                array, element = _arrays.as_array(data, name)
                writer._native.put(name, array, element, placement, copy)


def plain_tensor(value: Any) -> torch.Tensor | None:
    """An ordinary tensor itself, or an ordinary DTensor's shard. A planner takes far longer to find that."""
    local = value._local_tensor if type(value) is DTensor else value
    return local if type(local) in _PLAIN_TENSORS else None


def _resolve(planner: SavePlanner, item: WriteItem) -> Any:
    if type(planner) is DefaultSavePlanner:
        tensor = plain_tensor(planner.state_dict[item.index.fqn])
        if tensor is not None:
            return tensor
    return planner.resolve_data(item)
