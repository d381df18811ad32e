"""Estimates the memory that a library's kernel takes while it runs, beside its results."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph.aliasing import is_view
from fxgraft.graph.calls import arguments, bare_name, packet
from fxgraft.graph.sizes import guess_size
from fxgraft.graph.values import is_tensor, shape, tensors, value

Sizer = Callable[[Any], int]


def is_relaid(node: Node) -> bool:
    """Whether Inductor copies this input of the graph, to give a convolution its channels last."""
    if node.op != "placeholder" or not is_tensor(node) or len(shape(node)) != 4:
        return False
    _, channels, *image = map(guess_size, shape(node))
    is_alike = channels == 1 or image == [1, 1] or guess_size(value(node).stride(1)) == 1
    return not is_alike and any(packet(user) is torch.ops.aten.convolution for user in node.users)


def scratch_bytes(node: Node, size: Sizer) -> int:
    """``meta["scratch_bytes"]`` states it for a custom op. The figures are those of a CPU."""
    if isinstance(stated := node.meta.get("scratch_bytes"), int):
        return stated
    name = bare_name(node.target) if node.op == "call_function" else ""
    if name in ("convolution", "convolution_backward"):
        return _of_convolution(node, size)
    if not any(tensor.is_cpu for tensor in tensors(node)):
        return 0
    if name == "scatter_add":
        return _of_scatter(node, size)
    if name == "native_dropout":
        return 2 * _bytes(size, node.all_input_nodes[0])
    if name.startswith("_scaled_dot_product"):
        query, key = (shape(arguments(node)[operand]) for operand in ("query", "key"))
        tile = min(size(query[-2]), 256) * (min(size(key[-2]), 512) + size(query[-1]))
        return 4 * tile * (1 + ("backward" in name)) * torch.get_num_threads()
    return 0


def _of_convolution(node: Node, size: Sizer) -> int:
    """The library copies operands into layouts of its own, unless their channels come last."""
    named = arguments(node)
    weight, gradient = named["weight"], named.get("grad_output")
    channels, depth, *window = map(size, shape(weight))
    total = 2 * _bytes(size, weight)
    if len(window) != 2:
        total += _bytes(size, named["input"], gradient or node)
    if gradient and depth < 8 and value(weight).is_cpu:  # each thread unfolds a part of an image
        total += 1024 * channels * math.prod(window) * torch.get_num_threads()
    return total


def _of_scatter(node: Node, size: Sizer) -> int:
    """Images have their channels last, so an operand that flattens one is a copy.

    With one thread the scatter is a generated kernel, which reads its index in any layout.
    """
    named = arguments(node)
    operands = [named["src"], *[named["index"]] * (torch.get_num_threads() > 1)]
    return _bytes(size, *(n for n in operands if _flattens_images(n)))


def _flattens_images(node: Node) -> bool:
    return is_view(node) and is_tensor(base := node.all_input_nodes[0]) and len(shape(base)) == 4


def _bytes(size: Sizer, *nodes: Node) -> int:
    return sum(size(t.numel()) * t.element_size() for node in nodes for t in tensors(node))
