"""Tries a function's backward on fake tensors, before autograd would fail the compile over it."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node

from fxgraft.errors import FxgraftError, describe
from fxgraft.graph.fakes import VERBATIM, BadGraph, blank, call_node, fake_mode_of, faking
from fxgraft.graph.modes import Mode, mode_of
from fxgraft.graph.values import leaves, tensors_in

# How torch words it for a custom op, for one of its own, and for an autograd.Function.
_ABSENT = re.compile("no autograd formula|derivative for .* is not implemented|must implement")


class BrokenBackward(FxgraftError):
    """There is a backward, and it raises."""


class Trial(NamedTuple):
    no_backward: str = ""
    """Why no gradient can be had; empty if it can."""
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    saved: Sequence[torch.Tensor] = ()
    """The tensors that the backward needs."""


def try_backward(
    fn: Callable[..., Any], values: Sequence[Any], mode: Mode, written: Collection[int] = ()
) -> Trial:
    """``written`` holds the positions of the inputs that ``fn`` changes in place."""
    wanted = [i for i, x in enumerate(values) if torch.is_tensor(x) and x.requires_grad]
    if not (mode.grad and wanted):
        return Trial()
    saved: list[torch.Tensor] = []

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    with faking(fake_mode_of(values)), enable_python_dispatcher(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        sources = {index: blank(values[index]).requires_grad_() for index in wanted}
        try:
            with mode.entered(), torch.autograd.graph.saved_tensors_hooks(pack, lambda t: t):
                inputs = [
                    sources[i].clone() if i in sources else blank(v) for i, v in enumerate(values)
                ]
                outputs = leaves(fn(*inputs))
        except Exception as error:  # it runs without grad, so it is the op that refuses autograd
            return Trial(_first_line(error))
        results = tensors_in([*outputs, *(inputs[index] for index in written)])
        ends = [tensor for tensor in results if tensor.requires_grad]
        seeds, roots = list(map(torch.empty_like, ends)), list(sources.values())
        try:
            grads = ends and torch.autograd.grad(ends, roots, seeds, allow_unused=True)
        except Exception as error:
            if _ABSENT.search(str(error)) or type(error) is NotImplementedError:
                return Trial(_first_line(error))
            raise BrokenBackward(f"its backward raised {describe(error)}") from error
    if all(grad is None for grad in grads):
        return Trial("no gradient reaches its inputs")
    return Trial("", inputs, outputs, saved)


def require_backward(nodes: Sequence[Node]) -> None:
    """Raise BadGraph if autograd would fail on one of these new calls of a pre_grad graph."""
    for node in nodes:
        mode, inputs = mode_of(node), node.all_input_nodes
        values = [source.meta.get("val") for source in inputs]
        is_differentiated = any(t.requires_grad for t in tensors_in(node.meta.get("val")))
        if mode is None or VERBATIM in node.meta or not is_differentiated:
            continue

        def call(*given: Any, node: Node = node) -> Any:
            return call_node(node, dict(zip(node.all_input_nodes, given)).__getitem__)

        try:
            reason = try_backward(call, values, mode).no_backward
        except BrokenBackward as error:
            raise BadGraph(f"{node.target}: {error}", node) from error
        if _ABSENT.search(reason):
            raise BadGraph(f"{node.target} has no backward: {reason}", node)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
