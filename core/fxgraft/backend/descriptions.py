"""Describes a forward's outputs again, where the partitioner has lost torch's own descriptions.

It does so when it adds the generator states of recomputed draws to what is saved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch._functorch._aot_autograd.descriptors import SavedForBackwardsAOTOutput
from torch.fx import Graph

from fxgraft.graph.boundary import of_forward


def restore(forward: Graph, joint_outputs: Sequence[Any]) -> None:
    output: Any = forward.output_node()
    if joint_outputs and not output.meta.get("desc"):
        returned = of_forward(joint_outputs)
        saved = range(len(output.args[0]) - len(returned))
        output.meta["desc"] = [*returned, *map(SavedForBackwardsAOTOutput, saved)]
