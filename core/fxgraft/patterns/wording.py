"""Words for the nodes that a miss speaks of."""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from fxgraft.graph.calls import op_name


def describe(value: Any) -> str:
    if not isinstance(value, Node):
        return f"a list of {len(value)}" if _holds_nodes(value) else repr(value)
    return op_name(value.target) if value.op.startswith("call") else "an input"


def _holds_nodes(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and any(isinstance(item, Node) for item in value)
