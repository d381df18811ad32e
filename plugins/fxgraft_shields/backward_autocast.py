"""Float32 work inside autocast, such as a router or a solve (pytorch/pytorch#179804).

A backward runs outside autocast, so each op's gradient has the type of its forward. AOTAutograd
traces the backward under the caller's autocast instead, which rounds those to 16 bits.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph

import fxgraft
from fxgraft.graph import Mode, is_backward, value
from fxgraft_shields.in_place import aten, calls_of
from fxgraft_shields.internals import backward_inherits_autocast

_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)


def devices() -> list[str]:
    """Those under the caller's autocast, unless the user has said how the backward runs."""
    is_default = backward_inherits_autocast()
    return [device for device, _ in Mode.current().autocast if is_default]


def settings() -> dict[str, Any]:
    return {"backward_pass_autocast": "off"} if devices() else {}


def report(joint: Graph, under_autocast: Collection[str], ctx: fxgraft.Context) -> None:
    kept = [
        node
        for node in filter(is_backward, calls_of(joint, _PRODUCTS) if under_autocast else ())
        if value(node).dtype == torch.float32 and value(node).device.type in under_autocast
    ]
    if kept:
        message = f"{len(kept)} matmuls of the backward stay in float32 under autocast, as in eager"
        ctx.remark("applied", message, kept[0])
