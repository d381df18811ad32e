"""Compares results, with a tolerance that follows their precision and their size."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from fxgraft.inductor.eager import inner_tensors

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

    An element's error counts against its own size plus its tensor's typical size, so that neither
    a tiny gradient nor an element near zero is judged on the wrong scale.
    """
    if actual.keys() != expected.keys():
        return f"there is {_listed(actual)}, where {_listed(expected)} was expected"
    # A gradient that is zero in exact arithmetic is all rounding error, of the others' size.
    largest = max(map(_typical, _tensors(list(expected.values()))), default=0.0)
    for name, wanted in expected.items():
        got = actual[name]
        if not (torch.is_tensor(got) and torch.is_tensor(wanted)):
            if torch.is_tensor(got) or torch.is_tensor(wanted) or got != wanted:
                return f"{name} is {_brief(got)}, not {_brief(wanted)}"
        elif _brief(got) != _brief(wanted):
            return f"{name} is {_brief(got)}, not {_brief(wanted)}"
        else:
            for pair in zip(inner_tensors(got.detach()), inner_tensors(wanted.detach())):
                if error := _error(*pair, tolerance, largest):
                    return f"{name} {error}"
    return None


def _error(got: Tensor, wanted: Tensor, tolerance: float, largest: float) -> str | None:
    if wanted.is_floating_point() or wanted.is_complex():
        noise = min(tolerance / 100, 1e-6) * largest
        wide = torch.complex128 if wanted.is_complex() else torch.float64
        got, wanted = got.cpu().to(wide), wanted.cpu().to(wide)
        atol = max(tolerance * _typical(wanted), noise if _typical(wanted) < noise else 0.0)
        wrong = ~torch.isclose(got, wanted, rtol=tolerance, atol=atol, equal_nan=True)
    else:
        wrong = got != wanted
    if not wrong.any():
        return None
    got, wanted = got[wrong], wanted[wrong]
    errors = (got.to(torch.complex128) - wanted.to(torch.complex128)).abs()
    worst = int(errors.argmax())
    return (
        f"is off by up to {errors[worst].item():.3g} in {len(errors)} of {wrong.numel()} elements "
        f"({got[worst].item():.6g}, not {wanted[worst].item():.6g})"
    )


def _typical(tensor: Tensor) -> float:
    """The median, which a mask of -1e9 in a few places does not move."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return 0.0
    sizes = tensor.detach().abs().cpu().double()
    sizes = sizes[(sizes > 0) & (sizes < 1e8)]
    return sizes.median().item() if len(sizes) else 0.0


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
