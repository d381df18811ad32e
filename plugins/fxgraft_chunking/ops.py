"""The custom ops that a chunked graph calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft.inductor.gradients import is_zero_gradient
from fxgraft_chunking.loop import allocate_results, run_loop
from fxgraft_chunking.program import loads

_LOOP = "str program, Tensor[] tensors, SymInt[] sizes, SymInt rows, SymInt chunk_rows"
# The loop compiles on its first call and may read a value back, so no CUDA graph can hold it.
_TAGS = (torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe)
_library = torch.library.Library("fxgraft_chunking", "FRAGMENT")


def _define(schema: str, real: Any, fake: Any) -> Any:
    name = _library.define(schema, tags=_TAGS)
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxgraft_chunking::{name}", fake, lib=_library)
    return getattr(torch.ops.fxgraft_chunking, name).default


def _fake_loop(
    program: str, tensors: Sequence[Tensor], sizes: Sequence[int], rows: int, chunk_rows: int
) -> list[Tensor]:
    return allocate_results(loads(program), tensors, sizes, rows)


def _rescale(
    deferred: Sequence[Tensor],
    scaled: Sequence[bool],
    factor: Tensor,
    assumed_zero: Sequence[Tensor],
    *fallback: Any,
) -> list[Tensor]:
    """Finish gradients computed in the forward or, if their premise is false, compute them anew."""
    if not all(map(is_zero_gradient, assumed_zero)):
        return run_loop(*fallback)
    return [t * factor if is_scaled else t.clone() for t, is_scaled in zip(deferred, scaled)]


def _keep(tensor: Tensor) -> Tensor:
    """A copy that Inductor cannot remove, nor the partitioner put off until the backward."""
    return tensor.clone(memory_format=torch.contiguous_format)


loop = _define(f"loop({_LOOP}) -> Tensor[]", run_loop, _fake_loop)
rescale = _define(
    f"rescale(Tensor[] deferred, bool[] scaled, Tensor factor, Tensor[] assumed_zero, {_LOOP})"
    " -> Tensor[]",
    _rescale,
    lambda *args: _fake_loop(*args[4:]),
)
keep = _define("keep(Tensor tensor) -> Tensor", _keep, _keep)
