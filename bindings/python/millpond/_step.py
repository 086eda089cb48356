"""Reading a committed step."""

from __future__ import annotations

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from . import _arrays, _indexing, _native
from ._arguments import RANK_MAX, Lengths, integer, lengths, text
from ._arrays import Array
from ._errors import Invalid

if TYPE_CHECKING:
    from ._stream import Stream


class Step(Mapping[str, "Variable"]):
    """A committed step: a mapping from names to variables, which is true even when it is empty.

    Through a server it stays readable until it is closed or dropped, whatever `keep` removes.
    """

    def __init__(self, native: _native.Step, stream: Stream) -> None:
        self._native = native
        self._stream = stream

    @property
    def number(self) -> int:
        """The step's number."""
        return self._native.number()

    @property
    def ranks(self) -> int:
        """The size of the group that wrote it."""
        return self._native.ranks()

    @property
    def missing(self) -> Missing:
        """The sub-transactions and ranks that it committed without. Their parts read as the fill, or 0."""
        subs, ranks = self._native.missing()
        return Missing([*subs, *ranks])

    @functools.cached_property
    def attrs(self) -> dict[str, Any]:
        """A copy of its attributes."""
        return {name: json.loads(value) for name, value in self._native.attrs()}

    def close(self) -> None:
        """Let go of the step's room in the buffer. Its variables can no longer be read."""
        self._native.close()

    def __getitem__(self, name: str) -> Variable:
        return Variable(self._native.variable(text("a variable's name", name)), self, name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __bool__(self) -> bool:
        return True

    # A handle equals only itself; Mapping would compare variables, which are handles too.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __enter__(self) -> Step:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<millpond.Step {self.number} of {self._stream.name!r}, {len(self)} variables>"

    @functools.cached_property
    def _names(self) -> dict[str, None]:
        return dict.fromkeys(self._native.keys())


class Missing(tuple[str | int, ...]):
    """The names of the sub-transactions that a step lacks, and then the ranks. Empty for a whole step."""

    __slots__ = ()

    @property
    def subs(self) -> list[str]:
        """The sub-transactions that failed, sorted."""
        return [item for item in self if isinstance(item, str)]

    @property
    def ranks(self) -> list[int]:
        """The ranks that a partial transaction went on without, ascending."""
        return [item for item in self if isinstance(item, int)]


class Block(NamedTuple):
    """A box of a variable that one call on one rank wrote."""

    rank: int
    start: tuple[int, ...]
    shape: tuple[int, ...]


class Variable:
    """An array in a step. Index it as in NumPy to read; the result is the caller's own copy."""

    def __init__(self, native: _native.Variable, step: Step, name: str) -> None:
        self._native = native
        self._step = step
        self._name = name
        self._shape = tuple(native.shape())

    @property
    def name(self) -> str:
        """Its name in the step."""
        return self._name

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole array."""
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The element type. Without ml_dtypes, bfloat16 appears as its bits in uint16, with a warning."""
        return _arrays.numpy_type(self._native.dtype())

    @property
    def dims(self) -> tuple[str, ...]:
        """A name for each axis."""
        return tuple(self._native.dims())

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._shape)

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._shape)

    @property
    def nbytes(self) -> int:
        """The size of the whole array in memory."""
        return self.size * self.dtype.itemsize

    @property
    def blocks(self) -> list[Block]:
        """The boxes that were written, in rank order."""
        return [Block(rank, tuple(start), tuple(count)) for rank, (start, count) in self._native.blocks()]

    def read(self, out: Array | None = None, start: Lengths | None = None) -> Array:
        """Read the box at `start` (default: the origin) that has the shape of `out`, and return `out`.

        `out` must have the variable's type, and may have any strides and byte order. Without it, all from
        `start` onwards is read into a new array.
        """
        start = [0] * self.ndim if start is None else lengths("start", start)
        if len(start) != self.ndim:
            raise Invalid(f'start={tuple(start)} does not fit "{self._name}", whose shape is {self._shape}')
        if out is None:
            out = np.empty([max(n - at, 0) for n, at in zip(self._shape, start, strict=True)], self.dtype)
        elif not isinstance(out, np.ndarray):
            raise Invalid(f"out must be a NumPy array, not {type(out).__name__}")
        _arrays.refuse_mask(out, self._name)
        self._read_box(out, start)
        return out

    def of_rank(self, rank: int) -> Array:
        """What one rank wrote: no rows if it wrote nothing, `Invalid` if its blocks make no one box."""
        start, count = self._native.region_of_rank(integer("rank", rank, most=RANK_MAX))
        return self.read(np.empty(count, self.dtype), start)

    def __getitem__(self, key: Any) -> Any:
        return _indexing.take(key, self._shape, self.dtype, self._read_box)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise Invalid(f'"{self._name}" cannot become an array without a copy')
        return np.asarray(self.read(), dtype)

    def __len__(self) -> int:
        if not self._shape:
            raise TypeError(f'"{self._name}" is a scalar, and has no length')
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        rows = max(1, _indexing.BOX_BYTES_MAX * len(self) // max(self.nbytes, 1))
        return (row for first in range(0, len(self), rows) for row in self[first : first + rows])

    def __bool__(self) -> bool:
        return bool(self._only_element())

    def __int__(self) -> int:
        return int(self._only_element())

    def __float__(self) -> float:
        return float(self._only_element())

    def __complex__(self) -> complex:
        return complex(self._only_element())

    def __repr__(self) -> str:
        return f"<millpond.Variable {self._name!r}, {self._native.dtype()}, shape {self._shape}>"

    def _only_element(self) -> Any:
        if self.size != 1:
            raise Invalid(f'"{self._name}" has {self.size} elements, so it is no single value')
        return self.read().item()

    def _read_box(self, out: Array, start: Sequence[int]) -> None:
        own_type = out.dtype == self.dtype
        element = self._native.dtype() if own_type else _arrays.element_type(out.dtype, "out")
        self._native.read(out, element, start)
