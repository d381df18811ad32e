"""Copies the nodes around one matmul into a graph of their own, for the planner to work on.

Planning rewrites ops into a canonical form and may then give up, so it needs a copy. Copying only
what a loop could take in keeps the cost of each attempt independent of the size of the model.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator

import torch
from torch.fx import Graph, Node
from torch.utils.flop_counter import flop_registry

from fxgraft.graph import (
    closure,
    exposed_input,
    is_backward,
    is_call,
    is_pointwise,
    is_tangent,
    is_tensor,
    is_view,
    numel,
    packet,
    shape,
    size_key,
    stable_order,
    value,
)
from fxgraft_chunking.plan.rows import PICKS
from fxgraft_chunking.plan.seeds import SHRINK, depth, row_dims
from fxgraft_chunking.rules.families import CASTS, MATMULS


class Excerpt:
    """What the copied nodes read from the rest of the graph arrives as placeholders.

    What the rest reads from them leaves through ``output``, in the order of ``exports``.
    """

    def __init__(self, seed: Node, size_sources: Collection[Node]) -> None:
        """``size_sources`` are the graph's inputs from which any symbolic size can be computed."""
        nodes = _select(seed)
        self._inputs = seed.graph.find_nodes(op="placeholder")
        self.graph = Graph(owning_module=seed.graph.owning_module)
        self.copies: dict[Node, Node] = {}
        """The copy or the placeholder of each original node, in dependency order."""
        read = (source for node in nodes for source in node.all_input_nodes if source not in nodes)
        # Placeholders must come first in a graph, so attributes go last.
        for node in sorted(dict.fromkeys([*size_sources, *read]), key=lambda n: n.op == "get_attr"):
            op, target = ("placeholder", node.name) if is_call(node) else (node.op, node.target)
            self.copies[node] = self.graph.create_node(op, target, name=node.name)
            self.copies[node].meta = dict(node.meta)
        for node in stable_order(sorted(nodes), lambda node: node.all_input_nodes):
            self.copies[node] = self.graph.node_copy(node, self.copies.__getitem__)
        self.exports = [node for node in nodes if any(user not in nodes for user in node.users)]
        self.output = self.graph.output([self.copies[node] for node in self.exports])

    @functools.cached_property
    def exposed(self) -> dict[Node, Node]:
        """The placeholders that stand for an input which the caller may write before the backward.

        Each comes with that input. Ask before the excerpt is spliced.
        """
        outside = [node for node, copy in self.copies.items() if copy.op == "placeholder"]
        if not any(map(is_tangent, self._inputs)):
            return {}
        return {self.copies[node]: given for node in outside if (given := exposed_input(node))}

    def live_nodes(self) -> list[Node]:
        """The nodes that are still needed after an edit, in an order in which they can run."""
        live = closure(filter(Node.is_impure, self.graph.nodes), lambda node: node.all_input_nodes)
        kept = [node for node in self.graph.nodes if node in live]
        return stable_order(kept, lambda node: node.all_input_nodes)


def size_sources(graph: Graph) -> list[Node]:
    """The first input that has each symbolic size. A plain integer goes before a tensor's size."""
    sources: dict[object, Node] = {}
    for node in sorted(graph.find_nodes(op="placeholder"), key=is_tensor):
        for size in shape(node) if is_tensor(node) else [value(node)]:
            if isinstance(size, torch.SymInt):
                sources.setdefault(size_key(size), node)
    return list(dict.fromkeys(sources.values()))


def _select(seed: Node) -> dict[Node, None]:
    """The large values around ``seed``, their users, and what the planner must see of the rest.

    A node too many costs only time. A node too few stays outside the loop.
    """
    large = closure([seed], lambda node: _large_neighbours(node, seed))
    users = (user for node in large for user in node.users if user.op == "call_function")
    core = closure([*large, *users], lambda node: filter(_passes_on, node.users))

    # What becomes of each row's result shows whether that row counts.
    core = closure(core, lambda node: (u for u in node.users if _is_elementwise(u, node)))

    # Paths from the core back into it, or from a tangent, decide how many loops it takes.
    ancestors = closure(core, lambda node: node.all_input_nodes)
    tangents = filter(is_tangent, ancestors)
    between = closure([*core, *tangents], lambda n: (u for u in n.users if u in ancestors))

    # Rules look at how a constant was made, to recognise zeros and ranges.
    inputs = (node for node in ancestors if node.op != "call_function")
    varying = closure(
        inputs, lambda n: () if _is_number(n) else (u for u in n.users if u in ancestors)
    )
    return closure(
        (node for node in between if node.op == "call_function"),
        lambda node: (source for source in node.all_input_nodes if source not in varying),
    )


def wide_values(seed: Node) -> dict[Node, None]:
    """The values of both halves that are about as large as ``seed``, and that it takes part in.

    An operand that comes from no matmul, as a mask does, may serve other layers too. So the search
    does not go on to its users.
    """
    least = numel(seed)

    @functools.cache
    def is_wide(node: Node) -> bool:
        return node.op == "call_function" and numel(node) * SHRINK > least

    @functools.cache
    def users(node: Node) -> list[Node]:
        return [user for user in node.users if is_wide(user) and packet(user) not in flop_registry]

    @functools.cache
    def sources(node: Node) -> list[Node]:
        return [
            source
            for source in (() if packet(node) in flop_registry else node.all_input_nodes)
            if is_wide(source)
            and (
                row_dims(source)
                if packet(source) in MATMULS
                else packet(source) not in flop_registry
            )
        ]

    roots, found = {seed: None}, {}  # type: ignore[var-annotated]
    while not roots.keys() <= found.keys():
        found = closure(roots, users)
        roots |= dict.fromkeys(n for n in closure(found, sources) if packet(n) in MATMULS)
    return closure(found, sources)


def _large_neighbours(node: Node, seed: Node) -> Iterator[Node]:
    """The users and inputs that could be as wide as the logits. Other heavy ops end the search."""
    sources = [] if packet(node) in MATMULS else node.all_input_nodes
    bound = min(numel(node), numel(seed))
    for other in (*node.users, *sources):
        if other.op != "call_function" or numel(other) <= depth(seed):
            continue
        if packet(other) in flop_registry:
            if packet(other) in MATMULS and row_dims(other):
                yield other
        elif (
            (other in node.users and _passes_on(other))
            or _picks_rows(other)
            or numel(other) * SHRINK > bound
        ):
            yield other


def _passes_on(node: Node) -> bool:
    """Whether it only views, unpacks or casts its input."""
    return is_view(node) or packet(node) in CASTS


def _picks_rows(node: Node) -> bool:
    return any(PICKS in source.meta for source in node.all_input_nodes)


def _is_elementwise(user: Node, node: Node) -> bool:
    is_alike = user.op == "call_function" and 1 < numel(user) == numel(node)
    return is_alike and not is_backward(user) and (is_pointwise(user) or is_view(user))


def _is_number(node: Node) -> bool:
    return isinstance(value(node), (int, float, *torch.types.py_sym_types))
