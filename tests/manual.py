"""Reads the code blocks of the README and the manual. A page goes by its path from the root."""

import re
import textwrap
from typing import NamedTuple

from support import ROOT

PAGES = sorted(str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])

_BLOCK = re.compile(r"^ *```(\w+)\n(.*?)^ *```$(?=\n\n```text\n(.*?)^```$|)", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    code: str
    output: str
    """The text block right after it, if there is one."""


def all_blocks(page, section=None):
    text = (ROOT / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return [Block(language, textwrap.dedent(code), output) for language, code, output in _BLOCK.findall(text)]


def blocks(page, language, section=None):
    return [block.code for block in all_blocks(page, section) if block.language == language]
