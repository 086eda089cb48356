"""Ranks write one logical file as a log each, and a table tells which log has an offset. See README.md."""

import argparse
import os
import sys
from pathlib import Path

import numpy as np
from mpi4py import MPI

import millpond

# Where the bytes of one write went. The record's key is their offset in the logical file.
EXTENT = np.dtype([("rank", "<i8"), ("position", "<i8"), ("length", "<i8")])
WRITES, READS = 30_000, 300


def log_of(table: millpond.Table, rank: int) -> Path:
    return table.store.path / f"log.{rank}"


def write(table: millpond.Table, offsets: np.ndarray, blocks: list[bytes]) -> None:
    extents = np.empty(len(blocks), EXTENT)
    extents["rank"] = table.store.rank
    extents["length"] = [len(block) for block in blocks]
    extents["position"] = np.cumsum(extents["length"]) - extents["length"]
    log_of(table, table.store.rank).write_bytes(b"".join(blocks))
    table.put_many(offsets, extents)


def covering(table: millpond.Table, offset: int) -> int | None:
    """The key of the record that covers `offset`, or None in a hole."""
    found = table.floor(offset)
    if found is None:
        return None
    start, value = found
    return start if offset < start + np.frombuffer(value, EXTENT)["length"][0] else None


def read(table: millpond.Table, offset: int, length: int) -> bytes:
    data, first = bytearray(length), covering(table, offset)
    for start, value in table.scan(offset if first is None else first, offset + length):
        rank, position, size = np.frombuffer(value, EXTENT).item()
        low, high = max(start, offset), min(start + size, offset + length)
        with log_of(table, rank).open("rb") as log:
            data[low - offset : high - offset] = os.pread(log.fileno(), high - low, position + low - start)
    return bytes(data)


def logical_file() -> tuple[bytes, np.ndarray, np.ndarray]:
    """The bytes, and the offsets and lengths of the writes that make them. Every rank gets the same."""
    rng = np.random.default_rng(0)
    holes, lengths = rng.choice([0, 0, 0, 50], WRITES), rng.integers(1, 200, WRITES)
    is_written = np.repeat(np.tile([False, True], WRITES), np.column_stack([holes, lengths]).ravel())
    content = rng.integers(1, 256, len(is_written), np.uint8) * is_written
    return content.tobytes(), np.cumsum(holes + lengths) - lengths, lengths


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="the store, which gets the logs too")
    comm = MPI.COMM_WORLD
    content, offsets, lengths = logical_file()

    with millpond.open(parser.parse_args().directory, comm) as store:
        table = store.table("extents", key=int)
        own = slice(comm.rank, None, comm.size)
        spans = zip(offsets[own], lengths[own], strict=True)
        write(table, offsets[own], [content[start : start + length] for start, length in spans])
        comm.barrier()

        holes = 0
        for offset in np.random.default_rng(comm.rank).integers(0, len(content) - 1000, READS).tolist():
            if read(table, offset, 1000) != content[offset : offset + 1000]:
                sys.exit(f"the 1000 bytes at {offset} came back changed")
            holes += covering(table, offset) is None
        counts = comm.gather(holes)
    if comm.rank == 0:
        print(f"{comm.size} ranks indexed {WRITES} writes of a file of {len(content)} bytes.")
        print(f"All {READS * comm.size} reads were right, of which {sum(counts)} began in a hole.")


if __name__ == "__main__":
    main()
