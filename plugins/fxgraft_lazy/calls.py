"""Sorts the functions that reach ``__torch_function__`` by what they need of a lazy tensor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxgraft.graph import is_custom_op
from fxgraft_lazy import internals
from fxgraft_lazy.record import instances, replaced
from fxgraft_lazy.tracing import named


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = _names(
    """shape size dim ndim ndimension numel nelement __len__ stride storage_offset dtype device
    layout element_size itemsize nbytes names has_names get_device is_contiguous is_floating_point
    is_complex is_signed is_conj is_neg is_inference is_same_size is_cpu is_cuda is_xpu is_mps
    is_meta is_xla is_mtia is_sparse is_sparse_csr is_mkldnn is_quantized is_nested result_type
    requires_grad is_leaf grad retains_grad output_nr _version _base _is_view __dir__"""
)
BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
PASSES_ON = _names("view_as clone detach")
"""All that a custom Function's forward does with a tensor that it only marks, as DDP's does."""


def name_of(function: Callable[..., Any]) -> str:
    """For the getter or the setter of a property, the property's name."""
    name = getattr(function, "__name__", "")
    if name not in ("__get__", "__set__"):
        return name
    descriptor = function.__self__  # type: ignore[attr-defined]
    return getattr(descriptor, "fget", descriptor).__name__


def is_metadata(function: Callable[..., Any]) -> bool:
    """Whether the tensor can answer it with no value."""
    return name_of(function) in _METADATA and function not in BACKWARDS


def is_setter(function: Callable[..., Any]) -> bool:
    return getattr(function, "__name__", "") == "__set__"


def custom_call(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[internals.Op, list[Any], dict[str, Any]] | None:
    """If this calls a custom op, the call as it will arrive below autograd."""
    op = internals.sole_overload(function)
    if op is None or not is_custom_op(op):
        return None
    given = named(op, args, kwargs)
    positional = [
        argument for argument in internals.schema(op).arguments if not argument.kwarg_only
    ]
    while positional and positional[-1].name not in given:
        positional.pop()
    return op, [given.pop(a.name, a.default_value) for a in positional], given


def only_read(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tensors: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """Those of ``tensors`` for which a copy would do: the call neither changes nor returns them."""
    if not internals.only_calls_ops(function):  # or a trial could leave a trace
        return []
    twins = {}
    try:
        with internals.plain_torch():
            with internals.without_overrides():
                for t in instances(torch.Tensor, (args, kwargs)):
                    twins[id(t)] = torch.empty_strided(
                        t.shape, t.stride(), dtype=t.dtype, device="meta"
                    )
            args, kwargs = replaced(torch.Tensor, lambda t: twins[id(t)], (args, kwargs))
            results = instances(torch.Tensor, function(*args, **kwargs))
            returned = set(map(internals.address, results))
    except Exception:  # it depends on the data, or it is an error in eager mode too
        return []
    if not results:
        return []
    return [
        tensor
        for tensor, twin in ((tensor, twins[id(tensor)]) for tensor in tensors)
        if not internals.was_written(twin) and internals.address(twin) not in returned
    ]
