"""The ``chunking`` built-in: computes a loss a few rows at a time, never holding its logits.

A graph from the cache needs the custom ops and runs no pass. So the ops are defined here at once,
and all else is imported when it is first asked for.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import GraphModule, Node

import fxgraft
from fxgraft_chunking import advice
from fxgraft_chunking.options import Options
from fxgraft_chunking.runtime import ops  # noqa: F401

__all__: list[str] = []


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def graph_passes() -> list[fxgraft.Pass]:
    return [
        fxgraft.Pass(
            "chunking", _run_pass, "joint", before=["memory_offers"], after=["checkpoint_policy"]
        )
    ]


def _run_pass(gm: GraphModule, ctx: fxgraft.Context) -> bool | fxgraft.Refuse:
    from fxgraft_chunking.chunk_pass import chunk_losses

    return chunk_losses(gm, ctx)


@fxgraft.hookimpl
def memory_offers(gm: GraphModule, ctx: fxgraft.Context) -> list[fxgraft.Offer]:
    from fxgraft_chunking.offers import chunkings

    return chunkings(gm, ctx)


@fxgraft.hookimpl
def observe_remark(remark: fxgraft.Remark) -> None:
    advice.log_once(remark)


@fxgraft.hookimpl
def propagate_scale(
    node: Node, scales: Mapping[Node, fxgraft.Scale]
) -> fxgraft.Scale | fxgraft.Refuse | None:
    from fxgraft_chunking.rules.scale_rules import scale_rule

    return scale_rule(node, scales)


@fxgraft.hookimpl
def propagate_chunk(
    node: Node, splits: Mapping[Node, int]
) -> fxgraft.Split | fxgraft.Refuse | None:
    from fxgraft_chunking.rules.chunk_rules import chunk_rule

    return chunk_rule(node, splits)
