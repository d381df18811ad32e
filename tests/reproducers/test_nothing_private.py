"""Reproducers, reports and pages go to strangers, so they hold no weight and no secret."""

import json
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import fxgraft
from fxgraft.cli.main import main
from support.boxed import step

SCRIPT = """
    import dataclasses, sys, typing, warnings, torch, fxgraft

    @dataclasses.dataclass(frozen=True)
    class Options:
        key: str = ""
        keys: tuple[str, ...] = ()
        pin: int = dataclasses.field(default=0, repr=False)
        mode: typing.Literal["fast", "slow"] = "slow"
        level: int = 0

    class Uploader:
        def __init__(self):
            self.password, self.scales = "hunter" + "2", [0.731 + 0.000246]

        @fxgraft.hookimpl
        def plugin_options(self):
            return Options

        @fxgraft.hookimpl
        def graph_passes(self):
            return [fxgraft.Pass("upload", self.run)]

        def run(self, gm, ctx):
            ctx.remark("info", f"logging in as {sys.argv[2]}", headers={"key": ctx.options.key})
            raise PermissionError(f"{self.password} and {ctx.options.key} were refused")

    options = {"only": [], "plugins": [Uploader()], "reproducer_dir": "sent"}
    warnings.simplefilter("ignore")
    torch.compile(torch.sin, backend="fxgraft", options=options)(torch.ones(4))
"""
OPTIONS = "key=sk-option keys=sk-list,b pin=987654 mode=fast level=3"


@pytest.mark.usefixtures("no_codegen")
def test_no_argument_attribute_or_secret_option_is_in_any_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    typed = " ".join(f"Uploader.{pair}" for pair in OPTIONS.split())
    monkeypatch.setenv("FXGRAFT_OPTIONS", f"{typed} inductor.trace.debug_dir=sk-folder")
    Path("train.py").write_text(textwrap.dedent(SCRIPT))
    outputs = ["--json", "report.json", "--html", "report.html"]
    assert main(["explain", *outputs, "train.py", "--token", "sk-word", "--key=sk-joined"]) == 0
    [reproducer] = Path("sent").iterdir()
    for file in (reproducer, Path("report.json"), Path("report.html")):
        text = file.read_text()
        assert "were refused" in text
        assert not [word for word in ("sk-", "hunter2", "987654", "0.7312") if word in text]
    assert json.loads(Path("report.json").read_text())["command"] == ["train.py"]
    saved = json.loads(reproducer.read_text())
    assert saved["options"] == {"Uploader.mode": "fast", "Uploader.level": 3}
    assert {"Uploader.key", "Uploader.pin"} < set(saved["withheld"])
    assert "--plugin MODULE:NAME" in capsys.readouterr().out


def numbers_in(file):
    found = []
    json.loads(Path(file).read_text(), parse_float=lambda text: found.append(float(text)))
    return torch.tensor(found)


def test_a_frozen_weight_is_not_in_a_reproducer(faulty, tmp_path):
    layer = torch.nn.Linear(4, 4).eval()
    options = {"only": ["faulty"], "reproducer_dir": tmp_path / "sent"}
    compiled = torch.compile(lambda x: layer(x).sin(), backend="fxgraft", options=options)
    with (
        torch._inductor.config.patch(freezing=True),
        torch.no_grad(),
        pytest.warns(fxgraft.PluginWarning),
    ):
        compiled(torch.ones(2, 4))
    [file] = (tmp_path / "sent").iterdir()
    assert json.loads(file.read_text())["step"]["graph"]["constants"]
    weights = torch.cat([layer.weight.flatten(), layer.bias])
    assert not torch.isin(numbers_in(file), weights).any()
    assert main(["replay", str(file)]) == 1


@pytest.mark.usefixtures("no_codegen")
def test_the_statistics_of_a_mismatch_give_away_no_input(faulty, tmp_path):
    x, scale = torch.randn(64), torch.tensor(0.25)
    options = {"only": ["faulty"], "verify": True, "faulty.silent": True}
    with pytest.warns(fxgraft.PluginWarning):
        _, [remark] = step(lambda x, s: (x * s).sin(), x, scale, reproducer_dir=tmp_path, **options)
    numbers = numbers_in(remark.data["reproducer"])
    assert len(numbers) == 4 and not torch.isin(numbers, torch.cat([x, scale[None]])).any()
