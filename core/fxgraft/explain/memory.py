"""A graph's estimated memory, as a report stores it: the curve, and what is alive at its peak."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from fxgraft.graph import (
    Buffer,
    buffers_used,
    guess_size,
    is_backward,
    is_call,
    is_spared,
    is_tangent,
    is_tensor,
    live_bytes,
    owners,
    source_of,
    value,
)
from fxgraft.graph.frozen import Frozen
from fxgraft.graph.source import module_of
from fxgraft.graph.values import leaves

_POINTS, _MOST_HOLDERS = 240, 12


def curve(graph: Frozen) -> dict[str, Any]:
    steps = _steps(graph.thaw().graph, {})
    starts = (i for i, node in enumerate(steps) if any(map(is_tangent, node.all_input_nodes)))
    return _curve(live_bytes(steps.values()), next(starts, None))


def partitioned(forward: Frozen, backward: Frozen | None, names: Sequence[str]) -> dict[str, Any]:
    """The step as it is compiled. The backward knows the forward's outputs by these ``names``."""
    first = forward.thaw().graph
    early, saved = list(_steps(first, {}).values()), {}
    late: list[list[Buffer]] = []
    if backward is not None:
        second = backward.thaw().graph
        saved = _saved(first, second, names)
        late = [[*saved.values()], *_steps(second, saved).values()]
    live = live_bytes([*early, *late])
    steps, top = [*early, *late], live.index(max(live))
    before, after = ({b for step in part for b in step} for part in (steps[: top + 1], steps[top:]))
    kept = {buffer.node for buffer in saved.values()}

    def state(buffer: Buffer) -> str:
        node = buffer.node
        assert node is not None
        if buffer.is_scratch:
            return "tiled" if "tiled_bytes" in node.meta else "scratch"
        # The partitioner marks all of the second graph as backward, and only its tag tells more.
        is_copy = node.meta.get("partitioner_tag") == "is_forward"
        if is_tangent(node) or (is_backward(node) and not is_copy):
            return "gradient"
        if node.graph is not first:
            return "recomputed"
        return "saved" if node in kept else "temporary"

    everything = dict.fromkeys(buffer for step in steps for buffer in step)
    totals, sizes, counts = Counter[str](), Counter[Any](), Counter[Any]()
    for buffer in everything:
        assert buffer.node is not None
        totals[state(buffer)] += buffer.size
        if buffer in before and buffer in after:
            key = (state(buffer), module_of(buffer.node), source_of(buffer.node))
            sizes[key] += buffer.size
            counts[key] += 1
    # Layers are alike, so they share a line of the list.
    merged: dict[Any, list[Any]] = {}
    for key in sizes:
        merged.setdefault((key[0], _any_layer(key[1]), key[2]), []).append(key)
    holders = [
        {
            "state": kind,
            "module": keys[0][1] if len(keys) == 1 else module,
            "source": source,
            "bytes": sum(sizes[key] for key in keys),
            "count": sum(counts[key] for key in keys),
        }
        for (kind, module, source), keys in merged.items()
    ]
    return {
        "curve": _curve(live, len(early) if late else None),
        "holders": sorted(holders, key=lambda row: -row["bytes"])[:_MOST_HOLDERS],
        "saved_bytes": sum(b.size for b in set(saved.values()) if state(b) == "saved"),
        "recomputed_bytes": totals["recomputed"],
        "tiled_bytes": sum(node.meta.get("tiled_bytes", 0) for node in first.nodes),
    }


def _saved(forward: Graph, backward: Graph, names: Sequence[str]) -> dict[Node, Buffer]:
    """The memory of the backward's inputs. Several may be views of one value of the forward."""
    outputs, owner = dict(zip(names, leaves(forward.output_node().args))), owners(forward.nodes)
    buffers: dict[Any, Buffer] = {}
    found = {}
    for node in filter(is_tensor, backward.find_nodes(op="placeholder")):
        source = outputs.get(node.name)
        if is_tangent(node) and not is_spared(node):
            found[node] = Buffer(guess_size(value(node).numel()) * value(node).itemsize, node=node)
        elif isinstance(source, Node) and is_call(owner[source]) and _is_plain(source):
            storage = value(source).untyped_storage()
            made = Buffer(guess_size(storage.nbytes()), node=owner[source])
            found[node] = buffers.setdefault(storage._cdata, made)
    return found


def _is_plain(node: Node) -> bool:
    return is_tensor(node) and not (value(node).is_sparse or value(node).is_mkldnn)


def _any_layer(module: str) -> str:
    return ".".join("*" if part.isdecimal() else part for part in module.split("."))


def _steps(graph: Graph, inputs: dict[Node, Buffer]) -> dict[Node, list[Buffer]]:
    used = buffers_used(graph, inputs=inputs)
    return {node: buffers for node, buffers in used.items() if node.op != "placeholder"}


def _curve(live: Sequence[int], backward_starts: int | None) -> dict[str, Any]:
    width = max(1, math.ceil(len(live) / _POINTS))
    return {
        "peak_bytes": max(live, default=0),
        "live_bytes": [max(live[i : i + width]) for i in range(0, len(live), width)],
        "backward_starts": backward_starts and round(backward_starts / len(live), 4),
    }
