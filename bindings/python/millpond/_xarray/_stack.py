"""One variable of all steps, as an array that is read on demand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from .._arrays import Array
from .._errors import Invalid
from ._source import Seen, Source, take

_EXACT_INTEGER_MAX = 2**53


class Stack(BackendArray):
    """Where a step lacks the variable, or has it shorter than `lengths`, it reads as NaN."""

    def __init__(self, source: Source, name: str, steps: Sequence[Seen], lengths: Sequence[int]) -> None:
        self._source = source
        self._name = name
        # Each dask task gets a copy, so leave out the other variables.
        self._steps = [
            step._replace(forms={name: step.forms[name]}) if name in step.forms else None for step in steps
        ]
        self.shape = (len(steps), *lengths)
        forms = [step and step.forms[name] for step in self._steps]
        elements = {form.element for form in forms if form}
        dtype = np.result_type(*("float32" if element == "bfloat16" else element for element in elements))
        has_gaps = any(form is None or form.shape != tuple(lengths) for form in forms)
        self.dtype = np.promote_types(dtype, np.float32) if has_gaps and dtype.kind in "biu" else dtype

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, indexing.BasicIndexer | indexing.OuterIndexer):
            # xarray's adapter fails on a backward slice that is empty.
            terms = zip(key.tuple, self.shape, strict=True)
            key = type(key)(tuple(term if len(_pick(term, n)) else slice(0) for term, n in terms))
        support = indexing.IndexingSupport.OUTER_1VECTOR
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[int | slice | Array, ...]) -> Array:
        """`key` has a term for each axis: integers, ascending slices, and at most one ascending array."""
        picks = [_pick(term, length) for term, length in zip(key, self.shape, strict=True)]
        out = np.empty([len(pick) for pick in picks], self.dtype)
        for row, position in enumerate(picks[0] if out.size else ()):
            self._read_step(self._steps[position], picks[1:], out[row, ...])
        return out.squeeze(tuple(axis for axis, term in enumerate(key) if isinstance(term, int | np.integer)))

    def _read_step(self, seen: Seen | None, picks: list[range | Array], out: Array) -> None:
        if seen is None:
            out[...] = np.nan
            return
        element, shape, _ = seen.forms[self._name]
        picks = [_below(pick, length) for pick, length in zip(picks, shape, strict=True)]
        corner: tuple[Any, ...] = (*(slice(len(pick)) for pick in picks), ...)
        inside = out[corner]
        if inside.shape != out.shape:
            out[...] = np.nan
        if not inside.size:
            return
        with self._source.reopen(seen, self._name) as step:
            variable = step[self._name]
            if element == out.dtype.name and all(isinstance(p, range) and p.step == 1 for p in picks):
                variable.read(inside, [pick[0] for pick in picks])
                return
            key = [slice(p.start, p.stop, p.step) if isinstance(p, range) else p for p in picks]
            values = take(variable, key)
        if values.dtype.kind in "iu" and out.dtype.kind in "fc" and not _fits_a_float(values):
            raise Invalid(
                f'"{self._name}" has gaps or several types, so it reads as {out.dtype}, which would round '
                f"its integers in step {seen.number}; open that step alone with steps={seen.number}"
            )
        inside[...] = values


def _pick(term: int | slice | Array, length: int) -> range | Array:
    if isinstance(term, np.ndarray):
        return term
    if isinstance(term, slice):
        return range(length)[term]
    index = range(length)[term]
    return range(index, index + 1)


def _below(pick: range | Array, length: int) -> range | Array:
    if isinstance(pick, range):
        return range(pick.start, min(pick.stop, length), pick.step)
    return pick[: np.searchsorted(pick, length)]


def _fits_a_float(values: Array) -> bool:
    return not values.size or max(-int(values.min()), int(values.max())) <= _EXACT_INTEGER_MAX
