"""Asks ``propose_cuts``, cuts where that is sound, and sorts the pieces into kinds."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._inductor import config
from torch.fx import GraphModule, Node

from fxgraft.answers import Refuse
from fxgraft.backend.callers import WHEN_SAVING, is_saving, is_split_by_ddp
from fxgraft.backend.pieces.facts import Facts, example
from fxgraft.backend.pieces.likeness import handover_of, likeness
from fxgraft.backend.pieces.running import Runner
from fxgraft.backend.pieces.soundness import sound_cuts
from fxgraft.backend.pieces.splitting import Piece, split
from fxgraft.graph import source_of
from fxgraft.graph.source import first_source, module_of
from fxgraft.graph.subgraphs import graph_modules
from fxgraft.host.host import Host
from fxgraft.host.instruments import Site

HOOK = "propose_cuts"
SITE = Site("cut", "forward")
_LISTED = 3
_NEARLY_ALL = 0.9


@dataclass
class Cutting:
    plugin: str
    facts: Facts
    pieces: list[Piece]
    kinds: list[list[Piece]]
    """Pieces that share code. The first of each is compiled."""
    runner: Runner
    is_of_parts: bool = False
    """Whether the pieces are parts of some rows, which have remarks of their own."""

    @functools.cached_property
    def floats(self) -> set[Any]:
        return {symbol for piece in self.pieces for symbol in piece.floats}

    def unshare(self) -> None:
        self.kinds = [[piece] for piece in self.pieces]

    def report(self, host: Host) -> None:
        if self.is_of_parts:
            return
        count, distinct = len(self.pieces), len(self.kinds)
        message = f"cut the graph into {count} pieces, and compiled {distinct} for them all"
        host.remark(
            self.plugin, "applied", message, SITE, data={"pieces": count, "distinct": distinct}
        )

    def report_kind(self, host: Host, kind: Sequence[Piece]) -> None:
        """To the host of that kind's own compile."""
        if len(kind) > 1 and not self.is_of_parts:
            modules = [_module(piece.nodes) for piece in kind]
            shown = modules if len(modules) <= _LISTED else [*modules[:2], "...", modules[-1]]
            message = f"this piece runs {len(kind)} times: for {', '.join(shown)}"
            source = first_source(kind[0].nodes)
            host.remark(
                self.plugin, "info", message, SITE, source=source, data={"modules": modules}
            )


def cut(host: Host, gm: GraphModule, patches: dict[str, object]) -> Cutting | None:
    if not (proposal := _ask(host, gm)):
        return None
    plugin, nodes = proposal
    if reason := why_whole(host, patches):
        host.remark(plugin, "declined", f"the graph is not cut, since {reason}", SITE)
        return None
    facts = Facts(gm)
    cuts, refused = sound_cuts(facts, [facts.place[node] for node in nodes])
    for reason, count in Counter(refused.values()).items():
        node = facts.nodes[min(cut for cut in refused if refused[cut] == reason)]
        message = f"{count} of {len(nodes)} cuts are left out. Each is unsound, since {reason}"
        host.remark(plugin, "declined", message, SITE, source=source_of(node))
    return cut_at(host, plugin, facts, cuts) if cuts else None


def cut_at(host: Host, plugin: str, facts: Facts, cuts: Sequence[int]) -> Cutting:
    pieces, kinds = split(facts, cuts), dict[Hashable, list[Piece]]()
    for piece in pieces:
        # A plan may recompute from an input that the caller cannot write, and from no other.
        private = host.goal and handover_of([piece], facts).inputs
        kinds.setdefault((likeness(piece, facts), private), []).append(piece)
    return Cutting(plugin, facts, pieces, [*kinds.values()], Runner(facts, pieces))


def _ask(host: Host, gm: GraphModule) -> tuple[str, Sequence[Node]] | None:
    """``value`` and its kin read the key that graphs from after Dynamo use."""
    nodes = [n for body in graph_modules(gm) for n in body.graph.nodes if "val" not in n.meta]
    for node in nodes:
        node.meta["val"] = example(node)
    try:
        answers = host.ask(HOOK, SITE, {"gm": gm})
    finally:
        for node in nodes:
            node.meta.pop("val", None)
    if not answers or isinstance(answers[0].value, Refuse) or not answers[0].value:
        return None
    return answers[0].plugin, answers[0].value


def why_whole(host: Host, patches: Mapping[str, object]) -> str | None:
    if is_saving():
        return WHEN_SAVING
    if is_split_by_ddp():
        return "DDP has cut it already"
    if host.options.require_patterns:
        return "require_patterns speaks of the whole graph"
    if patches.get("freezing", config.freezing) and not torch.is_grad_enabled():
        return "freezing puts each layer's weights into its code"
    return None


def _module(nodes: Sequence[Node]) -> str:
    """The innermost module that holds nearly all of these nodes, or else their line."""
    paths = [path.split(".") for path in map(module_of, nodes) if path]
    # A function that is wrapped in a module of its own has a path outside the model.
    root = max((roots := Counter(path[0] for path in paths)), key=roots.__getitem__, default="")
    paths = [path for path in paths if path[0] == root]
    counts = Counter(".".join(path[:n]) for path in paths for n in range(1, len(path) + 1))
    most = [name for name, count in counts.items() if count >= _NEARLY_ALL * len(paths)]
    numbered = [name for name in most if name.rpartition(".")[2].isdecimal()]
    return max(numbered or most, key=len, default=first_source(nodes))
