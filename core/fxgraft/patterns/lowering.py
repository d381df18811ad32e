"""The answer to ``match_pattern`` that hands a match to a function of Inductor IR."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import Node, map_arg

from fxgraft.errors import PluginError
from fxgraft.graph.values import leaves
from fxgraft.patterns.match import REFUSED, Miss
from fxgraft.patterns.placement import Placement, place
from fxgraft.patterns.rewrites import Rewrite
from fxgraft.patterns.search import Search


class Lowering(Rewrite):
    """Has Inductor call ``function(*captures)``, with IR in place of nodes, to lower the match."""

    def _prepare(self, search: Search) -> Miss | None:
        if search.stage != "post_grad":
            raise PluginError(f"the lowering {self.name!r} needs the post_grad stage")
        if self._placement is None:
            placement = place(self.match, search.writes, unpack=False)
            if isinstance(placement, Miss):
                return placement
            if placement.written:
                return Miss("a lowering cannot change an input in place", self.match.node, REFUSED)
            self._placement = placement
        return None

    def _insert(self, placement: Placement, search: Search) -> list[Any]:
        from fxgraft.inductor.lowering import lowering_target  # loads Inductor

        args, kwargs = self._arguments()
        value = self.match.node.meta.get("val")
        target = lowering_target(self.function, self.name, value, self._as_matched(), self._fail)
        node = search.graph.call_function(target, tuple(args), kwargs)
        node.meta["val"] = value
        return [node]

    def _fail(self, error: PluginError) -> None:
        """The host replaces this, to contain the failure."""
        raise error

    def _as_matched(self) -> Callable[..., Any]:
        calls = [(node, node.target, node.args, node.kwargs) for node in self.match.nodes]
        captures = leaves(self._arguments())

        def lower(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            pairs = zip(captures, leaves((args, kwargs)))
            values = {node: value for node, value in pairs if isinstance(node, Node)}

            def value_of(node: Node) -> Any:
                # A constant in the pattern may have matched a node that holds a fixed size.
                return values[node] if node in values else int(node.meta["val"])

            for node, target, op_args, op_kwargs in calls:
                values[node] = call(target, *map_arg((op_args, op_kwargs), value_of))
            return values[self.match.node]

        return lower
