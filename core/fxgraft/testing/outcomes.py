"""Runs a function forward and backward on copies, and gathers all that a caller could see."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft.inductor.internals import pytree
from fxgraft.testing.numbers import named


def outcome(
    fn: Callable[..., Any],
    args: Sequence[Any],
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn,
) -> dict[str, Any]:
    """The results of ``wrap(fn)(*args)``, its gradients, and its inputs afterwards.

    Every call draws the same random numbers, and leaves the caller's random state alone.
    """
    fn = copy.deepcopy(fn) if isinstance(fn, torch.nn.Module) else fn
    args = _copies(args)
    state = {f"input {i}": x for i, x in enumerate(pytree.tree_leaves(args)) if torch.is_tensor(x)}
    if isinstance(fn, torch.nn.Module):
        state |= dict(fn.named_parameters()) | dict(fn.named_buffers())
    with torch.random.fork_rng():
        torch.manual_seed(0)
        results = named("the result", wrap(fn)(*args))
        gradients = _gradients(results, state)
    return results | gradients | {f"{name} afterwards": x for name, x in state.items()}


def _copies(args: Sequence[Any]) -> Any:
    """Strides and aliasing are kept, since a wrong rewrite may depend on either."""
    tensors = {id(x): x for x in pytree.tree_leaves(args) if torch.is_tensor(x)}
    copies = copy.deepcopy({key: x.detach() for key, x in tensors.items()})
    for key, x in tensors.items():
        copies[key].requires_grad_(x.requires_grad)
    return pytree.tree_map_only(Tensor, lambda x: copies[id(x)], tuple(args))


def _gradients(results: dict[str, Any], state: dict[str, Tensor]) -> dict[str, Any]:
    ends = [x for x in results.values() if torch.is_tensor(x) and x.requires_grad]
    leaves = {name: x for name, x in state.items() if x.requires_grad and x.is_leaf}
    known = set(map(id, leaves.values()))
    for leaf in sorted(_leaves(ends), key=id):
        if id(leaf) not in known:
            leaves[f"a captured {list(leaf.shape)} tensor at {id(leaf):#x}"] = leaf
    if not (ends and leaves):
        return {}
    torch.manual_seed(1)
    # Neither all ones nor all positive, which would hide a dropped or an unsigned factor.
    upstream = [_upstream(end) for end in ends]
    found = torch.autograd.grad(ends, list(leaves.values()), upstream, allow_unused=True)
    pairs = zip(leaves.items(), found)
    return {
        f"the gradient of {name}": torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in pairs
    }


def _upstream(end: Tensor) -> Tensor:
    if end.dim() == 0 or end.is_nested:
        return torch.ones_like(end) * -1.5
    if type(end) is not Tensor:  # a subclass may not take a plain operand
        return torch.randn_like(end)
    return torch.randn(end.shape, dtype=end.dtype, device=end.device)


def _leaves(ends: Sequence[Tensor]) -> Iterator[Tensor]:
    nodes: list[Any] = [end.grad_fn for end in ends]
    seen = set()
    while nodes:
        node = nodes.pop()
        if node is not None and node not in seen:
            seen.add(node)
            nodes += [source for source, _ in node.next_functions]
            if hasattr(node, "variable"):
                yield node.variable
