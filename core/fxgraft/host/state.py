"""What the rest of a compile depends on, of all that its plugins did. Remarks only report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from fxgraft.graph import Timeline
from fxgraft.graph.lifetimes import evaluate
from fxgraft.host.plans import Plan, Taken
from fxgraft.inductor.saved_tensors import Guard


@dataclass
class State:
    """It is stored in the cache entry, since no pass runs on a hit."""

    failed: set[str] = field(default_factory=set)
    """The plugins that are out of this compile."""
    matched: set[tuple[str, str]] = field(default_factory=set)
    """Each plugin and pattern that has matched, for ``require_patterns``."""
    spared_outputs: set[int] = field(default_factory=set)
    """The outputs whose gradient a pass expects to be zero."""
    guards: set[Guard] = field(default_factory=set)
    """The saved tensors that share their memory with an input or an output."""
    reads_modules: bool = False
    """Whether a plugin has asked for a node's module, and so may treat layers differently."""
    assumed: set[str] = field(default_factory=set)
    """The conditions on sizes, as source, under which the plugins would choose as they did."""
    plan: Plan | None = None
    lends_room: bool = False
    """Whether a pass has asked for the room that the budget leaves."""
    timelines: dict[str, Timeline] = field(default_factory=dict)
    """That of each compiled graph, by its phase, and the plan's own as "planned"."""

    def suits(self, sizes: Mapping[str, int]) -> bool:
        return all(evaluate(formula, sizes) for formula in self.assumed)

    def as_json(self) -> dict[str, Any]:
        """Less the timelines, which are large, and stored one by one."""
        found = {name: items for name, items in vars(self).items() if name != "timelines"}
        return {
            name: sorted(item) if isinstance(item, set) else item for name, item in found.items()
        }

    def merge(self, saved: Mapping[str, Any]) -> None:
        """Add what ``as_json`` gave in another compile."""
        self.failed.update(map(str, saved["failed"]))
        self.matched.update((plugin, pattern) for plugin, pattern in saved["matched"])
        self.spared_outputs.update(map(int, saved["spared_outputs"]))
        self.guards.update(Guard(*guard) for guard in saved["guards"])
        self.reads_modules |= saved["reads_modules"]
        self.assumed.update(map(str, saved["assumed"]))
        self.lends_room |= saved["lends_room"]
        if saved["plan"] and not self.plan:
            offers, *figures = saved["plan"]
            self.plan = Plan([Taken(*taken) for taken in offers], *figures)
