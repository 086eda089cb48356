"""Reading a checkpoint."""

from __future__ import annotations

import io
import os
import reprlib
from collections.abc import MutableMapping
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner import LoadItemType

from .. import _arrays
from .._errors import Invalid
from .._step import Step, Variable
from . import _format, _planning


def load(state: MutableMapping[str, Any], step: Step, *, strict: bool = True) -> None:
    """Fill a state dict in place, as `torch.distributed.checkpoint.load` would, with no communication.

    The tensors may be sharded in any way. A key that is missing, or has another shape, fills nothing.

    Args:
        step: From `Stream.resume`, which gives every rank the same.
        strict: If false, leave alone what the checkpoint lacks.
    """
    reader = StorageReader(step)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=not strict)
    resolved = _planning.resolve_stateful(state)
    try:
        planner.set_up_planner(resolved, reader.read_metadata())
        plan = planner.create_local_plan()
    except (RuntimeError, TypeError, ValueError) as error:
        raise Invalid(
            f'the state does not fit step {step.number} of "{step._stream.name}": {error}'
        ) from None
    reader.read_data(plan, planner)
    for key, value in resolved.items():
        if _planning.is_stateful(state[key]):
            state[key].load_state_dict(value)
        else:
            state[key] = value


class StorageReader(dcp.StorageReader):
    """Makes `torch.distributed.checkpoint.load` read `step`, from the buffer or the directory."""

    def __init__(self, step: Step) -> None:
        if not isinstance(step, Step):
            hint = "; the stream has no checkpoint yet" if step is None else ""
            raise Invalid(f"a checkpoint is a step, from stream.resume(), not {reprlib.repr(step)}{hint}")
        self._step = step
        # Here, because `load` would swallow the error.
        self._metadata = _format.read_metadata(step)

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None and str(checkpoint_id) != str(self._step.number):
            raise Invalid(f"this reads step {self._step.number}; leave out checkpoint_id={checkpoint_id!r}")

    def read_metadata(self) -> dcp.Metadata:
        return self._metadata

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool) -> None:
        pass

    def prepare_local_plan(self, plan: dcp.LoadPlan) -> dcp.LoadPlan:
        return dcp.LoadPlan(plan.items, self._step.number, plan.planner_data)

    def prepare_global_plan(self, plans: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        numbers = sorted({plan.storage_data for plan in plans})
        if len(numbers) > 1:
            raise Invalid(f"the ranks would load different steps, {numbers}; resume() gives all the same")
        return plans

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> torch.futures.Future[None]:
        with torch.no_grad():
            for item in plan.items:
                key = item.storage_index.fqn
                variable = self._step[_format.variable_name(key)]
                if item.type == LoadItemType.BYTE_IO:
                    planner.load_bytes(item, io.BytesIO(variable.read().tobytes()))
                    continue
                target = planner.resolve_tensor(item).detach()
                if target.shape != item.lengths:
                    shapes = f"{tuple(target.shape)}, for a box of {tuple(item.lengths)}"
                    raise Invalid(f"the tensor to load {key!r} into has the shape {shapes}")
                dtype = self._metadata.state_dict_metadata[key].properties.dtype
                _read(variable, dtype, list(item.storage_offsets), target)
                planner.commit_tensor(item, target)
        done = torch.futures.Future()
        done.set_result(None)
        return done

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _read(variable: Variable, dtype: torch.dtype, start: list[int], target: torch.Tensor) -> None:
    is_plain = type(target) is torch.Tensor and target.is_cpu and target.layout == torch.strided
    in_place = is_plain and target.dtype == dtype and not (target.is_conj() or target.is_neg())
    box = target if in_place else torch.empty(target.shape, dtype=dtype, device="cpu")
    array, element = _arrays.as_array(_format.storable(box), variable.name)
    variable._native.read(array, element, start)
    if not in_place:
        target.copy_(box)
    elif not target.is_inference():
        # Autograd must see the change, as it would after `copy_`.
        torch.autograd.graph.increment_version(target)
