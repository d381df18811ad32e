"""Compiles a loop's kernel on first use, once for each set of sizes other than the rows."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fxgraft.inductor.kernels import RowKernel
from fxgraft_chunking.program import loads
from fxgraft_chunking.stages import Stages

MAX_VARIANTS = 8
"""A loop whose other sizes keep changing, like a contrastive loss's, stops compiling for each."""
_variants: dict[str, dict[Any, Variant]] = {}


class Variant:
    def __init__(self, stages: Stages, compiled: bool) -> None:
        self.stages = stages
        # Inductor's C++ backend fails on some kernels that write to their inputs. The second
        # choice leaves the writes out, at the price of one more chunk-sized buffer.
        choices = [(RowKernel(stages.kernel), True), (RowKernel(stages.compute), False)]
        self._choices = choices if compiled else []

    def run_kernel(self, blocks: Sequence[Tensor], fixed: Sequence[Tensor]) -> Sequence[Tensor]:
        while choices := self._choices:
            kernel, writes = choices[0]
            try:
                run = kernel.prepare(blocks, fixed)
            except Exception as error:
                self._choices = choices[1:]
                if not self._choices:
                    message = f"fxgraft runs a chunked loss unfused: it failed to compile: {error}"
                    warnings.warn(message, RuntimeWarning, stacklevel=1)
                continue
            values = run(*blocks, *fixed)
            return values if writes else self.stages.store(values, *blocks, *fixed)
        return self.stages.kernel(*blocks, *fixed)


def variant_for(text: str, inputs: Mapping[int, Tensor], sizes: Sequence[int]) -> Variant:
    program = loads(text)
    layouts = [
        (
            t.shape[1:] if program.steps[i].op == "block" else (t.shape, t.stride()),
            t.dtype,
            t.device,
        )
        for i, t in inputs.items()
    ]
    key, known = (*layouts, *sizes), _variants.setdefault(text, {})
    if key not in known:
        known[key] = Variant(Stages(program, inputs, sizes), compiled=len(known) < MAX_VARIANTS)
    return known[key]
