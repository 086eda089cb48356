"""The default planner's division of a state dict among the ranks, kept for as long as it fits."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner, create_default_local_save_plan
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.planner import SavePlan

from .._errors import Invalid
from .._store import Store
from .._stream import Stream
from ._share import Share, plain_tensor

_PLAIN_VALUES = (bool, bytes, float, int, list, str, tuple, type(None))

# By stream: what the last plan depended on, and this rank's share of it.
_last: weakref.WeakKeyDictionary[Store, dict[str, tuple[object, Share]]] = weakref.WeakKeyDictionary()


def resolve_stateful(state: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise Invalid(f"the state must be a dict, not {type(state).__name__}; give {{'model': model}}")
    return {key: value.state_dict() if is_stateful(value) else value for key, value in state.items()}


def is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def check_ranks(store: Store, ranks: int) -> None:
    if ranks != store.size:
        raise Invalid(
            f"the process group has {ranks} ranks, and the store was opened for {store.size}; "
            "open it with group=, rank= and size= for the processes that save"
        )


def plan(state: Mapping[str, Any], stream: Stream, group: Any) -> tuple[DefaultSavePlanner, Share]:
    """Collective. While no rank's keys, shapes or sharding change, it costs one small reduction."""
    store = stream.store
    is_alone = store.size == 1
    if not is_alone:
        if not dist.is_initialized():
            raise Invalid(
                f"saving from {store.size} ranks needs torch.distributed.init_process_group() first"
            )
        check_ranks(store, dist.get_world_size(group))

    planner = DefaultSavePlanner(flatten_sharded_tensors=False)
    planned = _last.setdefault(store, {})
    last = planned.get(stream.name)
    # A rank that fails must still meet the others, and tell them.
    failure: Exception | None = None
    outline = None
    try:
        planner.set_up_planner(resolved := resolve_stateful(state))
        # That second pass over the state is for these alone.
        if any(issubclass(kind, ShardedTensor) for kind in set(map(type, planner.state_dict.values()))):
            planner.flatten_sharded_tensors = True
            planner.set_up_planner(resolved)
        outline = (
            planner.mappings,
            [(key, _outline(key, value)) for key, value in planner.state_dict.items()],
        )
    except Exception as error:
        failure = error
    fits = last is not None and last[0] == outline
    if (fits if is_alone else _on_all_ranks(fits, group)) and last:
        return planner, last[1]

    planned.pop(stream.name, None)
    try:
        own = planner.create_local_plan() if failure is None else repr(failure)
    except Exception as error:
        failure, own = error, repr(error)
    final = _divide(planner, [own])[0] if is_alone else _exchange(planner, own, group)
    if isinstance(final, str):
        raise Invalid(final) from failure
    planned[stream.name] = (outline, share := Share(final))
    return planner, share


def _outline(key: str, value: Any) -> object:
    """All that a plan takes from a value. The common kinds have a short cut."""
    if type(value) in _PLAIN_VALUES:
        return None
    if (tensor := plain_tensor(value)) is not None:
        return tensor.dtype, tensor.shape, None if tensor is value else value._spec
    return create_default_local_save_plan({key: value}, False).items


def _on_all_ranks(holds: bool, group: Any) -> bool:
    if "cpu:" in dist.get_backend_config(group):
        flag = torch.tensor(int(holds), device="cpu")
        dist.all_reduce(flag, dist.ReduceOp.MIN, group)
        return bool(flag)
    # This finds the group's device by itself, but takes two rounds.
    answers = [False] * dist.get_world_size(group)
    dist.all_gather_object(answers, holds, group)
    return all(answers)


def _exchange(planner: DefaultSavePlanner, own: SavePlan | str, group: Any) -> SavePlan | str:
    root = 0 if group is None else dist.get_global_rank(group, 0)
    plans = [own] * dist.get_world_size(group) if dist.get_rank() == root else None
    dist.gather_object(own, plans, root, group)
    final = [own]
    dist.scatter_object_list(final, plans and _divide(planner, plans), root, group)
    return final[0]


def _divide(planner: DefaultSavePlanner, plans: list[SavePlan | str]) -> list[SavePlan | str]:
    """Each rank's final plan, or for all of them the reason why there is none."""
    for rank, own in enumerate(plans):
        if isinstance(own, str):
            return [f"rank {rank} cannot save its state: {own}"] * len(plans)
    try:
        finals, metadata = planner.create_global_plan(plans)
    except Exception as error:
        return [f"the ranks' states make no one checkpoint: {error!r}"] * len(plans)
    for key, item in metadata.state_dict_metadata.items():
        is_tensor = isinstance(item, TensorStorageMetadata)
        if is_tensor and sum(chunk.sizes.numel() for chunk in item.chunks) < item.size.numel():
            advice = "open the store with group=, rank= and size= for all processes"
            return [f"{key!r} has shards on processes that do not save; {advice}"] * len(plans)
    return list(finals)
