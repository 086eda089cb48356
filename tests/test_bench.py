"""The benchmarks' rows, how they are saved, and the page that is made of them."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from support import ROOT

sys.path.append(str(ROOT / "bench"))
page, run, results, rows = map(importlib.import_module, ["page", "run", "harness.results", "harness.rows"])
Row = rows.Row


@pytest.fixture
def run_suite(monkeypatch):
    """Runs these sections as the suite `node`, and gives the command's status."""

    def run_suite(sections, *options):
        monkeypatch.setitem(sys.modules, "suites.node", SimpleNamespace(SECTIONS=sections))
        monkeypatch.setattr(sys, "argv", ["run.py", "node", "--disk=.", "--results=results", *options])
        monkeypatch.setattr(run.signal, "signal", lambda *_: None)
        return run.main()

    return run_suite


def giving(seconds):
    return lambda _plan: [Row.of("row", [seconds])]


def saved(folder="results"):
    sections = results.load(Path(folder), "node").items()
    return [(name, it.rounds, it.options, it.failure or it.rows[0].value) for name, it in sections]


def test_the_manuals_page_is_what_its_sources_give():
    written = (ROOT / "docs/benchmarks.md").read_text()
    assert written == page.render(page.load(page.PUBLISHED)), "run `make bench-docs`"


@pytest.mark.parametrize(
    ("judge", "margin"),
    [
        (lambda row: row.ratio_at_most(2), 1),
        (lambda row: row.ratio_at_most(1), 0.5),
        (lambda row: row.ratio_at_least(4), 0.5),
        (lambda row: row.speed_at_least(0.25), 2),
        (lambda row: row.at_most(1), 0.25),
        (lambda row: row.at_most_more(1), 0.75),
        (lambda row: row.at_most_more(1, 3), 1.5),
    ],
)
def test_a_target_is_missed_below_a_margin_of_one(judge, margin):
    row = judge(Row.of("row", [0.001, 0.004, 0.005]).beside("peer", 0.002))
    assert row.margin == pytest.approx(margin) and row.is_missed == (margin < 1)


def test_a_section_that_runs_again_replaces_only_its_rows(run_suite):
    assert not run_suite({"a": giving(1), "b": giving(2)})
    assert not run_suite({"a": giving(3), "b": giving(4)}, "--only=a", "--rounds=2", "--size=8")
    assert saved() == [("a", 2, "SIZE=8", 3), ("b", 5, "", 2)]


def test_a_failed_section_stops_no_other_and_is_not_published(run_suite):
    run_suite({"a": giving(1), "b": giving(2)})
    page.publish(Path("results"), Path("published"))
    assert run_suite({"a": lambda _plan: 1 / 0, "b": giving(4)})
    assert saved() == [("a", 5, "", "division by zero"), ("b", 5, "", 4)]
    assert "`a` FAILED" in page.render(page.load(Path("results")))
    page.publish(Path("results"), Path("published"))
    assert saved("published") == [("a", 5, "", 1), ("b", 5, "", 4)]


def test_a_miss_shows_its_reason_or_that_it_has_none():
    notes = page.read_notes(
        "## node\n\n- Always.\n- Slow\n  disk. <!-- explains: ^a -->\n- Mended. <!-- explains: ^c -->\n"
    )
    figures = [Row.of(name, [seconds]).at_most(1000) for name, seconds in (("a", 2), ("b", 2), ("c", 1))]
    text = page.render([page.Suite("node", {"s": results.Section("mine", 3, rows=figures)}, notes["node"])])
    assert "| 1 | 2, **1 with no reason** |" in text
    assert text.endswith("\n\n- **MISSED, AND NO REASON IS KNOWN:** b\n- Always.\n- Slow\n  disk.\n")
