"""Drives ``match_pattern`` for one compile, and reports what matched and why the rest did not."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from torch.fx import GraphModule, Node

from fxgraft.errors import CompileError, OptionError, describe, suggest
from fxgraft.graph.source import source_of
from fxgraft.host.context import Site
from fxgraft.host.host import Host
from fxgraft.host.pattern_sets import reachable_sets
from fxgraft.host.sweeps import Asked, Fault, Sweeps
from fxgraft.patterns.match import REFUSED, WRONG_DETAIL, Miss
from fxgraft.patterns.rules import Rule
from fxgraft.verify.verifier import Mismatch

_SUBGRAPH = "fxgraft_subgraph"


def mark_subgraphs(gm: GraphModule) -> None:
    """A stage runs on bodies first. Misses wait for the whole graph, which may hold a match."""
    for module in gm.modules():
        if isinstance(module, GraphModule):
            module.meta[_SUBGRAPH] = module is not gm


class PatternDriver:
    def __init__(self, host: Host) -> None:
        self._asked = [
            Asked(plugin, impl, dict.fromkeys(reachable_sets(impl.function)))
            for plugin, impl in host.implementations("match_pattern")
        ]
        self._required = host.options.require_patterns
        self._early = [a for a in self._asked if _may_have_pre_grad_rules(a)]
        self._nearest: dict[Rule, Miss] = {}
        self._close: dict[Rule, list[Miss]] = defaultdict(list)
        if all(asked.sets for asked in self._asked) and not host.journal.failed:
            known = {name for plugin, rule in self._rules() for name in _names(plugin, rule)}
            for name in set(self._required) - known:
                choices = {rule.name for _, rule in self._rules()}
                raise OptionError(
                    f"unknown pattern {name!r} in 'require_patterns'. {suggest(name, choices)}"
                )

    @property
    def needs_pre_grad(self) -> bool:
        return bool(self._early)

    def _rules(self) -> Iterator[tuple[str, Rule]]:
        return ((asked.plugin.name, rule) for asked in self._asked for rule in asked.rules())

    def run(self, host: Host, site: Site, gm: GraphModule) -> bool:
        sweeps = self._sweep(host, site, gm)
        for (plugin, name), tally in sweeps.applied.items():
            counts = f"{_count(tally.matches, 'match', 'es')}, {_count(tally.nodes, 'node', 's')}"
            data = {"pattern": name, "matches": tally.matches, "nodes": tally.nodes}
            message = f"{name}: {counts} replaced"
            host.remark(plugin, "applied", message, site, source=source_of(tally.node), data=data)
        for (plugin, reason), node in sweeps.declined.items():
            host.remark(plugin, "declined", reason, site, source=source_of(node))
        self._gather(sweeps)
        if not gm.meta.get(_SUBGRAPH):
            self._report_misses(host, site)
            self._enforce(host, site)
            self._nearest.clear()
            self._close.clear()
        return bool(sweeps.applied)

    def _sweep(self, host: Host, site: Site, gm: GraphModule) -> Sweeps:
        """When a plugin fails, everything is undone, and the others start again without it."""
        while True:
            asked = self._early if site.stage == "pre_grad" else self._asked
            asked = [a for a in asked if a.plugin.name not in host.journal.failed]
            sweeps = Sweeps(host, site, gm, asked)
            try:
                sweeps.run()
                return sweeps
            except Fault as fault:
                source = source_of(fault.node) if fault.node is not None else ""
                if sweeps.before is not None:
                    sweeps.before.restore()
                message = f"match_pattern: {describe(fault.error)}"
                if isinstance(fault.error, Mismatch):
                    source, label = fault.error.change.source, fault.error.change.label
                    message = f"{label} was rolled back: {fault.error}"
                host.fail(fault.plugin, message, site, source=source, cause=fault.error)

    def _gather(self, sweeps: Sweeps) -> None:
        for rule, sites in sweeps.search.close.items():
            # A site that a rewrite took in the end is no miss.
            self._close[rule] += [miss for node, miss in sites.items() if not node._erased]
        for rule, (miss, _) in sweeps.starved.items():
            self._close[rule].append(miss)
        for rule, miss in sweeps.search.nearest.items():
            if rule not in self._nearest or miss._progress > self._nearest[rule]._progress:
                self._nearest[rule] = miss

    def _best(self, rules: list[Rule]) -> Miss | None:
        misses = [miss for rule in rules for miss in reversed(self._close[rule])]
        misses += [self._nearest[rule] for rule in rules if rule in self._nearest]
        return max(misses, key=lambda miss: miss._progress, default=None)

    def _report_misses(self, host: Host, site: Site) -> None:
        named: dict[tuple[str, str], list[Rule]] = defaultdict(list)
        for asked in self._asked:
            is_late = site.stage == "post_grad" and asked not in self._early
            for rule in asked.rules() if asked.plugin.name not in host.journal.failed else ():
                if rule.stage == site.stage:
                    named[asked.plugin.name, rule.name].append(rule)
                elif is_late:
                    message = (
                        f"{rule.name} was not tried: its PatternSet was out of sight until after "
                        "autograd. Name the set in the hook's own code."
                    )
                    host.remark(asked.plugin.name, "declined", message, site)
        matched = _matched(host)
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
            host.remark(
                plugin,
                "declined",
                f"{name} {lead}: {_reason(miss, rules)}",
                site,
                source=_source(miss),
                data={"pattern": name},
            )

    def _enforce(self, host: Host, site: Site) -> None:
        matched = _matched(host)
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
            reason = _reason(miss := self._best(rules), rules)
            if failed := sorted(host.journal.failed & {plugin for plugin, _ in found}):
                reason = f"its plugin {failed[0]!r} failed"
            where = f" ({source})" if (source := _source(miss) or host.source) else ""
            raise CompileError(
                f"the required pattern {name!r} matched nothing: {reason}{where}. It must match "
                "in every captured graph, so check for graph breaks too."
            )


def _may_have_pre_grad_rules(asked: Asked) -> bool:
    """A hook with no set in sight builds its own answers, and is asked at both stages."""
    return not asked.sets or any(rule.stage == "pre_grad" for rule in asked.rules())


def _names(plugin: str, rule: Rule) -> set[str]:
    own = {rule.name, getattr(rule.function, "__name__", rule.name)}
    return own | {f"{plugin}.{name}" for name in own}


def _matched(host: Host) -> set[tuple[str, str]]:
    """Read from the remarks, which also tell of a forward that came from the cache."""
    remarks = (remark for remark in host.journal.remarks if remark.status == "applied")
    return {(r.plugin, r.data["pattern"]) for r in remarks if "pattern" in r.data}


def _reason(miss: Miss | None, rules: list[Rule]) -> str:
    if miss is not None:
        return miss.reason
    if not rules:
        return "no plugin answered with a rewrite of that name"
    return f"the graph has no {rules[0].root_name} on plain tensors"


def _source(miss: Miss | None) -> str:
    nodes: list[Node] = [] if miss is None else [miss.node, *miss.node.all_input_nodes]
    return next(filter(None, map(source_of, nodes)), "")


def _count(number: int, noun: str, plural: str) -> str:
    return f"{number} {noun}{'' if number == 1 else plural}"
