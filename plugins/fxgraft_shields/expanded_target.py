"""An indexed write into an expanded tensor (pytorch/pytorch#188084 and #183986).

Inductor does the write in place, where all rows are one row. ``vmap(grad(f))`` makes such tensors.
"""

from __future__ import annotations

import torch
from torch.fx import Graph

import fxgraft
from fxgraft.graph import guess_size, value
from fxgraft_shields.copies import copy_of
from fxgraft_shields.in_place import INDEXED_WRITES, VIEW_WRITES, calls_of, may_be_overwritten


def mend(graph: Graph, ctx: fxgraft.Context) -> None:
    # The offsets of as_strided_scatter are meant for the storage as it is.
    for node in calls_of(graph, (*INDEXED_WRITES, *VIEW_WRITES[:-1])):
        target = node.all_input_nodes[0]
        if _overlaps_itself(value(target)) and may_be_overwritten(target):
            node.update_arg(0, copy_of(target, memory_format=torch.contiguous_format))
            ctx.remark("applied", "gave each element of an expanded tensor a place to write", node)


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    extent = 1
    for stride, size in sorted(
        zip(map(guess_size, tensor.stride()), map(guess_size, tensor.shape))
    ):
        if size > 1 and stride < extent:
            return True
        extent += max(size - 1, 0) * stride
    return False
