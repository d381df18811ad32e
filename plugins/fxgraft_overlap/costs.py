"""Estimates how long kernels and collectives take. Nothing is timed, so compiles repeat."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.fx import Node

from fxgraft.graph import (
    collective_kind,
    device_of,
    flops,
    group_size,
    nbytes,
    nominal_rates,
    operands,
    tensors,
)
from fxgraft_overlap.options import Options


class CostModel:
    def __init__(self, options: Options) -> None:
        self._options = options

    def memory_seconds(self, size: float, device: torch.device) -> float:
        """The time to read or write ``size`` bytes."""
        return size / 1e9 / (self._options.memory_gb_s or _memory_gb_s(device))

    def kernel_seconds(self, nodes: Sequence[Node], size: int) -> float:
        """The time of a kernel that moves ``size`` bytes: that or its matmuls, whichever binds."""
        device = device_of(nodes)
        arithmetic = 0.0
        for node in nodes:
            if count := flops(node):
                inputs = tensors(operands(node)[0])
                width = inputs[0].element_size() if inputs else 4
                arithmetic += count / 1e12 / (self._options.tflops or _tflops(device, width))
        return max(arithmetic, self.memory_seconds(size, device))

    def transfer_seconds(self, collective: Node) -> float:
        default = 1.0 if device_of([collective]).type == "cpu" else 50.0
        rate = 1e9 * (self._options.bandwidth_gb_s or default)
        return self._options.latency_us / 1e6 + bytes_sent(collective) / rate


def bytes_sent(collective: Node) -> float:
    """What one rank sends in a ring: all of the whole tensor but its own part, for each phase."""
    kind, ranks = collective_kind(collective), group_size(collective)
    whole = nbytes(collective)
    if kind == "reduce_scatter":
        whole *= ranks or 1
    others = 1 - 1 / ranks if ranks else 1.0
    if kind == "broadcast":
        return whole if others else 0.0
    return whole * others * (2 if kind == "all_reduce" else 1)


@functools.cache
def _memory_gb_s(device: torch.device) -> float:
    if device.type == "cuda" and torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(device)
        kilohertz = getattr(properties, "memory_clock_rate", 0)
        bits = getattr(properties, "memory_bus_width", 0)
        if kilohertz and bits:
            return 2 * kilohertz * 1e3 * bits / 8 / 1e9  # two transfers a cycle
    return nominal_rates(device)[1] / 1e9


def _tflops(device: torch.device, element_size: int) -> float:
    cores = torch.get_num_threads() if device.type == "cpu" else 1
    return cores * nominal_rates(device, element_size)[0] / 1e12
