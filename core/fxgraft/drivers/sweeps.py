"""The three sweeps of ``match_pattern`` over one graph.

A sweep visits the nodes that were there when it began, the last first. It then offers what each
rewrite made to the plugins that have had no part in making it. Those get fewer with each rewrite,
so a sweep always ends, even if rules undo each other.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from torch.fx import GraphModule, Node

from fxgraft.answers import Refuse, check_traits
from fxgraft.context import Answer
from fxgraft.drivers.losers import Losers, Sizes, with_users
from fxgraft.errors import PluginError
from fxgraft.graph import BadGraph, closure, source_of
from fxgraft.graph.calls import op_name
from fxgraft.graph.facts import PRECOMPUTE
from fxgraft.graph.source import first_source
from fxgraft.host.asking import Asker, HostContext, Question
from fxgraft.host.containment import PLUGIN_FAULTS
from fxgraft.host.discovery import Plugin
from fxgraft.host.host import Host
from fxgraft.host.instruments import Edit, Rejected, Site
from fxgraft.host.transaction import Transaction
from fxgraft.inductor.internals.nodes import is_erased
from fxgraft.patterns.lowering import Lowering
from fxgraft.patterns.rewrites import Rewrite
from fxgraft.patterns.rules import PatternSet
from fxgraft.patterns.search import SWEEPS, Search

Sets = dict[PatternSet, None]
_REACH = 16
"""How many ops after a new node a pattern that covers it may be rooted."""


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
    tolerance: float | None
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
        self._questions: dict[frozenset[str], Question] = {}
        self._arguments: dict[str, Any] = {}
        # Built-ins edit nothing while they match, so for them it can wait for the first rewrite.
        self.transaction = None if all(p.builtin for p in sets) else Transaction(host, site, gm)
        self.applied: dict[tuple[str, str], Tally] = {}
        self.declined: dict[tuple[str, str], Node] = {}
        self.losers = Losers(self.search)
        self.taken: dict[str, tuple[str, str]] = {}
        """For the name of each op that went, the plugin and the pattern that took it."""
        self._authors: dict[Node, str] = {}
        self._peers = {plugin.name: _peers(plugin, host.plugins, sets) for plugin in sets}
        self._everyone = frozenset(self._peers)
        self._asked = self._everyone
        self._fresh: collections.deque[tuple[list[Node], frozenset[str]]] = collections.deque()
        """What each rewrite made, with the plugins that have had no part in it."""

    def run(self) -> None:
        """Raise Fault if a plugin fails. The graph may then be half edited."""
        put, arguments, take = self._question(self._everyone).put, self._arguments, self._take
        for sweep in SWEEPS:
            self.search.sweep, self._asked = sweep, self._everyone
            self.losers.sizes = self._largest_to_come(sweep)
            for node in list(reversed(self._gm.graph.nodes)):
                if node.op == "call_function" and not is_erased(node):
                    arguments["node"] = node
                    put(arguments, take)
            while self._fresh:
                self._offer(*self._fresh.popleft(), sweep)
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
        if isinstance(error, Fault):  # of a peer, which was asked about this plugin's match
            raise error
        raise Fault(plugin, self._arguments["node"], error) from error

    def _question(self, names: frozenset[str]) -> Question:
        if names not in self._questions:
            self._questions[names] = Question(
                self._host,
                "match_pattern",
                self._site,
                among=[plugin for plugin in self._sets if plugin.name in names],
                context=partial(MatchContext, self.search, self._sets),
                on_failure=self._abort,
            )
        return self._questions[names]

    def _offer(self, new: list[Node], others: frozenset[str], now: int) -> None:
        """Show what a rewrite made to the ``others``, in the sweeps that it has missed."""

        def take(given: Answer) -> bool:
            is_new = isinstance(given.value, Refuse) or set(given.value.match.nodes) & set(new)
            return bool(is_new) and self._take(given)

        self._asked = others
        for sweep in SWEEPS[: now + 1]:
            self.search.sweep = sweep
            alive = [node for node in new if not is_erased(node)]
            for node in sorted(with_users(alive, _REACH), reverse=True):
                if not is_erased(node):
                    self._arguments["node"] = node
                    self._question(others).put(self._arguments, take)

    def _take(self, given: Answer) -> bool:
        """Returns whether the node is settled, so that no other plugin is asked about it."""
        if isinstance(given.value, Refuse):
            self.declined[given.plugin, given.value.reason] = self._arguments["node"]
            return True
        if not self._is_possible(given):
            return False
        node = self._arguments["node"]
        while larger := self._larger_than(given):
            given = larger
        self._arguments["node"] = node
        try:
            self._host.billed(given.plugin, self._apply)(given.plugin, given.value)
        except PLUGIN_FAULTS as error:
            self._abort(given.plugin, error)
        return True

    def _is_possible(self, given: Answer) -> bool:
        plugin, answer, node = given.plugin, given.value, given.value.match.node
        check_traits(self._site.stage, answer.tolerance, answer.precompute)
        if isinstance(answer, Lowering) and (why := self._host.unavailable.get("lowering")):
            self.declined[plugin, f"{answer.name}: {why}"] = node
            return False
        if (miss := answer._prepare(self.search)) is not None:
            self.declined[plugin, f"{answer.name}: {miss.reason}"] = miss.node
        return miss is None

    def _larger_than(self, given: Answer) -> Answer | None:
        """A larger match of a peer, rooted at one of the nodes that ``given`` would take."""
        nodes, peers = given.value.match.nodes, self._peers[given.plugin] & self._asked

        def is_larger(other: Answer) -> bool:
            if isinstance(other.value, Refuse):
                return True
            return len(other.value.match.nodes) > len(nodes) and self._is_possible(other)

        for node in reversed(nodes) if peers else ():
            self._arguments["node"] = node
            other = self._question(peers).put(self._arguments, is_larger)
            if other is not None and not isinstance(other.value, Refuse):
                return other
        return None

    def _apply(self, plugin: str, answer: Rewrite) -> None:
        node = answer.match.node
        if isinstance(answer, Lowering):
            answer._fail = partial(_fail_late, self._host, plugin, self._site, source_of(node))  # type: ignore[method-assign]
        self.losers.before_rewrite(plugin, answer)
        self.transaction = self.transaction or Transaction(self._host, self._site, self._gm)
        new, gone = answer._apply(self.search)
        self.losers.after_rewrite(answer, new)
        for made in new if answer.precompute else ():
            made.meta[PRECOMPUTE] = plugin
        source = first_source([node, *gone])
        self.transaction.note(Edit(plugin, _label(answer), source, answer.tolerance, new, gone))
        self._authors.update(dict.fromkeys(new, plugin))
        self.taken |= {op_name(old.target): (plugin, answer.name) for old in gone}
        if others := self._asked - {plugin}:
            self._fresh.append((new, others))
        tally = self.applied.setdefault((plugin, answer.name), Tally(node, answer.tolerance))
        tally.node = node
        tally.matches += 1
        tally.nodes += len(gone)

    def _largest_to_come(self, now: int) -> Sizes:
        sizes: dict[tuple[str, PatternSet, int], int] = {}
        for plugin, sets in self._sets.items():
            try:
                for rules in sets:
                    for rule in rules._rules:
                        if rule.stage == self.search.stage and rule.sweep >= now:
                            # The size of a traced pattern takes its first trace.
                            size = self._host.billed(plugin.name, getattr)(rule, "size")
                            key = (plugin.name, rules, rule.sweep)
                            sizes[key] = max(sizes.get(key, 0), size)
            except PLUGIN_FAULTS as error:
                raise Fault(plugin.name, None, error) from error
        return sizes

    def _blame(self, node: Node | None) -> str:
        """The plugin that made ``node`` or the nearest node before it."""
        while node is not None and node not in self._authors and node.op != "root":
            node = node.prev
        return self._authors.get(node) or next(reversed(self.applied))[0]  # type: ignore[arg-type]


def _peers(plugin: Plugin, every: Sequence[Plugin], asked: Collection[Plugin]) -> frozenset[str]:
    """The plugins that come before or after this one only because of their names."""

    def later(first: Plugin) -> list[Plugin]:
        return [other for other in every if other.name in first.before or first.name in other.after]

    return frozenset(
        other.name
        for other in asked
        if other.builtin == plugin.builtin
        and other not in closure([plugin], later)
        and plugin not in closure([other], later)
    )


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
