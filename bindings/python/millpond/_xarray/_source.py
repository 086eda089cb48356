"""What a dataset knows of its stream, and how it gets back to a step without holding it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .. import _indexing, _store
from .._arrays import Array
from .._errors import Conflict, NotFound
from .._step import Step, Variable


def take(variable: Variable, key: Sequence[slice | Array]) -> Array:
    """`variable[key]`, with bfloat16 as the equal float32, since neither pandas nor netCDF knows it."""
    native = variable._native
    if native.dtype() != "bfloat16":
        return np.asarray(variable[(*key, ...)])
    bits = _indexing.take(
        (*key, ...),
        variable.shape,
        np.dtype(np.uint16),
        lambda box, start: native.read(box, "bfloat16", start),
    )
    return np.asarray(bits.astype(np.uint32) << np.uint32(16)).view(np.float32)


class Form(NamedTuple):
    """A variable as one step has it."""

    element: str
    shape: tuple[int, ...]
    dims: tuple[str, ...]

    @staticmethod
    def of(variable: Variable) -> Form:
        return Form(variable._native.dtype(), variable.shape, variable.dims)


class Seen(NamedTuple):
    """A step as it was when the dataset was opened."""

    number: int
    # As JSON text.
    attrs: dict[str, str]
    forms: dict[str, Form]

    @staticmethod
    def of(step: Step, known: dict[Form, Form]) -> Seen:
        """`known` lets a long stream's steps share their forms."""
        forms = {name: known.setdefault(form := Form.of(step[name]), form) for name in step}
        return Seen(step.number, dict(step._native.attrs()), forms)


class Source:
    """A stream by name. It opens its store again after `close`, a fork or pickling."""

    def __init__(self, store: _store.Store, stream: str) -> None:
        self.stream = stream
        self._path = store.path
        self._opened: tuple[int, _store.Store] | None = (os.getpid(), store)

    def reopen(self, seen: Seen, name: str) -> Step:
        """The step, if it is still the one that was seen. The caller closes it."""
        opened = self._opened
        if opened is None or opened[0] != os.getpid():
            opened = self._opened = (os.getpid(), _store.open(self._path, mode="r"))
        title = f'step {seen.number} of "{self.stream}"'
        try:
            step = opened[1].stream(self.stream)[seen.number]
        except NotFound as cause:
            gone = NotFound(
                f"{title} has been displaced or removed since the dataset was opened; "
                "open it again, and load() what must outlast `keep`"
            )
            gone.step = seen.number
            raise gone from cause
        if dict(step._native.attrs()) == seen.attrs and (
            name in step and Form.of(step[name]) == seen.forms[name]
        ):
            return step
        step.close()
        changed = Conflict(f"{title} has been written again since the dataset was opened; open it again")
        changed.step = seen.number
        raise changed

    def close(self) -> None:
        # The store closes once no read is using it.
        self._opened = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": None}
