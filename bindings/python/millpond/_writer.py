"""Writing one step, or a sub-transaction of it."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Literal, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from . import _arrays, _native
from ._arguments import RANK_MAX, Lengths, Time, choice, integer, lengths, text, time_limit
from ._arrays import Array, Value
from ._attrs import Attrs
from ._errors import Invalid
from ._scope import Scope, Scoped, abort_reason

if TYPE_CHECKING:
    from ._stream import Stream

STAGES = ("copied", "committed", "drained")


class Writer(Scoped):
    """This rank's part of a step, from `Stream.write` or `Transaction.write`, or of a sub-transaction.

    Leaving a `with` block commits it, or aborts it on an exception. Dropping it uncommitted aborts it,
    unless it came from `Transaction.write`.
    """

    def __init__(
        self,
        native: _native.Writer,
        stream: Stream,
        number: int,
        scope: Scope,
        *,
        whole: Scope | None = None,
        parent: object = None,
        sub: str | None = None,
    ) -> None:
        self._native = native
        self._stream = stream
        self._number = number
        self._attrs = Attrs(native)
        self._scope = scope
        # What its abort aborts.
        self._whole = whole or scope
        # Dropping that would abort it.
        self._parent = parent
        self._sub = sub

    @property
    def number(self) -> int:
        """The step's number."""
        return self._number

    @property
    def attrs(self) -> MutableMapping[str, Any]:
        """The step's attributes: JSON values, NaN and NumPy scalars. The lowest rank's value wins."""
        return self._attrs

    @attrs.setter
    def attrs(self, values: Mapping[str, Any]) -> None:
        values = dict(values)
        self._attrs.clear()
        self._attrs.update(values)

    def put(
        self,
        name: str,
        array: Value,
        shape: Lengths | None = None,
        start: Lengths | None = None,
        *,
        fill: complex | np.generic | None = None,
        dims: str | Iterable[str] | None = None,
        copy: bool = True,
    ) -> None:
        """Write `array` as the block at `start` of a variable of `shape`, or as the whole variable.

        The array may have any strides and byte order, and may be changed once the call returns.
        It may be anything with DLPack or the buffer protocol; one on a device is first copied to the host.
        If several ranks put a whole variable, their contents must be equal.

        Args:
            name: The variable's name, in which "/" makes groups.
            fill: What holes between the blocks read as. Without it a hole aborts the step.
            dims: A name for each axis.
            copy: If false, return at once; leave the array alone until `wait("copied")`.
        """
        array, element = _arrays.as_array(array, text("a variable's name", name))
        self._native.put(name, array, element, _block(name, element, shape, start, fill, dims), bool(copy))

    def append(
        self, name: str, array: Value, *, dims: str | Iterable[str] | None = None, copy: bool = True
    ) -> None:
        """Write any number of rows, or bytes. All are joined along the first axis, in rank order.

        `dims` and `copy` are as for `put`.
        """
        array, element = _arrays.as_array(array, text("a variable's name", name))
        self._native.put(name, array, element, (True, None, None, None, _dims(dims)), bool(copy))

    def reserve(
        self,
        name: str,
        dtype: DTypeLike,
        count: Lengths,
        shape: Lengths | None = None,
        start: Lengths | None = None,
        *,
        fill: complex | np.generic | None = None,
        dims: str | Iterable[str] | None = None,
    ) -> Array:
        """Return an array of shape `count` inside the buffer, to compute a block into with no copy.

        Its contents are arbitrary at first. At commit it becomes read-only, and it stays readable for as
        long as it lives. Do not write through an earlier view of it then: NumPy cannot refuse that, and
        the pages are write-protected. The other arguments are as for `put`.
        """
        element = _arrays.named_element_type(dtype, text("a variable's name", name))
        count = lengths("count", count)
        native = self._native.reserve(name, element, count, _block(name, element, shape, start, fill, dims))
        dtype = _arrays.numpy_type(element).newbyteorder("<")
        memory = np.asarray(_Memory(native, self._stream, count, dtype.itemsize))
        array = memory.view(dtype)
        self._scope.keep(memory, array)
        return array

    def sub(
        self,
        name: str,
        ranks: Iterable[SupportsIndex] | None = None,
        *,
        count: SupportsIndex | None = None,
        optional: bool = False,
    ) -> Writer:
        """Begin a sub-transaction: a part of the step that only some ranks declare and write.

        It is checked on its own, and its `wait` gives its outcome before the step commits. After a failure
        or an abort, its ranks may begin it again under the same name.

        Args:
            ranks: Who takes part. A rank that is not among them gets `Denied`.
            count: Instead of `ranks`, how many take part.
            optional: If it fails, the rest commits, and `Step.missing` names it.
        """
        native = self._native.sub(
            text("a sub-transaction's name", name), _party(ranks, count), bool(optional)
        )
        return Writer(native, self._stream, self._number, Scope(self._scope), parent=self, sub=name)

    def commit(self) -> None:
        """Vote to commit. This waits for no other rank; `wait` gives the outcome."""
        self._scope.freeze()
        self._native.commit()

    def abort(self, reason: object = "no reason was given") -> None:
        """Abort it on every rank, whose `Aborted` error gives the `reason`.

        A step takes its transaction with it. A sub-transaction leaves its step open.
        """
        self._whole.freeze()
        self._native.abort(abort_reason(reason))
        self._whole.note_abort()

    def wait(
        self, until: Literal["copied", "committed", "drained"] = "committed", timeout: Time | None = None
    ) -> None:
        """Wait until the arrays are copied, the step is committed, or it is in the directory.

        "drained" forces a drain, and a step that displaces this one satisfies it. A sub-transaction
        is "committed" when all its parts are checked and have their copies; it is read only with its step.

        Raises:
            Aborted: The step did not commit.
            Timeout: The time ran out. The step may still commit.
        """
        self._native.wait(choice("until", until, STAGES), time_limit(timeout))

    def done(self) -> bool:
        """Whether the outcome is known, so that `wait()` would not block."""
        return self._native.done()

    def __del__(self) -> None:
        # The abort that follows write-protects the pages of reserved arrays.
        if self._whole is self._scope:
            self._scope.freeze()

    def __repr__(self) -> str:
        sub = "" if self._sub is None else f"the sub-transaction {self._sub!r} of "
        return f"<millpond.Writer of {sub}step {self._number} of {self._stream.name!r}>"


class _Memory:
    """The base of a reserved array, which keeps its pages mapped and its store open."""

    def __init__(self, native: _native.Reserved, stream: Stream, count: list[int], itemsize: int) -> None:
        self._owners = (native, stream)
        self.__array_interface__ = {
            "version": 3,
            "data": (native.address(), False),
            "shape": tuple(count),
            "typestr": f"|V{itemsize}",
        }


def _party(ranks: object, count: object) -> int | list[int]:
    if (ranks is None) == (count is None):
        raise Invalid("a sub-transaction needs either ranks=, a list of them, or count=")
    if count is not None:
        return integer("count", count, 1, RANK_MAX)
    if not isinstance(ranks, Iterable) or isinstance(ranks, str | bytes) or getattr(ranks, "ndim", 1) != 1:
        raise Invalid(f"ranks must be a list of ranks, not {reprlib.repr(ranks)}; for a number, give count=")
    return [integer("each of ranks", rank, most=RANK_MAX) for rank in ranks]


def _block(name: str, element: str, shape: Any, start: Any, fill: Any, dims: Any) -> _native._Placement:
    return (
        False,
        None if shape is None else lengths("shape", shape),
        None if start is None else lengths("start", start),
        None if fill is None else _arrays.fill_bytes(fill, element, name),
        _dims(dims),
    )


def _dims(dims: Any) -> list[str] | None:
    if dims is None:
        return None
    several = isinstance(dims, Iterable) and not isinstance(dims, str)
    return [text("a dimension's name", dim) for dim in (dims if several else [dims])]
