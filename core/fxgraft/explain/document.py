"""The saved report: what ``--json`` writes, and what the terminal and the page are made from."""

from __future__ import annotations

import dataclasses
import linecache
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import importlib_metadata
import torch

from fxgraft.explain.trace import Session, Trace
from fxgraft.formats import Format

_CURVE = {"peak_bytes": float, "live_bytes": [float], "backward_starts?": float}
_PASS = {"name": str, "plugin": str, "changed": bool, "verified": bool, "diff": [(str, str, str)]}
_PASS |= {"seconds": float, "verify_seconds": float}
_STAGE = {"stage": str, "phase": str, "nodes": int, "passes": [_PASS]}
_STAGE |= {"memory": {"before": _CURVE, "after?": _CURVE}}
_REMARK: dict[str, Any] = {"cached": bool, "data": dict}
_REMARK |= dict.fromkeys(("plugin", "status", "message", "source", "stage", "phase"), str)
_GRAPH = {"source": str, "error": str, "cached": bool, "plugins": [str]}
_HOLDER = {"state": str, "module": str, "source": str, "bytes": float, "count": int}
_PEAK: dict[str, Any] = {"curve": _CURVE, "holders": [_HOLDER]}
_PEAK |= dict.fromkeys(("saved_bytes", "recomputed_bytes", "tiled_bytes"), float)
_GRAPH |= {"remarks": [_REMARK], "stages": [_STAGE], "peak?": _PEAK, "untouched?": _CURVE}
REPORT = Format(
    "report",
    version=1,
    shape={
        "command": [str],
        "exit_code": int,
        "versions": {str: str},
        "graphs": [_GRAPH],
        "sources": {str: str},
    },
)


def document_of(session: Session, command: Sequence[str], exit_code: int) -> dict[str, Any]:
    graphs = [_graph(trace) for trace in session.traces if not trace.abandoned]
    places = {graph["source"] for graph in graphs}
    for graph in graphs:
        places |= {remark["source"] for remark in graph["remarks"]}
        places |= {row["source"] for row in (graph["peak"] or {}).get("holders", ())}
        places |= {row[2] for _, step in passes_of(graph) for row in step["diff"]}
    content = {
        "command": list(command),
        "exit_code": exit_code,
        "versions": {"fxgraft": importlib_metadata.version("fxgraft"), "torch": torch.__version__},
        "graphs": graphs,
        "sources": {place: text for place in sorted(places) if (text := _line(place))},
    }
    return REPORT.stamp(content)


def _graph(trace: Trace) -> dict[str, Any]:
    host = trace.host
    # A compile that misses the cache always comes to the post_grad stage.
    missed = any(stage["stage"] == "post_grad" for stage in trace.stages)
    return {
        "source": host.source,
        "error": trace.error,
        "cached": trace.use_cache and not (missed or trace.error),
        "plugins": [plugin.name for plugin in host.plugins],
        "remarks": [dataclasses.asdict(remark) for remark in host.journal.remarks],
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
