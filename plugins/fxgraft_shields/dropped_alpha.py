"""``torch.add(a @ b, c, alpha=3)``, which Inductor 2.13 fuses to an ``addmm`` with no 3.

It has no public report. The rule is of the first sweep, before any product takes a bias.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from fxgraft import Arg, CallFunction, Match, PatternSet
from fxgraft.graph import closure, packet, value

aten = torch.ops.aten
rules = PatternSet(quiet=True)

# Inductor drops these where they change nothing, which can bare a product to that pattern.
_MAY_VANISH = {aten.alias, aten.cat, aten.ceil, aten.clone, aten.constant_pad_nd, aten.copy}
_MAY_VANISH |= {aten.floor, aten.pow, aten.repeat, aten.reshape, aten.round, aten.slice}
_MAY_VANISH |= {aten.slice_scatter, aten.trunc, aten.view}
_MAY_VANISH |= {torch.ops.prims.convert_element_type, torch.ops.prims.device_put}


def _may_be_mm(capture: Any) -> bool:
    start = [capture] if isinstance(capture, Node) else []
    bared = closure(start, lambda node: node.all_input_nodes if packet(node) in _MAY_VANISH else ())
    return any(node.target is aten.mm.default for node in bared)


def _scales_next_to_mm(match: Match) -> bool:
    x, y, alpha = match.args
    is_scaled = isinstance(alpha, Node) or alpha != 1
    if not is_scaled or getattr(value(match.node), "ndim", None) != 2:
        return False
    return _may_be_mm(x) or _may_be_mm(y)


@rules.replace(
    CallFunction(aten.add.Tensor, Arg(), Arg(), alpha=Arg()), check=_scales_next_to_mm, sweep=0
)
def explicit_alpha(x: Any, y: Any, alpha: Any) -> torch.Tensor:
    if not isinstance(y, torch.Tensor):
        return x + y * alpha
    dtype = torch.result_type(x, y)
    return (x + y.to(dtype) * alpha).to(dtype)
