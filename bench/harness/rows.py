"""A figure with its peer and its target, and the Markdown tables of such rows."""

from collections.abc import Sequence
from dataclasses import dataclass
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
MARGIN_MAX = 1000


@dataclass
class Row:
    """Values are in seconds and bytes, whatever unit they are shown in."""

    name: str
    value: float
    unit: str = ""
    low: float = 0
    high: float = 0
    samples: int = 0
    peer: str = ""
    peer_value: float = 0
    ratio: float = 0
    target: str = ""
    # The factor by which the figure beats its target. Below 1 it misses.
    margin: float = 0
    # Rows that have one are the cells of a grid, with a line for each name.
    column: str = ""

    @staticmethod
    def of(name: str, samples: Sequence[float], unit: str = "ms", column: str = "") -> "Row":
        return Row(name, median(samples), unit, min(samples), max(samples), len(samples), column=column)

    @staticmethod
    def highest(name: str, samples: Sequence[float], unit: str) -> "Row":
        return Row(name, max(samples), unit, min(samples), max(samples), len(samples))

    @property
    def is_missed(self) -> bool:
        return bool(self.target) and self.margin < 1

    def beside(self, peer: str, value: float) -> "Row":
        self.ratio, self.peer, self.peer_value = self.value / value, peer, value
        return self

    def ratio_at_most(self, limit: float) -> "Row":
        return self._judge(f"≤ {limit:g}×", self.ratio, limit)

    def ratio_at_least(self, limit: float) -> "Row":
        return self._judge(f"≥ {limit:g}×", limit, self.ratio)

    def speed_at_least(self, limit: float) -> "Row":
        """Turns the ratio of times into one of speeds."""
        self.ratio, self.peer = 1 / self.ratio, f"the speed of {self.peer}"
        return self.ratio_at_least(limit)

    def at_most(self, limit: float) -> "Row":
        return self._judge(f"≤ {limit:g} {self.unit}".strip(), self.value, limit * UNITS[self.unit])

    def at_most_more(self, excess: float, ratio: float = 1) -> "Row":
        """Than the peer: by `excess`, or by `ratio` if that allows more."""
        target = f"≤ {excess:g} {self.unit}" + (f" or {ratio - 1:.0%}" if ratio > 1 else "") + " more"
        allowed = max(self.peer_value + excess * UNITS[self.unit], self.peer_value * ratio)
        return self._judge(target, self.value, allowed)

    def _judge(self, target: str, lesser: float, greater: float) -> "Row":
        self.target, self.margin = target, greater / lesser if lesser > 0 else MARGIN_MAX
        return self

    def cells(self) -> list[str]:
        return [
            self.name,
            self._with_unit(self.value),
            f"{self._range()} ({self.samples})" if self.samples else "",
            f"{self.ratio:.3g}× {self.peer} ({self._with_unit(self.peer_value)})" if self.peer else "",
            f"{self.target}, {'**missed**' if self.is_missed else 'met'}" if self.target else "",
        ]

    def grid_cell(self) -> str:
        if self.peer:
            cell = f"{self.ratio:.3g}× ({self._number(self.peer_value)})"
        else:
            cell = self._number(self.value) + (f" ({self._range()})" if self.samples else "")
        return f"**{cell}**" if self.is_missed else cell

    def _range(self) -> str:
        return f"{self._number(self.low)}–{self._number(self.high)}"

    def _number(self, value: float) -> str:
        scaled = value / UNITS[self.unit]
        return f"{scaled:.0f}" if abs(scaled) >= 100 else f"{scaled:.3g}"

    def _with_unit(self, value: float) -> str:
        return f"{self._number(value)} {self.unit}".strip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def table(head: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    text = ["| " + " | ".join(line) + " |" for line in (head, *lines)]
    return "\n".join([text[0], "|---" * len(head) + "|", *text[1:]])


def grid(section: str, rows: Sequence[Row]) -> str:
    heads = {row.column: ", ".join(filter(None, (row.column, row.target))) for row in rows}
    lines: dict[str, dict[str, str]] = {}
    for row in rows:
        lines.setdefault(row.name, {})[row.column] = row.grid_cell()
    return table(
        [f"`{section}`, in {rows[0].unit}", *heads.values()],
        [[name, *(cells.get(column, "") for column in heads)] for name, cells in lines.items()],
    )


def tables(sections: dict[str, list[Row]]) -> list[str]:
    """One of all plain rows, and a grid for each section that has columns."""
    lines, grids = [], []
    for section, rows in sections.items():
        plain, cells = [row for row in rows if not row.column], [row for row in rows if row.column]
        lines += [["" if at else f"`{section}`", *row.cells()] for at, row in enumerate(plain)]
        grids += [grid(section, cells)] if cells else []
    head = ["Section", "", "Figure", "Range (samples)", "Ratio", "Target"]
    return [table(head, lines), *grids] if lines else grids
