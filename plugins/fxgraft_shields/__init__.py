"""Eager's numbers where Inductor's are wrong. Each fault has a file of its own.

Most faults come from Inductor dropping a copy. So most shields look at the graph last, when all
that will be dropped is gone, and put a copy back only where a write would be seen.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule

import fxgraft
from fxgraft_shields import (
    backward_autocast,
    collective_overlap,
    crossed_write_back,
    custom_op_late_read,
    custom_op_overlap,
    dropped_alpha,
    expanded_target,
    foreach_overlap,
    indexed_write_overlap,
    read_after_write,
    saved_then_written,
    second_write,
    shared_results,
    slice_write_overlap,
    stale_floats,
    written_before_backward,
)
from fxgraft_shields.origins import Origins

__all__: list[str] = []


class _Passes:
    """One for each captured graph. A pass costs a snapshot, so the shields of a stage share one."""

    def __init__(self) -> None:
        self._autocast = backward_autocast.devices()
        self._origins = Origins()

    def joint(self, gm: GraphModule, ctx: fxgraft.Context) -> None:
        self._origins = Origins.of(gm.graph)  # the whole graph comes after its bodies
        if ctx.phase == "joint":
            backward_autocast.report(gm.graph, self._autocast, ctx)
            saved_then_written.save_parts(gm.graph, self._origins, ctx)

    def schedule(self, gm: GraphModule, ctx: fxgraft.Context) -> None:
        graph = gm.graph
        expanded_target.mend(graph, ctx)
        indexed_write_overlap.mend(graph, ctx)
        slice_write_overlap.mend(graph, ctx)
        foreach_overlap.mend(graph, ctx)
        custom_op_overlap.mend(graph, ctx)
        collective_overlap.mend(graph, ctx)
        crossed_write_back.mend(graph, ctx)
        read_after_write.mend(graph, ctx)
        shared_results.mend(graph, self._origins, ctx)
        saved_then_written.mend(graph, self._origins, ctx)
        # These two also hold the copies above in their places.
        custom_op_late_read.mend(graph, ctx)
        second_write.mend(graph, ctx)
        written_before_backward.guard(graph, self._origins, ctx)


@fxgraft.hookimpl
def graph_passes() -> list[fxgraft.Pass]:
    passes = _Passes()
    return [
        fxgraft.Pass("shields_joint", passes.joint, stage="joint"),
        fxgraft.Pass("shields_copies", passes.schedule, stage="schedule", corrects=True),
    ]


@fxgraft.hookimpl
def autograd_settings(gm: GraphModule, ctx: fxgraft.Context) -> dict[str, Any]:
    return backward_autocast.settings() | stale_floats.settings(gm.graph, ctx)


@fxgraft.hookimpl
def pattern_sets() -> list[fxgraft.PatternSet]:
    return [dropped_alpha.rules]
