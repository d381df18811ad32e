"""The model of time. Nothing is timed, so every compile and every rank agrees."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.fx import Node

from fxgraft.graph.calls import operands, packet
from fxgraft.graph.effects import Effect, effect_of
from fxgraft.graph.facts import flops, launches_kernel
from fxgraft.graph.values import nbytes, numel, tensors

_CPU = torch.device("cpu")
_FLOPS_PER_DRAW = 400
# Of one CPU core, and of a data-centre GPU.
_CPU_TFLOPS, _CPU_GB_S = 0.08, 20.0
_GPU_TFLOPS = {"16 bits": 400.0, "tf32": 200.0, "fp32": 40.0}
_GPU_GB_S = 2000.0


def seconds(
    nodes: Sequence[Node],
    *,
    moved: int | None = None,
    tflops: float | None = None,
    memory_gb_s: float | None = None,
) -> float:
    """The time of these nodes as a kernel each: that of its arithmetic or of its traffic.

    With ``moved`` they are one kernel, which reads and writes that many bytes. The two rates
    replace those that the model assumes of the device.
    """
    if moved is None:
        return sum(
            seconds([node], moved=_traffic(node), tflops=tflops, memory_gb_s=memory_gb_s)
            for node in filter(launches_kernel, nodes)
        )
    devices = (tensor.device for node in nodes for tensor in tensors(node))
    device = next((device for device in devices if device.type != "cpu"), _CPU)
    counts = ((node, _operations(node)) for node in nodes)
    arithmetic = sum(count / (tflops or _tflops(node, device)) for node, count in counts if count)
    return max(arithmetic / 1e12, moved / 1e9 / (memory_gb_s or _memory_gb_s(device)))


def _traffic(node: Node) -> int:
    return sum(map(nbytes, (node, *node.all_input_nodes)))


def _operations(node: Node) -> int:
    return flops(node) or _FLOPS_PER_DRAW * numel(node) * (Effect.RANDOM in effect_of(node))


def _tflops(node: Node, device: torch.device) -> float:
    if device.type == "cpu":
        return _CPU_TFLOPS * torch.get_num_threads()
    given = [tensor for operand in operands(node)[:1] for tensor in tensors(operand)]
    if not (given and flops(node)):
        return _GPU_TFLOPS["fp32"]
    if given[0].element_size() <= 2:
        return _GPU_TFLOPS["16 bits"]
    is_convolution = "convolution" in str(packet(node))
    library = torch.backends.cudnn.conv if is_convolution else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    is_tf32 = given[0].dtype == torch.float32 and library.fp32_precision == "tf32"
    return _GPU_TFLOPS["tf32" if is_tf32 else "fp32"]


@functools.cache
def _memory_gb_s(device: torch.device) -> float:
    if device.type == "cuda" and torch.cuda.is_available():
        properties = torch.cuda.get_device_properties(device)
        kilohertz = getattr(properties, "memory_clock_rate", 0)
        bits = getattr(properties, "memory_bus_width", 0)
        if kilohertz and bits:
            return 2 * kilohertz * 1e3 * bits / 8 / 1e9  # two transfers a cycle
    return _CPU_GB_S if device.type == "cpu" else _GPU_GB_S
