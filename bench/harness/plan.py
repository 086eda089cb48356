"""What a run was asked for, and the folders that it works in."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30


class Failure(Exception):
    """A benchmark has no figure."""


def require(condition: object, why: str) -> None:
    if not condition:
        raise Failure(why)


def touch(size: int) -> None:
    """A virtual machine's pages are slow the first time that anything uses them."""
    _ = b"\1" * size


@contextmanager
def folder_in(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=parent) as folder:
        yield Path(folder).resolve()


def environment_with(**settings: object) -> dict[str, str]:
    """This process's, with these settings of Millpond's and no others."""
    plain = {name: value for name, value in os.environ.items() if not name.startswith("MILLPOND_")}
    return plain | {f"MILLPOND_{name.upper()}": str(value) for name, value in settings.items()}


@dataclass(frozen=True)
class Plan:
    """The options of run.py, with `size` in bytes."""

    only: tuple[str, ...]
    rounds: int
    programs: Path
    peers: Path
    disk: Path
    tmpfs: Path
    size: int
    bind: str
    servers: tuple[int, ...]
    layers: int
    width: int

    @property
    def command(self) -> Path:
        return self.programs / "prefix/bin/millpond"

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A new folder on the disk, whose removal is over before the next benchmark begins."""
        with folder_in(self.disk) as folder:
            yield folder
        os.sync()

    def require_room(self, size: int) -> None:
        for folder in (self.disk, self.tmpfs):
            require(shutil.disk_usage(folder).free >= size, f"{folder} must have {size // MIB} MiB free")
