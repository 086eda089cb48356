"""A transaction over any streams, tables, files, stores, services and servers."""

from __future__ import annotations

import reprlib
from typing import TYPE_CHECKING, Literal, SupportsIndex

from . import _native
from ._arguments import Time, choice, integer, text, time_limit
from ._errors import Invalid
from ._file import File, Name, as_os_errors, file_name
from ._scope import Scope, Scoped, abort_reason
from ._service import Server
from ._step import Step
from ._stream import Stream
from ._table import Table
from ._writer import STAGES, Writer

if TYPE_CHECKING:
    from ._store import Store


class Transaction(Scoped):
    """All that is done through it takes effect together, or not at all. It comes from `Store.transaction`.

    Leaving a `with` block commits it, or aborts it on an exception. Dropping it uncommitted aborts it.
    """

    def __init__(self, native: _native.Transaction, store: Store, label: str | None) -> None:
        self._native = native
        self._store = store
        self._other_stores: set[Store] = set()
        self._label = label
        self._scope = Scope()

    def write(self, stream: Stream, number: SupportsIndex) -> Writer:
        """Begin a step, in a stream of this store or another.

        The step commits with the transaction, so the writer needs no `with` and need not be kept.
        Aborting it aborts the transaction.

        Raises:
            Exists: The step exists, or the stream has `keep` and a higher step.
            Aborted: This process stalled, and its claim has gone to another.
            Error: An earlier transaction or drain failed, and that was not reported yet.
        """
        number = integer("a step number", number)
        native = self._native.write(self._use(stream), number)
        return Writer(native, stream, number, Scope(self._scope), whole=self._scope, parent=self)

    def table(self, table: Table) -> Table:
        """A handle on a table, of this store or another, whose writes take effect with the transaction.

        It gets its own writes, and cannot scan. The commit raises `Conflict` if a record that it got has
        changed, if another transaction holds one of its keys, or if a unique index has the key already.
        """
        if not isinstance(table, Table):
            raise Invalid(f"table must come from store.table(name), and is {reprlib.repr(table)}")
        self._other_stores.add(table.store)
        return Table(self._native.table(table._native), table.store, table.name, self)

    def file(self, name: Name) -> File:
        """A new, empty file of the transaction's own store, which replaces any of that name at the commit.

        Every member that calls this may write to it, and none can read it. It needs no close.
        """
        name = file_name("a file's name", name)
        with as_os_errors():
            return File(self._native.file(name), name, "w", self)

    def claim(
        self,
        stream: Stream,
        name: str = "default",
        until: Literal["close", "finish"] = "close",
        timeout: Time | None = None,
    ) -> Step | None:
        """Wait for the oldest step that claimants of `name` have not had, and keep it from the others.

        The commit marks it done. If the transaction aborts, or a member dies or falls silent, another
        claimant gets it. A group's members all call this, and get the same step.

        Args:
            name: Claimants of one name share the steps, and each name gets them all. A name holds back
                `keep` and `remove` until it has had a step, or until `Stream.unfollow`.
            until: "close" ends at `finish()` or the writers' clean close, "finish" only at the former.
            timeout: The longest wait for a step. After `Timeout` the transaction can go on.

        Returns:
            None when the stream has ended and all its steps are dealt with.
        """
        name = text("a claimant's name", name)
        until_finish = choice("until", until, ("close", "finish")) == 1
        native = self._native.claim(self._use(stream), name, until_finish, time_limit(timeout))
        return None if native is None else Step(native, stream)

    def remove(self, step: Step) -> None:
        """Remove a step, claimed or not, once the claimants of every name have had it.

        The commit fails with `Conflict` if the step has gone by then.
        """
        if not isinstance(step, Step):
            raise Invalid(f"remove takes a step, from claim() or stream[n], not {reprlib.repr(step)}")
        self._use(step._stream)
        self._native.remove(step._native)

    def add_service(self, name: str, address: str) -> None:
        """Have `Store.lookup` name this provider. The commit waits until it is ready."""
        self._native.add_service(text("a service's name", name), text("an address", address))

    def retire_service(self, name: str, address: str) -> None:
        """Tell this provider to stop. The commit waits until it has emptied its queue, or died."""
        self._native.retire_service(text("a service's name", name), text("an address", address))

    def add_server(self, id: str | Server) -> None:
        """Let a standby from `millpond serve --standby` join. `Store.servers` has the ids."""
        self._native.add_server(_id_of(id))

    def retire_server(self, id: str | Server) -> None:
        """Have a server hand over what it holds, and stop."""
        self._native.retire_server(_id_of(id))

    def commit(self) -> None:
        """Vote to commit, with all that is open in it. This waits for nobody; `wait` gives the outcome."""
        self._scope.freeze()
        self._native.commit()

    def abort(self, reason: object = "no reason was given") -> None:
        """Abort it on every rank and in every store. The others' `Aborted` error gives the `reason`."""
        self._scope.freeze()
        self._native.abort(abort_reason(reason))
        self._scope.note_abort()

    def wait(
        self, until: Literal["copied", "committed", "drained"] = "committed", timeout: Time | None = None
    ) -> None:
        """Wait until the arrays are copied, it is committed, or it is in every store's directory.

        Raises:
            Aborted: It did not commit.
            Timeout: The time ran out, and it may still commit. The message says what it waits for.
        """
        self._native.wait(choice("until", until, STAGES), time_limit(timeout))

    def done(self) -> bool:
        """Whether the outcome is known, so that `wait()` would not block."""
        return self._native.done()

    def __del__(self) -> None:
        # The abort that follows write-protects the pages of reserved arrays.
        self._scope.freeze()

    def __repr__(self) -> str:
        label = "" if self._label is None else f" {self._label!r}"
        return f"<millpond.Transaction{label} in {str(self._store.path)!r}>"

    def _use(self, stream: object) -> _native.Stream:
        if not isinstance(stream, Stream):
            raise Invalid(f"stream must come from store.stream(name), and is {reprlib.repr(stream)}")
        self._other_stores.add(stream.store)
        return stream._native


def _id_of(server: object) -> str:
    return server.id if isinstance(server, Server) else text("a server's id", server)
