"""Moves the edits that were made in excerpts into the graph that they were copied from."""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence

from torch.fx import Graph, Node, map_arg

from fxgraft.graph import closure, is_backward, is_tangent, restore_order, updated_inputs, views_of
from fxgraft.inductor.copies import keep
from fxgraft_chunking.plan.excerpt import Excerpt


class Splicer:
    """``splice`` leaves the graph out of order, so that ``finish`` can sort it once for all."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._calls: list[Node] = []
        """The calls that run the loops."""
        self._exposed: set[Node] = set()
        """The inputs that eager's backward does not read, so that the caller may write them."""

    def splice(self, excerpt: Excerpt, calls: Sequence[Node]) -> None:
        """Add the excerpt's new nodes, rewire those that it kept, and erase those left unused."""
        self._exposed.update(excerpt.exposed.values())
        live = dict.fromkeys(excerpt.live_nodes())
        real = {copy: node for node, copy in excerpt.copies.items()}
        added = []
        for node in live:
            if node.op != "call_function":
                continue
            if node not in real:
                real[node] = self._graph.node_copy(node, real.__getitem__)
                added.append(real[node])
                continue
            args, kwargs = map_arg((node.args, node.kwargs), real.__getitem__)
            if [real[source] for source in node.all_input_nodes] != real[node].all_input_nodes:
                real[node].args, real[node].kwargs = args, kwargs

        inside = {real[node] for node in real if node.op == "call_function"}
        for old, new in zip(excerpt.exports, excerpt.output.args[0]):  # type: ignore[arg-type]
            if (new := map_arg(new, real.__getitem__)) is not old:
                old.replace_all_uses_with(new, lambda user: user not in inside)
        for node, copy in reversed(excerpt.copies.items()):
            if copy not in live and node.op == "call_function":
                self._graph.erase_node(node)

        # A loop waits until it is needed, so that its results take memory for the shortest time.
        for node in reversed(added):
            min(node.users).prepend(node)
        for node in reversed(added):
            if node.target is operator.getitem:
                node.all_input_nodes[0].append(node)
        self._calls += [real[call] for call in calls if call in live]

    def finish(self) -> None:
        """Raises BadGraph if no order of the graph keeps its side effects in their order."""
        graph = self._graph
        late = closure(filter(is_tangent, graph.nodes), lambda node: node.users)
        self._keep_old_values(late)
        for call in self._calls:
            if call not in late and not is_backward(call):
                _mark_forward(call)
        restore_order(graph)
        graph.eliminate_dead_code()

    def _keep_old_values(self, late: Container[Node]) -> None:
        """A loop of the backward needs a copy of each input that may change before it runs."""
        updated = {view for node in updated_inputs(self._graph) for view in views_of(node)}
        for call in (call for call in self._calls if call in late):
            for source in call.all_input_nodes:
                if source in updated or any(source in views_of(n) for n in self._exposed):
                    call.replace_input_with(source, keep(source))


def _mark_forward(call: Node) -> None:
    """Tell the partitioner that the backward's nodes which this loop reads now run before it."""
    for node in filter(is_backward, closure([call], lambda n: n.all_input_nodes)):
        node.meta.pop("autograd_backward", None)
        if node.meta.get("partitioner_tag") == "is_backward":
            node.meta["partitioner_tag"] = "is_forward"
