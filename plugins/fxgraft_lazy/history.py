"""Keeps gradients lazy among the autograd nodes of lazy tensors, and real everywhere else.

Autograd makes those nodes as it does in eager mode. We adopt each, which is to hook it twice: a
real gradient that arrives becomes lazy, so that the node's formula is recorded, and a lazy one that
leaves for a node which is not ours is computed.

Real operands come in through a gate, a node that runs after all the others. So by the time that
the first gradient must be computed, all are recorded, and they share one pass over the logits.
"""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from fxgraft_lazy import internals, tracing
from fxgraft_lazy.handles import Handle, bare, is_real, lock, memory_of, new_handle, plain
from fxgraft_lazy.record import Head, Unrecordable, is_small
from fxgraft_lazy.recording import record
from fxgraft_lazy.results import compute

aten = torch.ops.aten
_HEADS, _GATE = "fxgraft lazy heads", "fxgraft lazy gate"
"""Keys of a node's ``metadata``."""
_STARTS_FROM_ZEROS = re.compile(
    r"(Max|Min|Topk|Sort|Kthvalue|Mode|(Nanm|M)edian|.*Split).*Backward"
)
"""These formulas make a tensor of zeros from its sizes alone, with no lazy operand."""


class LazyOperand(torch.autograd.Function):
    """The gate."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor, heads: frozenset[Head], is_own: bool) -> Handle:
        ctx.set_materialize_grads(False)
        return new_handle(tracing.snapshot(bare(tensor), heads, is_own=is_own))

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[Any, ...]:
        if memory := memory_of(gradient):
            memory.is_awaited = True
        return _real(gradient, "a gradient"), None, None


def lifted(tensor: torch.Tensor, heads: frozenset[Head], is_own: bool = False) -> Handle:
    """A lazy copy of a real tensor. What autograd saves of it is then that copy."""
    with lock, internals.without_overrides():
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return new_handle(tracing.snapshot(bare(tensor), heads, is_own=is_own))
        handle = LazyOperand.apply(tensor, heads, is_own)
        gate = handle.grad_fn
    gate.metadata[_GATE] = True
    for head in heads:
        head.gates.add(gate)
    _rank_gates(heads)
    return handle


def _rank_gates(heads: frozenset[Head]) -> None:
    """Below the nodes of all these heads, and above those of the model."""
    lowest = min(head.rank for head in heads)
    for head in heads:
        head.rank = lowest
        for gate in head.gates:
            internals.set_rank(gate, lowest)


def adopt(handles: Iterable[Handle], heads: frozenset[Head], since: int) -> None:
    """Adopt the nodes of these tensors, and those behind them from the rank ``since`` on."""
    waiting: list[Any] = []
    for handle in handles:
        with contextlib.suppress(RuntimeError):  # a view whose history autograd has given up
            waiting.append(handle.grad_fn)
    while waiting:
        node = waiting.pop()
        if node is None or not node.next_functions or is_ours(node):
            continue
        node.metadata[_HEADS] = heads
        node.register_prehook(_arrive)
        node.register_hook(_leave)
        waiting += [n for n, _ in node.next_functions if n and internals.rank(n) >= since]
    if any(head.rank != min(other.rank for other in heads) for head in heads):
        _rank_gates(heads)


def is_ours(node: Any) -> bool:
    return _HEADS in node.metadata or _GATE in node.metadata


def _arrive(gradients: Sequence[Any]) -> tuple[Any, ...] | None:
    node: Any = internals.running_node()
    heads = node.metadata[_HEADS]
    if torch.is_grad_enabled() or internals.is_transformed() or any(h.is_stored for h in heads):
        return None

    def lazy(gradient: Any) -> Any:
        if gradient is None or not (is_real(gradient) and is_small(gradient, heads)):
            return gradient
        return new_handle(tracing.snapshot(bare(gradient), heads, is_backward=True))

    with lock, internals.without_overrides():
        gradients = tuple(map(lazy, gradients))
    # For a custom op's formula, autograd makes zeros in place of each gradient that is missing.
    is_padded = internals.is_of_custom_op(node) and any(g is None for g in gradients)
    if is_padded or _STARTS_FROM_ZEROS.match(node.name()):
        internals.catch_in_this_node(aten.zeros.default, functools.partial(_zeros, heads))
    return gradients


def _zeros(heads: frozenset[Head], *args: Any, **kwargs: Any) -> torch.Tensor:
    node = internals.running_node()
    is_formula = node is not None and is_ours(node) and not torch.is_grad_enabled()
    if is_formula and not any(head.is_stored for head in heads):
        with lock, contextlib.suppress(Unrecordable):
            return record(aten.zeros.default, args, kwargs, True, heads)
    return aten.zeros.default(*args, **kwargs)


def _leave(gradients: Sequence[Any], _: Sequence[Any]) -> tuple[Any, ...]:
    running: Any = internals.running_node()
    nodes = [node for node, _ in running.next_functions]
    for node, gradient in zip(nodes, gradients):
        if node is not None and _GATE in node.metadata and (memory := memory_of(gradient)):
            memory.is_awaited = True
    return tuple(
        gradient if node is None or is_ours(node) else _real(gradient, node.name())
        for node, gradient in zip(nodes, gradients)
    )


def _real(gradient: Any, use: str) -> Any:
    if not isinstance(gradient, Handle):
        return gradient
    compute([gradient], use)
    if torch.is_grad_enabled():
        return plain(gradient)
    # Autograd takes a gradient over as ``.grad`` if nothing else holds it, and copies it otherwise.
    # So whoever holds the lazy tensor must hold the plain one.
    return vars(gradient).setdefault("_gradient", bare(gradient))
