"""Rewrites of matmuls and cats, and the passes that may tidy a graph before the sweeps."""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import Node

import fxgraft
from fxgraft_patterns.causal import has_masked_attention, use_is_causal
from fxgraft_patterns.rules import rules
from fxgraft_patterns.tidy import remove_dead_code, reorder_for_locality

__all__: list[str] = []


@dataclass(frozen=True)
class Options:
    remove_dead_code: bool = field(
        default=False, metadata={"help": "before the sweeps, remove ops that nothing uses"}
    )
    reorder_for_locality: bool = field(
        default=False, metadata={"help": "before the sweeps, move each op next to its first user"}
    )


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def graph_passes(options: Options) -> list[fxgraft.Pass]:
    passes = [fxgraft.Pass("causal_masks", use_is_causal, "pre_grad", wants=has_masked_attention)]
    if options.remove_dead_code:
        later = ("reorder_for_locality", "match_pattern")
        passes.append(fxgraft.Pass("remove_dead_code", remove_dead_code, before=later))
    if options.reorder_for_locality:
        passes.append(
            fxgraft.Pass("reorder_for_locality", reorder_for_locality, before="match_pattern")
        )
    return passes


@fxgraft.hookimpl
def pattern_sets() -> list[fxgraft.PatternSet]:
    return [rules]


@fxgraft.hookimpl
def match_pattern(
    node: Node, ctx: fxgraft.Context
) -> fxgraft.Replacement | fxgraft.Lowering | None:
    return rules.match(node, ctx)
