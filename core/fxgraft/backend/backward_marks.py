"""Marks the backward of a whole-step graph on torch 2.11, as later versions do by themselves.

An annotation on a captured call of autograd passes to every op that the call makes. At the joint
stage it is exchanged for ``meta["autograd_backward"]``, so plugins see one convention.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, GraphModule, traceback

_MARK = "autograd_backward"
_TORCH_MARKS = hasattr(traceback, "_mark_autograd_backward")


def annotate_calls(captured: GraphModule) -> None:
    if not _TORCH_MARKS:
        for node in captured.graph.find_nodes(op="call_function", target=torch.autograd.grad):
            node.meta["custom"] = {**node.meta.get("custom", {}), _MARK: True}


def mark_nodes(joint: Graph) -> None:
    for node in () if _TORCH_MARKS else joint.nodes:
        if _MARK in (custom := node.meta.get("custom") or {}):
            node.meta["custom"] = {key: value for key, value in custom.items() if key != _MARK}
            node.meta[_MARK] = True
