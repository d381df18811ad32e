"""The custom ops that a chunked graph calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft.inductor.gradients import is_zero_gradient
from fxgraft_chunking.runtime.loop import allocate_results, run_loop
from fxgraft_chunking.runtime.program import loads

_LOOP = "str program, Tensor[] tensors, SymInt[] sizes, SymInt rows, SymInt chunk_rows"
_library = torch.library.Library("fxgraft_chunking", "FRAGMENT")


def _define(schema: str, real: Any, fake: Any, layout: torch.Tag) -> Any:
    # The loop compiles on its first call and may read a value back, so no CUDA graph can hold it.
    name = _library.define(schema, tags=(layout, torch.Tag.cudagraph_unsafe))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxgraft_chunking::{name}", fake, lib=_library)
    return getattr(torch.ops.fxgraft_chunking, name).default


def _allocate(
    program: str, tensors: Sequence[Tensor], sizes: Sequence[int], rows: int, chunk_rows: int
) -> list[Tensor]:
    return allocate_results(loads(program), tensors, sizes, rows)


def _loop(*loop: Any) -> list[Tensor]:
    results = _allocate(*loop)
    run_loop(results, *loop)
    return results


def _redo(results: list[Tensor], assumed_zero: Sequence[Tensor], *loop: Any) -> None:
    """The forward computed ``results`` as if these tangents were zero. Redo it if they are not."""
    if not all(map(is_zero_gradient, assumed_zero)):
        run_loop(results, *loop)


def _keep(tensor: Tensor) -> Tensor:
    """A copy that Inductor cannot remove, nor the partitioner put off until the backward."""
    return tensor.clone(memory_format=torch.contiguous_format)


loop = _define(f"loop({_LOOP}) -> Tensor[]", _loop, _allocate, torch.Tag.flexible_layout)
redo = _define(
    f"redo(Tensor(a!)[] results, Tensor[] assumed_zero, {_LOOP}) -> ()",
    _redo,
    lambda *args: None,
    torch.Tag.needs_exact_strides,
)
keep = _define("keep(Tensor tensor) -> Tensor", _keep, _keep, torch.Tag.flexible_layout)
