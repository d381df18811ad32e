"""Records the passes of every compile in the process, while ``fxgraft explain`` asks for it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from fxgraft.explain import listing, memory
from fxgraft.graph.frozen import Freezer
from fxgraft.host.context import Site

if TYPE_CHECKING:
    from fxgraft.host.host import Host
    from fxgraft.host.pipeline import Step


@dataclass
class Session:
    use_cache: bool
    """Whether a graph may come from the cache, and so with no pass run to show."""
    traces: list[Trace] = field(default_factory=list)


_session: Session | None = None  # not a ContextVar: the script may compile on any thread


@contextlib.contextmanager
def explaining(*, use_cache: bool = False) -> Iterator[Session]:
    global _session
    outer, _session = _session, Session(use_cache)
    try:
        yield _session
    finally:
        _session = outer


def begin_trace(host: Host) -> Trace | None:
    if _session is None:
        return None
    _session.traces.append(trace := Trace(host, _session.use_cache))
    return trace


class Trace:
    """One captured graph's way through the stages."""

    def __init__(self, host: Host, use_cache: bool) -> None:
        self.host, self.use_cache = host, use_cache
        self.stages: list[dict[str, Any]] = []
        self.error = ""
        """What stopped the compile, if anything did."""
        self.abandoned = False

    @contextlib.contextmanager
    def stage(self, site: Site, gm: GraphModule) -> Iterator[StageTrace]:
        stage = StageTrace(self.host, site, gm)
        self.stages.append(stage.record)
        yield stage
        if any(step["changed"] for step in stage.record["passes"]):
            stage.record["memory"]["after"] = memory.curve(Freezer()(gm))


class StageTrace:
    def __init__(self, host: Host, site: Site, gm: GraphModule) -> None:
        self._host, self._gm = host, gm
        graph = Freezer()(gm)
        self._lines = listing.lines(graph)
        self.record: dict[str, Any] = {
            "stage": site.stage,
            "phase": site.phase,
            "nodes": len(graph.calls),
            "memory": {"before": memory.curve(graph), "after": None},
            "passes": [],
        }

    def run(self, step: Step, run: Callable[[], bool]) -> bool:
        record: dict[str, Any] = {"name": step.name, "plugin": step.group, "changed": False}
        self.record["passes"].append(record)
        checked, passed = self._checks()
        start = time.perf_counter()
        try:
            changed = run()
        finally:
            elapsed, now = time.perf_counter() - start, self._checks()
            record["verify_seconds"] = round(now[0] - checked, 6)
            record["seconds"] = round(elapsed - (now[0] - checked), 6)
            record["verified"], record["diff"] = now[1] > passed, []
        if changed:
            before, self._lines = self._lines, listing.lines(Freezer()(self._gm))
            record["changed"], record["diff"] = True, listing.diff(before, self._lines)
        return changed

    def _checks(self) -> tuple[float, int]:
        verifier = self._host.verifier
        return (verifier.seconds, verifier.passed) if verifier else (0.0, 0)
