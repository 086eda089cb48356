"""The resources that transactions add and retire: services, and servers."""

from __future__ import annotations

import contextlib
from types import TracebackType
from typing import TYPE_CHECKING, NamedTuple

from . import _native
from ._arguments import Time, time_limit
from ._errors import Error

if TYPE_CHECKING:
    from ._store import Store


class Server(NamedTuple):
    """One of a store's servers, from `Store.servers`."""

    id: str
    node: str
    pid: int
    state: str
    """One of "up", "joining", "standby", "adrift", "stopping" and "unreachable"."""


class Service:
    """This process as one provider of a service, from `Store.service`.

    Closing or dropping it, or the death of the process, takes it out of `Store.lookup`.
    """

    def __init__(self, native: _native.Service, store: Store, name: str, address: str) -> None:
        self._native = native
        self._store = store
        self._name = name
        self._address = address

    @property
    def name(self) -> str:
        """The service's name."""
        return self._name

    @property
    def address(self) -> str:
        """Where its users find this provider."""
        return self._address

    def ready(self) -> None:
        """Say that it can take requests, so that a transaction that adds it may commit."""
        self._native.ready()

    def retiring(self) -> bool:
        """Whether a transaction waits for it to empty its queue, or has retired it."""
        return self._native.retiring()

    def emptied(self) -> None:
        """Say that its queue is empty, so that the transaction that retires it may commit.

        Requests may still come, from those who looked it up before that commit.
        """
        self._native.emptied()

    def wait_stop(self, timeout: Time | None = None) -> bool:
        """Wait until it is retired, and return True.

        After `emptied`, return False if the retiring transaction aborts: it must then serve on.
        """
        return self._native.wait_stop(time_limit(timeout))

    def close(self) -> None:
        """Withdraw it. Closing again does nothing."""
        self._native.close()

    def __enter__(self) -> Service:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with contextlib.nullcontext() if error is None else contextlib.suppress(Error):
            self.close()

    def __repr__(self) -> str:
        return f"<millpond.Service {self._name!r} at {self._address!r}>"
