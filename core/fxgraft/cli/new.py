"""``fxgraft new``: write a complete plugin, with kernels and tests, to ./fxgraft-NAME/."""

from __future__ import annotations

import argparse
import re
import shutil
from pathlib import Path

from fxgraft.errors import FxgraftError
from fxgraft.host.discovery import entry_points
from fxgraft.host.options import HostOptions, names

_HERE = Path(__file__).parent
# A wheel carries the template beside this file; an editable install reads the checkout's.
_TEMPLATES = (_HERE / "plugin_template", _HERE.parents[2] / "plugin_template")
_SOURCES = ("pyproject.toml", "README.md", "src/fxgraft_acme/**/*.py", "tests/**/*.py")
_PLACEHOLDER = re.compile("fxgraft_acme|acme")
_NAME = re.compile("[a-z][a-z0-9]*([-_][a-z0-9]+)*")
_MAX_LENGTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the plugin's name, such as fastnorm")


def run(args: argparse.Namespace) -> int:
    _check_name(args.name)
    folder = Path(f"fxgraft-{args.name}")
    _write(folder, _render(args.name))
    print(
        f"Wrote {folder}/. Next:\n\n"
        f"    cd {folder}\n"
        '    pip install -e ".[test]"\n'
        "    pytest\n"
        "    fxgraft plugins"
    )
    return 0


def _check_name(name: str) -> None:
    if not _NAME.fullmatch(name) or len(name) > _MAX_LENGTH:
        raise FxgraftError(
            f"{name!r} cannot name a plugin. Use up to {_MAX_LENGTH} lower-case letters and "
            "digits, starting with a letter, with single - or _ between words."
        )
    if short := re.fullmatch("fxgraft[-_](.+)", name):
        raise FxgraftError(f"the prefix 'fxgraft-' is added for you. Try: fxgraft new {short[1]}")
    if any(
        point.name == name and point.dist and point.dist.name == "fxgraft"
        for point in entry_points()
    ):
        raise FxgraftError(f"{name!r} is a built-in plugin. Choose another name.")
    if name in ("fxgraft", *names(HostOptions)):
        raise FxgraftError(f"{name!r} is taken by fxgraft's own options. Choose another name.")


def _render(name: str) -> dict[str, str]:
    """The text of each new file, by its path."""
    template = next((path for path in _TEMPLATES if (path / "pyproject.toml").is_file()), None)
    if template is None:
        raise FxgraftError("this installation has no plugin template. Install fxgraft again.")
    new = {"fxgraft_acme": f"fxgraft_{name.replace('-', '_')}", "acme": name}

    def renamed(text: str) -> str:
        return _PLACEHOLDER.sub(lambda match: new[match[0]], text)

    return {
        renamed(path.relative_to(template).as_posix()): renamed(path.read_text("utf-8"))
        for pattern in _SOURCES
        for path in template.glob(pattern)
    }


def _write(folder: Path, files: dict[str, str]) -> None:
    try:
        folder.mkdir()
    except FileExistsError:
        raise FxgraftError(f"{folder} exists already, and is left as it is.") from None
    except OSError as error:
        raise FxgraftError(f"cannot create {folder}: {error.strerror}") from None
    try:
        for path, text in files.items():
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_text(text, "utf-8")
    except OSError as error:
        shutil.rmtree(folder, ignore_errors=True)  # half a plugin would block the next attempt
        raise FxgraftError(f"cannot write {folder}: {error.strerror}") from None
