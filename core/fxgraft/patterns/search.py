"""What the rules share while they are tried on one graph."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any

from torch.fx import Graph, Node

from fxgraft.graph import closure
from fxgraft.graph.values import leaves
from fxgraft.patterns.match import WRONG_DETAIL, Miss
from fxgraft.patterns.normal_form import spell
from fxgraft.patterns.terms import Term, Terms
from fxgraft.patterns.writes import Writes

SWEEPS = (0, 1, 2)


class Search:
    def __init__(self, graph: Graph, stage: str) -> None:
        self.graph, self.stage = graph, stage
        self.sweep: int | None = None
        """None, outside the host's sweeps, lets every rule be tried."""
        self.traces: dict[Hashable, Any] = {}
        self.nearest: dict[Any, Miss] = {}
        """For each rule, the attempt that got furthest."""
        self.close: dict[Any, dict[Node, Miss]] = {}
        """For each rule, the sites at which all of its ops were there."""
        self._spine: tuple[Node, list[set[str]]] | None = None

    @functools.cached_property
    def writes(self) -> Writes:
        return Writes(self.graph)

    @functools.cached_property
    def terms(self) -> Terms:
        return Terms(self.writes, spell)

    def term_ops(self, node: Node) -> list[str]:
        """The ops under which traced patterns that may be rooted at ``node`` are indexed."""
        chain = self.terms.of(node).chain()
        if len(chain) > 1 and chain[0].dtype is chain[1].dtype:
            return []  # a no-op is left where it is
        return [form.op for form in chain[-1].forms]

    @functools.cached_property
    def ops(self) -> set[str]:
        """Every op in every spelling of the graph, the insides of composite ops included."""
        calls = (self.terms.of(node) for node in self.graph.nodes if node.op == "call_function")
        found = closure(calls, _operands)
        return {form.op for term in found for form in term.forms}

    def spine(self, node: Node) -> list[set[str]]:
        if self._spine is None or self._spine[0] is not node:
            self._spine = node, self.terms.of(node).spine()
        return self._spine[1]

    def missed(self, rule: Hashable, miss: Miss) -> None:
        if miss._progress >= WRONG_DETAIL:
            sites = self.close.setdefault(rule, {})
            known = sites.get(miss.node)
            if known is None or miss._progress > known._progress:
                sites[miss.node] = miss
        elif (known := self.nearest.get(rule)) is None or miss._progress > known._progress:
            self.nearest[rule] = miss

    def edited(self, new: list[Node]) -> None:
        self.writes.add(new)
        self.terms.forget()
        self._spine = None


def _operands(term: Term) -> list[Term]:
    return [arg for form in term.forms for arg in leaves(form.args) if isinstance(arg, Term)]
