"""One rank's share of a checkpoint, and putting it into a step."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.tensor import DTensor

from .. import _arrays, _native
from .._arrays import Array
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
                lines.append(_format.index_line(key, data and data.properties.dtype, paths.get(key)))
        self._index = b"".join(lines)

    def put(self, planner: SavePlanner, writer: Writer, copy: bool) -> None:
        writer.attrs[_format.VERSION_ATTRIBUTE] = _format.VERSION
        writer.append(_format.INDEX, self._index)
        put = writer._native.put
        with torch.no_grad():
            # Every copy empties the caches, so the interpreter's work is several times faster before them.
            views = [_view(planner, block) for block in self._blocks]
            for block, view in zip(self._blocks, views, strict=True):
                array, element = view or _as_array(planner.resolve_data(block.item), block)
                put(block.name, array, element, block.placement, copy)


def plain_tensor(value: Any) -> torch.Tensor | None:
    """An ordinary tensor itself, or an ordinary DTensor's shard. A planner takes far longer to find that."""
    local = value._local_tensor if type(value) is DTensor else value
    return local if type(local) in _PLAIN_TENSORS else None


def _view(planner: SavePlanner, block: _Block) -> tuple[Array, str] | None:
    """None for what may take memory to resolve, such as a tensor on a device."""
    if type(planner) is not DefaultSavePlanner:
        return None
    tensor = plain_tensor(planner.state_dict[block.item.index.fqn])
    return _as_array(tensor, block) if tensor is not None and tensor.is_cpu else None


def _as_array(data: Any, block: _Block) -> tuple[Array, str]:
    planned = block.item.tensor_data
    if planned is None:
        return _arrays.as_array(data.getvalue(), block.name)
    if data.shape != planned.chunk.sizes:
        raise Invalid(
            f"this rank's shard of {block.item.index.fqn!r} has the shape {tuple(data.shape)}, "
            f"where its placement gives {tuple(planned.chunk.sizes)}"
        )
    return _arrays.as_array(_format.storable(data), block.name)
