"""What the answers to ``match_pattern`` share. Each is checked in full, then edits the graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxgraft.errors import PluginError
from fxgraft.graph.editor import inherit_meta
from fxgraft.graph.fakes import evaluate
from fxgraft.graph.source import REPLACED_MODULES, modules_of
from fxgraft.inductor.recording import Recording, Untraceable, Writer
from fxgraft.patterns.match import Match, Miss
from fxgraft.patterns.placement import Placement
from fxgraft.patterns.search import Search

aten = torch.ops.aten


class Rewrite:
    """A match, and the function that is called with its captures."""

    def __init__(
        self,
        match: Match,
        function: Callable[..., Any],
        name: str | None = None,
        *,
        tolerance: float | None = None,
        precompute: bool = False,
    ) -> None:
        if not isinstance(match, Match) or not callable(function):
            kind = type(self).__name__
            raise PluginError(f"{kind} takes a Match and a function, not {match!r}, {function!r}")
        self.match, self.function = match, function
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self.tolerance, self.precompute = tolerance, precompute
        self._placement: Placement | None = None

    def _prepare(self, search: Search) -> Miss | None:
        """Return why this site must be left alone, or raise if the rule itself is wrong."""
        raise NotImplementedError

    def _insert(self, placement: Placement, search: Search) -> list[Any]:
        """Add the new nodes, and return those that stand for the outputs."""
        raise NotImplementedError

    def _arguments(self) -> tuple[Sequence[Any], dict[str, Any]]:
        match = self.match  # a traced pattern has each capture both by position and by name
        return match.args, match.kwargs if match._outputs is None else {}

    def _apply(self, search: Search) -> tuple[list[Node], list[Node]]:
        """Edit the graph, and return the nodes that came and those that went."""
        placement, graph = self._placement, search.graph
        assert placement is not None
        cursor = placement.before.prev
        with graph.inserting_before(placement.before):
            results = self._insert(placement, search)
        new, modules = [], modules_of(self.match.nodes)
        while (cursor := cursor.next) is not placement.before:
            inherit_meta(cursor, self.match.node)
            cursor.meta[REPLACED_MODULES] = modules
            new.append(cursor)
        if search.writes.any_writes:  # the traced values do not alias the graph's
            for node in new:
                if node not in results:
                    evaluate(node)
        for output, result in zip(placement.outputs, results):
            if result in new:
                # Until the host recomputes it, the views that follow have the old storage.
                result.meta["val"] = output.value
            for user, old in output.uses:
                user.replace_input_with(old, result)
        gone = []
        for node in reversed(placement.removed):
            _read_sizes_from_inputs(node)
            if not node.users:
                graph.erase_node(node)
                gone.append(node)
        search.edited(new)
        return new, gone


def _read_sizes_from_inputs(node: Node) -> None:
    """If only its sizes are still read, get them from its inputs, so that ``node`` can go."""
    if any(user.target is not aten.sym_size.int for user in node.users):
        return
    inputs = [(source.meta.get("val"), source) for source in node.all_input_nodes]
    for user in list(node.users):
        with node.graph.inserting_before(user), contextlib.suppress(Untraceable):
            size = Writer(node.graph).write(Recording([], user.meta["val"], True), inputs)
            if isinstance(size, Node):
                user.replace_all_uses_with(size)
                node.graph.erase_node(user)
