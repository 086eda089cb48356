"""What the tests' preloaded Python programs have at hand."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
import signal
import stat
import struct
import sys
from collections.abc import Iterator

__all__ = ["ctypes", "errno", "fcntl", "mmap", "os", "signal", "stat", "struct", "sys"]
__all__ += ["create", "fails", "get", "in_directory", "is_served", "libc", "pause", "put"]

libc = ctypes.CDLL(None, use_errno=True)
# A lookup in this handle finds libc's own functions.
unhooked = ctypes.CDLL("libc.so.6")


def in_directory(path: str) -> bool:
    return bool(unhooked.access(os.fsencode(path), os.F_OK) == 0)


def is_served(fd: int) -> bool:
    return bool(unhooked.fcntl(fd, fcntl.F_GETFL) & os.O_PATH)


def create(path: str, data: bytes = b"", flags: int = os.O_RDWR, mode: int = 0o644) -> int:
    """A descriptor that the buffer serves."""
    fd = os.open(path, flags | os.O_CREAT | os.O_TRUNC, mode)
    assert is_served(fd) and os.write(fd, data) == len(data)
    return fd


def put(path: str, data: bytes, mode: int = 0o644) -> None:
    os.close(create(path, data, mode=mode))


def get(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


@contextlib.contextmanager
def fails(number: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        assert error.errno == number, error
    else:
        raise AssertionError(f"no {errno.errorcode[number]}")


def pause(name: str = "paused") -> None:
    """Until the test sends a line."""
    print(name)
    sys.stdin.readline()
