"""The three sweeps of ``match_pattern`` over one graph.

A sweep visits the nodes that were there when it began, the last first. So it always ends, even
if rules undo each other, and what a rewrite makes is first seen by the next sweep.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any, NoReturn

from torch.fx import GraphModule, Node

from fxgraft.answers import Refuse
from fxgraft.context import Answer
from fxgraft.errors import PluginError
from fxgraft.graph import BadGraph, source_of
from fxgraft.graph.source import first_source
from fxgraft.host.asking import Asker, HostContext, Question
from fxgraft.host.containment import PLUGIN_FAULTS
from fxgraft.host.discovery import Plugin
from fxgraft.host.host import Host
from fxgraft.host.instruments import Edit, Rejected, Site
from fxgraft.host.transaction import Transaction
from fxgraft.patterns.lowering import Lowering
from fxgraft.patterns.match import REFUSED, Miss
from fxgraft.patterns.rewrites import Rewrite
from fxgraft.patterns.rules import PatternSet, Rule
from fxgraft.patterns.search import SWEEPS, Search

Sets = dict[PatternSet, None]
_MAX_OVERLAP = 64
"""How many nodes around a rewrite are tried as the root of a larger pattern that it starves."""


class MatchContext(HostContext):
    """The ``ctx`` of ``match_pattern``."""

    def __init__(
        self, search: Search, sets: Mapping[Plugin, Sets], host: Asker, plugin: Plugin, site: Site
    ) -> None:
        super().__init__(host, plugin, site)
        self._search, self._sets = search, sets[plugin]

    @property
    def sweep(self) -> int | None:
        """0, 1 or 2."""
        return self._search.sweep


@dataclasses.dataclass
class Tally:
    node: Node
    """The first site in the graph."""
    matches: int = 0
    nodes: int = 0


class Fault(Exception):
    def __init__(self, plugin: str, node: Node | None, error: BaseException) -> None:
        self.plugin, self.node, self.error = plugin, node, error


class Sweeps:
    def __init__(
        self, host: Host, site: Site, gm: GraphModule, sets: Mapping[Plugin, Sets]
    ) -> None:
        """``sets`` holds the plugins to ask, each with the rules that it is known to use."""
        self._host, self._site, self._gm, self._sets = host, site, gm, sets
        self.search = Search(gm.graph, site.stage)
        context = partial(MatchContext, self.search, sets)
        self._question = Question(
            host, "match_pattern", site, among=sets, context=context, on_failure=self._abort
        )
        self._arguments: dict[str, Any] = {}
        # Built-ins edit nothing while they match, so for them it can wait for the first rewrite.
        self.transaction = None if all(p.builtin for p in sets) else Transaction(host, site, gm)
        self.applied: dict[tuple[str, str], Tally] = {}
        self.declined: dict[tuple[str, str], Node] = {}
        self.starved: dict[Rule, tuple[Miss, set[Node]]] = {}
        self._authors: dict[Node, str] = {}
        self._rivals: list[tuple[PatternSet, int, int]] = []

    def run(self) -> None:
        """Raise Fault if a plugin fails. The graph may then be half edited."""
        put, arguments, take = self._question.put, self._arguments, self._take
        for sweep in SWEEPS:
            self.search.sweep = sweep
            self._rivals = self._largest_to_come(sweep)
            for node in list(reversed(self._gm.graph.nodes)):
                if node.op == "call_function" and not node._erased:
                    arguments["node"] = node
                    put(arguments, take)
        if self.transaction is None:
            return
        self.transaction.before.restore_metadata()  # a hook edits only through its answer
        try:
            if self.applied:
                self.transaction.commit()
        except Rejected as error:
            raise Fault(error.edit.plugin, None, error) from error
        except BadGraph as error:
            raise Fault(self._blame(error.node), error.node, error) from error

    def _abort(self, plugin: str, error: BaseException) -> NoReturn:
        raise Fault(plugin, self._arguments["node"], error) from error

    def _take(self, given: Answer) -> bool:
        """Returns whether the node is settled, so that no other plugin is asked about it."""
        plugin, answer, node = given.plugin, given.value, self._arguments["node"]
        if isinstance(answer, Refuse):
            self.declined[plugin, answer.reason] = node
            return True
        if isinstance(answer, Lowering) and (why := self._host.unavailable.get("lowering")):
            self.declined[plugin, f"{answer.name}: {why}"] = node
            return False
        if (miss := answer._prepare(self.search)) is not None:
            self.declined[plugin, f"{answer.name}: {miss.reason}"] = miss.node
            return False
        if isinstance(answer, Lowering):
            answer._fail = partial(_fail_late, self._host, plugin, self._site, source_of(node))  # type: ignore[method-assign]
        self._note_starved(plugin, answer)
        for rule, (_, nodes) in list(self.starved.items()):
            if rule.function is answer.function and not nodes.isdisjoint(answer.match.nodes):
                del self.starved[rule]  # the smaller rewrite left it enough to match
        self.transaction = self.transaction or Transaction(self._host, self._site, self._gm)
        new, gone = answer._apply(self.search)
        self.transaction.note(Edit(plugin, _label(answer), first_source([node, *gone])))
        self._authors.update(dict.fromkeys(new, plugin))
        tally = self.applied.setdefault((plugin, answer.name), Tally(node))
        tally.node = node
        tally.matches += 1
        tally.nodes += len(gone)
        return True

    def _largest_to_come(self, now: int) -> list[tuple[PatternSet, int, int]]:
        """For each set and each sweep from this one on, the size of its largest pattern."""
        sizes: dict[tuple[PatternSet, int], int] = {}
        for plugin, sets in self._sets.items():
            try:
                for rules in sets:
                    for rule in rules._rules:
                        if rule.stage == self.search.stage and rule.sweep >= now:
                            key = (rules, rule.sweep)
                            sizes[key] = max(sizes.get(key, 0), rule.size)
            except PLUGIN_FAULTS as error:  # the size of a traced pattern takes its first trace
                raise Fault(plugin.name, None, error) from error
        return [(rules, sweep, size) for (rules, sweep), size in sizes.items()]

    def _note_starved(self, plugin: str, winner: Rewrite) -> None:
        """Before a rewrite: would a larger pattern, whose turn is to come, match on its nodes?"""
        taken = winner.match.nodes
        for rules, sweep, size in self._rivals:
            if size <= len(taken):
                continue
            # In this sweep, the nodes that follow the match have had their turn.
            depth = 0 if sweep == self.search.sweep else 2 * size
            for root in _with_users(taken, depth):
                for rule in rules._at(root, self.search, sweep):
                    if rule.size > len(taken) and rule not in self.starved:
                        self._try_rival(rule, root, plugin, winner)

    def _try_rival(self, rule: Rule, root: Node, plugin: str, winner: Rewrite) -> None:
        try:
            rival = rule.attempt(root, self.search)
        except PluginError:
            return  # it is not the winner's fault, and the rival has not been used
        taken = winner.match.nodes
        if isinstance(rival, Miss) or len(rival.match.nodes) <= len(taken):
            return
        if rule.function is not winner.function and not set(taken).isdisjoint(rival.match.nodes):
            reason = (
                f"it was starved by the smaller pattern {winner.name!r} of plugin {plugin!r}, "
                "which took its nodes first. Give the larger one an earlier sweep."
            )
            self.starved[rule] = Miss(reason, root, 2 * REFUSED), set(rival.match.nodes)

    def _blame(self, node: Node | None) -> str:
        """The plugin that made ``node`` or the nearest node before it."""
        while node is not None and node not in self._authors and node.op != "root":
            node = node.prev
        return self._authors.get(node) or next(reversed(self.applied))[0]  # type: ignore[arg-type]


def _fail_late(host: Host, plugin: str, site: Site, source: str, error: PluginError) -> None:
    """A lowering failed, after the stage had ended and its remarks had gone to the cache."""
    if plugin not in host.state.failed:
        message = f"{error}; Inductor lowers the matched ops instead"
        host.fail(plugin, message, site, source=source, cause=error)
        host.journal.keep()


def _label(rewrite: Rewrite) -> str:
    function = getattr(rewrite.function, "__name__", "<lambda>")
    rule = "" if function in (rewrite.name, "<lambda>") else f" (rule {function!r})"
    return f"the pattern {rewrite.name!r}{rule}"


def _with_users(nodes: list[Node], depth: int) -> Iterator[Node]:
    seen, level = dict.fromkeys(nodes), nodes
    while level and depth > 0 and len(seen) < _MAX_OVERLAP:
        level = list(dict.fromkeys(u for n in level for u in n.users if u not in seen))
        level, depth = level[:_MAX_OVERLAP], depth - 1
        seen.update(dict.fromkeys(level))
    return (node for node in seen if node.op == "call_function")
