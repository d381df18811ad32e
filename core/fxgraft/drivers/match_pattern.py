"""Drives ``match_pattern`` for one compile, and reports what matched and why the rest did not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxgraft.drivers.pattern_sets import sets_of
from fxgraft.drivers.steps import driver
from fxgraft.drivers.sweeps import Fault, Sets, Sweeps
from fxgraft.errors import CompileError, OptionError, describe, suggest
from fxgraft.graph import source_of
from fxgraft.graph.subgraphs import is_subgraph
from fxgraft.host.host import Host, Step
from fxgraft.host.instruments import Rejected, Site
from fxgraft.inductor.internals.nodes import is_erased
from fxgraft.patterns.match import REFUSED, WRONG_DETAIL, Miss
from fxgraft.patterns.rules import Rule
from fxgraft.patterns.search import Search
from fxgraft.patterns.traced import TracedPattern

HOOK = "match_pattern"


def steps(host: Host) -> Iterator[Step]:
    patterns = PatternDriver(host)
    if patterns.early:
        yield driver(host, HOOK, "pre_grad", patterns.run)
    if host.implementers(HOOK) or host.options.require_patterns:
        yield driver(host, HOOK, "post_grad", patterns.run)


class PatternDriver:
    def __init__(self, host: Host) -> None:
        known = {plugin: sets_of(host, plugin) for plugin in host.plugins}
        self._sets = {plugin: known[plugin] for plugin in host.implementers(HOOK)}
        self._required = host.options.require_patterns
        self.early = [plugin for plugin, sets in self._sets.items() if _may_need_pre_grad(sets)]
        self._nearest: dict[Rule, Miss] = {}
        self._close: dict[Rule, list[Miss]] = defaultdict(list)
        self._taken: dict[str, tuple[str, str]] = {}
        self._searches: list[Search] = []
        """Of the graph and its subgraphs."""
        if all(self._sets.values()) and not host.state.failed:
            names = {name for plugin, rule in self._rules() for name in _names(plugin, rule)}
            for name in set(self._required) - names:
                choices = {rule.name for _, rule in self._rules()}
                raise OptionError(
                    f"unknown pattern {name!r} in 'require_patterns'. {suggest(name, choices)}"
                )

    def _rules(self) -> Iterator[tuple[str, Rule]]:
        return ((p.name, rule) for p, sets in self._sets.items() for rule in _rules_in(sets))

    def run(self, host: Host, site: Site, gm: GraphModule) -> bool:
        sweeps = self._sweep(host, site, gm)
        host.state.matched.update(sweeps.applied)
        for (plugin, name), tally in sweeps.applied.items():
            counts = f"{_count(tally.matches, 'match', 'es')}, {_count(tally.nodes, 'node', 's')}"
            data: dict[str, object] = {
                "pattern": name,
                "matches": tally.matches,
                "nodes": tally.nodes,
            }
            message = f"{name}: {counts} replaced"
            if tally.tolerance:
                data["tolerance"] = tally.tolerance
                message += f", with a tolerance of {tally.tolerance:g}"
            host.remark(plugin, "applied", message, site, source=source_of(tally.node), data=data)
        for (plugin, reason), node in sweeps.declined.items():
            host.remark(plugin, "declined", reason, site, source=source_of(node))
        self._gather(sweeps)
        if not is_subgraph(gm):  # misses wait for the whole graph, which may hold a match
            self._report_misses(host, site)
            self._enforce(host, site)
            self._nearest.clear()
            self._close.clear()
            self._searches.clear()
        return bool(sweeps.applied)

    def _sweep(self, host: Host, site: Site, gm: GraphModule) -> Sweeps:
        """When a plugin fails, everything is undone, and the others start again without it."""
        while True:
            asked = self.early if site.stage == "pre_grad" else self._sets
            sets = {p: self._sets[p] for p in asked if p.name not in host.state.failed}
            sweeps = Sweeps(host, site, gm, sets)
            try:
                sweeps.run()
                return sweeps
            except Fault as fault:
                source = source_of(fault.node) if fault.node is not None else ""
                if sweeps.transaction is not None:
                    sweeps.transaction.before.restore()
                message = f"match_pattern: {describe(fault.error)}"
                if isinstance(fault.error, Rejected):
                    source, label = fault.error.edit.source, fault.error.edit.label
                    message = f"{label} was rolled back: {fault.error}"
                host.fail(fault.plugin, message, site, source=source, cause=fault.error)

    def _gather(self, sweeps: Sweeps) -> None:
        for rule, sites in sweeps.search.close.items():
            # A site that a rewrite took in the end is no miss.
            self._close[rule] += [miss for node, miss in sites.items() if not is_erased(node)]
        for rule, miss in sweeps.losers.misses().items():
            self._close[rule].append(miss)
        self._taken |= sweeps.taken
        self._searches.append(sweeps.search)
        for rule, miss in sweeps.search.nearest.items():
            if rule not in self._nearest or miss._progress > self._nearest[rule]._progress:
                self._nearest[rule] = miss

    def _best(self, rules: list[Rule]) -> Miss | None:
        misses = [miss for rule in rules for miss in reversed(self._close[rule])]
        misses += [self._nearest[rule] for rule in rules if rule in self._nearest]
        return max(misses, key=lambda miss: miss._progress, default=None)

    def _report_misses(self, host: Host, site: Site) -> None:
        named: dict[tuple[str, str], list[Rule]] = defaultdict(list)
        for owner, sets in self._sets.items():
            is_late = site.stage == "post_grad" and owner not in self.early
            for rule in _rules_in(sets) if owner.name not in host.state.failed else ():
                if rule.stage == site.stage:
                    named[owner.name, rule.name].append(rule)
                elif is_late:
                    message = (
                        f"{rule.name} was not tried: its PatternSet was out of sight until after "
                        "autograd. Return the set from the hook pattern_sets."
                    )
                    host.remark(owner.name, "declined", message, site)
        matched = host.state.matched
        for (plugin, name), rules in named.items():
            miss = self._best(rules)
            # One or two ops with another constant are more likely other code than a near miss.
            bar = WRONG_DETAIL if rules[0].size > 2 else REFUSED
            is_close = miss is not None and miss._progress >= bar
            has_matched = (plugin, name) in matched
            # The forward's report has said already that it matched nothing.
            if not is_close and (has_matched or rules[0].quiet or site.phase == "backward"):
                continue
            lead = "was left out at another site" if has_matched else "matched nothing"
            if not has_matched and site.stage == "post_grad" and site.phase != "inference":
                lead += f" in the {site.phase}"
            reason, source = self._why_not(miss, rules)
            message = f"{name} {lead}: {reason}"
            host.remark(plugin, "declined", message, site, source=source, data={"pattern": name})

    def _why_not(self, miss: Miss | None, rules: list[Rule]) -> tuple[str, str]:
        """The reason, and the line that it speaks of."""
        if not rules:
            return "no plugin answered with a rewrite of that name", ""
        absent: str | None
        absent, pattern = rules[0].root_name, rules[0].pattern
        if miss is not None:
            # A site that has a few common ops of a pattern is no evidence of anything.
            absent = None
            if isinstance(pattern, TracedPattern) and 2 * miss._progress < pattern.size:
                absent = pattern.absent_from({op for found in self._searches for op in found.ops})
            if absent is None:
                return miss.reason, _source(miss)
        if absent in self._taken:
            plugin, name = self._taken[absent]
            return f"no {absent} is left after the pattern {name!r} of plugin {plugin!r}", ""
        return f"the graph has no {absent} on plain tensors", ""

    def _enforce(self, host: Host, site: Site) -> None:
        matched = host.state.matched
        for name in self._required:
            found = [
                (plugin, rule) for plugin, rule in self._rules() if name in _names(plugin, rule)
            ]
            wanted = {(plugin, rule.name) for plugin, rule in found}
            if any(key in wanted or name in (key[1], ".".join(key)) for key in matched):
                continue
            rules = [rule for _, rule in found]
            may_match_later = not rules or any(rule.stage == "post_grad" for rule in rules)
            if may_match_later and site.phase == "forward":
                continue
            reason, source = self._why_not(self._best(rules), rules)
            if failed := sorted(host.state.failed & {plugin for plugin, _ in found}):
                reason = f"its plugin {failed[0]!r} failed"
            where = f" ({source})" if (source := source or host.source) else ""
            raise CompileError(
                f"the required pattern {name!r} matched nothing: {reason}{where}. It must match "
                "in every captured graph, so check for graph breaks too."
            )


def _rules_in(sets: Sets) -> list[Rule]:
    return [rule for rules in sets for rule in rules._rules]


def _may_need_pre_grad(sets: Sets) -> bool:
    """A plugin with no known set builds its own answers, and is asked at both stages."""
    return not sets or any(rule.stage == "pre_grad" for rule in _rules_in(sets))


def _names(plugin: str, rule: Rule) -> set[str]:
    own = {rule.name, getattr(rule.function, "__name__", rule.name)}
    return own | {f"{plugin}.{name}" for name in own}


def _source(miss: Miss | None) -> str:
    nodes: list[Node] = [] if miss is None else [miss.node, *miss.node.all_input_nodes]
    return next(filter(None, map(source_of, nodes)), "")


def _count(number: int, noun: str, plural: str) -> str:
    return f"{number} {noun}{'' if number == 1 else plural}"
