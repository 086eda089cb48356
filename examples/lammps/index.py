"""Index the newest checkpoint's atoms by id, energy and cell, and check some queries against NumPy."""

import argparse
import sys
from collections.abc import Iterable

import numpy as np

import millpond

# By type, as in in.melt.
MASSES = np.array([np.nan, 1.0, 2.0])
CELL_WIDTH = 2.5
ATOM = np.dtype([("id", "i4"), ("type", "i4"), ("x", "f8", 3), ("v", "f8", 3)])


def atoms_of(step: millpond.Step) -> np.ndarray:
    atoms = np.empty(step["id"].shape[0], ATOM)
    for name in ATOM.names:
        atoms[name] = step[name][...]
    return atoms


def check(query: str, values: Iterable[bytes], expected: np.ndarray) -> None:
    found = np.frombuffer(b"".join(values), ATOM)
    if not np.array_equal(found, expected):
        sys.exit(f"{query}: the table gave the atoms {found['id']}, and NumPy {expected['id']}")
    print(f"{query}: {len(found)} atoms, as NumPy finds")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", help="the store that melt wrote")
    with millpond.open(parser.parse_args().directory) as store:
        step = store.stream("atoms").latest()
        if step is None:
            sys.exit("the store has no checkpoint; run melt first")
        atoms = atoms_of(step)
        ids = atoms["id"]
        energies = MASSES[atoms["type"]] * (atoms["v"] ** 2).sum(axis=1) / 2
        cells = (atoms["x"] // CELL_WIDTH).astype(int)

        table = store.table("by_id", key=np.int32, indexes={"energy": float, "cell": (int, int, int)})
        table.put_many(ids, atoms, index={"energy": energies, "cell": cells})

        by_id, by_energy = np.argsort(ids), np.lexsort((ids, energies))
        check("Every 100th id", table.get_many(range(1, len(ids) + 1, 100)), atoms[by_id[::100]])

        inside = (ids >= 500) & (ids < 600)
        check(
            "Ids from 500 to 599", (value for _, value in table.scan(500, 600)), atoms[by_id[inside[by_id]]]
        )

        hottest = table.index("energy").scan(reverse=True, limit=10)
        check("The hottest", (value for _, _, value in hottest), atoms[by_energy[::-1][:10]])

        warm, inside = table.index("energy").scan(2.0, 3.0), (energies >= 2) & (energies < 3)
        check("Energies from 2 to 3", (value for _, _, value in warm), atoms[by_energy[inside[by_energy]]])

        low, high = (1, 1, 2), (4, 3, 4)
        boxed, inside = table.index("cell").box(low, high), ((cells >= low) & (cells < high)).all(axis=1)
        by_cell = np.lexsort((ids, *cells.T[::-1]))
        check(
            f"Cells from {low} to {high}", (value for _, _, value in boxed), atoms[by_cell[inside[by_cell]]]
        )


if __name__ == "__main__":
    main()
