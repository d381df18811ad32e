"""Sizes that may be symbolic: how to compare them, and what to take them for in an estimate."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_UNKNOWN_SIZE = 1024


def same_size(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two shapes are equal for every value of their symbols."""
    return len(a) == len(b) and all(statically_known_true(x == y) for x, y in zip(a, b))


def size_key(size: Any) -> Any:
    """A hashable stand-in for a size, which compares without adding a guard."""
    if not isinstance(size, torch.SymInt):
        return size
    expression = size.node.expr
    return int(expression) if expression.is_number else expression


def size_hint(size: Any) -> Any:
    """The value of a size, float or bool in this compile's inputs; None if it depends on data."""
    return size.node.hint if isinstance(size, SYMBOLIC) else size


def guess_size(size: Any, assume: Mapping[Any, int] | None = None) -> int:
    """The size in the call being compiled. One that depends on data gets a guess in its range.

    ``assume`` gives some symbols other values.
    """
    if (hint := size_hint(size)) is not None and not (assume and isinstance(size, SYMBOLIC)):
        return int(hint)
    env, expr = size.node.shape_env, size.node.expr
    values = {s: (assume or {}).get(s, guess_symbol(s, env)) for s in expr.free_symbols}
    try:
        return max(0, int(expr.xreplace({s: sympy.Integer(n) for s, n in values.items()})))
    except (TypeError, ArithmeticError):
        return _UNKNOWN_SIZE


def guess_symbol(symbol: Any, env: Any) -> int:
    if (known := known_symbols(env).get(symbol)) is not None:
        return int(known)
    bounds = env.var_to_range.get(symbol)
    return int(min(max(_UNKNOWN_SIZE, bounds.lower), bounds.upper)) if bounds else _UNKNOWN_SIZE


def known_symbols(env: Any) -> Any:
    """The value of each symbol of a ``ShapeEnv`` that does not depend on data."""
    return env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
