"""Takes work on weights alone out of an inference graph, and hands its results in as inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxgraft.backend.retrace import SITE
from fxgraft.backend.weight_cache import Part, feeding
from fxgraft.graph import (
    Effect,
    Mode,
    closure,
    effect_of,
    is_call,
    is_tensor,
    mode_of,
    owners,
    source_of,
    tensors,
    written,
)
from fxgraft.graph.facts import PRECOMPUTE
from fxgraft.graph.fakes import VERBATIM, blank
from fxgraft.host.host import Host


class Precomputed:
    def __init__(self, host: Host, inputs: Sequence[Any]) -> None:
        self._host, self._inputs = host, inputs
        self._parts: list[Part] = []
        self.examples: list[torch.Tensor] = []
        """A fake tensor for each new input of the graph."""

    def values(self) -> list[torch.Tensor]:
        return [value for part in self._parts for value in part.results(self._inputs)]

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        return feeding(compiled, self._parts) if self._parts else compiled

    def hoist(self, gm: GraphModule, fake_mode: Any) -> None:
        """``gm`` is in ATen ops. ``fake_mode`` is the one in which it will be compiled."""
        graph = gm.graph
        marked = [node for node in graph.nodes if PRECOMPUTE in node.meta]
        if not marked:
            return
        placeholders = list(graph.find_nodes(op="placeholder"))
        why = self._host.unavailable.get("precompute")
        constant = {} if why else _constant(graph, dict(zip(placeholders, self._inputs)))
        results = _results(graph, constant)
        self._report(marked, results, why)
        groups: dict[tuple[Any, ...], list[Node]] = defaultdict(list)
        for node in results:
            weights = sorted(n for n in _ancestors([node]) if n.op == "placeholder")
            groups[mode_of(node), *weights].append(node)
        for (mode, *weights), nodes in groups.items():
            positions = list(map(placeholders.index, weights))
            self._parts.append(Part(_excerpt(weights, nodes), positions, mode or Mode.current()))
        unused = _ancestors(results)
        for node in (node for nodes in groups.values() for node in nodes):
            with graph.inserting_after(placeholders[-1]):
                placeholders.append(graph.placeholder(f"precomputed_{len(self.examples)}"))
            self._stand_in(placeholders[-1], node, fake_mode)
        for node in sorted(filter(is_call, unused), reverse=True):
            if not node.users:
                graph.erase_node(node)

    def _stand_in(self, new: Node, old: Node, fake_mode: Any) -> None:
        like = old.meta["val"]
        # CUDA graphs need not copy a static input, and record again if it moves.
        new.meta |= {"val": like, "tensor_dict": {"_dynamo_static_input_type": "unguarded"}}
        new._dynamo_source = None  # type: ignore[attr-defined]
        old.replace_all_uses_with(new)
        with fake_mode:
            self.examples.append(blank(like))

    def _report(self, marked: list[Node], results: list[Node], why: str | None) -> None:
        for plugin, first in {node.meta[PRECOMPUTE]: node for node in reversed(marked)}.items():
            own = [node for node in results if node.meta[PRECOMPUTE] == plugin]
            size = sum(node.meta["val"].nbytes for node in own)
            if own:
                message = f"{len(own)} tensors ({size} bytes) are computed once from the weights"
                data = {"precomputed": len(own), "bytes": size}
                self._host.remark(
                    plugin, "applied", message, SITE, source=source_of(first), data=data
                )
            else:
                reason = why or (
                    "nothing that it added depends only on weights that this graph neither "
                    "changes nor differentiates"
                )
                message = f"its work runs on every call, since {reason}"
                self._host.remark(plugin, "declined", message, SITE, source=source_of(first))


def _constant(graph: Graph, given: Mapping[Node, Any]) -> dict[Node, None]:
    """The nodes whose values are the same in every call, until the weights change."""
    owner = owners(graph.nodes)
    changed = {owner[target] for node in graph.nodes for target in written(node)}
    found: dict[Node, None] = {}
    for node in graph.nodes:
        values = tensors(node)
        is_static = all(type(size) is int for value in values for size in value.shape)
        if not values or not is_static or owner[node] in changed:
            continue
        if _is_weight(node, given.get(node)) or _follows_from(node, found):
            found[node] = None
    return found


def _is_weight(node: Node, real: Any) -> bool:
    if type(real) not in (torch.Tensor, torch.nn.Parameter) or real.is_inference():
        return False  # a tensor made in inference mode does not count its changes
    is_buffer = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return isinstance(real, torch.nn.Parameter) or bool(is_buffer)


def _follows_from(node: Node, constant: Collection[Node]) -> bool:
    sources, mode = node.all_input_nodes, mode_of(node)
    if not (is_call(node) and sources and all(source in constant for source in sources)):
        return False
    if mode is None or any(is_call(source) and mode_of(source) != mode for source in sources):
        return False
    if mode.grad and any(value.requires_grad for source in sources for value in tensors(source)):
        return False
    # A custom op may draw random numbers, but not one that its author wants to run once.
    allowed = Effect.OPAQUE if PRECOMPUTE in node.meta else Effect(0)
    return VERBATIM not in node.meta and not effect_of(node) & ~allowed


def _results(graph: Graph, constant: Collection[Node]) -> list[Node]:
    """The last marked values that have memory of their own. Views of them stay in the graph."""
    owner = owners(graph.nodes)
    returned = {owner[node] for node in graph.output_node().all_input_nodes}
    results, staying = [], set()
    for node in reversed(graph.nodes):
        if node not in constant or any(user in staying for user in node.users):
            is_own = owner[node] is node and node not in returned
            if node in constant and PRECOMPUTE in node.meta and is_tensor(node) and is_own:
                results.append(node)
            else:
                staying.add(node)
    return results[::-1]


def _ancestors(nodes: Sequence[Node]) -> dict[Node, None]:
    return closure(nodes, lambda node: node.all_input_nodes)


def _excerpt(weights: Sequence[Node], results: Sequence[Node]) -> GraphModule:
    """Its names say nothing of the graph that it came from, so equal work has equal code."""
    graph = Graph()
    copies = {node: graph.placeholder(f"weight_{index}") for index, node in enumerate(weights)}
    for node in sorted(filter(is_call, _ancestors(results))):
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output([copies[node] for node in results])
    return GraphModule({}, graph)
