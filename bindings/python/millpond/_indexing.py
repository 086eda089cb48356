"""NumPy's indexing, over an array that can be read only in boxes."""

from __future__ import annotations

import contextlib
import math
import operator
import reprlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Array
from ._errors import Invalid, InvalidIndex

# The most that a strided or fancy read holds beside its result.
BOX_BYTES_MAX = 32 << 20

# Fills an array from the box that has its shape and the given start.
ReadBox = Callable[[Array, Sequence[int]], None]


class _Axis(NamedTuple):
    """What an index takes along one axis."""

    pick: range | int | Array
    stored: bool = True  # None and a lone boolean index an axis of length 1 that the variable lacks.


def take(key: Any, shape: tuple[int, ...], dtype: np.dtype[Any], read: ReadBox) -> Any:
    """What `array[key]` would give."""
    terms = [_term(term) for term in (key if isinstance(key, tuple) else (key,))]
    axes = _axes(terms, shape)
    stored = [number for number, axis in enumerate(axes) if axis.stored]

    def read_box(out: Array, start: Sequence[int]) -> None:
        drop_added = [slice(None) if axis.stored else 0 for axis in axes]
        read(out[(*drop_added, ...)], [start[number] for number in stored])

    picks = [axis.pick for axis in axes]
    ranges = [len(pick) for pick in picks if isinstance(pick, range)]
    if not any(isinstance(pick, np.ndarray) for pick in picks):
        boxed = [range(pick, pick + 1) if isinstance(pick, int) else pick for pick in picks]
        out = np.empty([len(pick) for pick in boxed], dtype)
        _gather(read_box, boxed, out, None)
        out = out.reshape(ranges)
        return out if ranges or any(term is ... for term in terms) else out[()]

    # Arrays, and the integers beside them, together name a list of points.
    try:
        points = np.broadcast_shapes(*(np.shape(pick) for pick in picks if not isinstance(pick, range)))
    except ValueError:
        raise InvalidIndex("the index arrays' shapes cannot be broadcast together") from None
    flat = [pick if isinstance(pick, range) else np.broadcast_to(pick, points).ravel() for pick in picks]
    out = np.empty((math.prod(points), *ranges), dtype)
    _gather(read_box, flat, out, np.arange(len(out)))
    out = out.reshape((*points, *ranges))

    # The points' axes stand where their indices stood, or first if anything stood between those.
    fancy = [number for number, term in enumerate(terms) if isinstance(term, int | np.ndarray)]
    together = fancy[-1] - fancy[0] < len(fancy)
    place = [isinstance(pick, range) for pick in picks].index(False) if together else 0
    return np.moveaxis(out, range(len(points)), range(place, place + len(points)))


def _term(term: Any) -> Any:
    """One entry of a key as None, an ellipsis, a slice, an integer or an array."""
    if term is None or term is ... or isinstance(term, slice):
        return term
    if not isinstance(term, bool | np.bool_):
        with contextlib.suppress(TypeError):
            return operator.index(term)
    with contextlib.suppress(ValueError):
        array = np.asarray(term)
        if array.dtype.kind in "biu":
            return array
        if array.size == 0 and not isinstance(term, np.ndarray):
            return array.astype(np.intp)
    raise InvalidIndex(
        f"{reprlib.repr(term)} is no index; use integers, slices, ..., None, or integer or boolean arrays"
    )


def _is_mask(term: Any) -> bool:
    return isinstance(term, np.ndarray) and term.dtype.kind == "b"


def _axes(terms: list[Any], shape: tuple[int, ...]) -> list[_Axis]:
    ellipses = sum(term is ... for term in terms)
    if ellipses > 1:
        raise InvalidIndex("an index can have only one ellipsis")
    used = sum(term.ndim if _is_mask(term) else term is not None and term is not ... for term in terms)
    if used > len(shape):
        raise InvalidIndex(f"the index is for {used} axes, but the shape is {shape}")

    axes: list[_Axis] = []
    for term in terms if ellipses else [*terms, ...]:
        at = sum(axis.stored for axis in axes)
        if term is None:
            axes.append(_Axis(range(1), stored=False))
        elif term is ...:
            axes += [_Axis(range(length)) for length in shape[at : at + len(shape) - used]]
        elif isinstance(term, slice):
            try:
                axes.append(_Axis(range(shape[at])[term]))
            except (TypeError, ValueError) as error:
                raise Invalid(f"{term}: {error}") from None
        elif _is_mask(term):
            if term.shape != shape[at : at + term.ndim]:
                raise InvalidIndex(f"a mask of shape {term.shape} does not fit axis {at} of shape {shape}")
            axes += [_Axis(pick, stored=term.ndim > 0) for pick in np.atleast_1d(term).nonzero()]
        else:
            axes.append(_Axis(_positions(term, at, shape[at])))
    return axes


def _positions(term: int | Array, axis: int, length: int) -> int | Array:
    """Indices counted from the start of the axis."""
    extremes = [term] if isinstance(term, int) else [int(term.min()), int(term.max())] if term.size else []
    for index in extremes:
        if not -length <= index < length:
            raise InvalidIndex(f"index {index} is outside axis {axis}, which has length {length}")
    return (term if isinstance(term, int) else term.astype(np.intp)) % max(length, 1)


def _gather(read: ReadBox, picks: Sequence[range | Array], out: Array, rows: Array | None) -> None:
    """Fill `out`, halving the picks until the box around them is small.

    `out` has an axis for each range. If some picks are coordinates of points, it has one more in front,
    and `rows` says where on that each point goes.
    """
    if any(len(pick) == 0 for pick in picks):
        return
    ends = [sorted((p[0], p[-1])) if isinstance(p, range) else (int(p.min()), int(p.max())) for p in picks]
    start = [low for low, _ in ends]
    count = [high - low + 1 for low, high in ends]
    ranges = {axis: pick for axis, pick in enumerate(picks) if isinstance(pick, range)}

    if rows is None and tuple(count) == out.shape:
        backwards = tuple(axis for axis, pick in ranges.items() if pick.step < 0)
        read(np.flip(out, backwards) if backwards else out, start)
    elif math.prod(count) * out.itemsize <= BOX_BYTES_MAX:
        box = np.empty(count, out.dtype)
        read(box, start)
        points = {axis: pick - start[axis] for axis, pick in enumerate(picks) if not isinstance(pick, range)}
        key: tuple[Any, ...] = (*points.values(), *(slice(None, None, r.step) for r in ranges.values()))
        out[... if rows is None else rows] = box.transpose([*points, *ranges])[key]
    else:
        # Cutting the slowest axis leaves boxes that lie together in storage.
        axis = next(axis for axis, length in enumerate(count) if length > 1)
        pick = picks[axis]
        if isinstance(pick, range):
            before = (slice(None),) * (list(ranges).index(axis) + (rows is not None))
            for half in (slice(len(pick) // 2), slice(len(pick) // 2, None)):
                _gather(read, [*picks[:axis], pick[half], *picks[axis + 1 :]], out[(*before, half)], rows)
        else:
            assert rows is not None
            lower = pick < start[axis] + count[axis] // 2
            for side in (lower, ~lower):
                _gather(read, [p if isinstance(p, range) else p[side] for p in picks], out, rows[side])
