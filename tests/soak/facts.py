"""What the soak's programs have been told, kept where no fault reaches."""

import os
from pathlib import Path

EXCUSED = 75


def note(kind, *numbers):
    with open(f"facts/{kind}", "ab", buffering=0) as file:
        file.write(" ".join(map(str, numbers)).encode() + b"\n")


def noted(kind):
    path = Path("facts", kind)
    return [tuple(map(int, line.split())) for line in path.read_text().splitlines()] if path.exists() else []


def progress(kind):
    path = Path("facts", kind)
    return path.stat().st_size if path.exists() else 0


def floor(name):
    """The least that may be found from now on, or -1."""
    path = Path("facts", f"{name}.floor")
    return path.stat().st_size - 1 if path.exists() else -1


def raise_floor(name, number):
    """A floor is the size of a sparse file, which writes only raise. A stopped process would keep a lock."""
    if number >= 0:
        descriptor = os.open(f"facts/{name}.floor", os.O_WRONLY | os.O_CREAT)
        os.pwrite(descriptor, b"\0", number)
        os.close(descriptor)
