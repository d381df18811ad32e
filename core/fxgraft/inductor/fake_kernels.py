"""Checks that a custom op returns the layout that its fake kernel promises.

Inductor plans around the fake's sizes and strides, and asserts them when the real op returns.
"""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from fxgraft.graph import is_custom_op
from fxgraft.graph.fakes import blank
from fxgraft.graph.values import tensors_in


def broken_promise(op: Any, args: Any, kwargs: Any, result: Any) -> str | None:
    """How the real ``result`` of this call differs from the fake one, if it does."""
    if not is_custom_op(op):
        return None
    try:
        with FakeTensorMode(shape_env=ShapeEnv()):
            args, kwargs = pytree.tree_map(blank, (args, kwargs))
            fakes = tensors_in(op(*args, **kwargs))
    except Exception:
        return None  # it has no fake kernel, or one that needs its compile's context
    for fake, real in zip(fakes, tensors_in(result)):
        if real.layout == torch.strided and not _same_layout(fake, real):
            return f"the fake kernel of {op} gives {_layout(fake)}, the real one {_layout(real)}"
    return None


def _same_layout(fake: torch.Tensor, real: torch.Tensor) -> bool:
    if (fake.dtype, fake.dim()) != (real.dtype, real.dim()):
        return False
    pairs = list(zip(fake.shape, real.shape))
    if real.numel():
        pairs += [
            (a, b) for a, b, size in zip(fake.stride(), real.stride(), real.shape) if size > 1
        ]
    return all(a == b for a, b in pairs if isinstance(a, int))  # data decides the symbolic ones


def _layout(tensor: torch.Tensor) -> str:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{dtype}{list(tensor.shape)} with strides {list(tensor.stride())}"


class PromiseWatch(TorchDispatchMode):
    """Checks each custom op that runs inside the block, those of a backward too."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.broken: dict[Any, str] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if fault := broken_promise(func, args, kwargs or {}, result):
            self.broken.setdefault(func, fault)
        return result
