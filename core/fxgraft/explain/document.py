"""The saved report: what ``--json`` writes, and what the terminal and the page are made from."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import importlib_metadata
import torch

from fxgraft.explain.step import section
from fxgraft.explain.trace import Session, Trace
from fxgraft.formats import Format, pruned
from fxgraft.host.private import redacted, secrets_of
from fxgraft.report import Remark

_CURVE = {"peak_bytes": float, "live_bytes": [float], "backward_starts?": float}
_PASS = {"name": str, "plugin": str, "changed": bool, "verified": bool, "diff": [(str, str, str)]}
_PASS |= {"seconds": float, "verify_seconds": float}
_STAGE = {"stage": str, "phase": str, "nodes": int, "passes": [_PASS]}
_STAGE |= {"memory": {"before": _CURVE, "after?": _CURVE}}
_REMARK: dict[str, Any] = {"cached": bool, "data": dict}
_REMARK |= dict.fromkeys(("plugin", "status", "message", "source", "stage", "phase"), str)
_GRAPH = {"source": str, "error": str, "cached": bool, "plugins": [str]}
_HOLDER = {"state": str, "module": str, "source": str, "bytes": float, "count": int, "shape?": str}
_PEAK: dict[str, Any] = {"curve": _CURVE, "holders": [_HOLDER]}
_PEAK |= dict.fromkeys(("saved_bytes", "recomputed_bytes", "tiled_bytes"), float)
_GRAPH |= {"remarks": [_REMARK], "stages": [_STAGE], "peak?": _PEAK, "untouched?": _CURVE}
_ADVICE = {"purpose": str, "options": str, "bytes": float, "step_bytes": float, "time": float}
_STEP: dict[str, Any] = {"curves": {str: [float]}, "holders": [_HOLDER], "advice": [_ADVICE]}
_STEP |= {"backward_starts": float, "peak_bytes": float, "measured_bytes?": float, "calls": int}
_STEP |= {"is_out_of_memory": bool}
REPORT = Format(
    "report",
    version=1,
    shape={
        "command": [str],
        "exit_code": int,
        "versions": {str: str},
        "graphs": [_GRAPH],
        "sources": {str: str},
        "step?": _STEP,
    },
)


def document_of(
    session: Session, command: Sequence[str], exit_code: int, is_out_of_memory: bool = False
) -> dict[str, Any]:
    """Of ``command`` it holds only the script, since an argument may be a secret."""
    arguments = _texts_in(command[1:])
    graphs = [_graph(trace, arguments) for trace in session.traces if not trace.abandoned]
    whole = section(session.step, is_out_of_memory)
    places = {row["source"] for row in (*graphs, *(whole["holders"] if whole else ()))}
    for graph in graphs:
        places |= {remark["source"] for remark in graph["remarks"]}
        places |= {row["source"] for row in (graph["peak"] or {}).get("holders", ())}
        places |= {row[2] for _, step in passes_of(graph) for row in step["diff"]}
    content = {
        "command": list(command[:1]),
        "exit_code": exit_code,
        "versions": {"fxgraft": importlib_metadata.version("fxgraft"), "torch": torch.__version__},
        "graphs": graphs,
        "step": whole,
        "sources": {place: text for place in sorted(places) if (text := _line(place))},
    }
    return REPORT.stamp(content)


def _texts_in(arguments: Sequence[str]) -> set[str]:
    """The values that a command line gives, other than short numbers such as a learning rate."""
    values = {part for word in arguments for part in (word, word.partition("=")[2])}
    return {value for value in values if not re.fullmatch(r"--?[a-z-]+|[\d.e-]{,6}", value)}


def _remark(remark: Remark, secrets: set[str]) -> dict[str, Any]:
    data = redacted(pruned(remark.data), secrets)
    if "reproducer" in data:  # the command is made anew by whoever opens the report
        data |= {"reproducer": remark.data["reproducer"]}
        data.pop("replay", None)
    return vars(remark) | {"message": redacted(remark.message, secrets), "data": data}


def _graph(trace: Trace, arguments: set[str]) -> dict[str, Any]:
    host = trace.host
    secrets = arguments | secrets_of(host)
    # A compile that misses the cache always comes to the post_grad stage.
    missed = any(stage["stage"] == "post_grad" for stage in trace.stages)
    return {
        "source": host.source,
        "error": redacted(trace.error, secrets),
        "cached": trace.use_cache and not (missed or trace.error),
        "plugins": [plugin.name for plugin in host.plugins],
        "remarks": [_remark(remark, secrets) for remark in host.journal.remarks],
        "stages": trace.stages,
        "peak": trace.peak(),
        "untouched": trace.untouched,
    }


def _line(place: str) -> str:
    file, _, number = place.rpartition(":")
    return linecache.getline(file, int(number)).strip() if number.isdecimal() else ""


def passes_of(graph: Mapping[str, Any]) -> Iterable[tuple[Any, Any]]:
    """Each run of a pass, with the stage that it was part of."""
    return ((stage, step) for stage in graph["stages"] for step in stage["passes"])
