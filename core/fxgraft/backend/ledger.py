"""Keeps remarks and state inside Inductor's cache entries, so that both stay true on a hit.

Inductor stores the increments that a post-grad pass makes to ``counters["inductor"]`` with the
compiled graph, and replays them on a hit of the FX or the AOTAutograd cache. Each batch of
remarks rides there as the name of a counter, and is taken out again at once. The entry and its
remarks therefore cannot part, not even in a remote cache.

That name also imports the plugins when it is unpickled. So a function that was saved by
``aot_compile`` or a precompile finds their custom ops in a process that never compiles.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import json
import uuid
from collections.abc import Sequence
from typing import Any

from torch._dynamo.utils import counters
from torch.fx import GraphModule

from fxgraft.graph import Timeline
from fxgraft.graph.source import source_of
from fxgraft.graph.subgraphs import graph_modules
from fxgraft.host.host import Host
from fxgraft.inductor import observers
from fxgraft.report import Remark

_PREFIX = "fxgraft-ledger-2:"
_CACHED_STAGES = ("joint", "post_grad", "schedule")
_DAMAGED = (
    "the remarks in this graph's cache entry are damaged, so the report lacks them. "
    "Delete Inductor's cache folder to compile it afresh"
)


class _Batch(str):
    modules: Sequence[str] = ()

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_batch, (str(self), self.modules)


def _load_batch(text: str, modules: Sequence[str]) -> _Batch:
    """Saved functions name this function, so it must stay where it is."""
    for module in modules:
        # The plugin may be gone and have had no op here. If it had one, the call says so.
        with contextlib.suppress(ImportError):
            importlib.import_module(module)
    batch = _Batch(text)
    batch.modules = modules
    return batch


def _take_batches() -> list[str]:
    names = [name for name in counters["inductor"] if name.startswith(_PREFIX)]
    for name in names:
        del counters["inductor"][name]
    return names


class Ledger:
    def __init__(self, host: Host, captured: GraphModule) -> None:
        _take_batches()  # a saved function leaves its own there when it is loaded
        self._journal, self._state = host.journal, host.state
        self._modules = [plugin.module for plugin in host.plugins if plugin.module]
        self._modules.append(observers.__name__)
        host.journal.keep = self.store
        self._author = uuid.uuid4().hex
        self._stored = len(host.journal.remarks)
        self._stored_timelines: list[str] = []
        self._batches = 0
        self._stored_guards = 0
        self.joint_ran = False
        # Moving the model's code changes no cache key. So a line is stored as the position of a
        # captured node, and looked up again in the graph that was captured this time.
        graphs = [module.graph for module in graph_modules(captured)]
        self._lines = [source_of(node) for graph in graphs for node in graph.nodes]
        self._positions = {line: index for index, line in enumerate(self._lines) if line}

    def store(self) -> None:
        """From a post-grad pass: put the remarks made since the last call into the entry."""
        fresh, self._stored = self._journal.remarks[self._stored :], len(self._journal.remarks)
        rows = [
            dataclasses.asdict(r) | {"source": self._positions.get(r.source, r.source)}
            for r in fresh
            if r.stage in _CACHED_STAGES and not r.cached
        ]
        timelines = {
            name: timeline.as_json(lambda line: self._positions.get(line, line))
            for name, timeline in self._state.timelines.items()
            if (timeline.is_recorded or name == "planned") and name not in self._stored_timelines
        }
        if (
            rows
            or timelines
            or self._state.reads_modules
            or self._state.assumed
            or len(self._state.guards) > self._stored_guards
        ):
            self._batches, self._stored_guards = self._batches + 1, len(self._state.guards)
            self._stored_timelines += timelines
            state = self._state.as_json() | {"timelines": timelines}
            batch = [self._author, self._batches, rows, state]
            counters["inductor"][_load_batch(_PREFIX + json.dumps(batch), self._modules)] += 1

    def replay(self) -> None:
        """After Inductor has compiled or loaded a graph: report what another compile stored."""
        names = _take_batches()
        try:
            batches = [json.loads(name.removeprefix(_PREFIX)) for name in names]
            batches = sorted((b for b in batches if b[0] != self._author), key=lambda b: b[1])
            remarks = [self._remark(row) for _, _, rows, _ in batches for row in rows]
            for *_, state in batches:
                self._state.merge(state)
                for name, saved in state["timelines"].items():
                    self._state.timelines[name] = Timeline.from_json(saved, self._line)
                    self._stored_timelines.append(name)
        except (ValueError, TypeError, LookupError):
            remarks = [Remark("fxgraft", "declined", _DAMAGED, cached=True)]
        for remark in remarks:
            # The FX cache can hit after the AOTAutograd cache missed and the joint passes ran.
            if not (remark.stage == "joint" and self.joint_ran):
                self._journal.add(remark)
        self._stored = len(self._journal.remarks)

    def _remark(self, row: dict[str, Any]) -> Remark:
        return dataclasses.replace(Remark(**row), source=self._line(row["source"]), cached=True)

    def _line(self, stored: int | str) -> str:
        return self._lines[stored] if isinstance(stored, int) else stored
