"""analyse.py RAW RESULTS NAME: distil raw steps into another store, and remove them. Run any number."""

import sys
import time

from science import distil

import millpond

# A real analysis takes longer than this one, and is more likely to be killed in the middle.
WORK_SECONDS = 0.05


def distil_one(raw: millpond.Stream, spectra: millpond.Stream, name: str) -> bool:
    """False when the simulation has finished and every step is dealt with."""
    with raw.store.transaction() as tx:
        step = tx.claim(raw, until="finish")
        if step is None:
            return False
        time.sleep(WORK_SECONDS)
        w = tx.write(spectra, step.number)
        w.put("power", distil(step["v"][...]))
        w.attrs["analyser"] = name
        tx.remove(step)
    tx.wait()
    return True


def main(raw_path: str, results_path: str, name: str) -> None:
    with millpond.open(results_path) as results, millpond.open(raw_path) as store:
        more = True
        while more:
            try:
                more = distil_one(store.stream("raw"), results.stream("spectra"), name)
            except millpond.Aborted as error:
                # Nothing of it happened, and the step is free again.
                print(f"{name}: {error}", file=sys.stderr)


if __name__ == "__main__":
    main(*sys.argv[1:])
