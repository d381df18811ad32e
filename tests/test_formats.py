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


@pytest.mark.parametrize("kind", COMMANDS)
def test_a_huge_file_is_refused_before_it_is_parsed(kind, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(json, "loads", lambda *_: pytest.fail("parsed it"))
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(600_000_000)
    assert main([*COMMANDS[kind], file.name]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "limit of 256 MiB" in line


@pytest.mark.parametrize("kind", COMMANDS)
@pytest.mark.parametrize(
    ("extra", "encoding", "message"),
    [
        (lambda: "[" * 900 + "]" * 900, "utf-8", "limit of 100 levels"),
        (lambda: '{"]\\"}":' * 100 + "0" + "}" * 100, "utf-16", "limit of 100 levels"),
        (lambda: "[" + "[]," * 8_000_000 + "0]", "utf-8", "16,000,000 values"),
    ],
)
def test_so_is_a_deep_or_a_crowded_one(kind, extra, encoding, message, tmp_path, capsys):
    text = (SAMPLES / f"{kind}-1.json").read_text()
    (tmp_path / "a.json").write_text(f'{{"extra": {extra()}, {text[1:]}', encoding=encoding)
    assert main([*COMMANDS[kind], str(tmp_path / "a.json")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_brackets_in_text_and_data_at_the_limit_still_open(tmp_path):
    report = json.loads((SAMPLES / "report-1.json").read_text())
    data = {"text": '\\"' + "[{" * 900 + "\\", "deep": json.loads("[" * 94 + "]" * 94)}
    report["graphs"][0]["remarks"][0]["data"] = data
    (tmp_path / "a.json").write_text(json.dumps(report))
    outputs = ["--json", str(tmp_path / "b.json"), "--html", str(tmp_path / "b.html")]
    assert main(["explain", "--load", str(tmp_path / "a.json"), *outputs]) == 0
    assert json.loads((tmp_path / "b.json").read_text()) == report
