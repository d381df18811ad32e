"""Estimates how long kernels take. Nothing is timed, so every compile and every rank agrees."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch.fx import Node

from fxgraft.graph.calls import operands
from fxgraft.graph.effects import Effect, effect_of
from fxgraft.graph.facts import flops, launches_kernel
from fxgraft.graph.values import nbytes, numel, tensors

_CPU = torch.device("cpu")
_FLOPS_PER_DRAW = 400


def device_of(nodes: Iterable[Node]) -> torch.device:
    """The first device of these nodes' results that is not the CPU, or else the CPU."""
    devices = (t.device for node in nodes for t in tensors(node))
    return next((device for device in devices if device.type != "cpu"), _CPU)


def nominal_rates(device: torch.device, element_size: int = 4) -> tuple[float, float]:
    """FLOPs and bytes in a second, of one CPU core or of a data-centre GPU."""
    if device.type == "cpu":
        return 0.08e12, 20e9
    return 400e12 if element_size <= 2 else 40e12, 2000e9


def seconds(nodes: Sequence[Node]) -> float:
    """The time of these nodes as a kernel each: that of its arithmetic or its traffic."""
    return sum(_seconds(node) for node in nodes if launches_kernel(node))


def _seconds(node: Node) -> float:
    count, element_size = flops(node), 4
    if count and (inputs := tensors(operands(node)[0])):
        element_size = inputs[0].element_size()
    elif not count and Effect.RANDOM in effect_of(node):
        count = _FLOPS_PER_DRAW * numel(node)
    flop_rate, byte_rate = nominal_rates(device_of([node]), element_size)
    return max(count / flop_rate, sum(map(nbytes, (node, *node.all_input_nodes))) / byte_rate)
