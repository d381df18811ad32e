"""Records the passes of every compile in the process, while ``fxgraft explain`` asks for it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import GraphModule

from fxgraft.answers import STAGES
from fxgraft.explain import listing, memory
from fxgraft.explain.step import StepLog
from fxgraft.graph import Timeline
from fxgraft.graph.frozen import Freezer
from fxgraft.graph.snapshot import Snapshot
from fxgraft.graph.subgraphs import is_subgraph
from fxgraft.host.host import Host
from fxgraft.host.instruments import Edit, Instrument, Site
from fxgraft.host.ordering import Ordered

Checks = Callable[[], tuple[float, int]]
"""Gives the seconds that ``verify`` has taken so far, and the number of changes that it passed."""


@dataclass
class Session:
    use_cache: bool
    """Whether a graph may come from the cache, and so with no pass run to show."""
    traces: list[Trace] = field(default_factory=list)
    step: StepLog | None = None
    follower: Any = None
    """What fills in that log."""


_session: Session | None = None  # not a ContextVar: the script may compile on any thread


@contextlib.contextmanager
def explaining(*, use_cache: bool = False) -> Iterator[Session]:
    global _session
    outer, _session = _session, Session(use_cache)
    try:
        yield _session
    finally:
        if _session.follower:
            _session.follower.close()
        _session = outer


@contextlib.contextmanager
def not_explaining() -> Iterator[None]:
    """For a compile that is explain's own. Dynamo's lock keeps any other from running meanwhile."""
    global _session
    outer, _session = _session, None
    try:
        yield
    finally:
        _session = outer


def session() -> Session | None:
    return _session


def begin_trace(host: Host, checks: Checks) -> Trace | None:
    if _session is None:
        return None
    _session.traces.append(trace := Trace(host, _session.use_cache, checks))
    return trace


class Trace(Instrument):
    """One captured graph's way through the stages. It must be the host's last instrument."""

    def __init__(self, host: Host, use_cache: bool, checks: Checks) -> None:
        self.host, self.use_cache, self._checks = host, use_cache, checks
        self.stages: list[dict[str, Any]] = []
        self.error = ""
        """What stopped the compile, if anything did."""
        self.abandoned = False
        self._lines: list[listing.Line] = []
        self._named: dict[str, listing.Line] = {}
        self._rows: dict[str, list[list[str]]] = {}
        """What each plugin has taken out and put in, during the present step."""
        self.untouched: dict[str, Any] | None = None
        """The memory of the step as it was captured, if a pre_grad pass has changed it."""
        self._tiled_bytes = 0
        self.timelines: Callable[[], Mapping[str, Timeline]] = lambda: host.state.timelines
        """By phase. Those of a graph that is cut are joined from its pieces', once these exist."""

    def note_untouched(self, joint: GraphModule) -> None:
        self.untouched = memory.curve(Freezer()(joint))

    def present(self) -> Mapping[str, Timeline]:
        return self.timelines()

    def peak(self) -> dict[str, Any] | None:
        """What is alive at the peak of the graphs that are compiled, if any was."""
        return memory.peak(self.timelines(), self._tiled_bytes)

    @contextlib.contextmanager
    def around_stage(self, site: Site, gm: GraphModule) -> Iterator[None]:
        graph = Freezer()(gm)
        self._lines = listing.lines(graph)
        record: dict[str, Any] = {
            "stage": site.stage,
            "phase": site.phase,
            "nodes": len(graph.calls),
            "memory": {"before": memory.curve(graph), "after": None},
            "passes": [],
        }
        self.stages.append(record)
        yield
        if any(step["changed"] for step in record["passes"]):
            record["memory"]["after"] = memory.curve(Freezer()(gm))
        if site.stage == "post_grad" and site.phase != "backward" and not is_subgraph(gm):
            self._tiled_bytes = sum(node.meta.get("tiled_bytes", 0) for node in gm.graph.nodes)

    @contextlib.contextmanager
    def around_step(self, step: Ordered, site: Site, gm: GraphModule) -> Iterator[None]:
        record: dict[str, Any] = {"name": step.name, "plugin": step.group, "changed": False}
        self.stages[-1]["passes"].append(record)
        checked, passed = self._checks()
        bills: dict[str, float] = {}
        self._rows, self.host.bills = {}, bills if step.origin == "fxgraft" else None
        start = time.perf_counter()
        try:
            yield
        finally:
            elapsed, now = time.perf_counter() - start, self._checks()
            record["verify_seconds"] = round(now[0] - checked, 6)
            record["seconds"] = round(elapsed - (now[0] - checked), 6)
            record["verified"], record["diff"] = now[1] > passed, []
            self.host.bills = None
        if record["changed"]:
            before, self._lines = self._lines, listing.lines(Freezer()(gm))
            record["diff"] = listing.diff(before, self._lines)
        if bills and self.host.goal and step.group == self.host.goal.plugin:
            bills[step.group] = max(0, record["seconds"] - sum(bills.values()))  # the search
        if bills:
            self.stages[-1]["passes"][-1:] = self._by_plugin(record, bills)

    def _by_plugin(self, whole: dict[str, Any], bills: dict[str, float]) -> list[dict[str, Any]]:
        """A driver asks several plugins. The host's own time is shared out as theirs is."""
        total, editors = sum(bills.values()) or 1.0, self._rows if whole["changed"] else {}
        return [
            whole
            | {
                "plugin": plugin,
                "changed": plugin in editors,
                "seconds": round(whole["seconds"] * seconds / total, 6),
                "verify_seconds": whole["verify_seconds"] / len(editors)
                if plugin in editors
                else 0,
                "diff": whole["diff"] if [*editors] == [plugin] else editors.get(plugin, [])[1:],
            }
            for plugin, seconds in bills.items()
        ]

    def before_edits(self, site: Site, before: Snapshot) -> None:
        self._rows = {}  # any edits before these were rolled back
        self._named = {line.name: line for line in self._lines}

    def after_edit(self, site: Site, edit: Edit) -> None:
        went = [self._named[node.name] for node in reversed(edit.went) if node.name in self._named]
        came = list(map(listing.line_of, edit.came))
        self._named |= {line.name: line for line in came}
        rows = self._rows.setdefault(edit.plugin, [])
        rows += [["@", "elsewhere", ""], *(["-", *line] for line in went)]
        rows += [["+", *line] for line in came]

    def before_commit(self, site: Site) -> None:
        self.stages[-1]["passes"][-1]["changed"] = True  # no instrument is left to reject it

    def after_unchecked_edit(self, site: Site, edit: Edit, reason: str) -> None:
        if site.stage in STAGES:
            self.after_edit(site, edit)
            self.before_commit(site)
