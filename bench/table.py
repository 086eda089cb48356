"""The rows of the benchmark's table."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median

UNITS = {
    "ms": 1e-3,
    "µs": 1e-6,
    "MiB": 1 << 20,
    "MiB/s": 1 << 20,
    "KiB": 1 << 10,
    "%": 0.01,
    "steps/s": 1,
    "k/s": 1000,
    "": 1,
}


@dataclass
class Row:
    name: str
    value: float
    unit: str
    samples: Sequence[float]
    ratio: float = 0.0
    against: str = ""
    target: str = ""
    met: bool | None = None

    @staticmethod
    def of(name: str, samples: Sequence[float], unit: str = "ms") -> "Row":
        return Row(name, median(samples), unit, samples)

    def beside(self, name: str, value: float) -> "Row":
        self.ratio, self.against = self.value / value, f"{name} ({self._show(value)})"
        return self

    def ratio_at_most(self, limit: float) -> "Row":
        self.target, self.met = f"≤ {limit:g}×", self.ratio <= limit
        return self

    def ratio_at_least(self, limit: float) -> "Row":
        self.target, self.met = f"≥ {limit:g}×", self.ratio >= limit
        return self

    def speed_at_least(self, limit: float) -> "Row":
        """Turns the ratio of times into one of speeds."""
        self.ratio, self.against = 1 / self.ratio, f"the speed of {self.against}"
        return self.ratio_at_least(limit)

    def at_most(self, limit: float) -> "Row":
        self.target, self.met = f"≤ {limit:g} {self.unit}", self.value <= limit * UNITS[self.unit]
        return self

    def cells(self) -> list[str]:
        spread = f"{self._number(min(self.samples))}–{self._number(max(self.samples))}"
        return [
            self.name,
            self._show(self.value),
            f"{spread} ({len(self.samples)})",
            f"{self.ratio:.3g}× {self.against}" if self.against else "",
            self.target,
            {None: "", True: "met", False: "MISSED"}[self.met],
        ]

    def _number(self, value: float) -> str:
        scaled = value / UNITS[self.unit]
        return f"{scaled:.0f}" if scaled >= 100 else f"{scaled:.3g}"

    def _show(self, value: float) -> str:
        return f"{self._number(value)} {self.unit}".strip()


def hardware() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.partition(": ")[2] for line in lines if line.startswith("model name")), os.uname().machine
    )
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return f"{model}, {len(os.sched_getaffinity(0))} cores, {memory / (1 << 30):.0f} GiB"


def markdown(rows: Sequence[Row], title: str) -> str:
    lines = [[title, "Figure", "Range (samples)", "Ratio", "Target", ""]]
    lines += [row.cells() for row in rows]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def show(rows: Sequence[Row], title: str, rounds: int) -> None:
    targets = [row.met for row in rows if row.met is not None]
    print(f"\n{markdown(rows, title)}\n")
    print(f"{sum(targets)} of {len(targets)} measured targets met. {hardware()}; rounds: {rounds}.")
