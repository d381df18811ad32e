"""Estimates how long kernels and collectives take. Nothing is timed, so compiles repeat."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Node

from fxgraft.graph import collective_kind, group_size, nbytes, seconds, tensors
from fxgraft_overlap.options import Options


class CostModel:
    def __init__(self, options: Options) -> None:
        self._options = options

    def kernel_seconds(self, nodes: Sequence[Node], size: int) -> float:
        """The time of one kernel of these nodes, which reads and writes ``size`` bytes."""
        tflops, memory_gb_s = self._options.tflops, self._options.memory_gb_s
        return seconds(nodes, moved=size, tflops=tflops, memory_gb_s=memory_gb_s)

    def transfer_seconds(self, collective: Node) -> float:
        rate = self._options.bandwidth_gb_s or (50.0 if accelerators([collective]) else 1.0)
        return self._options.latency_us / 1e6 + bytes_sent(collective) / (1e9 * rate)


def accelerators(nodes: Sequence[Node]) -> set[torch.device]:
    return {tensor.device for node in nodes for tensor in tensors(node) if not tensor.is_cpu}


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
