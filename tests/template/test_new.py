"""``fxgraft new``: its names, its refusals, and that the template is its one source."""

import tomllib
from pathlib import Path

import pytest

from fxgraft.cli.main import main

TEMPLATE = Path(__file__).parents[2] / "plugin_template"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.suffix in (".py", ".toml", ".md"))
    found = {path.relative_to(folder): path.read_text() for path in files}
    return {path: text for path, text in found.items() if not path.parts[0].startswith(".")}


def test_the_templates_own_name_gives_the_template(capsys):
    assert main(["new", "acme"]) == 0
    assert contents(Path("fxgraft-acme")) == contents(TEMPLATE)
    assert "cd fxgraft-acme" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["fast-norm", "fast_norm2", "class", "acme-acme"])
def test_the_name_goes_everywhere(name):
    assert main(["new", name]) == 0
    files, package = contents(Path(f"fxgraft-{name}")), "fxgraft_" + name.replace("-", "_")
    project = tomllib.loads(files[Path("pyproject.toml")])["project"]
    assert project["name"] == f"fxgraft-{name}"
    assert project["entry-points"] == {"fxgraft": {name: package}}
    assert f'"{package}::rms_norm"' in files[Path("src", package, "ops.py")]
    for path, text in files.items():
        assert "acme" in name or "acme" not in f"{path} {text}".lower()
        if path.suffix == ".py":
            compile(text, str(path), "exec")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        *((bad, "cannot name") for bad in ("", "9x", "a b", "../up", "a/b", "a.b", "a-", "a\n")),
        *((bad, "cannot name") for bad in ("Norm", "né", "a--b", "x" * 41)),
        ("chunking", "built-in"),
        ("inductor", "own options"),
        ("fxgraft", "own options"),
        ("fxgraft-norm", "Try: fxgraft new norm"),
    ],
)
def test_a_bad_name_is_refused_in_one_line(name, message, capsys, tmp_path):
    assert main(["new", name]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", ["folder", "empty folder", "file", "dangling link"])
def test_nothing_is_overwritten(kind, capsys, tmp_path):
    target = Path("fxgraft-norm")
    if kind == "dangling link":
        target.symlink_to("elsewhere")
    elif kind == "file":
        target.write_text("mine")
    else:
        target.mkdir()
        if kind == "folder":
            (target / "pyproject.toml").write_text("mine")

    def state():
        return {path: path.is_file() and path.read_text() for path in tmp_path.rglob("*")}

    before = state()
    assert main(["new", "norm"]) == 2
    assert "exists already" in capsys.readouterr().err and state() == before


def test_a_failed_write_leaves_nothing_behind(monkeypatch, capsys, tmp_path):
    def full(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    assert main(["new", "norm"]) == 2
    assert "No space left" in capsys.readouterr().err and not list(tmp_path.iterdir())
