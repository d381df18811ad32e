"""Spares the zeros that autograd makes for a large output that the loss did not use.

A compiled backward needs a dense tensor for each output's gradient, so autograd fills one with
zeros, as large as the logits. For the outputs that a pass has named, zeros that take no memory go
in instead. On a CPU those are fresh anonymous pages. Other devices get torch's zero tensor, which
has no storage: every op of the dispatcher reads it rightly, and no generated kernel may see it.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from fxgraft.graph import Editor, closure, is_tensor, is_view, reads_only_sizes, value
from fxgraft.graph.editor import is_dense
from fxgraft.graph.effects import is_custom_op
from fxgraft.inductor.ops import auto_functionalized

__all__ = ["is_zero_gradient"]

_MARK = "_fxgraft_zeros"


def is_zero_gradient(gradient: torch.Tensor) -> bool:
    """Whether every element is zero. It reads nothing if the host made the tensor."""
    is_spared = gradient._is_zerotensor() or hasattr(gradient.untyped_storage(), _MARK)
    return is_spared or not gradient.any()


def output_of(tangent: Node) -> int | None:
    """The position among the captured graph's outputs that a joint graph's tangent is for."""
    output = getattr(tangent.meta.get("desc"), "output", None)
    return getattr(output, "idx", None) if type(output).__name__ == "PlainAOTOutput" else None


def guard_readers(graph: Graph, positions: Collection[int]) -> None:
    """In a backward graph, give real zeros to each reader that a kernel may be generated for."""
    for tangent in graph.find_nodes(op="placeholder"):
        if output_of(tangent) not in positions or value(tangent).device.type == "cpu":
            continue
        # Inductor may copy a view that is not contiguous.
        views = closure([tangent], lambda node: filter(_is_contiguous_view, node.users))
        editor = Editor(graph)
        for view in views:
            readers = [u for u in view.users if u not in views and not _is_dispatched(u)]
            if readers:
                with editor.before(min(readers)):
                    stored = editor.call(torch.ops.fxgraft.with_storage.default, view)
                view.replace_all_uses_with(stored, readers.__contains__)


def _is_contiguous_view(node: Node) -> bool:
    return is_view(node) and is_tensor(node) and is_dense(value(node))


def _is_dispatched(node: Node) -> bool:
    from torch._inductor.lowering import fallbacks, lowerings

    op = node.args[0] if node.target is auto_functionalized else node.target
    is_called = is_custom_op(op) and (op in fallbacks or op not in lowerings)
    return is_called or reads_only_sizes(node)


def _with_storage(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    return copy.zero_() if tensor._is_zerotensor() else copy.copy_(tensor)


_library = torch.library.Library("fxgraft", "FRAGMENT")
_library.define(
    "with_storage(Tensor tensor) -> Tensor",
    tags=(torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe),
)
_library.impl("with_storage", _with_storage, "CompositeExplicitAutograd")
_library.impl("with_storage", torch.library.fallthrough_kernel, "ZeroTensor")


def spare_zeros(compiled: Callable[..., Any], positions: Collection[int]) -> Callable[..., Any]:
    def run(*args: Any) -> Any:
        outputs = list(compiled(*args))
        spared = [i for i in positions if _own(outputs[i])]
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
            (t.shape, t.stride(), t.dtype, t.device) if spare and t.numel() else None
            for t, spare in zip(outputs, spared)
        ]
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        if torch.compiler.is_compiling():
            return None, *gradients
        pairs = zip(gradients, ctx.layouts)
        return None, *(_zeros(*layout) if g is None and layout else g for g, layout in pairs)


def _zeros(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> torch.Tensor | None:
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    flat = (_zero_pages if device.type == "cpu" else _without_storage)(extent, dtype, device)
    return None if flat is None else flat.as_strided(shape, strides)


def _zero_pages(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    pages = mmap.mmap(-1, count * dtype.itemsize, access=mmap.ACCESS_COPY)
    zeros = torch.frombuffer(pages, dtype=dtype)
    setattr(zeros.untyped_storage(), _MARK, True)
    return zeros


def _without_storage(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
    if device.type not in ("cpu", "cuda"):
        return None
    return torch._efficientzerotensor(count, dtype=dtype, device=device)
