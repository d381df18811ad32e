"""What a graph's first compile may assume of the step, which has not been seen yet."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.fx import GraphModule

from fxgraft.answers import Budget
from fxgraft.backend.callers import is_part_of_a_function, is_saving
from fxgraft.backend.step import runtime
from fxgraft.backend.step.pool import device_of
from fxgraft.backend.symbols import Symbols
from fxgraft.graph.values import tensors_in
from fxgraft.host.plans import Room
from fxgraft.inductor import census
from fxgraft.inductor.workspaces import of_cublas
from fxgraft.planner.judging import Limits

_TRIFLE = 1 / 512
"""A graph that takes this share of the budget can be called many times as it is."""
_TRIFLING_BYTES = 64 << 10
_REPEATS = (16, 4, 1)


class Guess:
    def __init__(
        self,
        gm: GraphModule,
        inputs: Sequence[Any],
        examples: Sequence[Any],
        budget: Budget,
        has_stand_ins: bool,
    ) -> None:
        """A graph with ``has_stand_ins`` for outputs has left some of its work for later."""
        self._given, self._budget = tensors_in(list(examples)), budget
        results = gm.graph.output_node().all_input_nodes
        self._results = tensors_in([node.meta.get("example_value") for node in results])
        self._trains = torch.is_grad_enabled() and any(x.requires_grad for x in self._given)
        self._trains &= any(x.requires_grad for x in self._results) or not self._results
        device = device_of(examples)
        self._is_inside = runtime.under_way(device, budget) is not None
        self._is_inside |= any(x.grad_fn is not None for x in tensors_in(list(inputs)))
        ends_in_loss = any(x.requires_grad and x.dim() == 0 for x in self._results)
        is_alone = not (has_stand_ins or is_part_of_a_function(gm))
        is_alone &= not (dist.is_available() and dist.is_initialized())
        self.is_whole = not (
            self._is_inside and (self._trains or runtime.under_way(device, budget))
        )
        self.is_whole &= not self._trains or (ends_in_loss and is_alone)
        # A saved function cannot plan again, so its one plan must serve as many sizes as any can.
        self._is_final = is_saving() and not Symbols(examples).hints
        self._is_lasting = is_saving() and not self._is_final
        self._of_cublas = of_cublas(device, self._trains) * bool(budget.bytes)
        self._device = device

    def allowed(self, inductor: int | None) -> int | None:
        """For a step of this graph alone. None is a share of a peak that is not known."""
        if inductor is None and self._budget.share:
            return None
        return runtime.allowance_of(self._device, self._budget).of(inductor or 0, 0)

    def room(self, limits: Limits) -> Room:
        """A part of a step takes its smallest plan, until the rest is known."""
        allowed = self.allowed(limits.inductor())
        if self._is_lasting:
            return Room(0)
        if self.is_whole or self._is_final or limits.step is None or not limits.step.is_recorded:
            return Room(allowed and max(1, allowed - self._of_cublas))
        if self.is_trifling(limits):
            return Room(limits.step.peak())
        return Room(0, self._repeats if self._trains else 0)

    def is_trifling(self, limits: Limits) -> bool:
        if self.is_whole or limits.step is None or limits.step.sizes:
            return False
        allowed = 0 if self._budget.share else self.allowed(0) or 0
        return limits.step.peak() <= max(
            _TRIFLING_BYTES * (self._budget != Budget()), _TRIFLE * allowed
        )

    @functools.cached_property
    def _repeats(self) -> int:
        """How much weight to give to what it holds. One block of many had better hold little."""
        streams = {str(x.shape) for x in self._given if x.is_floating_point()}
        if not (self._is_inside or any(str(x.shape) in streams for x in self._results)):
            return 1
        weights = [x for x in self._given if isinstance(x, torch.nn.Parameter)]
        twins = census.twins(weights) if weights else _REPEATS[1] + 1
        return next((count for count in _REPEATS if twins > (count + 1) // 2 + 1), 1)
