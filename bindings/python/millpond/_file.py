"""Files in the store."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import reprlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

import numpy as np

from . import _exit, _native
from ._arguments import INTEGER_MAX, integer
from ._errors import Denied, Exists, Invalid, NotFound
from ._records import flat_bytes
from ._scope import Closing

Name: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]

_LINE_BYTES_FIRST = 256


class FileNotFound(NotFound, FileNotFoundError):
    """There is no such file or folder."""


class FileExists(Exists, FileExistsError):
    """The file is there already."""


class FileDenied(Denied, PermissionError):
    """The permissions of a file or its folder forbid it."""


class Unsupported(Invalid, io.UnsupportedOperation):
    """A call for which Python's own files raise an `OSError`, which their users may catch."""


_BUILT_IN: dict[type, tuple[type[OSError], int]] = {
    NotFound: (FileNotFound, errno.ENOENT),
    Exists: (FileExists, errno.EEXIST),
    Denied: (FileDenied, errno.EACCES),
}


@contextlib.contextmanager
def as_os_errors() -> Iterator[None]:
    """Make errors about a name those of the built-in `open` too."""
    try:
        yield
    except (NotFound, Exists, Denied) as error:
        kind, number = _BUILT_IN[type(error)]
        both = kind(str(error))
        both.errno = number
        raise both from None


def file_name(what: str, name: object) -> str:
    if isinstance(name, str | bytes | os.PathLike):
        with contextlib.suppress(UnicodeError):
            return os.fsdecode(os.fsencode(name))
    raise Invalid(f"{what} must be text, bytes or a path, not {reprlib.repr(name)}")


class FileInfo(NamedTuple):
    """What is known of a file, in the buffer or the directory."""

    size: int
    permissions: int
    modified_ns: int
    buffered: bool
    """The directory lacks this version."""
    writing: bool
    """Some process has it open to write, through Millpond."""

    @property
    def modified(self) -> float:
        """Seconds since 1970."""
        return self.modified_ns / 1e9


class File(Closing, io.RawIOBase):
    """A binary file, from `Store.file` or `Transaction.file`. Threads may share it.

    A write is never short, and a read only at the end. Leaving a `with` block closes it, or abandons it on
    an exception.
    """

    def __init__(self, native: _native.File, name: str, mode: str, parent: object) -> None:
        self._native = native
        self._parent = parent
        self.name = name
        self.mode = mode.replace("b", "")[0] + "b" + "+" * ("+" in mode)
        # None stands for the end, wherever others' appends have moved that.
        self._position = None if "a" in mode else 0
        self._moving = threading.RLock()
        if self.writable():
            _exit.flush_at_exit(self)

    def pwrite(self, data: Any, offset: SupportsIndex) -> int:
        """Write bytes, or anything with a buffer, at `offset`, and return their number.

        The position stays where it is. `data` may be changed once the call returns.
        """
        return self._to_write().write(flat_bytes(data), integer("offset", offset))

    def pread(self, size: SupportsIndex, offset: SupportsIndex) -> bytes:
        """Up to `size` bytes from `offset`. The position stays where it is."""
        return self._to_read().read(integer("size", size), integer("offset", offset))

    def preadinto(self, out: Any, offset: SupportsIndex) -> int:
        """Fill a writable, contiguous buffer from `offset`, and return the number of bytes read."""
        try:
            room = np.frombuffer(out, np.uint8)
        except (TypeError, ValueError, BufferError):
            room = None
        if room is None or not room.flags.writeable or getattr(out, "dtype", room.dtype).hasobject:
            raise Invalid(f"a read needs a writable, contiguous buffer, not {reprlib.repr(out)}")
        return self._to_read().read_into(room, integer("offset", offset))

    def write(self, data: Any, /) -> int:
        """Write at the position. In mode "a" it appends, in one piece even beside other processes."""
        with self._moving:
            if "a" in self.mode:
                self._position = None
            count = self._to_write().write(flat_bytes(data), self._position)
            if self._position is not None:
                self._position += count
            return count

    def read(self, size: int | None = -1, /) -> bytes:
        with self._moving:
            start = self.tell()
            data = self.pread(_limit(size), start)
            self._position = start + len(data)
            return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, out: Any, /) -> int:
        with self._moving:
            start = self.tell()
            count = self.preadinto(out, start)
            self._position = start + count
            return count

    def readline(self, size: int | None = -1, /) -> bytes:
        # The inherited one reads byte by byte.
        with self._moving:
            start, limit, line = self.tell(), _limit(size), b""
            while not line.endswith(b"\n"):
                wanted = min(max(len(line), _LINE_BYTES_FIRST), limit - len(line))
                more = self.pread(wanted, start + len(line))
                if not more:
                    break
                line += more[: more.find(b"\n") + 1 or None]
            self._position = start + len(line)
            return line

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        with self._moving:
            self._open()
            position = integer("offset", offset, least=-INTEGER_MAX)
            if integer("whence", whence, most=os.SEEK_END) != os.SEEK_SET:
                position += self.tell() if whence == os.SEEK_CUR else self.info().size
            if not 0 <= position <= INTEGER_MAX:
                raise Unsupported(f"cannot seek to byte {position} of {self.name!r}")
            self._position = position
            return position

    def tell(self) -> int:
        self._open()
        position = self._position
        return self.info().size if position is None else position

    def truncate(self, size: int | None = None, /) -> int:
        """Cut the file, or extend it with a hole, to `size` or the position."""
        size = self.tell() if size is None else integer("size", size)
        self._to_write().set_len(size)
        return size

    def readable(self) -> bool:
        self._open()
        return "r" in self.mode or "+" in self.mode

    def writable(self) -> bool:
        self._open()
        return self.mode != "rb"

    def seekable(self) -> bool:
        self._open()
        return True

    def info(self) -> FileInfo:
        """Its size and state, with this process's writes."""
        return FileInfo(*self._open().info())

    def sync(self) -> None:
        """Let other processes read what this one wrote, and wait for its copies, but not for the drain.

        Later reads see what others have synced. `flush` does none of this.
        """
        self._open().sync()

    def close(self) -> None:
        """Sync and close. With its last writer's close a file is whole. Closing again does nothing."""
        if not self.closed:
            io.RawIOBase.close(self)
            self._native.close()

    def abandon(self) -> None:
        """Close as a writer that died: unless the file grows in place, its earlier version stays."""
        if not self.closed:
            io.RawIOBase.close(self)
            self._native.abandon()

    def __del__(self) -> None:
        # The native handle closes itself, and warns of a failure, which the inherited method would hide.
        pass

    def __repr__(self) -> str:
        return f"<millpond.File {self.name!r}, {'closed' if self.closed else f'mode {self.mode!r}'}>"

    def _open(self) -> _native.File:
        if self.closed:
            raise Invalid(f"the file {self.name!r} is closed")
        return self._native

    def _to_read(self) -> _native.File:
        if not self.readable():
            raise Unsupported(f"the file {self.name!r} is not open to read; its mode is {self.mode!r}")
        return self._native

    def _to_write(self) -> _native.File:
        if not self.writable():
            raise Unsupported(f"the file {self.name!r} is not open to write; its mode is {self.mode!r}")
        return self._native


def _limit(size: int | None) -> int:
    """The most that a read may give. None, or a negative size, is no limit."""
    size = -1 if size is None else integer("size", size, least=-INTEGER_MAX)
    return INTEGER_MAX if size < 0 else size
