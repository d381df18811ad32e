"""Makes tensors for a check: copies of real ones, and generated ones where there are none."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft.graph.calls import bare_name
from fxgraft.graph.frozen import Frozen, FrozenNode, Ref
from fxgraft.graph.sizes import size_hint
from fxgraft.inductor.eager import is_subclass
from fxgraft.inductor.internals.ops import OpOverload

_KEEP_INDICES = {"view", "reshape", "unsqueeze", "squeeze", "expand", "permute", "slice", "clone"}
_KEEP_INDICES |= {"where", "convert_element_type", "_to_copy", "select", "alias"}
_ALONG_A_DIM = {"gather", "index_select", "scatter", "scatter_add", "scatter_reduce", "index_add"}


def is_plain(value: Any) -> bool:
    return torch.is_tensor(value) and value.layout == torch.strided and not is_subclass(value)


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, strides))


def copy_of(value: Any) -> Any:
    """A copy with the same strides and offset, which a graph may do with as it likes."""
    if isinstance(value, torch.Generator):
        return value.clone_state()
    if not torch.is_tensor(value):
        return value
    if not is_plain(value):
        return value.detach().clone()
    start, extent = int(value.storage_offset()), _extent(value.shape, value.stride())
    memory = torch.empty(start + extent, dtype=value.dtype, device=value.device)
    memory[start:] = value.detach().as_strided((extent,), (1,), start)
    return memory.as_strided(value.shape, value.stride(), start)


def laid_out(values: Tensor, strides: Sequence[int]) -> Tensor:
    if tuple(strides) == values.stride():
        return values
    shape = values.shape
    result = values.new_zeros(_extent(shape, strides)).as_strided(shape, strides)
    once = tuple(slice(0, 1) if step == 0 else slice(None) for step in strides)
    result[once] = values[once]
    return result


def is_uniform(value: Any) -> bool:
    """A weight of ones or a bias of zeros, which would hide a rewrite that drops it."""
    if not (is_plain(value) and value.dtype in _COMMON and value.numel() > 1):
        return False
    low, high = value.aminmax()
    return bool(low == high)


_COMMON = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def varied(value: Tensor, generator: torch.Generator) -> Tensor:
    steps = torch.rand(value.shape, generator=generator, device="cpu").to(value.device)
    return laid_out((value + steps / 4).to(value.dtype), value.stride())


def profile_of(value: Any) -> dict[str, float] | None:
    """Enough to generate numbers like these, and too little to recover them."""
    if not is_plain(value) or value.is_complex() or value.is_meta:
        return None
    numbers = value.detach().flatten().to(torch.float64 if value.itemsize == 8 else torch.float32)
    numbers = numbers[numbers.isfinite()]
    if not numbers.numel():
        return None
    profile = {"min": numbers.min(), "max": numbers.max(), "mean": numbers.mean()}
    profile["std"] = numbers.std(correction=0)
    found = {name: float(number) for name, number in profile.items()}
    return found if all(map(math.isfinite, found.values())) else None


def generate(
    shape: Sequence[int],
    like: Tensor,
    generator: torch.Generator,
    profile: Mapping[str, float],
) -> Tensor:
    if like.dtype == torch.bool:
        values = torch.rand(shape, generator=generator, device="cpu") < profile.get("mean", 0.5)
    elif like.is_floating_point() or like.is_complex():
        dtype = like.dtype if like.itemsize >= 4 else torch.float32
        values = torch.randn(shape, generator=generator, dtype=dtype, device="cpu")
        values = values * profile.get("std", 1.0) + profile.get("mean", 0.0)
        if "min" in profile and not like.is_complex():
            values = values.clamp(profile["min"], profile["max"])
    else:
        # A negative minimum is most often a marker, like the -100 of ignored labels.
        low, high = int(profile.get("min", 0)), min(int(profile.get("max", 0)), 2**62)
        low = min(high, max(low, 0))
        values = torch.randint(low, high + 1, tuple(shape), generator=generator, device="cpu")
    return values.to(like.device, like.dtype)


def known_scalars(graph: Frozen) -> dict[str, Any]:
    """Dynamo passes a Python number as a tensor, and a pass may rely on a guard on its value."""
    reads = (
        call for call in graph.calls if bare_name(call.target) in ("item", "_local_scalar_dense")
    )
    found = {call.inputs()[0]: size_hint(call.value) for call in reads}
    return {name: number for name, number in found.items() if number is not None}


def index_limits(graph: Frozen) -> dict[str, Any]:
    """For each value that is used as an index, the sizes of the dimensions that it indexes."""
    calls = {call.name: call for call in graph.calls}
    limits: dict[str, list[Any]] = {}
    for call in reversed(graph.calls):
        if bare_name(call.target) in _KEEP_INDICES and call.name in limits:
            for name in call.inputs():
                limits.setdefault(name, []).extend(limits[call.name])
        for index, dim in _indices(call):
            table = calls[call.args[0].name].value
            if isinstance(index, Ref) and torch.is_tensor(table) and table.dim():
                limits.setdefault(index.name, []).append(table.shape[dim])
    return limits


def _indices(call: FrozenNode) -> list[tuple[Any, int]]:
    args, name = call.args, bare_name(call.target)
    if not isinstance(call.target, OpOverload) or len(args) < 2:
        return []
    if name == "embedding":
        return [(args[1], 0)]
    if name in _ALONG_A_DIM and len(args) > 2:
        return [(args[2], args[1])]
    if name in ("index", "index_put", "_unsafe_index", "_unsafe_index_put"):
        return [(index, dim) for dim, index in enumerate(args[1])]
    return []
