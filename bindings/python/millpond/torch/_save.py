"""Writing a checkpoint."""

from __future__ import annotations

import contextlib
import os
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn, SupportsIndex

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import AsyncStager

from .._arguments import integer
from .._errors import Error, Invalid, NotFound
from .._stream import Stream
from .._writer import Writer
from . import _format, _planning
from ._share import Share


def save(state: Mapping[str, Any], writer: Writer, *, process_group: Any = None, copy: bool = True) -> None:
    """Put a state dict into a step, as `torch.distributed.checkpoint.save` would divide it. Collective.

    The tensors may be changed once it returns. Committing is left to `writer`, which a failure aborts.

    Args:
        state: Tensors, DTensors, objects with `state_dict()` and anything that pickles, in nested dicts.
        writer: From `Stream.write` or `Transaction.write`.
        process_group: The processes that opened the store together, if they are not the default group.
        copy: If false, return at once; leave the tensors alone until `writer.wait("copied")`.
    """
    if not isinstance(writer, Writer):
        raise Invalid(f"save needs the writer from stream.write(n), not {reprlib.repr(writer)}")
    with _aborting(writer):
        planner, share = _planning.plan(state, writer._stream, process_group)
        share.put(planner, writer, bool(copy))


@contextlib.contextmanager
def _aborting(writer: Writer) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(Error):
            writer.abort(repr(error))
        raise


class StorageWriter(dcp.StorageWriter, AsyncStager):
    """Makes `torch.distributed.checkpoint.save` or `async_save` write step `number` of `stream`.

    `save` returns, and the future of `async_save` ends, when the step has committed. `async_save` stages
    straight into the buffer, so the tensors are copied once.

    Args:
        process_group: For that staging: the processes that opened the store together, if they are not the
            default group.
    """

    _synchronize_after_execute = False

    def __init__(self, stream: Stream, number: SupportsIndex, *, process_group: Any = None) -> None:
        if not isinstance(stream, Stream):
            raise Invalid(
                f"StorageWriter needs a stream, from store.stream(name), not {reprlib.repr(stream)}"
            )
        self._stream = stream
        self._number = integer("a step number", number)
        self._group = process_group
        self._staged: Writer | Exception | None = None
        self._uses_collectives = True

    def stage(self, state_dict: Mapping[str, Any]) -> dict[str, Any]:
        """Copy the state into the step. What `async_save` then saves is empty, and only commits that."""
        planner, share = _planning.plan(state_dict, self._stream, self._group)
        try:
            writer = self._stream.write(self._number)
            with _aborting(writer):
                share.put(planner, writer, copy=True)
            self._staged = writer
        except Exception as error:
            # The other ranks' threads will wait for this one's, so the future must bring the error.
            self._staged = error
        return {}

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        if checkpoint_id is not None and str(checkpoint_id) != str(self._number):
            self._refuse(f"this writes step {self._number}; leave out checkpoint_id={checkpoint_id!r}")

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._uses_collectives = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: dcp.SavePlan) -> dcp.SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        if self._uses_collectives and self._staged is None:
            _planning.check_ranks(self._stream.store, len(plans))
        return plans

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> torch.futures.Future[list[Any]]:
        is_default = type(planner) is dcp.DefaultSavePlanner and planner.flatten_state_dict
        if self._staged and not is_default:
            self._refuse(
                "async_save has staged with the default planner; for another, "
                "give async_stager=torch.distributed.checkpoint.staging.BlockingAsyncStager()"
            )
        writer, self._staged = self._staged, None
        if isinstance(writer, Exception):
            raise writer
        if writer is None:
            with self._stream.write(self._number) as writer:
                Share(plan).put(planner, writer, copy=True)
        else:
            writer.commit()
        writer.wait()
        done = torch.futures.Future()
        done.set_result([])
        return done

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        # After staging the planner has seen nothing, yet `async_save` answers with this.
        if not metadata.state_dict_metadata:
            with contextlib.suppress(NotFound), self._stream[self._number] as step:
                stored = _format.read_metadata(step)
                metadata.state_dict_metadata = stored.state_dict_metadata
                metadata.planner_data = stored.planner_data

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False

    def __reduce__(self) -> NoReturn:
        self._refuse("a StorageWriter cannot move to another process; let async_save use its thread")

    def _refuse(self, reason: str) -> NoReturn:
        """A staged step that stayed open would hold up all later ones."""
        writer, self._staged = self._staged, None
        with _aborting(writer) if isinstance(writer, Writer) else contextlib.nullcontext():
            raise Invalid(reason)
