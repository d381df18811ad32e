"""Turns a captured graph into pieces of which some are the parts of a stretch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._inductor import config
from torch.fx import GraphModule, Node

from fxgraft.backend.parts.rows import Rules
from fxgraft.backend.parts.stretches import Finder, Stretch
from fxgraft.backend.parts.tracing import NoParts, traced
from fxgraft.backend.parts.writing import Writer
from fxgraft.backend.pieces.cutting import SITE, Cutting, cut_at
from fxgraft.backend.pieces.facts import Facts, example
from fxgraft.backend.pieces.soundness import sound_cuts
from fxgraft.graph import guess_size, nbytes, shape, source_of
from fxgraft.host.host import Host
from fxgraft.planner.wording import Words

_MOST_CALLS = 1024
_LISTED = 3


def in_parts(
    host: Host, gm: GraphModule, layer_starts: Sequence[int], most: int, patches: Mapping[str, Any]
) -> tuple[Cutting | None, Words | None]:
    """The pieces, if a stretch was found, and what keeps more of the graph from running in parts.

    ``gm`` has new examples. ``layer_starts`` are the places where it may be cut anyway.
    """
    assert host.goal is not None
    given = [*map(example, gm.graph.find_nodes(op="placeholder"))]

    def ask(node: Node, splits: Mapping[Node, int]) -> Any:
        answers = host.ask("propagate_chunk", SITE, {"node": node, "splits": splits}, quiet=True)
        return answers[0].value if answers else None

    with config.patch(fallback_random=patches.get("fallback_random", config.fallback_random)):
        try:
            forward = traced(gm, given)
        except NoParts as why:
            return None, Words("declined", f"the graph is not run in parts, since {why}", "", {})
        finder = Finder(forward.graph, Rules(ask, not config.fallback_random), layer_starts, most)
    stretches, obstacle = finder.stretches(), None
    if found := finder.obstacle():
        message = f"its rows cannot all run in parts: {found[1]}"
        obstacle = Words("declined", message, source_of(found[0]), {"joins": str(found[0].target)})
    if not stretches:
        return None, obstacle
    for stretch in stretches:
        stretch.parts = min(stretch.parts, max(2, _MOST_CALLS // len(stretches)))
    writer = Writer(forward, gm, finder)
    with detect_fake_mode(given), enable_python_dispatcher():  # type: ignore[union-attr]
        writer.write(stretches)
    unrolled = GraphModule(gm, writer.graph)
    unrolled.meta.update(gm.meta)
    facts = Facts(unrolled)
    cuts, _ = sound_cuts(facts, [facts.place[node] for node in writer.cuts])
    if not cuts:
        return None, obstacle
    cutting = cut_at(host, host.goal.plugin, facts, cuts)
    cutting.words = _words(stretches)
    return cutting, obstacle


def _words(stretches: Sequence[Stretch]) -> list[Words]:
    """Layers that are alike share a remark."""
    alike: dict[tuple[str, str], list[Stretch]] = {}
    for stretch in sorted(stretches, key=lambda stretch: -stretch.gain):
        largest = max((n for n in stretch.members if torch.is_tensor(n.meta["val"])), key=nbytes)
        message = (
            f"runs {len(stretch.members)} ops in {stretch.parts} parts of their "
            f"{guess_size(stretch.count)} rows, among them {[*map(guess_size, shape(largest))]}"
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
