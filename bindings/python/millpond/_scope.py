"""What the Python half must know of a transaction, of the steps in it, and of their sub-transactions."""

from __future__ import annotations

import abc
import contextlib
import itertools
from types import TracebackType
from typing import TypeVar

from ._arrays import Array
from ._errors import Error

_REASON_CHARACTERS_MAX = 500

_serials = itertools.count()

_Self = TypeVar("_Self", bound="Scoped")


class Scope:
    """One of those, with all that is inside it.

    The scopes of a transaction share their state and do not refer to each other. So a step needs no
    handle, and no cycle keeps a store open.
    """

    def __init__(self, outer: Scope | None = None) -> None:
        self._serial = next(_serials)
        # Its own serial, and those of the scopes round it.
        self._path: tuple[int, ...] = (*(outer._path if outer else ()), self._serial)
        self._reserved: dict[tuple[int, ...], list[Array]] = outer._reserved if outer else {}
        self._aborted: set[int] = outer._aborted if outer else set()

    @property
    def is_aborted(self) -> bool:
        """Whether the program has aborted it, or one round it."""
        return not self._aborted.isdisjoint(self._path)

    def note_abort(self) -> None:
        self._aborted.add(self._serial)

    def keep(self, *arrays: Array) -> None:
        self._reserved.setdefault(self._path, []).extend(arrays)

    def freeze(self) -> None:
        """Make the reserved arrays read-only, before their pages are."""
        for path in list(self._reserved):
            if self._serial in path:
                for array in reversed(self._reserved.pop(path, [])):
                    array.flags.writeable = False


class Scoped(abc.ABC):
    """A handle on one of those. Leaving a `with` block commits it, or aborts it on an exception."""

    _scope: Scope

    @abc.abstractmethod
    def commit(self) -> None: ...

    @abc.abstractmethod
    def abort(self, reason: object) -> None: ...

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            with contextlib.suppress(Error):
                self.abort(repr(error))
        elif not self._scope.is_aborted:
            self.commit()


class Closing(abc.ABC):
    """Leaving a `with` block closes it, or abandons it on any exception but `sys.exit(0)`."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def abandon(self) -> None: ...

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None and not (isinstance(error, SystemExit) and error.code in (None, 0)):
            self.abandon()
        else:
            self.close()


def abort_reason(reason: object) -> str:
    """Short UTF-8 text, whatever `reason` is."""
    return str(reason)[:_REASON_CHARACTERS_MAX].encode(errors="backslashreplace").decode()
