"""The curve of a graph's estimated memory, as a report stores it."""

from __future__ import annotations

import math
from typing import Any

from fxgraft.graph import buffers_used, is_tangent, live_bytes
from fxgraft.graph.frozen import Frozen

_POINTS = 240


def curve(graph: Frozen) -> dict[str, Any]:
    used = buffers_used(graph.thaw().graph)
    steps = {node: buffers for node, buffers in used.items() if node.op != "placeholder"}
    live = live_bytes(steps.values())
    width = max(1, math.ceil(len(live) / _POINTS))
    starts = (i for i, node in enumerate(steps) if any(map(is_tangent, node.all_input_nodes)))
    start = next(starts, None)
    return {
        "peak_bytes": max(live, default=0),
        "live_bytes": [max(live[i : i + width]) for i in range(0, len(live), width)],
        "backward_starts": None if start is None else round(start / len(live), 4),
    }
