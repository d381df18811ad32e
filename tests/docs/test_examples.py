"""Runs the Python of each page, in order, as one script. tests/template follows the tutorial."""

import runpy

import pytest
import torch

from support.pages import PAGES, blocks


def script_of(page):
    """The page with all but its Python blanked, so that a traceback has the page's line numbers."""
    lines = []
    for block in blocks(page.read_text()):
        if block.language == "python":
            lines += [""] * (block.line - len(lines)) + block.code.splitlines()
    return "\n".join(lines)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if script_of(page) and page.name != "tutorial.md"],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page))
    with torch._dynamo.config.patch(trace_autograd_ops=False):  # an example may turn it on
        runpy.run_path(str(script), run_name="__main__")
