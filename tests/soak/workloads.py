"""workloads.py NAME NODE [ARGUMENT…]: one of the soak's programs, which checks all that it reads.

It ends with `EXCUSED` on an error that a fault may cause, and is then started again.
Any other failure is a broken promise.
"""

import itertools
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
import zarr

import millpond
from soak.facts import EXCUSED, floor, note, raise_floor

EXCUSES = (millpond.Aborted, millpond.Unavailable, millpond.Timeout, millpond.Full, millpond.WriterLost)
CELLS, COUNTERS, FILES, BACKLOG_MAX = 300_000, 4, 3, 40


def pattern(*seeds, length):
    return np.random.default_rng(seeds).integers(1, 1 << 62, length)


def rounds(pause):
    """Until the soak winds down."""
    for number in itertools.takewhile(lambda _: not Path("stop").exists(), itertools.count()):
        yield number
        time.sleep(random.uniform(0, 2 * pause))


def check_state(number, attrs, cells):
    assert np.array_equal(cells, pattern(number, attrs["attempt"], length=CELLS)), (
        f"step {number} is not whole"
    )
    note("seen", attrs["attempt"], number)


def job(node, rank, size, attempt):
    rank, size, attempt = int(rank), int(size), int(attempt)
    start, stop = CELLS * rank // size, CELLS * (rank + 1) // size
    with millpond.open("out", node=node, group="job", rank=rank, size=size, run=attempt) as store:
        state, kept, done = store.stream("state", keep=3), floor("state"), -1
        if last := state.resume():
            check_state(done := last.number, last.attrs, last["cells"][...])
        assert done >= kept, f"step {kept} was committed, and step {done} is resumed"
        note("resumed", attempt, done)
        for number in itertools.count(done + 1):
            time.sleep(0.1)
            with state.write(number) as w:
                w.put("cells", pattern(number, attempt, length=CELLS)[start:stop], shape=CELLS, start=start)
                w.attrs["attempt"] = attempt
            try:
                w.wait()
            except millpond.Aborted as error:
                if error.step == number:
                    note("aborted", attempt, number)
                raise
            raise_floor("state", number)
            note("job", number, attempt)


def reader(node):
    with millpond.open("out", mode="r", node=node) as store:
        for _ in rounds(0.2):
            kept, is_live = floor("state"), store.live
            try:
                step = store.stream("state").latest()
                cells = step and step["cells"][...]
            except millpond.NotFound:
                # Only a server holds a step for its reader, and one that is taken for dead holds nothing.
                continue
            if step:
                check_state(step.number, step.attrs, cells)
                assert step.number >= kept or not (is_live and store.live), (
                    f"{step} is older than step {kept}"
                )
                note("reader", step.number)


def outsider(_):
    """Reads the directory without Millpond."""
    for _ in rounds(0.3):
        # A listing is no snapshot, so it may miss a step that arrives and the one that leaves.
        newest = max((int(it.name) for _ in "ab" for it in Path("out/state").glob("[0-9]*")), default=-1)
        assert newest >= floor("drained"), f"step {floor('drained')} has left before its displacer came"
        raise_floor("drained", newest)
        try:
            group = zarr.open_group(f"out/state/{newest}", mode="r")
            found = dict(group.attrs), group["cells"][...]
        except (FileNotFoundError, KeyError):
            found = None
        if Path(f"out/state/{newest}").exists():
            check_state(newest, *found)
            note("outsider", newest)
        for path in Path("out").glob("restart.[0-9]"):
            version_of(path.read_bytes())


def producer(node):
    with millpond.open("out", node=node) as store:
        raw, progress = store.stream("raw"), store.table("progress", key=str)
        for _ in rounds(0.2):
            if len(raw) > BACKLOG_MAX:
                continue
            kept = floor("raw")
            try:
                with store.transaction() as tx:
                    number = int(tx.table(progress).get("raw") or -1) + 1
                    tx.table(progress).put("raw", b"%d" % number)
                    tx.write(raw, number).put("x", pattern(number, length=1000))
                tx.wait()
            except (millpond.Conflict, millpond.Exists):
                # An earlier life's transaction has come first.
                continue
            assert number > kept, f"step {number} was produced twice"
            raise_floor("raw", number)
            note("producer", number)


def analyser(node):
    with millpond.open("out", node=node) as store:
        raw, results, done = store.stream("raw"), store.stream("results"), store.table("done", key=int)
        while True:
            with store.transaction() as tx:
                if (step := tx.claim(raw, until="finish")) is None:
                    return
                data = step["x"][...]
                assert np.array_equal(data, pattern(step.number, length=1000)), f"{step} has wrong bytes"
                try:
                    tx.write(results, step.number).put("sum", data.sum())
                except millpond.Exists:
                    # This process has been taken for dead, so its claim is another's, and it cannot commit.
                    note("latecomer", step.number)
                tx.table(done).put(step.number, b"%d" % data.sum())
                tx.remove(step)
            tx.wait()
            note("analyser", step.number)


def follower(node):
    with millpond.open("out", node=node) as store:
        for step in store.stream("results").follow(name="soak", until="finish"):
            assert step["sum"][...] == pattern(step.number, length=1000).sum(), f"{step} has wrong bytes"
            note("follower", step.number, os.getpid())


def clerk(node):
    with millpond.open("out", node=node) as store:
        table = store.table("records", key=int, indexes={"tag": int}, range_size="256K")
        for _ in rounds(0.02):
            counter = random.randrange(COUNTERS)
            key, kept = counter << 60, floor(f"counter{counter}")
            seen = table.get(key)
            count = int(seen or -1)
            assert count >= kept, f"counter {counter} went back from {kept} to {count}"
            raise_floor(f"counter{counter}", count)
            try:
                table.put(key, b"%d" % (count + 1), expect=seen)
                note("swapped", counter, count + 1)
                raise_floor(f"counter{counter}", count + 1)
            except millpond.Conflict:
                pass
            key = random.getrandbits(62) | 1
            table.put(key, (b"%d" % key).ljust(100), index={"tag": key % 1_000_003})
            note("clerk", key)
            found = [own for _, own, _ in table.index("tag").scan(key % 1_000_003, key % 1_000_003 + 1)]
            assert key in found, f"the index lacks {key}"


def file_of(version):
    return np.concatenate([[version], pattern(version, length=version * 7919 % 100_000)]).tobytes()


def version_of(data):
    version = int.from_bytes(data[:8], "little")
    assert data == file_of(version), f"version {version} of a file is torn"
    return version


def scribe(node):
    with millpond.open("out", node=node) as store:
        for _ in rounds(0.15):
            version = floor("begun") + 1
            raise_floor("begun", version)
            name, data = f"restart.{version % FILES}", file_of(version)
            with store.file(f"{name}.draft", "w", whole=True) as f:
                f.pwrite(data[len(data) // 2 :], len(data) // 2)
                f.pwrite(data[: len(data) // 2], 0)
            store.rename_file(f"{name}.draft", name)
            raise_floor(name, version)
            name = f"restart.{random.randrange(FILES)}"
            if (kept := floor(name)) >= 0:
                with store.file(name) as f:
                    assert version_of(f.read()) >= kept, f"{name} is older than its version {kept}"
            note("scribe", version)


if __name__ == "__main__":
    try:
        globals()[sys.argv[1]](*sys.argv[2:])
    except EXCUSES as error:
        print(f"excused: {error!r}", file=sys.stderr)
        sys.exit(EXCUSED)
