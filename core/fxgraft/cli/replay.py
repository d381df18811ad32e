"""``fxgraft replay``: run the failure that a reproducer holds again, with no model and no data."""

from __future__ import annotations

import argparse
import sys
import traceback

import torch

from fxgraft.cli.rerun import replay
from fxgraft.errors import PluginError
from fxgraft.explain.terminal import printable
from fxgraft.reproducers.save import REPRODUCER
from fxgraft.verify.verifier import Mismatch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="the reproducer that a failure named")
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="MODULE[:NAME]",
        help="import a plugin that is not installed, or a module that defines custom ops",
    )
    parser.epilog = (
        "Exits with 1 if the failure recurs and with 0 if it does not. The file is read as "
        "data: nothing is imported but torch, fxgraft, installed plugins and what --plugin names."
    )


def run(args: argparse.Namespace) -> int:
    saved = REPRODUCER.load(args.file)
    failure, step = saved["failure"], saved.get("step")
    what = "the loading of the plugins"
    if step is not None:
        what = f"{step['name']!r} on a {step['stage']} graph of {len(step['graph']['nodes'])} nodes"
    _say(f"Replaying {what}. Plugin {failure['plugin']!r} had failed: {failure['message']}")
    if (version := saved["versions"].get("torch")) != torch.__version__:
        _say(f"It was saved under torch {version}, and this is {torch.__version__}.")
    if args.plugin and "" not in sys.path:
        sys.path.append("")
    try:
        remarks = replay(saved, args.plugin, _say)
    except PluginError as error:
        # A mismatch's own traceback would show nothing but fxgraft.
        cause = error.__cause__
        if (cause := cause.__cause__ if isinstance(cause, Mismatch) else cause) is not None:
            traceback.print_exception(cause)
        _say(f"The failure recurs: {error}")
        return 1
    for remark in remarks:
        _say(str(remark))
    if any("unchecked" in remark.data for remark in remarks):
        _say("No failure this time, but the numbers could not be checked.")
    else:
        _say("No failure this time.")
    return 0


def _say(text: str) -> None:
    print(printable(text), flush=True)
