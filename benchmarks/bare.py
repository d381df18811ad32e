"""Runs Python with this checkout as the installed fxgraft. It needs no pip and no network.

python benchmarks/bare.py ARGUMENTS_FOR_PYTHON...
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterator
from pathlib import Path

CHECKOUT = Path(__file__).parents[1]


@contextlib.contextmanager
def environment() -> Iterator[dict[str, str]]:
    """Environment variables under which a new process finds the sources and their entry points."""
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    with tempfile.TemporaryDirectory() as site:
        info = Path(site, f"{project['name']}-{project['version']}.dist-info")
        info.mkdir()
        (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
        with (info / "entry_points.txt").open("w") as file:
            for group, points in project["entry-points"].items():
                print(f"[{group}]", *map(" = ".join, points.items()), sep="\n", file=file)
        if importlib.util.find_spec("importlib_metadata") is None:
            # Few images have this dependency. Python's own copy of it has all that fxgraft uses.
            Path(site, "importlib_metadata.py").write_text(
                "import importlib.metadata, sys\nsys.modules[__name__] = importlib.metadata\n"
            )
        paths = [site, CHECKOUT / "core", CHECKOUT / "plugins", os.getenv("PYTHONPATH")]
        yield os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


if __name__ == "__main__":
    with environment() as variables:
        sys.exit(subprocess.call([sys.executable, *sys.argv[1:]], env=variables))
