"""fxgraft as users get it: installed by pip outside the checkout, beside a real second package."""

import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from support.pages import CHECKOUT, STARTUP


def call(*command, **kwargs):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **kwargs)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def pip(*arguments):
    call(sys.executable, "-m", "pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index")


@pytest.fixture
def source(tmp_path):
    """A git repository with a copy of the checkout's sources."""
    copy = tmp_path / "source"
    shutil.copytree(CHECKOUT, copy, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Copy"]):
        call("git", *command, cwd=copy)
    return copy


def run_from(target, *arguments):
    """Run Python so that what is installed in ``target`` shadows the editable install."""
    environment = os.environ | {"PYTHONPATH": f"{target}{os.pathsep}{STARTUP}", "COLUMNS": "200"}
    return call(sys.executable, *arguments, env=environment, cwd=target.parent)


@pytest.mark.thorough
def test_the_demo_runs_from_a_wheel(source, tmp_path):
    pip("wheel", source, "--wheel-dir", tmp_path)
    pip("install", *tmp_path.glob("*.whl"), "--target", target := tmp_path / "installed")
    where = "import fxgraft, fxgraft_chunking as c; print(fxgraft.__file__, c.__file__)"
    assert run_from(target, "-c", where).count(str(target)) == 2

    output = run_from(target, target / "bin/fxgraft", "demo", "--steps=3", "--tokens=128")
    rows = {cells[1]: cells[2:5] for line in output.splitlines() if (cells := _cells(line))}
    assert float(rows["peak memory"][2]) < 0.8 and rows["last loss"][2] == "1.00"
    assert "step 3/3" in output and "chunking applied" in output and "failed" not in output


def _cells(line):
    return [cell.strip() for cell in line.split("│")] if line.startswith("│") else None


def test_a_pip_installed_plugin_runs_under_an_install_from_a_git_url(source, tmp_path):
    (other := tmp_path / "other").mkdir()
    files = {
        "pyproject.toml": """
            [build-system]
            requires = ["hatchling"]
            build-backend = "hatchling.build"
            [project]
            name = "cosine"
            version = "2.0"
            entry-points.fxgraft.cosine = "cosine"
        """,
        "cosine.py": """
            import torch, fxgraft

            def run(gm, ctx):
                for node in gm.graph.nodes:
                    if node.target is torch.ops.aten.sin.default:
                        node.target = torch.ops.aten.cos.default

            @fxgraft.hookimpl
            def graph_passes():
                return [fxgraft.Pass("to_cos", run)]
        """,
    }
    for name, text in files.items():
        (other / name).write_text(textwrap.dedent(text))
    pip("install", f"git+{source.as_uri()}", other, "--target", target := tmp_path / "installed")

    script = (
        "import torch; print(torch.compile(torch.sin, backend='fxgraft')(torch.zeros(1)).item())"
    )
    assert run_from(target, "-c", script).strip() == "1.0"
    listing = run_from(target, target / "bin/fxgraft", "plugins")
    assert "1. cosine  cosine 2.0, third party" in listing and "to_cos (cosine)" in listing
