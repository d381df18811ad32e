"""``fxgraft explain``: run a script, and report what each plugin did to each of its graphs."""

from __future__ import annotations

import argparse
import os
import re
import runpy
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fxgraft.cli.borrowing import borrowing
from fxgraft.errors import FxgraftError
from fxgraft.explain.document import REPORT, document_of
from fxgraft.explain.page import page
from fxgraft.explain.terminal import print_report
from fxgraft.explain.trace import explaining
from fxgraft.formats import FormatError, check_limits, dumps, write_whole

_WRITERS = {"json": dumps, "html": page}
_OUT_OF_MEMORY = re.compile(r"out ?of ?memory|can(no|.)t allocate memory|bad_alloc", re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] SCRIPT [ARGS ...]\n       %(prog)s [options] --load FILE"
    parser.add_argument("--json", metavar="FILE", help="save the report as versioned JSON")
    parser.add_argument("--html", metavar="FILE", help="save the report as a self-contained page")
    parser.add_argument("--load", metavar="FILE", help="show a saved JSON report, and run nothing")
    parser.add_argument(
        "--use-cache",
        action="store_true",
        help="let graphs come from the cache, as they would: then they have no diffs or times",
    )
    parser.add_argument(
        "script", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS]", help="what to run"
    )
    parser.epilog = "Options go before SCRIPT. All that follows it is the script's."


def run(args: argparse.Namespace) -> int:
    command = args.script[1:] if args.script[:1] == ["--"] else args.script
    if bool(command) == bool(args.load):
        raise FxgraftError("explain takes either a script to run or --load FILE")
    source = Path(args.load or command[0])
    outputs = {kind: _output(name, source) for kind in _WRITERS if (name := getattr(args, kind))}
    if len(set(outputs.values())) < len(outputs):
        raise FxgraftError("--json and --html name the same file")
    document = REPORT.load(source) if args.load else _explain(command, args.use_cache)
    texts = {kind: _WRITERS[kind](document) for kind in outputs}
    saved = [_save(path, texts[kind]) for kind, path in outputs.items()]
    print_report(document)
    for (kind, path), problem in zip(outputs.items(), saved):
        print(problem or f"Wrote the {kind.upper()} report to {path}", file=sys.stderr)
    if "json" in texts:
        _warn_beyond_limits(texts["json"])
    for kind in _WRITERS.keys() - outputs.keys():
        if any(word.partition("=")[0] == f"--{kind}" for word in command[1:]):
            print(f"--{kind} went to the script. For a report, put it first.", file=sys.stderr)
    return 2 if any(saved) else 0 if args.load else document["exit_code"]


def _output(name: str, source: Path) -> Path:
    """Checked before the script runs, which may take hours and may change directory."""
    path = Path(name).absolute()
    if os.environ.get("RANK", "0") != "0":
        path = path.with_suffix(f".rank{os.environ['RANK']}{path.suffix}")
    if path.is_dir():
        raise FxgraftError(f"cannot write {name}: it is a folder")
    if path.suffix == ".py" or path.resolve() == source.resolve():
        raise FxgraftError(f"the report would overwrite {name}. Give --json and --html a FILE.")
    if not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise FxgraftError(f"cannot write {name}: its folder is missing, or it is read-only")
    return path


def _save(path: Path, text: str) -> str | None:
    try:
        write_whole(path, text)
    except OSError as error:
        return f"fxgraft: cannot write {path}: {error.strerror}"
    return None


def _warn_beyond_limits(text: str) -> None:
    try:
        check_limits(text.encode(), "The JSON report")
    except FormatError as error:
        print(f"{error}, so --load will refuse it.", file=sys.stderr)


def _explain(command: Sequence[str], use_cache: bool) -> dict[str, Any]:
    script = os.path.abspath(command[0])
    if not os.path.isfile(script):
        raise FxgraftError(f"there is no script {command[0]}")
    arguments, search = sys.argv, list(sys.path)
    sys.argv = list(command)
    sys.path.insert(0, os.path.dirname(os.path.realpath(script)))
    try:
        with explaining(use_cache=use_cache) as session, borrowing():
            exit_code, is_out_of_memory = _run_script(script)
    finally:
        sys.argv, sys.path[:] = arguments, search
    return document_of(session, command, exit_code, is_out_of_memory)


def _run_script(script: str) -> tuple[int, bool]:
    """As ``python SCRIPT`` would. However it ends, what it compiled is worth a report.

    Returns its exit code, and whether it ran out of memory.
    """
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return int(stop.code or 0), False
        print(stop.code, file=sys.stderr)
        return 1, False
    except KeyboardInterrupt:
        return 130, False
    except Exception as error:
        frames = error.__traceback__
        while frames is not None and frames.tb_frame.f_code.co_filename != script:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return 1, isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(repr(error)))
    return 0, False
