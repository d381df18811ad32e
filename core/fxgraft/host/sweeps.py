"""The three sweeps of ``match_pattern`` over one graph.

A sweep visits the nodes that were there when it began, the last first. So it always ends, even
if rules undo each other, and what a rewrite makes is first seen by the next sweep.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import pluggy
from torch.fx import GraphModule, Node

from fxgraft.answers import Refuse
from fxgraft.errors import PluginError
from fxgraft.graph.checks import check
from fxgraft.graph.fakes import BadGraph
from fxgraft.graph.snapshot import Snapshot
from fxgraft.graph.source import first_source, source_of
from fxgraft.host.audit import Audit
from fxgraft.host.context import Context, Site
from fxgraft.host.discovery import Plugin
from fxgraft.host.host import PLUGIN_FAULTS, Host, call, check_answer
from fxgraft.host.transaction import admit
from fxgraft.inductor import seams
from fxgraft.patterns.lowering import Lowering
from fxgraft.patterns.match import REFUSED, Miss
from fxgraft.patterns.rewrites import Rewrite
from fxgraft.patterns.rules import PatternSet, Rule
from fxgraft.patterns.search import SWEEPS, Search
from fxgraft.verify.verifier import Mismatch

_MAX_OVERLAP = 64
"""How many nodes around a rewrite are tried as the root of a larger pattern that it starves."""


class MatchContext(Context):
    """The ``ctx`` of ``match_pattern``."""

    def __init__(
        self, host: Host, plugin: Plugin, site: Site, search: Search, sets: dict[PatternSet, None]
    ) -> None:
        super().__init__(host, plugin, site)
        self._search, self._sets = search, sets

    @property
    def sweep(self) -> int | None:
        """0, 1 or 2."""
        return self._search.sweep


@dataclasses.dataclass
class Asked:
    """One implementation of the hook, and the sets that it is known to use."""

    plugin: Plugin
    impl: pluggy.HookImpl
    sets: dict[PatternSet, None]

    def rules(self) -> list[Rule]:
        return [rule for rules in self.sets for rule in rules._rules]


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
    def __init__(self, host: Host, site: Site, gm: GraphModule, asked: Sequence[Asked]) -> None:
        self._host, self._site, self._gm, self._asked = host, site, gm, asked
        self.search = search = Search(gm.graph, site.stage)
        self._hooks = [
            (a.plugin.name, _caller(a.impl, MatchContext(host, a.plugin, site, search, a.sets)))
            for a in asked
        ]
        self._audit = Audit(host, site, gm)
        self.before = None if all(a.plugin.builtin for a in asked) else Snapshot(gm)
        """Built-ins edit nothing while they match, so for them it can wait for a rewrite."""
        self.applied: dict[tuple[str, str], Tally] = {}
        self.declined: dict[tuple[str, str], Node] = {}
        self.starved: dict[Rule, tuple[Miss, set[Node]]] = {}
        self._authors: dict[Node, str] = {}
        self._rivals: list[tuple[PatternSet, int, int]] = []

    def run(self) -> None:
        """Raise Fault if a plugin fails. The graph may then be half edited."""
        for sweep in SWEEPS:
            self.search.sweep = sweep
            self._rivals = self._largest_to_come(sweep)
            for node in list(reversed(self._gm.graph.nodes)):
                if node.op == "call_function" and not node._erased:
                    self._visit(node)
        if self.before is not None:
            self.before.restore_metadata()  # a hook changes the graph only through its answer
        if self.before is not None and self.applied:
            try:
                check(self.before, partial(admit, self._site.stage))
                self._audit.check()
            except Mismatch as error:
                raise Fault(error.change.plugin, None, error) from error
            except BadGraph as error:
                raise Fault(self._blame(error.node), error.node, error) from error
            self._gm.recompile()

    def _visit(self, node: Node) -> None:
        for plugin, hook in self._hooks:
            try:
                answer = hook(node)
                if answer is not None and self._take(plugin, node, answer):
                    return
            except PLUGIN_FAULTS as error:
                raise Fault(plugin, node, error) from error

    def _take(self, plugin: str, node: Node, answer: Any) -> bool:
        check_answer("match_pattern", answer)
        if isinstance(answer, Refuse):
            self.declined[plugin, answer.reason] = node
            return True
        if not isinstance(answer, Rewrite):
            raise PluginError(f"returned {answer!r}, not a Replacement, Lowering, Refuse or None.")
        if answer.match.node is not node:
            raise PluginError(f"was asked about {node}, and answered for {answer.match.node}.")
        if isinstance(answer, Lowering) and (why := seams.lacks("lowering")):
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
        self.before = self.before or Snapshot(self._gm)
        new, gone = answer._apply(self.search)
        self._audit.note(plugin, _label(answer), first_source([node, *gone]))
        self._authors.update(dict.fromkeys(new, plugin))
        tally = self.applied.setdefault((plugin, answer.name), Tally(node))
        tally.node = node
        tally.matches += 1
        tally.nodes += len(gone)
        return True

    def _largest_to_come(self, now: int) -> list[tuple[PatternSet, int, int]]:
        """For each set and each sweep from this one on, the size of its largest pattern."""
        sizes: dict[tuple[PatternSet, int], int] = {}
        for asked in self._asked:
            try:
                for rules in asked.sets:
                    for rule in rules._rules:
                        if rule.stage == self.search.stage and rule.sweep >= now:
                            key = (rules, rule.sweep)
                            sizes[key] = max(sizes.get(key, 0), rule.size)
            except PLUGIN_FAULTS as error:  # the size of a traced pattern takes its first trace
                raise Fault(asked.plugin.name, None, error) from error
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
    if plugin not in host.journal.failed:
        message = f"{error}; Inductor lowers the matched ops instead"
        host.fail(plugin, message, site, source=source, cause=error)
        host.journal.keep()


def _label(rewrite: Rewrite) -> str:
    function = getattr(rewrite.function, "__name__", "<lambda>")
    rule = "" if function in (rewrite.name, "<lambda>") else f" (rule {function!r})"
    return f"the pattern {rewrite.name!r}{rule}"


def _caller(impl: pluggy.HookImpl, ctx: Context) -> Callable[[Node], Any]:
    function = impl.function
    if tuple(impl.argnames) == ("node", "ctx"):
        return lambda node: function(node, ctx)
    return lambda node: call(impl, {"node": node, "ctx": ctx})


def _with_users(nodes: list[Node], depth: int) -> Iterator[Node]:
    seen, level = dict.fromkeys(nodes), nodes
    while level and depth > 0 and len(seen) < _MAX_OVERLAP:
        level = list(dict.fromkeys(u for n in level for u in n.users if u not in seen))
        level, depth = level[:_MAX_OVERLAP], depth - 1
        seen.update(dict.fromkeys(level))
    return (node for node in seen if node.op == "call_function")
