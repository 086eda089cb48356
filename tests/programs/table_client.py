"""table_client.py PROCESS NODE TRANSPORT: makes random calls on the table "t" until there is a file "stop".

It prints each as a `histories.Call`, once it has returned. Any error but a refusal ends it.
"""

import contextlib
import itertools
import json
import random
import sys
import time
from pathlib import Path

import millpond
from histories import Call

# Few, so that processes meet, and far apart, so that the records between them put them in different ranges.
SHARED_KEYS = range(0, 6_000_000, 1_000_000)
VALUE_BYTES = 200


def padded(value: str | None) -> bytes | None:
    return None if value is None else value.encode().ljust(VALUE_BYTES)


def unpadded(value: bytes | None) -> str | None:
    return None if value is None else value.decode().rstrip()


def call_on(t: millpond.Table, key: int, new: str, rng: random.Random, guess: str | None) -> tuple | None:
    """The kind of call, what it saw and what it wrote, or None if it tells nothing."""
    match rng.choice(["get", "get", "floor", "put", "put", "delete", "expect", "transaction", "index"]):
        case "get":
            return "get", unpadded(t.get(key))
        case "floor":
            found, value = t.floor(key) or (None, None)
            return "get", unpadded(value if found == key else None)
        case "put":
            t.put(key, padded(new), index={rng.choice(["plain", "plain", "unique"]): new})
            return "put", None, new
        case "delete":
            t.delete(key)
            return "put", None, None
        case "expect":
            try:
                t.put(key, padded(new), index={"plain": new}, expect=padded(guess))
            except millpond.Conflict:
                return "miss", guess
            return "swap", guess, new
        case "transaction":
            with contextlib.suppress(millpond.Conflict, millpond.Aborted):
                with t.store.transaction() as tx:
                    seen = unpadded(tx.table(t).get(key))
                    tx.table(t).put(key, padded(new), index={"plain": new})
                tx.wait()
                return "swap", seen, new
        case "index":
            for index_key, _, value in t.index("plain").scan(guess, limit=5):
                assert index_key == unpadded(value), f"{value} was found under {index_key}"
    return None


def main(process: int, node: str, transport: str) -> None:
    rng, guesses = random.Random(process), {}
    with millpond.open("out", node=node, transport=transport, timeout=60) as store:
        t = store.table("t")
        for number in itertools.takewhile(lambda _: not Path("stop").exists(), itertools.count(1)):
            key, new, began = rng.choice(SHARED_KEYS), f"{process}.{number}", time.monotonic_ns()
            if number % 3:
                outcome = call_on(t, key, new, rng, guesses.get(key))
            else:
                # Nobody writes it again, so it shows a lost write at the end.
                key, outcome = key + 10 * number + process, ("put", None, new)
                t.put(key, padded(new), index={"plain": new})
            if outcome:
                call = Call(process, key, began, time.monotonic_ns(), *outcome)
                guesses[key] = call.leaves(call.seen)
                print(json.dumps(call), flush=True)
            time.sleep(rng.random() / 200)


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
