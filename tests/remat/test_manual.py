"""The examples in docs/remat.md run, and do what the page says."""

import re
from pathlib import Path

import fxgraft

PAGE = Path(__file__).parents[2] / "docs" / "remat.md"


def test_the_examples_run_and_the_policy_saves_the_matmuls():
    scope = {}
    with fxgraft.record() as report:
        for example in re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL):
            exec(example, scope)
    plain, overridden = (r.data["recomputed"] for r in report.remarks if "recomputed" in r.data)
    assert plain - overridden == len(scope["weights"])
