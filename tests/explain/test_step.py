"""``explain`` shows the memory of a script's step, and says what to set."""

import json
import textwrap

import pytest
import torch

from fxgraft.cli.main import main
from fxgraft.measure import peak_memory

SCRIPT = """
    import torch
    import torch.nn.functional as F
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(32, 128), nn.Linear(128, 32)

        def forward(self, x):
            return x + self.down(F.gelu(self.up(x)))

    def make():
        blocks = (Block() for _ in range(4))
        return nn.Sequential(nn.Embedding(2048, 32), *blocks, nn.Linear(32, 2048))

    ids = torch.randint(2048, (4096,))
"""
TRAIN = """
    logits = model(ids)
    {}
    F.cross_entropy(logits, ids).backward()
"""


@pytest.fixture
def explain(tmp_path, capsys):
    def run(model, between="pass"):
        parts = SCRIPT, f"model = {model}", TRAIN.format(between)
        (script := tmp_path / "train.py").write_text("\n".join(map(textwrap.dedent, parts)))
        files = ["--json", str(tmp_path / "r.json"), "--html", str(tmp_path / "r.html")]
        code, printed = main(["explain", *files, str(script)]), capsys.readouterr().out
        assert main(["explain", "--load", str(tmp_path / "r.json")]) == 0
        assert capsys.readouterr().out == printed
        assert "Memory by role" in (tmp_path / "r.html").read_text()
        return code, printed, json.loads((tmp_path / "r.json").read_text())["step"]

    return run


def test_a_script_that_dies_gets_its_step_and_options_that_hold_what_they_promise(explain):
    code, printed, step = explain(
        'torch.compile(make(), backend="fxgraft")', "torch.empty(1 << 50)"
    )
    assert code == 1 and "ran out of memory" in printed and "0 B is saved" not in printed
    assert all(max(step["curves"][role]) for role in ("weights", "saved", "gradient"))
    holders = {(row["shape"], row["module"]) for row in step["holders"]}
    assert {("[4096, 2048]", "5"), ("[4096, 128]", "*.up")} <= holders
    first, *_, least = step["advice"]
    assert json.loads(first["options"]) == {"budget.total": "auto", "enable": ["lazy"]}
    assert least["options"] in printed and least["time"] > 1

    exec(textwrap.dedent(SCRIPT), names := {})
    torch.compiler.reset()
    model = torch.compile(names["make"](), backend="fxgraft", options=json.loads(least["options"]))
    train = lambda: names["F"].cross_entropy(model(names["ids"]), names["ids"]).backward()  # noqa: E731
    train(), model.zero_grad()
    assert peak_memory(train) == pytest.approx(least["step_bytes"], rel=0.25)


@pytest.mark.parametrize("model", ["torch.compile(make())", "make()"])
def test_a_script_need_not_name_the_backend(explain, model):
    originals = torch.compile, torch.nn.Module.__call__
    code, printed, step = explain(model)
    assert code == 0 and "What to set" in printed and max(step["curves"]["eager"]) >= 64 << 20
    assert step["peak_bytes"] == pytest.approx(step["measured_bytes"], rel=0.02)
    assert (torch.compile, torch.nn.Module.__call__) == originals
