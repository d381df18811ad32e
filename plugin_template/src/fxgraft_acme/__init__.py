"""The plugin: fxgraft imports this module by its entry point, and calls the hooks in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.fx import Node

import fxgraft
from fxgraft_acme import rules
from fxgraft_acme.patterns import patterns


@dataclass(frozen=True)
class Options:
    max_width: int = field(default=16384, metadata={"help": "leave wider norms to Inductor"})

    def __post_init__(self) -> None:
        if self.max_width < 1:
            raise ValueError("max_width must be positive")


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def pattern_sets() -> list[fxgraft.PatternSet]:
    return [patterns]


@fxgraft.hookimpl
def match_pattern(
    node: Node, ctx: fxgraft.Context
) -> fxgraft.Replacement | fxgraft.Lowering | fxgraft.Refuse | None:
    rewrite = patterns.match(node, ctx)
    if rewrite is not None and rewrite.name == "rms_norm":
        width = node.meta["val"].shape[-1]
        if width > ctx.options.max_width:
            return fxgraft.Refuse(f"a norm of width {width} is over max_width")
    return rewrite


@fxgraft.hookimpl
def propagate_scale(
    node: Node, scales: Mapping[Node, fxgraft.Scale]
) -> fxgraft.Scale | fxgraft.Refuse | None:
    return rules.scale_rule(node, scales)


@fxgraft.hookimpl
def propagate_chunk(
    node: Node, splits: Mapping[Node, int]
) -> fxgraft.Split | fxgraft.Refuse | None:
    return rules.chunk_rule(node, splits)
