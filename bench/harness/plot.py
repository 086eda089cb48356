"""Draws how far each of a suite's figures is from its target."""

import re
import textwrap
from collections.abc import Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from harness.rows import Row

REACH = 16
# The same rows give the same bytes, and text stays text.
STYLE = {
    "svg.hashsalt": "millpond",
    "svg.fonttype": "none",
    "font.size": 8,
    "font.sans-serif": ["DejaVu Sans"],
}


def labelled(rows: Sequence[Row]) -> dict[str, list[float]]:
    """The margins on each line of the plot. A grid's column is one line."""
    lines: dict[str, list[float]] = {}
    above = ""
    for row in rows:
        name = row.column or row.name.replace("`", "")
        if name.startswith("…"):
            name = f"{textwrap.shorten(above, 36, placeholder='')} {name}"
        else:
            above = name
        if row.target:
            lines.setdefault(f"{name} ({row.target})", []).append(min(max(row.margin, 1 / REACH), REACH))
    return lines


def draw(rows: Sequence[Row], path: Path) -> None:
    lines = labelled(rows)
    points = [(margin, y) for y, margins in enumerate(lines.values()) for margin in margins]
    height = 0.6 + 0.18 * len(lines)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(9, height))
        axes = figure.add_axes((0.55, 0.5 / height, 0.43, 1 - 0.6 / height))
        axes.axvline(1, color="black", linewidth=0.8)
        for is_met, marker, colour in ((True, "o", "#0072b2"), (False, "X", "#d55e00")):
            own = [(margin, y) for margin, y in points if (margin >= 1) == is_met]
            axes.plot([margin for margin, _ in own], [y for _, y in own], marker, color=colour, markersize=5)
        axes.set_xscale("log")
        axes.set_xlim(1 / REACH / 1.2, REACH * 1.2)
        axes.set_xticks(
            [1 / REACH, 1 / 4, 1 / 2, 1, 2, 4, REACH], ["≥16×", "4×", "2×", "target", "2×", "4×", "≥16×"]
        )
        axes.set_xlabel("← worse than the target | better than the target →")
        axes.set_ylim(len(lines) - 0.5, -0.5)
        axes.set_yticks(range(len(lines)), list(lines))
        axes.minorticks_off()
        axes.tick_params(left=False, bottom=False)
        axes.grid(color="0.9")
        figure.savefig(path, metadata={"Date": None, "Creator": None, "Format": None, "Type": None})
    path.write_text(re.sub(r"\s+", " ", path.read_text()).replace("> <", "><") + "\n")
