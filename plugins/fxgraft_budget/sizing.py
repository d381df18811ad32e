"""With dynamic shapes, picks the largest sizes that a plan must serve, and guards them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.fx import Graph

from fxgraft.graph import guess_size, size_hint, size_key, tensors, value

Bounds = Mapping[Any, int]
"""A value for each symbol."""
_STEPS_IN_A_DOUBLING = (1, 4, 64)


def _symbols(graph: Graph) -> dict[Any, torch.SymInt]:
    """The symbols that are sizes of the inputs."""
    inputs = graph.find_nodes(op="placeholder")
    sizes = [size for node in inputs for tensor in tensors(node) for size in tensor.shape]
    parts = {s for size in sizes for s in getattr(size_key(size), "free_symbols", ())}
    sizes += [value(node) for node in inputs if isinstance(value(node), torch.SymInt)]
    symbolic: list[Any] = [size for size in sizes if size_key(size) in parts]
    return {size_key(s): s for s in symbolic if size_hint(s) is not None}


def candidates(graph: Graph) -> Iterator[Bounds]:
    """This call's sizes, rounded up ever less. Coarse steps keep the number of compiles low."""
    symbols, seen = _symbols(graph), []
    for steps in _STEPS_IN_A_DOUBLING:
        bounds = {symbol: _rounded(size, steps) for symbol, size in symbols.items()}
        if bounds not in seen:
            seen.append(bounds)
            yield bounds


def _rounded(size: torch.SymInt, steps: int) -> int:
    promised = size.node.shape_env.var_to_range[size_key(size)].upper
    if promised.is_Integer:  # Dynamo allows no guard that narrows a range which the user gave
        return int(promised)
    # A bound of 2 would make the size a constant.
    exponent = math.ceil(math.log2(max(3, guess_size(size))) * steps) / steps
    return max(guess_size(size), int(2**exponent))


def guard(graph: Graph, bounds: Bounds) -> None:
    """Dynamo then compiles again for a call with a larger size."""
    for symbol, size in _symbols(graph).items():
        if symbol in bounds:
            bool(size <= bounds[symbol])
