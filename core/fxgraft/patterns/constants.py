"""Compares the arguments of ops that are not tensors. They may be symbolic, or nodes that are."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxgraft.graph.calls import op_name
from fxgraft.graph.sizes import SYMBOLIC, size_hint
from fxgraft.graph.values import tensors_in

NUMBERS = (int, float, *SYMBOLIC)
DIM_NAMES = frozenset({"dim", "dims", "dim0", "dim1", "dim2", "start_dim", "end_dim"})


def number(value: Any) -> Any:
    """The number that a node holds, and anything else as it is."""
    if isinstance(value, Node) and isinstance(held := value.meta.get("val"), NUMBERS):
        return held
    return value


def rank_for_dims(node: Node) -> int | None:
    """The rank that the ``dim`` arguments of this call count in."""
    adds_one = op_name(node.target) in ("stack", "unsqueeze")
    sources = [node] if adds_one else node.all_input_nodes[:1]
    tensors = tensors_in([source.meta.get("val") for source in sources])
    return tensors[0].dim() if tensors else None


def equal(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(equal, a, b))
    a, b = number(a), number(b)
    if isinstance(a, SYMBOLIC) or isinstance(b, SYMBOLIC):
        return isinstance(a, NUMBERS) and isinstance(b, NUMBERS) and _equal_symbols(a, b)
    if isinstance(a, (int, float)) and isinstance(b, (int, float)):
        # 1 / sqrt(2) and sqrt(0.5) differ in the last bit of a double.
        is_rounded = isinstance(a, float) and isinstance(b, float)
        return a == b or (is_rounded and math.isclose(a, b, rel_tol=1e-14))
    return not isinstance(a, torch.Tensor) and not isinstance(b, torch.Tensor) and bool(a == b)


def _equal_symbols(a: Any, b: Any) -> bool:
    if statically_known_true(a == b):
        return True
    # dynamic=True makes a symbol of every float attribute. If it has the wanted value now, a
    # guard keeps it so. A size gets no guard, since that would make it static.
    symbol, other = (a, b) if isinstance(a, torch.SymFloat) else (b, a)
    if not isinstance(symbol, torch.SymFloat) or isinstance(other, SYMBOLIC):
        return False
    return size_hint(symbol) == other and bool(symbol == other)
