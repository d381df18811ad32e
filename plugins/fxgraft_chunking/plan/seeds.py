"""Finds the seeds: matmuls that could be the logits of a loss. It asks no rule."""

from __future__ import annotations

from torch.fx import Graph, Node
from torch.utils.flop_counter import flop_registry

from fxgraft.graph import (
    closure,
    guess_size,
    is_backward,
    is_tangent,
    is_tensor,
    is_view,
    numel,
    packet,
    shape,
    views_of,
)
from fxgraft_chunking.rules.families import MATMULS, aten

SHRINK = 8
"""A result this many times smaller than its input is a summary of it, not a large tensor."""


def depth(matmul: Node) -> int:
    """The size of the dimension that the matmul sums over."""
    return guess_size(shape(matmul.args[-1])[-2])  # type: ignore[arg-type]


def row_dims(matmul: Node) -> list[int]:
    """The dimensions of the result that could hold the rows, if the matmul makes rows longer.

    That is the first for ``x @ W.T``, and the second for ``(W @ x.T).T``.
    """
    first, second = (guess_size(size) > depth(matmul) for size in shape(matmul)[-2:])
    views = closure([matmul], lambda node: (u for u in node.users if is_view(u) and is_tensor(u)))
    transposed = any(packet(view) is aten.permute and not is_backward(view) for view in views)
    return [0] * second + [1] * (first and transposed)


def candidates(graph: Graph) -> list[Node]:
    """The forward's matmuls whose result is larger than an input, largest first."""
    late = closure(filter(is_tangent, graph.nodes), lambda node: node.users)
    found = [
        node
        for node in graph.nodes
        if packet(node) in MATMULS and node not in late and not is_backward(node) and row_dims(node)
    ]
    return sorted(found, key=lambda node: -numel(node))


def ends_in_loss(seed: Node, is_whole_step: bool) -> bool:
    """Whether the forward reduces this result to something small, with no heavy op on the way.

    The hidden layer of an MLP or the input of attention goes on into another heavy op. Chunking
    those would trade time for memory, which is for checkpointing to decide.
    """
    large, small, pending = {seed}, set(), [seed]
    while pending:
        node = pending.pop()
        for user in node.users:
            if user in large or user.op == "output" or is_backward(user):
                continue
            if packet(user) in flop_registry:
                return False
            if is_view(user) or numel(user) * SHRINK > numel(node):
                large.add(user)
                pending.append(user)
            elif numel(user):
                small.add(user)
    summaries = closure(
        small - large, lambda n: () if is_backward(n) else (u for u in n.users if u not in large)
    )
    return any(node.op == "output" or (is_whole_step and is_backward(node)) for node in summaries)


def leaves_without_loss(seed: Node) -> bool:
    """Whether these look like logits that are returned to a loss somewhere else."""
    views = [view for view in views_of(seed) if not is_backward(view)]
    users = [user for view in views for user in view.users if user not in views]
    is_only_returned = all(user.op == "output" or is_backward(user) for user in users)
    return is_only_returned and guess_size(shape(seed)[-1]) >= SHRINK * depth(seed)
