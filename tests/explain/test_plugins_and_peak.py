"""What the report shows of each plugin's own work, and of the peak."""

import json
import textwrap

import pytest
import torch

from fxgraft.cli.main import main

pytestmark = pytest.mark.usefixtures("no_codegen")
TWO_PLUGINS = """
    import time, torch, fxgraft
    from fxgraft.testing import plugin

    def scores(x):
        return (x @ x.T) @ x

    def serving(name, pattern, replacement, check=None):
        rules = fxgraft.PatternSet()
        rules.replace(pattern, example=[torch.empty(4, 2)], check=check)(replacement)
        return plugin(name, pattern_sets=lambda: [rules])

    small = serving("small", scores, lambda x: x @ (x.T @ x))
    nap = lambda match: not time.sleep(2)
    slow = serving("slow", torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1, nap)
    options = {"only": [], "plugins": [small, slow]}
    compiled = torch.compile(lambda x: scores(x).tanh().sum(), backend="fxgraft", options=options)
    compiled(torch.randn(1024, 4, requires_grad=True)).backward()
"""
BUDGET = """
    import torch

    layers = [torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.GELU()) for _ in range(8)]
    options = {"budget.peak": "min"}
    model = torch.compile(torch.nn.Sequential(*layers), backend="fxgraft", options=options)
    model(torch.randn(2048, 32)).sum().backward()
"""


@pytest.fixture
def graph_of(tmp_path):
    def explain(script):
        torch.compiler.reset()
        (path := tmp_path / "train.py").write_text(textwrap.dedent(script))
        files = ["--json", str(tmp_path / "report.json"), "--html", str(tmp_path / "report.html")]
        assert main(["explain", *files, str(path)]) == 0
        [graph] = json.loads((tmp_path / "report.json").read_text())["graphs"]
        return graph

    return explain


def test_each_plugin_has_its_own_time_and_diff_and_before_means_before_them(graph_of):
    graph = graph_of(TWO_PLUGINS)
    passes = {entry["plugin"]: entry for entry in graph["stages"][0]["passes"]}
    assert passes["slow"]["seconds"] >= 2
    diffs = {name: str(passes[name]["diff"]) for name in ("small", "slow")}
    assert "sigmoid" in diffs["slow"] and "sigmoid" not in diffs["small"]
    assert "matmul" in diffs["small"] and "aten.matmul" not in diffs["slow"]
    scores = 1024 * 1024 * 4
    assert graph["untouched"]["peak_bytes"] >= scores > 10 * graph["peak"]["curve"]["peak_bytes"]


def test_the_peak_is_listed_by_module_and_state(graph_of, capsys):
    peak = graph_of(BUDGET)["peak"]
    assert peak["saved_bytes"] and peak["recomputed_bytes"]
    assert {"recomputed", "gradient"} <= {holder["state"] for holder in peak["holders"]}
    assert all(holder["module"] for holder in peak["holders"] if holder["bytes"] > 16)
    assert "is saved for the backward" in capsys.readouterr().out
