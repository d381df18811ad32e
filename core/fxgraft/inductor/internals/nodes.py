"""What FX keeps on a node, and how it spells a size as nodes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node, Proxy
from torch.fx.passes.shape_prop import _extract_tensor_metadata
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis


def is_erased(node: Node) -> bool:
    return node._erased


def tensor_meta(tensor: torch.Tensor) -> Any:
    """What ``meta["tensor_meta"]`` holds for a node with this value."""
    return _extract_tensor_metadata(tensor)


def emit_size(expression: Any, symbols: Mapping[Any, Proxy]) -> Node:
    """Add the nodes that compute a sympy expression from its symbols, and return the last."""
    result: Any = sympy_interp(PythonReferenceAnalysis, dict(symbols), expression)
    return result.node
