"""What a pass must know of torch to repeat a random draw."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch._prims_common import is_contiguous_or_false
from torch.fx import GraphModule, Node, map_arg

__all__ = [
    "follows_eager",
    "is_seeded",
    "keep_input_strides",
    "masks_in_order",
    "on_new_node",
    "recomputes_anything",
    "will_be_seeded",
]

aten = torch.ops.aten
NEED_A_SEED = (aten.rand.default, aten.randn.default, aten.randint.low)


def follows_eager() -> bool:
    """Whether this compile must draw the numbers that eager would (``fallback_random``)."""
    from torch._inductor import config

    return config.fallback_random


def recomputes_anything() -> bool:
    """Whether torch's partitioner is set to recompute any op, whatever its memory budget."""
    from torch._functorch import config

    return config.aggressive_recomputation or not config.ban_recompute_not_in_allowlist


def on_new_node(gm: GraphModule, hook: Callable[[Node], None]) -> None:
    """Call ``hook`` on each node that is made from now on, by Inductor's own rewrites too."""
    gm._register_create_node_hook(hook)


def will_be_seeded(node: Node) -> bool:
    """Whether Inductor turns this draw into a pure function of a seed, after the joint stage."""
    return node.target in NEED_A_SEED and not node.kwargs.get("pin_memory") and not follows_eager()


def is_seeded(node: Node) -> bool:
    """Whether this is such a function, whose copy gives the same numbers."""
    from torch._inductor import inductor_prims

    return node.target in (inductor_prims.random, inductor_prims.randint)


def masks_in_order(value: torch.Tensor) -> bool:
    """Whether dropout on ``value`` draws the very mask that ``bernoulli`` would."""
    return value.is_cpu and is_contiguous_or_false(value)


def keep_input_strides(node: Node) -> None:
    """Note the strides that the inputs have now, for an op tagged ``needs_exact_strides``."""
    node.meta["eager_input_vals"] = map_arg((node.args, node.kwargs), lambda n: n.meta["val"])
