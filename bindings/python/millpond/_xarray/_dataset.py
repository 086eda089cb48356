"""Laying a stream's steps out as one dataset."""

from __future__ import annotations

import contextlib
import os
import reprlib
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np
import xarray
from xarray.core import indexing

from .. import _store
from .._arguments import integer, text
from .._arrays import Array
from .._errors import Invalid, NotFound
from .._step import Step, Variable
from .._stream import Stream
from . import _attributes
from ._source import Form, Seen, Source, take
from ._stack import Stack

STEP = "step"


def open_dataset(path: Any, group: str | None, steps: Any, dropped: set[str]) -> xarray.Dataset:
    store = _store.open(os.path.expanduser(path) if isinstance(path, str | os.PathLike) else path, mode="r")
    name, _, inner = text("group", "" if group is None else group).strip("/").partition("/")
    stream = store.stream(_stream_name(store, name))
    prefix = f"{inner}/" if inner else ""

    seen: list[Seen] = []
    known: dict[Form, Form] = {}
    # Variables that are named after their dimension: the values, or None once two steps have differed.
    axes: dict[str, Array | None] = {}
    for step in _chosen(stream, steps):
        with step:
            seen.append(Seen.of(step, known))
            for name, form in seen[-1].forms.items():
                if name.startswith(prefix) and _is_axis(name.removeprefix(prefix), form, dropped):
                    _compare(axes, step[name])
    return _lay_out(Source(store, stream.name), seen, axes, prefix, dropped)


def _stream_name(store: _store.Store, name: str) -> str:
    names = store.streams()
    if name in names or (not name and len(names) == 1):
        return name or names[0]
    choices = f"give group= one of {', '.join(map(repr, names))}" if names else "it has none yet"
    if name or not names:
        raise NotFound(f"{store.path} has no stream{f' {name!r}' if name else ''}; {choices}")
    raise Invalid(f"{store.path} has several streams; {choices}")


def _chosen(stream: Stream, steps: Any) -> Iterator[Step]:
    if not (steps is None or isinstance(steps, slice)):
        several = isinstance(steps, Iterable) and getattr(steps, "ndim", 1) != 0
        for number in sorted(
            {integer("each of steps", number) for number in (steps if several else [steps])}
        ):
            yield stream[number]
        return
    listed = stream.steps()
    try:
        numbers = sorted(listed[steps or slice(None)])
    except (TypeError, ValueError) as error:
        raise Invalid(f"steps={steps}: {error}") from None
    is_empty = True
    for number in numbers:
        # A writer may have displaced it meanwhile, or all of them.
        with contextlib.suppress(NotFound):
            yield stream[number]
            is_empty = False
    if is_empty and numbers and numbers[-1] == listed[-1] and (latest := stream.latest()):
        yield latest


def _is_axis(name: str, form: Form, dropped: set[str]) -> bool:
    return len(form.dims) == 1 and _flat(form.dims[0]) == _flat(name) != STEP and _is_kept(name, dropped)


def _is_kept(name: str, dropped: set[str]) -> bool:
    return dropped.isdisjoint((name, _flat(name)))


def _compare(axes: dict[str, Array | None], variable: Variable) -> None:
    if variable.name not in axes:
        axes[variable.name] = take(variable, ())
    elif (first := axes[variable.name]) is not None:
        is_same = first.shape == variable.shape and np.array_equal(first, take(variable, ()), equal_nan=True)
        axes[variable.name] = first if is_same else None


def _lay_out(
    source: Source, steps: list[Seen], axes: dict[str, Array | None], prefix: str, dropped: set[str]
) -> xarray.Dataset:
    stored = sorted({name for step in steps for name in step.forms if name.startswith(prefix)})
    if prefix and steps and not stored:
        raise NotFound(f'no variable of "{source.stream}" is in a group {prefix[:-1]!r}')
    labels = {name: _flat(name.removeprefix(prefix)) for name in stored}
    kept = [name for name in stored if _is_kept(name.removeprefix(prefix), dropped)]
    # Those whose names need no change have the first pick.
    kept.sort(key=lambda name: name != prefix + labels[name])
    dims = {name: _dims(name, labels[name], steps) for name in kept}
    lengths: dict[str, int] = {}
    for name in kept:
        for shape in {step.forms[name].shape for step in steps if name in step.forms}:
            for dim, length in zip(dims[name], shape, strict=True):
                lengths[dim] = max(length, lengths.get(dim, 0))

    coords: dict[str, Any] = {STEP: np.array([step.number for step in steps], np.int64)}
    variables: dict[str, xarray.Variable] = {}
    taken = {STEP, *lengths}
    for name in kept:
        label, shape = labels[name], tuple(lengths[dim] for dim in dims[name])
        if (axis := axes.get(name)) is not None and axis.shape == shape and label not in coords:
            # Neither pandas nor netCDF has float16.
            coords[label] = axis.astype(np.float32) if axis.dtype == np.float16 else axis
            continue
        label = _free(label, taken)
        taken.add(label)
        lazy = indexing.LazilyIndexedArray(Stack(source, name, steps, shape))
        encoding = {
            "preferred_chunks": {STEP: 1},
            **({"dtype": "float32"} if lazy.dtype == np.float16 else {}),
        }
        variables[label] = xarray.Variable((STEP, *dims[name]), lazy, encoding=encoding)

    attrs: dict[str, Any] = {}
    for name in sorted({name for step in steps for name in step.attrs}):
        texts = [step.attrs.get(name) for step in steps]
        if texts[0] is not None and len(set(texts)) == 1:
            attrs[_free(_flat(name), attrs)] = _attributes.constant(texts[0])
        if (values := _attributes.coordinate(texts)) is not None:
            label = _free(_flat(name), taken)
            taken.add(label)
            coords[label] = (STEP, values)

    dataset = xarray.Dataset(variables, coords, attrs).drop_vars(dropped, errors="ignore")
    dataset.set_close(source.close)
    return dataset


def _dims(name: str, label: str, steps: list[Seen]) -> tuple[str, ...]:
    """The names of a variable's axes in the dataset."""
    first_with = {step.forms[name].dims: step.number for step in reversed(steps) if name in step.forms}
    if len(first_with) > 1:
        found = " and ".join(f"{reprlib.repr(dims)} in step {number}" for dims, number in first_with.items())
        raise Invalid(
            f'"{name}" has the dimensions {found}, which make no one array; '
            f"give drop_variables={label!r}, or choose steps with steps="
        )
    leaf = name.rpartition("/")[2]
    names = [STEP]
    for axis, dim in enumerate(next(iter(first_with))):
        # Default names repeat between groups, with other lengths.
        names.append(_free(f"{label}_{axis}" if dim == f"{leaf}_{axis}" else _flat(dim), names))
    return tuple(names[1:])


def _flat(name: str) -> str:
    """netCDF allows no "/" in a name."""
    return name.replace("/", ".")


def _free(name: str, taken: Container[str]) -> str:
    while name in taken:
        name += "_"
    return name
