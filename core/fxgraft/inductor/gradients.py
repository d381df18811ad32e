"""Spares the zeros that autograd makes for a large output that the loss did not use.

A compiled backward needs a dense tensor for each output's gradient, so autograd fills one with
zeros, as large as the logits. On a CPU, fresh anonymous pages read as zeros and take no memory
until they are written. For the outputs that a pass has named, those go in instead.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Node

__all__ = ["is_zero_gradient"]

_MARK = "_fxgraft_zeros"


def is_zero_gradient(gradient: torch.Tensor) -> bool:
    """Whether every element is zero. It reads nothing if the host made the tensor."""
    return hasattr(gradient.untyped_storage(), _MARK) or not gradient.any()


def output_of(tangent: Node) -> int | None:
    """The position among the captured graph's outputs that a joint graph's tangent is for."""
    output = getattr(tangent.meta.get("desc"), "output", None)
    return getattr(output, "idx", None) if type(output).__name__ == "PlainAOTOutput" else None


def spare_zeros(compiled: Callable[..., Any], positions: Collection[int]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        outputs = list(compiled(*args))
        spared = [i for i in positions if _own(outputs[i]) and outputs[i].device.type == "cpu"]
        if spared:
            # The backward must pass through the relay whichever output it starts from.
            node = outputs[spared[0]].grad_fn
            relayed = [i for i, out in enumerate(outputs) if _own(out) and out.grad_fn is node]
            if len({id(outputs[i]) for i in relayed}) == len(relayed):
                results = _Relay.apply(
                    [i in spared for i in relayed], *(outputs[i] for i in relayed)
                )
                for i, result in zip(relayed, results):
                    vars(result).update(vars(outputs[i]))  # Dynamo's notes on dynamic sizes
                    outputs[i] = result
        return outputs

    return run


def _own(output: Any) -> bool:
    return type(output) is torch.Tensor and output.grad_fn is not None and not output._is_view()


class _Relay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spared: Sequence[bool], *outputs: torch.Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.layouts = [
            (t.shape, t.stride(), t.dtype) if spare and t.numel() else None
            for t, spare in zip(outputs, spared)
        ]
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.compiler.is_compiling():
            return None, *gradients
        pairs = zip(gradients, ctx.layouts)
        return None, *(_zeros(*layout) if g is None and layout else g for g, layout in pairs)


def _zeros(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    pages = mmap.mmap(-1, extent * dtype.itemsize, access=mmap.ACCESS_COPY)
    zeros = torch.frombuffer(pages, dtype=dtype).as_strided(shape, strides)
    setattr(zeros.untyped_storage(), _MARK, True)
    return zeros
