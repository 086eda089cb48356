"""What the tests of faults and of odd environments share. Puppets have all of it at hand, too."""

import json
import subprocess
from contextlib import suppress
from pathlib import Path

import numpy as np

import millpond
from support import IS_ROOT, MAP_ROOT, cli, process_stat

KIB, MIB = 1 << 10, 1 << 20

# Prefixes for a command: with mounts of its own, and bound by file modes even if it is root.
OWN_MOUNTS = ["unshare", "--mount", *MAP_ROOT]
UNPRIVILEGED = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] if IS_ROOT else []


def content(number, size=8 * KIB):
    """`size` bytes that no other step has."""
    return np.arange(size // 8, dtype=np.uint64) + np.uint64((number + 1) << 40)


def share(writer, store, name="x", size=8 * KIB):
    """Put this rank's share of the step's `content`."""
    data = content(writer.number, size)
    start, stop = (len(data) * rank // store.size for rank in (store.rank, store.rank + 1))
    writer.put(name, data[start:stop], shape=len(data), start=start)


def vote(stream, number, size=8 * KIB):
    """Write this rank's share of `content`, and do not wait."""
    with stream.write(number) as w:
        share(w, stream.store, size=size)
    return w


def commit(stream, *numbers, size=8 * KIB, until="committed"):
    for number in numbers:
        vote(stream, number, size).wait(until)


def obstruct(stream):
    """Move a stream's folder from `out` to here and put a file in its place, so that its drains fail."""
    Path("out", stream).rename(stream)
    Path("out", stream).touch()


def unobstruct(stream):
    Path("out", stream).unlink()
    Path(stream).rename(Path("out", stream))


def checked(step):
    """The step's number, once its bytes are found right."""
    data = step["x"][...]
    assert data.size and np.array_equal(data, content(step.number, data.nbytes)), f"{step} has wrong bytes"
    return step.number


def whole_steps(path="out", stream="s"):
    """The steps that a new reader finds, all checked."""
    with millpond.open(path, mode="r") as store:
        stream = store.stream(stream)
        return [checked(stream[number]) for number in stream.steps()]


def resumed(path="out", **settings):
    """The step that a new run resumes, checked."""
    with millpond.open(path, **settings) as store:
        step = store.stream("s").resume()
        return step and checked(step)


def damage(folder, array):
    """Spoil the copy of an array in a server's pool."""
    with Path(folder, "pool").open("r+b") as file:
        file.seek(file.read().index(array.tobytes()) + 100)
        file.write(b"damage")


def status(path="out"):
    return json.loads(cli("status", path, "--json").stdout)


def host_pid(path="out"):
    (server,) = status(path)["servers"]
    return server["pid"]


def thread_states(pid):
    """The letters that ps would show. A process that has ended and is not yet reaped gives {"Z"}."""
    states = set()
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            states.add(process_stat(f"{pid}/task/{task.name}")[0])
    return states


def snapshot(folder):
    """Every name under a folder, with each file's bytes."""
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def sh(command):
    subprocess.run(command, shell=True, check=True)


def together(ranks, source):
    """Run `source` in all these puppets at once."""
    for rank in ranks:
        rank.begin(source)
    return [rank.result() for rank in ranks]
