"""The ``lazy`` built-in: returns logits that work as a tensor and are never stored.

``heads`` takes the last matmul out of a graph. Its result is a ``LazyTensor``, which sits below
autograd: autograd builds eager's graph, and ``recording`` writes down the ops of the forward
and of the backward in place of running them. When a small result or a gradient is needed,
``results`` has the record compiled, so that it can run a few rows at a time.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from torch.fx import GraphModule

import fxgraft
from fxgraft_lazy.heads import find_head

__all__: list[str] = []


@dataclass(frozen=True)
class Options:
    min_bytes: fxgraft.Bytes | None = field(
        default=None, metadata={"help": "store smaller logits; None means 32 MiB"}
    )


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def replace_outputs(gm: GraphModule, ctx: fxgraft.Context) -> fxgraft.Outputs | None:
    return find_head(gm, ctx)
