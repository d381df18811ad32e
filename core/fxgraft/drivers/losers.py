"""Finds the rules that would have matched on the nodes that a rewrite takes, for the report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torch.fx import Node

from fxgraft.errors import PluginError
from fxgraft.patterns.match import REFUSED, WRONG_DETAIL, Miss
from fxgraft.patterns.rewrites import Rewrite
from fxgraft.patterns.rules import PatternSet, Rule
from fxgraft.patterns.search import Search

Sizes = Mapping[tuple[str, PatternSet, int], int]
"""For each plugin, set and sweep that is still to come, the size of its largest pattern."""
_MAX_OVERLAP = 64
"""How many nodes around a rewrite are tried as the root of another pattern."""


class Losers:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._lost: dict[Rule, tuple[Miss, set[Node]]] = {}
        self.sizes: Sizes = {}

    def misses(self) -> dict[Rule, Miss]:
        """For each rule, the first site that it lost."""
        return {rule: miss for rule, (miss, _) in self._lost.items()}

    def before_rewrite(self, plugin: str, winner: Rewrite) -> None:
        taken, search = winner.match.nodes, self._search
        for (owner, rules, sweep), size in self.sizes.items():
            # In this sweep, the nodes that follow the match have had their turn.
            depth = 0 if sweep == search.sweep else 2 * size
            for root in with_users(taken, depth):
                for rule in rules._at(root, search, sweep):
                    if rule not in self._lost and rule.function is not winner.function:
                        self._try(owner, rule, root, plugin, winner)

    def after_rewrite(self, winner: Rewrite, new: list[Node]) -> None:
        """A rule that matches on what the winner left or made has lost nothing."""
        for rule, (_, nodes) in list(self._lost.items()):
            if not nodes.isdisjoint(winner.match.nodes):
                nodes.update(new)
                if rule.function is winner.function:
                    del self._lost[rule]

    def _try(self, owner: str, rule: Rule, root: Node, plugin: str, winner: Rewrite) -> None:
        try:
            rival = rule.attempt(root, self._search)
        except PluginError:
            return  # it is not the winner's fault, and the rival has not been used
        taken, name = winner.match.nodes, f"pattern {winner.name!r} of plugin {plugin!r}"
        if isinstance(rival, Miss) or set(taken).isdisjoint(rival.match.nodes):
            return
        size, progress = len(rival.match.nodes), 2 * REFUSED
        if size > len(taken):
            reason = f"it was starved by the smaller {name}, which took its nodes first. "
            reason += "Give the larger one an earlier sweep."
        else:
            reason = f"the {name} took its nodes, in a match of {len(taken)} against its {size}"
            if owner == plugin or rule.quiet:  # as intended, so told only if it matches nowhere
                progress = WRONG_DETAIL - 1
        self._lost[rule] = Miss(reason, root, progress), set(rival.match.nodes)


def with_users(nodes: list[Node], depth: int) -> Iterator[Node]:
    seen, level = dict.fromkeys(nodes), nodes
    while level and depth > 0 and len(seen) < _MAX_OVERLAP:
        level = list(dict.fromkeys(u for n in level for u in n.users if u not in seen))
        level, depth = level[:_MAX_OVERLAP], depth - 1
        seen.update(dict.fromkeys(level))
    return (node for node in seen if node.op == "call_function")
