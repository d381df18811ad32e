"""Runs the Python of each page, in order, as one script. tests/template follows the tutorial."""

import re
import runpy

import pytest
import torch
from torch._dynamo.utils import counters

from support.pages import PAGES, blocks

COMPILES = re.compile(r"\.compile\(|\bcompiled\(")
CHUNKED = ("chunking", "applied")


def script_of(page):
    """The page with all but its Python blanked, so that a traceback has the page's line numbers."""
    lines = []
    for block in blocks(page.read_text()):
        if block.language == "python":
            lines += [""] * (block.line - len(lines)) + block.code.splitlines()
            # In the place of the closing fence.
            lines.append(f"end_of_example(compiles={bool(COMPILES.search(block.code))})")
    return "\n".join(lines)


def was_chunked(names):
    [remark] = [r for r in names["report"].remarks if (r.plugin, r.status) == CHUNKED]
    assert remark.data["saved_bytes"] > 32 << 20 and remark.data["chunk_rows"] < 1024
    assert re.search(r"_md\.py:\d+$", remark.source) and not remark.cached


EFFECTS = {"architecture.md": was_chunked, "chunking.md": was_chunked}
"""For the pages whose examples only print what they did. The others assert it themselves."""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_an_example_that_compiles_has_its_effect_checked(page):
    examples = [block.code for block in blocks(page.read_text()) if block.language == "python"]
    unchecked = [c for c in examples if COMPILES.search(c) and not re.search("assert|check_", c)]
    assert not unchecked or page.name in EFFECTS or page.name == "tutorial.md"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if script_of(page) and page.name != "tutorial.md"],
    ids=lambda page: page.name,
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    def end_of_example(compiles):
        graphs.append(counters["stats"]["unique_graphs"])
        assert not compiles or graphs[-1] > graphs[-2], "Dynamo captured no graph in this example"

    graphs = [counters["stats"]["unique_graphs"]]
    monkeypatch.chdir(tmp_path)
    script = tmp_path / f"{page.stem}_md.py"
    script.write_text(script_of(page))
    with torch._dynamo.config.patch(trace_autograd_ops=False):  # an example may turn it on
        names = runpy.run_path(str(script), {"end_of_example": end_of_example}, "__main__")
    if page.name in EFFECTS:
        EFFECTS[page.name](names)
