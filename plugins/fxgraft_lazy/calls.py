"""Sorts the functions that reach ``__torch_function__`` by what they need of a lazy tensor."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_METADATA = _names(
    """shape size dim ndim ndimension numel nelement __len__ stride storage_offset dtype device
    layout element_size itemsize nbytes names has_names get_device is_contiguous is_floating_point
    is_complex is_signed is_conj is_neg is_inference is_same_size is_cpu is_cuda is_xpu is_mps
    is_meta is_xla is_mtia is_sparse is_sparse_csr is_mkldnn is_quantized is_nested result_type
    requires_grad grad_fn is_leaf grad retains_grad output_nr _version _base _is_view __dir__"""
)
WATCHES_GRADIENT = _names("register_hook retain_grad")
BACKWARDS = (torch.Tensor.backward, torch.autograd.backward, torch.autograd.grad)
# On a fake tensor these would seem to work, or would leave a trace.
_NEVER_RECORDED = _names(
    """__repr__ __format__ __deepcopy__ __reduce_ex__ __set__ __delete__ __array__ __dlpack__
    requires_grad_ detach_ set_ share_memory_ pin_memory record_stream apply_ map_ map2_
    as_subclass module_load register_post_accumulate_grad_hook untyped_storage storage data_ptr
    as_strided as_strided_scatter"""
)
_TORCH_MODULES = {None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional"}
_TORCH_MODULES |= {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft")}


def name_of(function: Callable[..., Any]) -> str:
    """For the getter of a property, the property's name."""
    name = getattr(function, "__name__", "")
    if name != "__get__":
        return name
    descriptor = function.__self__  # type: ignore[attr-defined]
    return getattr(descriptor, "fget", descriptor).__name__


def is_metadata(function: Callable[..., Any]) -> bool:
    """Whether the tensor can answer it with no value."""
    return name_of(function) in _METADATA and function not in BACKWARDS


def is_property(function: Callable[..., Any]) -> bool:
    return getattr(function, "__name__", "") == "__get__"


def is_method(function: Callable[..., Any]) -> bool:
    return inspect.getattr_static(torch.Tensor, name_of(function), None) is function


def is_recordable(function: Callable[..., Any]) -> bool:
    """Whether it is one of torch's own, which do nothing but call ops."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(function).startswith("aten.")
    is_torch = getattr(function, "__module__", None) in _TORCH_MODULES
    return is_torch and name_of(function) not in _NEVER_RECORDED


def is_inside_autograd() -> bool:
    """Whether this is the forward of a custom Function, a backward, or a functorch transform.

    Autograd gives the tensors that those return a history of its own, which no tape would know.
    """
    # torch switches forward-mode gradients off in just two places: there, and in inference mode.
    is_forward = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    is_backward = torch._C._current_graph_task_id() != -1
    return is_forward or is_backward or torch._C._are_functorch_transforms_active()
