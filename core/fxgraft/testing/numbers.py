"""Compares results, with a tolerance that follows their precision and their size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fxgraft.inductor.eager import inner_tensors
from fxgraft.inductor.internals import pytree
from fxgraft.verify.distance import distance, typical_size

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def tolerance_for(*values: Any) -> float:
    """What rounding may cost in the least precise dtype among ``values``."""
    dtypes = [t.real.dtype for t in _tensors(values) if t.is_floating_point() or t.is_complex()]
    return max((_TOLERANCES.get(dtype, 0.25) for dtype in dtypes), default=0.0)


def named(label: str, value: Any) -> dict[str, Any]:
    """The leaves of ``value``, each under a name for a message."""
    leaves = pytree.tree_leaves(value)
    return {label if len(leaves) == 1 else f"{label} {i}": leaf for i, leaf in enumerate(leaves)}


def difference(
    actual: Mapping[str, Any], expected: Mapping[str, Any], tolerance: float
) -> str | None:
    """The first way in which the values differ, or None.

    Errors are measured as ``verify`` measures them, against an element's own size plus its
    tensor's typical size.
    """
    if actual.keys() != expected.keys():
        return f"there is {_listed(actual)}, where {_listed(expected)} was expected"
    # A gradient that is zero in exact arithmetic is all rounding error, of the others' size.
    sizes = [typical_size(tensor) for tensor in _tensors(list(expected.values()))]
    noise = min(tolerance / 100, 1e-6) * max(sizes, default=0.0)
    for name, wanted in expected.items():
        got = actual[name]
        if torch.is_tensor(got) or torch.is_tensor(wanted):
            differs = _brief(got) != _brief(wanted)
        else:
            differs = got != wanted
        if differs:
            return f"{name} is {_brief(got)}, not {_brief(wanted)}"
        if torch.is_tensor(got) and (error := distance(wanted.detach(), got.detach())).worst:
            size = max(map(typical_size, inner_tensors(wanted)))
            is_exact = not (wanted.is_floating_point() or wanted.is_complex())
            if is_exact or (error.worst > tolerance and max(error.absolute, size) > noise):
                return f"{name} {error}"
    return None


def _tensors(values: Any) -> Iterator[Tensor]:
    for leaf in filter(torch.is_tensor, pytree.tree_leaves(values)):
        yield from inner_tensors(leaf)


def _brief(value: Any) -> str:
    if not torch.is_tensor(value):
        return repr(value)
    kind = "" if type(value) in (Tensor, torch.nn.Parameter) else f"{type(value).__name__} "
    return f"{kind}{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _listed(values: Mapping[str, Any]) -> str:
    return ", ".join(values) or "nothing"
