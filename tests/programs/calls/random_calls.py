"""random_calls.py FIRST LAST: makes random calls in a new folder for each seed, and prints the results."""

import ctypes
import errno
import fcntl
import mmap
import os
import random
import stat
import sys
import zlib
from collections.abc import Callable
from typing import TypeVar

from at_hand import is_served, libc

T = TypeVar("T")

CALLS = 250
OPEN_MAX = 6
NAMES = ["a", "a", "a", "b", "b", "c", "d/a", "d/a", "d/b", "d/e/a", "e/a", "\udcff é\n"]
ODD_NAMES = ["d", "e", "d/e", "a/", "a/x", "d/../b", "./a", "a/.", "d//a", "d/", "n" * 300]
FOLDERS = ["d", "d", "e", "d/e", "a", "e/"]
SHOWN_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK | os.O_DSYNC

libc.fopen.restype = ctypes.c_void_p
libc.ftell.restype = libc.fread.restype = libc.fwrite.restype = ctypes.c_long


def summary(status: os.stat_result) -> object:
    # Times before 2001 are those that a call has set.
    time = status.st_mtime_ns if status.st_mtime < 1e9 else None
    return (oct(status.st_mode), *[status.st_size, status.st_nlink, time] * stat.S_ISREG(status.st_mode))


def digest(data: bytes) -> object:
    return len(data), zlib.crc32(data)


def checked(result: int) -> int:
    if result in (-1, None):
        raise OSError(ctypes.get_errno(), "")
    return result


class Run:
    def __init__(self, seed: int) -> None:
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.fds: list[int] = []
        # What the present call has drawn.
        self.drawn: list[object] = []
        self.served_calls = 0

    def draw(self, *values: T) -> T:
        self.drawn.append(value := self.pick(values))
        return value

    def name(self) -> str:
        return self.draw(*(ODD_NAMES if self.random.random() < 0.1 else NAMES))

    def fd(self) -> int:
        fd = self.draw(*self.fds or [99])
        self.served_calls += fd in self.fds and is_served(fd)
        return fd

    def size(self) -> int:
        return self.draw(0, 1, 7, 100, 4096, 5000, self.random.randrange(300), self.random.randrange(200_000))

    def offset(self) -> int:
        return self.draw(-2) if self.random.random() < 0.03 else self.size()

    def data(self) -> bytes:
        return self.random.randbytes(self.size())

    def keep(self, fd: int) -> int:
        if fd not in self.fds:
            self.fds.append(fd)
        if len(self.fds) > OPEN_MAX:
            os.close(self.fds.pop(0))
        return fd

    def step(self) -> str:
        (name,), self.drawn = self.random.choices(list(MENU), [weight for weight, _ in MENU.values()]), []
        try:
            result = MENU[name][1](self)
        except OSError as error:
            result = errno.errorcode[error.errno]
        return f"{name}{self.drawn!a} -> {result!a}"

    def open(self) -> int:
        flags = self.draw(os.O_RDONLY, os.O_WRONLY, os.O_RDWR, os.O_RDWR, os.O_RDWR)
        odds = {"CREAT": 0.7, "TRUNC": 0.25, "APPEND": 0.2, "EXCL": 0.1, "NOFOLLOW": 0.05, "DSYNC": 0.05}
        for name in [name for name, chance in odds.items() if self.random.random() < chance]:
            flags |= getattr(os, f"O_{self.draw(name)}")
        fd = os.open(self.name(), flags, self.draw(0o666, 0o600, 0o755))
        # What a folder's descriptor gives depends on the file system.
        if stat.S_ISDIR(os.fstat(fd).st_mode):
            os.close(fd)
            return fd
        return self.keep(fd)

    def close(self) -> None:
        os.close(fd := self.fd())
        self.fds.remove(fd)

    def read_vectors(self) -> object:
        parts = [bytearray(self.size()) for _ in range(3)]
        count = os.readv(self.fd(), parts) if self.draw(0, 1) else os.preadv(self.fd(), parts, self.offset())
        return count, digest(b"".join(parts))

    def map(self, flags: int) -> object:
        fd, length = self.fd(), self.size() + 1
        if length > os.fstat(fd).st_size:
            return None
        with mmap.mmap(fd, length, flags) as view:
            view[length // 2] = 7
            return digest(view[:])

    def stream(self) -> object:
        mode = self.draw(b"r", b"r+", b"w", b"w+", b"a", b"a+", b"wx")
        stream = ctypes.c_void_p(checked(libc.fopen(os.fsencode(self.name()), mode)))
        results: list[object] = [libc.fileno(stream)]
        for _ in range(3 * stat.S_ISREG(os.fstat(libc.fileno(stream)).st_mode)):
            data = ctypes.create_string_buffer(self.data())
            transfer = libc.fwrite if mode != b"r" and (b"+" not in mode or self.draw(0, 1)) else libc.fread
            results += [
                transfer(data, 1, len(data), stream),
                digest(data.raw),
                libc.feof(stream),
                libc.ftell(stream),
            ]
            results += [
                libc.fseek(stream, ctypes.c_long(self.offset()), self.draw(0, 1, 2)),
                libc.fflush(stream),
            ]
            results += [libc.ftell(stream)]
        return *results, libc.fclose(stream)

    def fork(self) -> None:
        fd, data = self.fd(), self.data()
        if (child := os.fork()) == 0:
            libc.write(fd, data, len(data))
            os._exit(0)
        os.waitpid(child, 0)


def rename_new(run: Run) -> int:
    return checked(libc.renameat2(-100, os.fsencode(run.name()), -100, os.fsencode(run.name()), 1))


def listing(folder: str) -> object:
    return sorted((entry.name, entry.is_file(follow_symlinks=False)) for entry in os.scandir(folder))


def read_whole(run: Run) -> object:
    with open(run.name(), "rb") as file:
        return digest(file.read())


# With their weights.
MENU: dict[str, tuple[float, Callable[[Run], object]]] = {
    "open": (16, Run.open),
    "close": (9, Run.close),
    "write": (12, lambda run: os.write(run.fd(), run.data())),
    "pwrite": (6, lambda run: os.pwrite(run.fd(), run.data(), run.offset())),
    "writev": (2, lambda run: os.writev(run.fd(), [run.data(), run.data()])),
    "read": (6, lambda run: digest(os.read(run.fd(), run.size()))),
    "pread": (6, lambda run: digest(os.pread(run.fd(), run.size(), run.offset()))),
    "readv": (2, Run.read_vectors),
    "read_whole": (4, read_whole),
    "lseek": (6, lambda run: os.lseek(run.fd(), run.offset() * run.draw(1, 0, -1), run.draw(0, 1, 2, 9))),
    "ftruncate": (2, lambda run: os.ftruncate(run.fd(), run.offset())),
    "truncate": (2, lambda run: os.truncate(run.name(), run.offset())),
    "fallocate": (1, lambda run: os.posix_fallocate(run.fd(), run.offset(), run.size())),
    "fsync": (1, lambda run: os.fsync(run.fd())),
    "dup": (1, lambda run: run.keep(os.dup(run.fd()))),
    "dup2": (0.5, lambda run: run.keep(os.dup2(run.fd(), run.draw(20, 21)))),
    "getfl": (1, lambda run: fcntl.fcntl(run.fd(), fcntl.F_GETFL) & SHOWN_FLAGS),
    "setfl": (1, lambda run: fcntl.fcntl(run.fd(), fcntl.F_SETFL, run.draw(0, os.O_APPEND, os.O_NONBLOCK))),
    "stat": (5, lambda run: summary(os.stat(run.name(), follow_symlinks=run.draw(True, False)))),
    "fstat": (4, lambda run: summary(os.fstat(run.fd()))),
    "access": (1, lambda run: checked(libc.access(os.fsencode(run.name()), run.draw(0, 1, 6)))),
    "chmod": (1, lambda run: os.chmod(run.name(), run.draw(0o700, 0o744))),
    "fchmod": (1, lambda run: os.fchmod(run.fd(), run.draw(0o600, 0o755))),
    "utime": (1, lambda run: os.utime(run.name(), ns=(0, run.size() * 123_456_789))),
    "futimens": (1, lambda run: os.utime(run.fd(), ns=(0, run.size() * 123_456_789))),
    "rename": (5, lambda run: os.rename(run.name(), run.name())),
    "rename_new": (1, rename_new),
    "rename_folder": (1, lambda run: os.rename(run.draw(*FOLDERS), run.draw(*FOLDERS))),
    "unlink": (4, lambda run: os.unlink(run.name())),
    "mkdir": (3, lambda run: os.mkdir(run.draw(*FOLDERS))),
    "rmdir": (1, lambda run: os.rmdir(run.draw(*FOLDERS))),
    "list": (3, lambda run: listing(run.draw(".", ".", *FOLDERS))),
    "symlink": (0.5, lambda run: os.symlink(run.name(), run.name())),
    "readlink": (0.5, lambda run: os.readlink(run.name())),
    "link": (0.3, lambda run: os.link(run.name(), run.name())),
    "copy": (1, lambda run: os.copy_file_range(run.fd(), run.fd(), run.size())),
    "map_private": (1, lambda run: run.map(mmap.MAP_PRIVATE)),
    "map_shared": (0.3, lambda run: run.map(mmap.MAP_SHARED)),
    "stream": (3, Run.stream),
    "fork": (0.2, Run.fork),
}


def main(first: int, last: int) -> None:
    served_calls = 0
    for seed in range(first, last + 1):
        os.mkdir(str(seed))
        os.chdir(str(seed))
        run = Run(seed)
        for number in range(CALLS):
            print(f"seed {seed} call {number}: {run.step()}")
        for fd in run.fds:
            os.close(fd)
        os.chdir("..")
        served_calls += run.served_calls
    print(served_calls)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
