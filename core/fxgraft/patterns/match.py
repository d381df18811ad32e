"""The outcome of trying a pattern at a node: a match, or a miss with its reason."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.fx import Node

from fxgraft.graph.source import modules_of, note_read

# How far an attempt got. Within a level, the number of ops that matched is added.
WRONG_DETAIL = 10_000
"""The ops are right, but a constant or a dtype is not."""
REFUSED = 20_000
"""The pattern fits, but the rewrite would be unsound, or the rule's check said no."""


class Output(NamedTuple):
    """A value that the match makes, and who reads it through which node."""

    value: Any
    uses: list[tuple[Node, Node]]


@dataclass(eq=False)
class Match:
    """Where a pattern fits. Captures are nodes, constants or lists of them."""

    node: Node
    """The root."""
    nodes: list[Node]
    """Every call that the pattern covers, in the graph's order. Captures are not among them."""
    args: list[Any]
    kwargs: dict[str, Any]
    _outputs: list[Output] | None = field(default=None, repr=False)
    """None if the root is the only one."""
    _kept: frozenset[Node] = field(default=frozenset(), repr=False)
    """Covered nodes that stay for their users outside the match."""

    @property
    def targets(self) -> list[Any]:
        """The op of each of ``nodes``."""
        return [node.target for node in self.nodes]

    @property
    def modules(self) -> list[str]:
        """The modules that ``nodes`` came from, named as ``ctx.module_path`` names them."""
        note_read()
        return modules_of(self.nodes)


class Miss:
    """A failure to match. It is falsy."""

    __slots__ = ("_progress", "_reason", "node")

    def __init__(self, reason: str | Callable[[], str], node: Node, progress: int = 0) -> None:
        self._reason, self.node, self._progress = reason, node, progress

    @property
    def reason(self) -> str:
        # Worded on demand: nearly all misses are never read.
        if not isinstance(self._reason, str):
            self._reason = self._reason()
        return self._reason

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"Miss({self.reason!r}, at {self.node.name})"
