"""The ``chunking`` built-in: computes a loss a few rows at a time, never holding its logits."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

import fxgraft
from fxgraft_chunking.chunk_pass import chunk_losses
from fxgraft_chunking.options import Options
from fxgraft_chunking.rules.chunk_rules import chunk_rule
from fxgraft_chunking.rules.scale_rules import scale_rule
from fxgraft_chunking.runtime import ops  # noqa: F401  (a cached graph needs them, and runs no pass)

__all__: list[str] = []


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def graph_passes() -> list[fxgraft.Pass]:
    return [fxgraft.Pass("chunking", chunk_losses, stage="joint")]


@fxgraft.hookimpl
def propagate_scale(
    node: Node, scales: Mapping[Node, fxgraft.Scale]
) -> fxgraft.Scale | fxgraft.Refuse | None:
    return scale_rule(node, scales)


@fxgraft.hookimpl
def propagate_chunk(
    node: Node, splits: Mapping[Node, int]
) -> fxgraft.Split | fxgraft.Refuse | None:
    return chunk_rule(node, splits)
