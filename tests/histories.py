"""What processes did to one key of a table, and whether one order of their calls explains it."""

from collections import defaultdict
from typing import NamedTuple


class Call(NamedTuple):
    """Times are of the host's monotonic clock, and None is the value of an absent record."""

    process: int
    key: int
    began: int
    ended: int
    kind: str
    """A "get" found `seen`, "put" stored `written`, "swap" did both at once, and "miss" found not `seen`."""
    seen: str | None = None
    written: str | None = None

    def fits(self, value: str | None) -> bool:
        return self.kind == "put" or (value == self.seen) != (self.kind == "miss")

    def leaves(self, value: str | None) -> str | None:
        return self.written if self.kind in ("put", "swap") else value


def unexplained(calls: list[Call]) -> list[Call]:
    """Nothing if each key's calls are linearizable, and else the calls that no order gets past."""
    keys: dict[int, dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    for call in sorted(calls, key=lambda call: call.began):
        keys[call.key][call.process].append(call)
    return [call for processes in keys.values() for call in _search(list(processes.values()))]


def _search(processes: list[list[Call]]) -> list[Call]:
    """A state is how many calls of each process have taken effect, and the value that they left."""
    start: tuple[tuple[int, ...], str | None] = (0,) * len(processes), None
    stack, known, furthest = [start], {start}, (0, [])
    while stack:
        done, value = stack.pop()
        waiting = {n: calls[done[n]] for n, calls in enumerate(processes) if done[n] < len(calls)}
        if not waiting:
            return []
        if sum(done) >= furthest[0]:
            furthest = sum(done), list(waiting.values())
        first_end = min(call.ended for call in waiting.values())
        for n, call in waiting.items():
            state = (*done[:n], done[n] + 1, *done[n + 1 :]), call.leaves(value)
            if call.began <= first_end and call.fits(value) and state not in known:
                known.add(state)
                stack.append(state)
    return furthest[1]
