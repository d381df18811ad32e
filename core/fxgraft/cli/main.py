"""Parses the command line, and turns fxgraft's errors into one line each."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import importlib_metadata

from fxgraft.cli import demo, explain, new, plugins, replay
from fxgraft.errors import FxgraftError
from fxgraft.explain.terminal import printable

COMMANDS = {"demo": demo, "explain": explain, "new": new, "plugins": plugins, "replay": replay}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="fxgraft", description="A plugin framework for torch.compile."
    )
    version = importlib_metadata.version("fxgraft")
    parser.add_argument("--version", action="version", version=f"fxgraft {version}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        summary = (command.__doc__ or "").partition(": ")[2].splitlines()[0]
        command.add_arguments(commands.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(argv)
    try:
        return COMMANDS[args.command].run(args)
    except FxgraftError as error:
        print(f"fxgraft: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
