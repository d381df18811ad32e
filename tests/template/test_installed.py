"""The template and the tutorial, against the built wheel, in an environment of their own."""

import os
import re
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support.pages import CHECKOUT, DOCS, STARTUP, blocks

# The environment has no scripts but fxgraft's, since it borrows every other package.
PRELUDE = 'pip() { python -m pip "$@"; }; pytest() { python -m pytest "$@"; }\n'


class Shell:
    """A new virtual environment, which sees the packages of the running one after its own."""

    def __init__(self, root):
        self.root, self.folder = root / "env", root / "empty"
        self.folder.mkdir()
        venv.create(self.root, symlinks=True)
        packages = sysconfig.get_path("purelib", "venv", {"base": str(self.root)})
        borrowed = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
        Path(packages, "borrowed.pth").write_text("\n".join(borrowed))
        ours = ("PYTHONPATH", "PYTEST_", "TRITON_INTERPRET")
        self.variables = {k: v for k, v in os.environ.items() if not k.startswith(ours)} | {
            "PATH": f"{self.root / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": STARTUP,
            "COLUMNS": "200",
            "PIP_NO_INDEX": "1",
            "PIP_NO_BUILD_ISOLATION": "0",  # which is how pip spells --no-build-isolation
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
        }

    def run(self, script, *args):
        """Run a script that must succeed, keep its last folder, and return what it printed."""
        command = ["bash", "-ec", f"{PRELUDE}{script}\npwd", "bash", *map(str, args)]
        done = subprocess.run(
            command, cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        output, _, folder = done.stdout.rstrip("\n").rpartition("\n")
        self.folder = Path(folder)
        return output


@pytest.fixture
def shell(tmp_path):
    shell = Shell(tmp_path)
    shell.run('pip wheel --no-deps --wheel-dir ../dist "$1"', CHECKOUT)
    shell.run("pip install --no-deps --ignore-installed ../dist/fxgraft-*.whl")
    where = "from importlib.util import find_spec; print(find_spec('fxgraft').origin)"
    assert shell.run('python -c "$1"', where).startswith(str(shell.root))
    return shell


def test_the_template_installs_as_it_stands_is_discovered_and_passes_its_tests(shell):
    shell.run('pip install "$1"', template := CHECKOUT / "plugin_template")
    assert "acme  fxgraft-acme 0.1.0, third party" in shell.run("fxgraft plugins")
    summary = shell.run('pytest -q -rs -p no:cacheprovider "$1"', template)
    assert " passed" in summary
    assert "skipped" not in summary or sys.platform != "linux"  # where Triton is always there


@pytest.mark.thorough
def test_the_tutorial_works_as_written(shell):
    output = ""
    for block in blocks((DOCS / "tutorial.md").read_text()):
        if block.language == "sh":
            output = shell.run(block.code)
        elif block.language == "python":
            path = re.match(r"# (?:Save as|Add to) (\S+)", block.code)[1]
            with open(shell.folder / path, "a") as file:
                file.write(block.code)
        elif block.language == "toml":
            assert block.code in (shell.folder / "pyproject.toml").read_text()
        else:
            for line in block.code.splitlines():
                assert line.strip().removesuffix("...") in output
    assert list(shell.folder.glob("dist/fxgraft_fastnorm-*.whl"))

    patterns = shell.folder / "src/fxgraft_fastnorm/patterns.py"
    patterns.write_text(patterns.read_text().replace("x.log_softmax(dim)", "x.log_softmax(-1)"))
    assert "the result is off by" in shell.run("! pytest -q tests/test_log_softmax.py")
