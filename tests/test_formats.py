import json
from pathlib import Path

import pytest

from fxgraft.cli.main import main

SAMPLES = Path(__file__).parent / "cases" / "formats"
COMMANDS = {"report": ["explain", "--load"], "reproducer": ["replay"]}


def changed(**fields):
    return lambda text: json.dumps(json.loads(text) | fields)


@pytest.mark.parametrize("kind", COMMANDS)
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut short"),
        (lambda text: "", "cut short"),
        (lambda text: "\udc80\udcff", "not JSON"),
        (lambda text: "[1]", "is not an fxgraft"),
        (changed(format="other"), "of the format 'other'"),
        (changed(version=2), "Upgrade fxgraft"),
        (changed(version="1"), "corrupt: its version"),
        (changed(versions=[]), "corrupt: versions is not"),
        (changed(graphs=[{}], plugins=[{}]), "[0] has no"),
    ],
)
def test_a_bad_file_gets_one_clear_line(kind, spoil, message, tmp_path, capsys):
    file = tmp_path / "bad.json"
    file.write_text(spoil((SAMPLES / f"{kind}-1.json").read_text()), errors="surrogateescape")
    assert main([*COMMANDS[kind], str(file)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and str(file) in line


@pytest.mark.parametrize("kind", COMMANDS)
def test_so_does_a_missing_one(kind, tmp_path, capsys):
    assert main([*COMMANDS[kind], str(tmp_path / "none.json")]) == 2
    assert "cannot read" in capsys.readouterr().err
