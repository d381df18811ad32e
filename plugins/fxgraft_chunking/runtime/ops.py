"""The custom ops that a chunked graph calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft.graph import never_draws
from fxgraft.inductor.gradients import is_zero_gradient
from fxgraft_chunking.internals import checkpoint_drops_saved_tensors
from fxgraft_chunking.runtime.joins import partial_softmax
from fxgraft_chunking.runtime.loop import allocate_results, run_loop
from fxgraft_chunking.runtime.program import loads, without_gradients

_LOOP = "str program, Tensor[] tensors, SymInt[] sizes, SymInt rows, SymInt chunk_rows"
_library = torch.library.Library("fxgraft_chunking", "FRAGMENT")


def _define(schema: str, real: Any, fake: Any, layout: torch.Tag) -> Any:
    # The loop compiles on its first call and may read a value back, so no CUDA graph can hold it.
    name = _library.define(schema, tags=(layout, torch.Tag.cudagraph_unsafe))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxgraft_chunking::{name}", fake, lib=_library)
    # No random op is put into a loop.
    return never_draws(getattr(torch.ops.fxgraft_chunking, name).default)


def _allocate(
    program: str, tensors: Sequence[Tensor], sizes: Sequence[int], rows: int, chunk_rows: int
) -> list[Tensor]:
    return allocate_results(loads(program), tensors, sizes, rows)


def _loop(text: str, *arguments: Any) -> list[Tensor]:
    results = _allocate(text, *arguments)
    if checkpoint_drops_saved_tensors():
        needed = [t for t, spec in zip(results, loads(text).results) if not spec.for_backward]
        run_loop(needed, without_gradients(text), *arguments)
    else:
        run_loop(results, text, *arguments)
    return results


def _live_rows(counts: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of the rows that count, padded with zeros, and their number on the CPU."""
    found = counts.nonzero()[:, 0]  # on a GPU, this waits for the device
    return F.pad(found, (0, len(counts) - len(found))), torch.tensor(len(found), device="cpu")


def _allocate_live_rows(counts: Tensor) -> tuple[Tensor, Tensor]:
    indices = counts.new_empty(counts.shape, dtype=torch.int64)
    return indices, indices.new_empty((), device="cpu")


def _redo(
    results: list[Tensor],
    assumed_zero: Sequence[Tensor],
    text: str,
    tensors: Sequence[Tensor],
    *loop: Any,
) -> None:
    """The forward computed ``results`` as if these tangents were zero. Redo it if they are not."""
    if not all(map(is_zero_gradient, assumed_zero)):
        run_loop(
            results,
            text,
            [torch.zeros_like(t) if t._is_zerotensor() else t for t in tensors],
            *loop,
        )


loop = _define(f"loop({_LOOP}) -> Tensor[]", _loop, _allocate, torch.Tag.flexible_layout)
redo = _define(
    f"redo(Tensor(a!)[] results, Tensor[] assumed_zero, {_LOOP}) -> ()",
    _redo,
    lambda *args: None,
    torch.Tag.needs_exact_strides,
)
# Else the dispatcher would first turn zeros that have no storage into real ones.
_library.impl("redo", torch.library.fallthrough_kernel, "ZeroTensor")
live_rows = _define(
    "live_rows(Tensor counts) -> (Tensor, Tensor)",
    _live_rows,
    _allocate_live_rows,
    torch.Tag.flexible_layout,
)
max_and_sum = _define(
    "max_and_sum(Tensor scores, int[] dims) -> Tensor",
    partial_softmax,
    partial_softmax,
    torch.Tag.flexible_layout,
)
