"""Finds the plan for the loss on one matmul. It edits nothing but its own excerpt of the graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from torch.fx import Graph, Node

import fxgraft
from fxgraft.graph import flops, is_backward, shape, size_hint
from fxgraft.inductor.kernels import has_cpp_wrapper
from fxgraft.inductor.partitioner import activation_budget
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.options import Options
from fxgraft_chunking.plan.deferral import Deferral, plan_deferral
from fxgraft_chunking.plan.excerpt import Excerpt, size_sources
from fxgraft_chunking.plan.region import Region
from fxgraft_chunking.plan.schedule import Loop, members_of, schedule
from fxgraft_chunking.plan.seeds import is_hidden_layer, split_dims
from fxgraft_chunking.plan.sizing import preferred_rows


@dataclass
class Plan:
    """How one loss would be chunked. Its nodes, other than ``seed``, are the excerpt's."""

    seed: Node
    excerpt: Excerpt
    region: Region
    loops: list[Loop]
    chunk_rows: Any
    """A symbolic size if the width of a row is one."""
    deferral: Deferral | None = None
    obstacle: Declined | None = None
    """Why the scale is not deferred, where there is a later loop to defer."""

    @property
    def strategy(self) -> Literal["deferred scale", "recompute", "single pass"]:
        if self.deferral is not None:
            return "deferred scale"
        return "recompute" if len(self.loops) > 1 else "single pass"

    @property
    def running_loops(self) -> list[Loop]:
        return self.loops if self.deferral is None else [self.deferral.merged]

    @property
    def flops(self) -> int:
        """The floating-point operations in the matmuls of all the loops."""
        return sum(flops(n) for loop in self.running_loops for n in members_of(self.region, loop))

    @property
    def extra_flops(self) -> int:
        """The part of ``flops`` that repeats work which the unchunked graph does once."""
        once = Loop([node for loop in self.loops for node in loop.results])
        return self.flops - sum(map(flops, members_of(self.region, once)))


class Planner:
    def __init__(self, graph: Graph, ctx: fxgraft.Context, options: Options) -> None:
        self._ctx, self._options = ctx, options
        self._size_sources = size_sources(graph)
        self._saves_only_inputs = ctx.phase == "joint" and activation_budget(graph) == 0

    def excerpt(self, seed: Node) -> Excerpt:
        return Excerpt(seed, self._size_sources)

    def plan(self, seed: Node, must_recompute: str | None = None, dim: int | None = None) -> Plan:
        """Raises Declined if the loss on the matmul ``seed`` cannot be chunked.

        ``must_recompute`` is a reason not to defer the scale. ``dim`` is the one to split.
        """
        _require_python_wrapper()
        if not any(size_hint(size) for size in shape(seed)[-2:]):
            raise Declined("the width of the logits depends on the data")
        if is_hidden_layer(seed):
            raise Declined(
                "the large tensor is returned, and meets no softmax and no targets. It looks like "
                "a hidden layer, whose gradient would cost a second loop"
            )
        excerpt, region, loops = self._fewest_loops(seed, dim)
        plan = Plan(seed, excerpt, region, loops, preferred_rows(region, self._options))
        if len(loops) > 1:
            self._try_to_defer(plan, must_recompute)
        # Each extra loop repeats the large matmul, so allow only one unless the user set
        # chunk_bytes.
        if len(loops) > (2 if self._options.chunk_bytes is None else 5):
            raise Declined(f"it takes totals over all rows, and would need {len(loops)} passes")
        return plan

    def _fewest_loops(self, seed: Node, only: int | None) -> tuple[Excerpt, Region, list[Loop]]:
        """Try each dimension that could hold the rows, until one needs a single forward loop.

        One that cuts through a softmax cannot defer the scale, so the search goes on past it.
        """
        found, refusals, is_one_pass = [], [], False
        for dim in split_dims(seed) if only is None else [only]:
            excerpt = self.excerpt(seed)
            try:
                region = Region(excerpt.copies[seed], dim, self._ctx)
            except Declined as declined:
                refusals.append(declined)
                continue
            loops = schedule(region, passes_on=not self._saves_only_inputs)
            found.append((excerpt, region, loops))
            if sum(not is_backward(loop.results[0]) for loop in loops) == 1:
                is_one_pass = not refusals
                if not _cuts_a_softmax(region):
                    break
        # Splitting the other dimension may avoid a refusal, but is not worth many more loops.
        if not found or (refusals and not is_one_pass and len(found[0][2]) > 2):
            raise refusals[0]
        return min(found, key=lambda choice: (len(choice[2]), _cuts_a_softmax(choice[1])))

    def _try_to_defer(self, plan: Plan, reason: str | None) -> None:
        if self._options.strategy == "recompute":
            reason = "chunking.strategy asks for it"
        elif self._options.strategy == "auto" and self._saves_only_inputs:
            reason = "activation_memory_budget is 0, so nothing can be saved for the backward"
        if reason is not None:
            plan.obstacle = Declined(reason)
            return
        try:
            plan.deferral = plan_deferral(plan.region, plan.loops, self._ctx)
        except Declined as obstacle:
            if self._options.strategy == "deferred":
                raise
            plan.obstacle = obstacle


def _cuts_a_softmax(region: Region) -> bool:
    return any(placement.result == "logsumexp" for placement in region.members.values())


def _require_python_wrapper() -> None:
    if has_cpp_wrapper():
        raise Declined("Inductor's C++ wrapper cannot call the loop. Turn cpp_wrapper off")
