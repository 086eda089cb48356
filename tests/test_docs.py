"""The Python blocks of each page run, in order, as one script."""

import re
import sys
import textwrap
from pathlib import Path

import pytest

from support import ROOT


def python_blocks(page):
    return re.findall(r"^ *```python\n(.*?)^ *```$", page.read_text(), re.MULTILINE | re.DOTALL)


PAGES = [page for page in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]) if python_blocks(page)]


def test_blocks_are_found():
    assert ROOT / "docs/python.md" in PAGES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_blocks_run(mpirun, page):
    Path("page.py").write_text("\n".join(map(textwrap.dedent, python_blocks(page))))
    mpirun(1, sys.executable, "page.py").finish()
