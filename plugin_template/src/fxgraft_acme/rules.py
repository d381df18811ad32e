"""Tells the chunking plugin what the custom ops allow. A loss that held them would else stay whole.

Each rule returns None for an op that is not this plugin's, so that the next plugin is asked.
"""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.fx import Node

import fxgraft
from fxgraft_acme import ops  # noqa: F401  (registers the ops)

FORWARD = torch.ops.fxgraft_acme.rms_norm.default
BACKWARD = torch.ops.fxgraft_acme.rms_norm_backward.default


def scale_rule(
    node: Node, scales: Mapping[Node, fxgraft.Scale]
) -> fxgraft.Scale | fxgraft.Refuse | None:
    """The forward is linear in the weight. Both results of the backward are linear in ``grad``."""
    if node.target not in (FORWARD, BACKWARD):
        return None
    linear = 1 if node.target is FORWARD else 0
    scaled = [position for position, arg in enumerate(node.args) if arg in scales]
    if scaled != [linear]:
        return fxgraft.Refuse(f"{node.target} is linear only in its argument {linear}")
    return next(iter(scales.values()))


def chunk_rule(node: Node, splits: Mapping[Node, int]) -> fxgraft.Split | fxgraft.Refuse | None:
    """Rows are independent, but for the weight's gradient, which is a sum over them."""
    if node.target not in (FORWARD, BACKWARD):
        return None
    *by_row, weight = node.args[:-1]
    dim, *other_dims = set(splits.values())
    if weight in splits or other_dims or dim == next(iter(splits)).meta["val"].dim() - 1:
        return fxgraft.Refuse("a norm needs whole rows, and the same ones of each input")
    inputs = dict.fromkeys(by_row, dim)
    return fxgraft.Split(dim if node.target is FORWARD else (dim, "sum"), inputs)
