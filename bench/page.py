"""Writes the page of figures, with its plots, from saved rows and from notes.md."""

import argparse
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from harness import results
from harness.results import SUITES, Section
from harness.rows import Row, table, tables

HERE = Path(__file__).resolve().parent
PUBLISHED, MANUAL = HERE / "results", HERE.parent / "docs"
INTRODUCTION = """# Benchmarks

<!-- Written by `make bench-docs`, from bench/results/ and bench/notes.md. -->

`make bench` measures all of this. [The method]({method}) says what is timed, how the peers are set up, and
how to run a part. A figure is a median unless it says otherwise, and a ratio is to a peer in the same run.
In a grid, brackets hold a figure's range or a ratio's peer, and a ratio that misses its target is bold."""


@dataclass(frozen=True)
class Note:
    text: str
    # A regular expression for the rows whose miss it explains, or nothing.
    explains: str

    def covers(self, row: Row) -> bool:
        return bool(self.explains and re.search(self.explains, full_name(row)))


def full_name(row: Row) -> str:
    return f"{row.name}, {row.column}" if row.column else row.name


def read_notes(text: str) -> dict[str, list[Note]]:
    notes = defaultdict(list)
    for part in re.split(r"^## ", text, flags=re.MULTILINE)[1:]:
        suite, *items = re.split(r"^(?=- )", part, flags=re.MULTILINE)
        for item in items:
            text, _, pattern = item.partition("<!-- explains:")
            notes[suite.strip()].append(Note(text.strip(), pattern.partition("-->")[0].strip()))
    return notes


@dataclass(frozen=True)
class Suite:
    name: str
    sections: dict[str, Section]
    notes: list[Note]

    @property
    def anchor(self) -> str:
        return SUITES[self.name].lower().replace(" ", "-")

    @property
    def rows(self) -> list[Row]:
        return [row for section in self.sections.values() for row in section.rows]

    @property
    def targets(self) -> int:
        return sum(bool(row.target) for row in self.rows)

    @property
    def missed(self) -> list[Row]:
        return [row for row in self.rows if row.is_missed]

    @property
    def unexplained(self) -> list[Row]:
        return [row for row in self.missed if not any(note.covers(row) for note in self.notes)]

    def applies(self, note: Note) -> bool:
        return not note.explains or any(map(note.covers, self.missed))

    def summary(self) -> list[str]:
        remarks = [f"**`{name}` failed**" for name, section in self.sections.items() if section.failure]
        remarks += [f"**{len(self.unexplained)} with no reason**"] if self.unexplained else []
        link = f"[{SUITES[self.name]}](#{self.anchor})"
        return [link, str(self.targets - len(self.missed)), ", ".join([str(len(self.missed)), *remarks])]

    def origins(self) -> Iterator[str]:
        runs = defaultdict(list)
        for name, section in self.sections.items():
            runs[f"ROUNDS={section.rounds} {section.options}".strip(), section.machine].append(name)
        for (options, machine), names in runs.items():
            only = f" ONLY={','.join(names)}" if len(runs) > 1 else ""
            yield f"From `make bench-{self.name} {options}{only}`, on {machine}."

    def paragraphs(self, method: str) -> Iterator[str]:
        yield f"## {SUITES[self.name]}"
        yield "\n".join([*self.origins(), f"[Method]({method}#{self.anchor})."])
        if self.targets:
            yield f"![Each figure against its target](benchmarks/{self.name}.svg)"
        yield from tables({name: section.rows for name, section in self.sections.items()})
        items = [
            f"- **`{name}` FAILED, so it has no figures:** {' '.join(section.failure.split())[:300]}"
            for name, section in self.sections.items()
            if section.failure
        ]
        items += [f"- **MISSED, AND NO REASON IS KNOWN:** {full_name(row)}" for row in self.unexplained]
        if items := items + [note.text for note in self.notes if self.applies(note)]:
            yield "\n".join(items)


def load(folder: Path) -> list[Suite]:
    notes = read_notes((HERE / "notes.md").read_text())
    return [Suite(name, sections, notes[name]) for name in SUITES if (sections := results.load(folder, name))]


def render(suites: list[Suite], method: str = "benchmarks-method.md") -> str:
    targets, missed = sum(it.targets for it in suites), sum(len(it.missed) for it in suites)
    summary = [*(suite.summary() for suite in suites), ["All", str(targets - missed), str(missed)]]
    paragraphs = [INTRODUCTION.format(method=method), table(["Suite", "Targets met", "Missed"], summary)]
    return "\n\n".join(paragraphs + [it for suite in suites for it in suite.paragraphs(method)]) + "\n"


def write(suites: list[Suite], folder: Path) -> None:
    from harness import plot

    (folder / "benchmarks").mkdir(parents=True, exist_ok=True)
    for suite in suites:
        if suite.targets:
            plot.draw(suite.rows, folder / f"benchmarks/{suite.name}.svg")
    method = os.path.relpath(MANUAL / "benchmarks-method.md", folder)
    (folder / "benchmarks.md").write_text(render(suites, method))
    print(f"Wrote {os.path.relpath(folder / 'benchmarks.md')}")


def publish(measured: Path, published: Path) -> None:
    """Each section that has figures replaces the manual's."""
    for suite in SUITES:
        if new := {name: it for name, it in results.load(measured, suite).items() if not it.failure}:
            results.save(published, suite, results.load(published, suite) | new)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the folder of saved rows; the page goes beside it")
    parser.add_argument("--docs", action="store_true", help="put them in the manual's page instead")
    given = parser.parse_args()
    if given.docs:
        publish(given.results, PUBLISHED)
    if not (suites := load(PUBLISHED if given.docs else given.results)):
        parser.error(f"{given.results} holds no figures; run `make bench` first")
    write(suites, MANUAL if given.docs else given.results.parent)
    for suite in suites if given.docs else []:
        for row in suite.unexplained:
            print(f"bench/notes.md needs a reason: {suite.name}: {full_name(row)}", file=sys.stderr)
        for note in suite.notes:
            if not suite.applies(note):
                print(f"bench/notes.md explains no miss with: {suite.name}: {note.explains}", file=sys.stderr)


if __name__ == "__main__":
    main()
