"""Keeps a backward's CUDA graph from being recorded anew in each step.

Inductor takes every saved value to have a fixed address, as the results of the forward's CUDA graph
do. An op that runs outside that graph allocates its results afresh each time.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft.graph import closure, is_view


class CudaGraphs:
    def __init__(self) -> None:
        self._moving: set[str] = set()
        """The names of the forward's values that have no fixed address. The backward keeps them."""

    def mend_static_inputs(self, gm: GraphModule, arguments: dict[str, Any]) -> None:
        """Give it the forward and then the backward, with the arguments of ``inner_compile``."""
        if not arguments.get("cudagraphs"):
            return
        if arguments.get("is_backward"):
            inputs = gm.graph.find_nodes(op="placeholder")
            static = arguments["static_input_idxs"]
            arguments["static_input_idxs"] = [
                index for index in static if inputs[index].name not in self._moving
            ]
            return
        outside = (
            node
            for node in gm.graph.nodes
            if torch.Tag.cudagraph_unsafe in getattr(node.target, "tags", ())
        )
        results = closure(outside, lambda node: filter(is_view, node.users))
        self._moving = {node.name for node in results}
