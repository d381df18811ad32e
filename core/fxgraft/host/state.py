"""What the rest of a compile depends on, of all that its plugins did. Remarks only report."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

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

    def as_json(self) -> dict[str, Any]:
        return {name: sorted(items) for name, items in vars(self).items()}

    def merge(self, saved: Mapping[str, Any]) -> None:
        """Add what ``as_json`` gave in another compile."""
        self.failed.update(map(str, saved["failed"]))
        self.matched.update((plugin, pattern) for plugin, pattern in saved["matched"])
        self.spared_outputs.update(map(int, saved["spared_outputs"]))
        self.guards.update(Guard(*guard) for guard in saved["guards"])
