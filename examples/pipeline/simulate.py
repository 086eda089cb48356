"""simulate.py RAW FIRST: write steps from FIRST on, until the standard input ends.

It prints what became of each: "drained", or "taken" if an analyser removed it before it could drain.
"""

import itertools
import select
import sys

from science import fields

import millpond

PAUSE_SECONDS = 0.03


def main(path: str, first: int) -> None:
    with millpond.open(path) as store:
        raw = store.stream("raw")
        for number, v in itertools.islice(enumerate(fields()), first, None):
            with raw.write(number) as w:
                w.put("v", v, dims=("y", "x"))
            try:
                w.wait("drained")
                print(number, "drained", flush=True)
            except millpond.NotFound:
                print(number, "taken", flush=True)
            if select.select([sys.stdin], [], [], PAUSE_SECONDS)[0]:
                break
        raw.finish()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
