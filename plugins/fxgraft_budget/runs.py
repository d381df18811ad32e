"""Ends a run of generated kernels.

On a CPU, Inductor makes one function of all the generated kernels in a row, and frees their
operands only after it returns. A call of any other op on a tensor ends that function.
"""

from __future__ import annotations

import torch
from torch.fx import Node

from fxgraft.graph import Kernel, packet

aten = torch.ops.aten
_SCATTERS = (aten.scatter_add, aten.scatter_reduce, aten.index_put, aten._unsafe_index_put)

_library = torch.library.Library("fxgraft_budget", "FRAGMENT")
_library.define("end_run(Tensor last) -> ()", tags=(torch.Tag.flexible_layout,))
_library.impl("end_run", lambda last: None, "CompositeExplicitAutograd")
_END = torch.fx.node.has_side_effect(torch.ops.fxgraft_budget.end_run.default)


def ends_run(kernel: Kernel) -> bool:
    """A scatter fuses with nothing that follows, so a run can end there at no cost."""
    return packet(kernel.node) in _SCATTERS


def end_run_after(node: Node) -> list[Node]:
    """Returns the nodes that need a fence before them, to hold the end in its place."""
    with node.graph.inserting_after(node):
        end = node.graph.call_function(_END, (node,))
    end.meta["val"] = None
    return [end, end.next]
