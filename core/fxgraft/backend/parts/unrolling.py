"""Finds the stretches of a captured graph, and writes it again with their parts unrolled."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._inductor import config
from torch.fx import GraphModule, Node

from fxgraft.backend.parts.joints import CallRules, Unlike
from fxgraft.backend.parts.stretches import Finder, Limit, Stretch
from fxgraft.backend.parts.tracing import NoParts, traced
from fxgraft.backend.parts.writing import Writer
from fxgraft.backend.pieces.cutting import SITE
from fxgraft.backend.pieces.facts import example, memory_of
from fxgraft.backend.retrace import dynamos_fake_mode
from fxgraft.graph import nbytes, shape, size_hint, source_of
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.effects import inner_nodes
from fxgraft.graph.fakes import fake_mode_of
from fxgraft.host.host import Host
from fxgraft.planner.search import IN_A_PART
from fxgraft.planner.wording import Words

_MOST_CALLS = 1024
_LISTED = 3


class Unrolled(NamedTuple):
    gm: GraphModule
    cuts: list[Node]
    """The first node of each part, of what follows it, and of each layer."""
    parts: list[list[Node]]
    words: list[Words]


class Unroller:
    def __init__(
        self, host: Host, gm: GraphModule, patches: Mapping[str, Any], room: int = 0
    ) -> None:
        """``room`` is the budget in bytes, if that is known."""
        self._host, self._gm, self._room = host, gm, room
        self._as_eager = patches.get("fallback_random", config.fallback_random)
        self._given = [*map(example, gm.graph.find_nodes(op="placeholder"))]
        self._rules = CallRules(self._ask, may_draw=not self._as_eager)
        self._forward: GraphModule | None = None
        self.obstacle: Words | None = None
        """What keeps more of the graph from running in parts."""

    def unrolled(
        self, layer_starts: Sequence[int], most: Limit, *, is_cut: bool
    ) -> Unrolled | None:
        """None if there is no stretch. The arguments are those of a ``Finder`` and a ``Writer``."""
        with self._faking():
            try:
                self._forward = self._forward or traced(self._gm, self._given)
            except NoParts as why:
                message = f"the graph is not run in parts, since {why}"
                self.obstacle = Words("declined", message, "", {})
                return None
            while True:
                with contextlib.suppress(Unlike):
                    finder = Finder(
                        self._forward.graph, self._rules, layer_starts, most, self._room
                    )
                    return self._written(self._forward, finder, is_cut)

    def _ask(self, node: Node, splits: Mapping[Node, int]) -> Any:
        asked = {"node": node, "splits": splits}
        answers = self._host.ask("propagate_chunk", SITE, asked, quiet=True)
        return answers[0].value if answers else None

    @contextlib.contextmanager
    def _faking(self) -> Iterator[None]:
        with (
            dynamos_fake_mode(self._gm),
            fake_mode_of(self._given),
            enable_python_dispatcher(),
            _disable_saved_tensors_hooks_during_tracing(),  # a checkpoint would count these saves
            config.patch(fallback_random=self._as_eager),
        ):
            yield

    def _written(self, forward: GraphModule, finder: Finder, is_cut: bool) -> Unrolled | None:
        stretches = finder.stretches()
        if found := finder.obstacle():
            node, message = found[0], f"its rows cannot all run in parts: {found[1]}"
            self.obstacle = Words("declined", message, source_of(node), {"joins": str(node.target)})
        if not stretches:
            return None
        for stretch in stretches:
            stretch.parts = min(stretch.parts, max(2, _MOST_CALLS // len(stretches)))
        fake_mode_of(self._given).epoch += 1
        writer, gm = Writer(forward, self._gm, finder, is_cut=is_cut), copy_graph(self._gm)
        writer.write(stretches)
        for name, _ in [*gm.named_children()]:
            delattr(gm, name)
        for name, body in forward.named_children():
            gm.add_module(name, body)
        gm.graph = writer.out.graph
        for part in () if is_cut else writer.parts:
            _mark(set(part))
        return Unrolled(gm, writer.out.cuts, writer.parts, _words(stretches))


def _mark(part: set[Node]) -> None:
    """For the planner, which then recomputes all but the part's results."""
    leaving = (node for node in part if not part.issuperset(node.users))
    results = memory_of([*map(example, leaving)])
    for node in (node for node in part if results.isdisjoint(memory_of(example(node)))):
        for each in (node, *inner_nodes(node)):
            each.meta["custom"] = each.meta.get("custom", {}) | {IN_A_PART: True}


def _words(stretches: Sequence[Stretch]) -> list[Words]:
    """Layers that are alike share a remark."""
    alike: dict[tuple[str, str], list[Stretch]] = {}
    for stretch in sorted(stretches, key=lambda stretch: -stretch.gain):
        largest = max((n for n in stretch.members if torch.is_tensor(n.meta["val"])), key=nbytes)
        count, *sizes = (size_hint(size) or "?" for size in (stretch.count, *shape(largest)))
        message = (
            f"runs {len(stretch.members)} ops in {stretch.parts} parts of their "
            f"{count} rows, among them [{', '.join(map(str, sizes))}]"
        )
        alike.setdefault((message, source_of(largest)), []).append(stretch)
    return [
        Words(
            "applied",
            message + f", in {len(each)} places" * (len(each) > 1),
            source,
            {"parts": each[0].parts},
        )
        for (message, source), each in alike.items()
    ][:_LISTED]
