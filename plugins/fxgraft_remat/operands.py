"""Keeps the forward's values of the inputs that a recomputed node reads, and eager's backward not.

A caller may write those before the backward, as a teacher's weights are updated.
"""

from __future__ import annotations

from functools import partial

import torch
from torch.fx import Node

from fxgraft.graph import exposed_input, is_view, is_weight, nbytes, reads_only_sizes
from fxgraft.inductor.copies import keep

_CAST = torch.ops.prims.convert_element_type.default
# A copy is small if it has this many bytes at most, or this share of its reader's.
_FEW_BYTES = 4096
_SHARE = 1 / 64
_SHARE_OF_SEVERAL = 1 / 8
"""Of what several readers make together, as the parts of some rows do. One copy serves them all."""


def can_keep(node: Node) -> bool:
    return all(map(partial(_is_small, node), _exposed(node)))


def _is_small(reader: Node, operand: Node) -> bool:
    alike = [user for user in operand.users if user.target is reader.target]
    together = _SHARE_OF_SEVERAL * sum(map(nbytes, alike)) * (len(alike) > 1)
    return nbytes(operand) <= max(_FEW_BYTES, _SHARE * nbytes(reader), together)


def read_copies(node: Node) -> None:
    for operand in _exposed(node):
        node.replace_input_with(operand, keep(operand))


def _exposed(node: Node) -> list[Node]:
    if is_view(node) or reads_only_sizes(node) or _casts_a_weight(node):
        return []
    return list(filter(exposed_input, node.all_input_nodes))


def _casts_a_weight(node: Node) -> bool:
    """Without autocast eager would save the weight itself, and its checkpoints cast it again."""
    return node.target is _CAST and all(map(is_weight, node.all_input_nodes))
