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
    nbytes,
    numel,
    packet,
    shape,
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


def split_dims(matmul: Node) -> list[int]:
    """``row_dims``, and then the dimension of the columns, if that could be split instead."""
    found = row_dims(matmul)
    columns = guess_size(shape(matmul)[-2]) > depth(matmul)
    return [*found, 1] if found == [0] and columns else found


def candidates(graph: Graph) -> list[Node]:
    """The forward's matmuls whose result is larger than an input, largest first."""
    late = closure(filter(is_tangent, graph.nodes), lambda node: node.users)
    found = [
        node
        for node in graph.nodes
        if packet(node) in MATMULS and node not in late and not is_backward(node) and row_dims(node)
    ]
    return sorted(found, key=lambda node: -numel(node))


def _spread(seed: Node) -> tuple[set[Node], set[Node]]:
    """The large values that the forward makes of this one, and its first summaries of those.

    Both are empty if a heavy op reads one, as in an MLP or in attention. Chunking those would
    trade time for memory, which is for checkpointing to decide.
    """
    large, small, pending = {seed}, set(), [seed]
    while pending:
        node = pending.pop()
        for user in node.users:
            if user in large or user.op == "output" or is_backward(user):
                continue
            if packet(user) in flop_registry:
                return set(), set()
            if is_view(user) or numel(user) * SHRINK > numel(node):
                large.add(user)
                pending.append(user)
            elif numel(user):
                small.add(user)
    return large, small - large


def ends_in_loss(seed: Node, is_whole_step: bool) -> bool:
    """Whether the forward reduces this result to something small, with no heavy op on the way."""
    large, small = _spread(seed)
    if is_whole_step and not _returned(seed, large) and _is_read_by_backward(large):
        return True  # its loss was computed earlier, and it is made again for the gradient alone
    summaries = closure(
        small, lambda n: () if is_backward(n) else (u for u in n.users if u not in large)
    )
    return any(node.op == "output" or (is_whole_step and is_backward(node)) for node in summaries)


def _is_read_by_backward(nodes: set[Node]) -> bool:
    return any(is_backward(user) for node in nodes for user in node.users)


def returned_bytes(seed: Node) -> int:
    """The size of the logits that the graph returns of this matmul. Zero if they stay inside."""
    is_wide = guess_size(shape(seed)[-1]) >= SHRINK * depth(seed)
    if not is_wide or numel(seed) <= sum(map(numel, seed.all_input_nodes)):
        return 0
    return max(map(nbytes, _returned(seed, _spread(seed)[0])), default=0)


def _returned(seed: Node, large: set[Node]) -> list[Node]:
    outputs = (node for node in large if any(user.op == "output" for user in node.users))
    return [node for node in outputs if numel(node) * SHRINK > numel(seed)]


def is_hidden_layer(seed: Node) -> bool:
    """Whether a large value is returned, beside a summary with no softmax and no targets.

    Targets are labels that pick entries, or a second large tensor.
    """
    large, small = _spread(seed)
    if not _returned(seed, large):
        return False
    for node in small:
        is_softmax = packet(node) is aten.sum and packet(node.args[0]) is aten.exp
        if is_softmax or packet(node) in (aten.gather, aten.index):
            return False
    computed = (node for node in large if packet(node) not in MATMULS)
    others = ((n, s) for n in computed for s in n.all_input_nodes if s not in large)
    return not any(numel(source) == numel(node) for node, source in others)


def is_never_reduced(seed: Node) -> bool:
    """A wide result that is normalised, say, is a hidden layer and not logits."""
    return not _spread(seed)[1]


def softmax_ends_in_loss(node: Node) -> bool:
    """Whether this input of the graph is used as logits are."""
    has_softmax = any(packet(large) is aten.exp for large in _spread(node)[0])
    return has_softmax and ends_in_loss(node, is_whole_step=False)
