"""Reads the fenced blocks of the docs."""

import re
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).parents[2]
STARTUP = str(CHECKOUT / "tests/support/startup")
DOCS = CHECKOUT / "docs"
PAGES = [CHECKOUT / "README.md", *sorted(DOCS.glob("*.md"))]


class Block(NamedTuple):
    language: str
    code: str
    line: int
    """Where its code starts, counted from 0."""


def blocks(text):
    fences = re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL)
    return [Block(fence[1], fence[2], text.count("\n", 0, fence.start(2))) for fence in fences]
