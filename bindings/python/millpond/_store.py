"""Opening and closing a store."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Protocol, runtime_checkable

from . import _arguments, _exit, _native
from ._arguments import RANK_MAX, Setting, choice, integer, text
from ._errors import Invalid
from ._file import File, FileInfo, Name, as_os_errors, file_name
from ._records import Key, KeyType
from ._scope import Closing
from ._service import Server, Service
from ._stream import Stream
from ._table import Table, Unique, declaration
from ._transaction import Transaction


@runtime_checkable
class Communicator(Protocol):
    """What Millpond uses of an mpi4py communicator, and only inside `open`."""

    def Get_rank(self) -> int: ...
    def Get_size(self) -> int: ...
    def bcast(self, obj: Any, root: int = 0) -> Any: ...


def open(
    path: str | bytes | os.PathLike[str],
    comm: Communicator | None = None,
    *,
    group: str | None = None,
    rank: int = 0,
    size: int = 1,
    run: str | int | None = None,
    mode: Literal["a", "r"] = "a",
    **settings: Setting,
) -> Store:
    """Open the store in the directory `path`, creating it unless `mode` is "r".

    Args:
        comm: An mpi4py communicator whose ranks write together. The call is then collective.
        group: Instead of `comm`, a name that `size` processes share, each with its own `rank`.
            This does not wait for the others.
        run: Only members with the same run join. The default comes from the communicator, Slurm's step,
            torchrun's restart count or MILLPOND_ATTEMPT.
        mode: "r" never starts a server or changes the directory.
        settings: Those of docs/settings.md, such as `memory`, `copies` and `timeout`, as numbers (bytes or
            seconds), text ("4G", "25%", "90s"), paths or timedeltas. They override MILLPOND_… variables.
    """
    member = _member(comm, group, integer("rank", rank, most=RANK_MAX), integer("size", size, 1, RANK_MAX))
    if not isinstance(path, str | bytes | os.PathLike):
        raise Invalid(f"path must be text or a path, not {reprlib.repr(path)}")
    read_only = choice("mode", mode, ("a", "r")) == 1
    token = None if run is None else _arguments.setting("run", run)
    return Store(_native.Store(os.fsdecode(path), read_only, member, token, _arguments.settings(settings)))


def _member(comm: object, group: object, rank: int, size: int) -> tuple[str | int, int, int] | None:
    """The group's name or nonce, with this process's rank and the size."""
    if comm is None:
        if group is not None:
            return text("group", group), rank, size
        if (rank, size) != (0, 1):
            raise Invalid(f"rank {rank} of {size} needs group=, a name that the ranks share, or a comm")
        return None
    if not isinstance(comm, Communicator):
        hint = "; give mode= and group= by keyword" if isinstance(comm, str) else ""
        raise Invalid(f"comm must be an mpi4py communicator, not {reprlib.repr(comm)}{hint}")
    own = (comm.Get_rank(), comm.Get_size())
    if group is not None or (rank, size) not in ((0, 1), own):
        raise Invalid("comm gives the group, the rank and the size; leave out either it or them")
    return (comm.bcast(_native.nonce() if own[0] == 0 else None, root=0), *own)


class Store(Closing):
    """A directory with a buffer in front of it, from `open`. Threads may share it.

    Leaving a `with` block closes it, or abandons it on an exception. One that is still open is closed when
    nothing refers to it any more, or when the interpreter exits.
    """

    def __init__(self, native: _native.Store, parent: Store | None = None) -> None:
        self._native = native
        self._parent = parent
        _exit.close_at_exit(self)

    @property
    def path(self) -> Path:
        """The directory, as an absolute path."""
        return self._native.path()

    @property
    def rank(self) -> int:
        """This process's rank in its group."""
        return self._native.rank()

    @property
    def size(self) -> int:
        """The number of processes in the group."""
        return self._native.size()

    @property
    def live(self) -> bool:
        """Whether reads go through a server, and not to the directory."""
        return self._native.live()

    def stream(
        self,
        name: str,
        *,
        keep: int | Literal["all"] | None = None,
        drain: Literal["eager", "lazy"] | None = None,
        priority: int | None = None,
    ) -> Stream:
        """The stream `name`. Options are stored, and omitting one changes nothing.

        Args:
            keep: How many of the highest steps to retain. At first, "all".
            drain: "lazy" drains only when asked, when room is needed, or when the servers stop.
                At first, "eager".
            priority: Higher transfers first. At first, 0.
        """
        options = _arguments.settings({"keep": keep, "drain": drain, "priority": priority})
        return Stream(self._native.stream(text("a stream's name", name), options), self, name)

    def should_stop(self) -> bool:
        """Whether the job's time limit is so near that the program should checkpoint and end.

        Collective, and cheap: every member calls it equally often, and gets the same answers.
        """
        return self._native.should_stop()

    def streams(self) -> list[str]:
        """The names of the streams."""
        return self._native.streams()

    def table(
        self,
        name: str,
        key: KeyType | None = None,
        *,
        indexes: Mapping[str, KeyType | Unique] | None = None,
        splits: Iterable[Key] | None = None,
        range_size: int | str | None = None,
        servers: int | None = None,
        engine: Literal["redb", "sqlite"] | None = None,
    ) -> Table:
        """The table `name`. Options are stored, and omitting one changes nothing. Not collective.

        Args:
            key: `int`, `float`, `str`, `bytes`, a NumPy type or its name, or a tuple of those. It creates
                the table if there is none, and else must be its key type.
            indexes: Key types by name, in `Unique` where no two records may have one key. Those that the
                table lacks are added.
            splits: Ascending keys at which ranges begin. Without `range_size` those split no further.
            range_size: The bytes above which a range splits, as a number or text ("4M").
            servers: How many servers answer for the ranges. At first, all.
            engine: What servers keep the records in. At first, "redb".
        """
        declared = declaration(key, indexes, splits, range_size, servers, engine)
        return Table(self._native.table(text("a table's name", name), declared), self, name)

    def tables(self) -> list[str]:
        """The names of the tables, sorted."""
        return self._native.tables()

    def remove_table(self, name: str) -> None:
        """Remove a table, with its indexes, from the buffer and the directory. Not collective."""
        self._native.remove_table(text("a table's name", name))

    def file(
        self,
        name: Name,
        mode: str = "r",
        *,
        whole: bool = False,
        drain: Literal["eager", "lazy"] | None = None,
        permissions: int = 0o666,
    ) -> File:
        """Open a binary file, in the buffer or the directory. Not collective.

        Args:
            name: Its path from the store. Its folder must exist.
            mode: "r", "w", "a" or "x", as for the built-in `open`, with "+" to both read and write.
            whole: It never grows in place, however long it is open.
            drain: "lazy" drains only when asked, when room is needed, or when the servers stop.
            permissions: Those of a new file, less the umask.
        """
        name, mode = file_name("a file's name", name), text("mode", mode)
        lazy = drain is not None and choice("drain", drain, ("eager", "lazy")) == 1
        permissions = integer("permissions", permissions, most=0o7777)
        with as_os_errors():
            return File(self._native.file(name, mode, bool(whole), lazy, permissions), name, mode, self)

    def file_info(self, name: Name) -> FileInfo | None:
        """A file's size and state, or None if no regular file has that name."""
        with as_os_errors():
            info = self._native.file_info(file_name("a file's name", name))
        return None if info is None else FileInfo(*info)

    def files(self, folder: Name = "") -> dict[str, FileInfo]:
        """The regular files in one folder, buffered or not, sorted by name."""
        with as_os_errors():
            return {name: FileInfo(*info) for name, info in self._native.files(file_name("folder", folder))}

    def rename_file(self, old: Name, new: Name) -> None:
        """Give a file another name, in place of any file that has it. This is atomic, also in a crash."""
        with as_os_errors():
            self._native.rename_file(file_name("the old name", old), file_name("the new name", new))

    def remove_file(self, name: Name) -> None:
        """Remove a file. The directory loses it only after the files that were closed before have arrived."""
        with as_os_errors():
            self._native.remove_file(file_name("a file's name", name))

    def transaction(self, label: str | None = None, *, partial: bool = False) -> Transaction:
        """Begin a transaction over any streams, tables and files, of this store or others. Collective.

        Args:
            label: What the members know it by. They begin those of one label in the same order, and those
                of different labels do not wait for each other.
            partial: Commit without members that die, if all members say so.
        """
        label = None if label is None else text("a transaction's label", label)
        return Transaction(self._native.transaction(label, bool(partial)), self, label)

    def service(self, name: str, address: str) -> Service:
        """Make this process the provider of `name` at `address`, which is any text that its users understand.

        Nobody is directed to it until it is `ready` and a transaction has added it.
        """
        name, address = text("a service's name", name), text("an address", address)
        return Service(self._native.service(name, address), self, name, address)

    def lookup(self, name: str) -> list[str]:
        """The addresses, sorted, of the providers of `name` that have been added, are ready and live."""
        return self._native.lookup(text("a service's name", name))

    def servers(self) -> list[Server]:
        """The servers that run or may run, standbys included."""
        return [Server(*server) for server in self._native.servers()]

    def alone(self) -> Store:
        """A handle on the same store for this process only. Closing it leaves this one open."""
        return Store(self._native.alone(), self)

    def drain(self) -> None:
        """Return when all that is committed is in the directory."""
        self._native.drain()

    def close(self) -> None:
        """Wait for this process's transactions, and raise any failure not yet reported.

        With an embedded server, the last writer's close also drains. Closing again does nothing.
        """
        self._native.close()

    def abandon(self) -> None:
        """Close as a writer that failed: wait for no rank, report nothing, and give followers `WriterLost`.

        What is committed is kept.
        """
        self._native.abandon()

    def __enter__(self) -> Store:
        return self

    def __repr__(self) -> str:
        return f"<millpond.Store {str(self.path)!r}, rank {self.rank} of {self.size}>"
