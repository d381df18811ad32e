"""The uses of a tensor that reach for its storage with no op, or that refuse a subclass.

Each computes the tensor first. They are methods, and not cases of ``__torch_function__``, because
that is off in a saved-tensor hook.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxgraft_lazy import internals
from fxgraft_lazy.handles import Handle, bare, pending, plain
from fxgraft_lazy.record import replaced
from fxgraft_lazy.results import compute

_NAMES = """tolist numpy __array__ __dlpack__ __repr__ __format__ __deepcopy__ __reduce_ex__
    data_ptr const_data_ptr untyped_storage storage _typed_storage storage_type is_shared
    share_memory_ apply_ map_ map2_ as_subclass"""
METHODS = frozenset(name for name in _NAMES.split() if hasattr(torch.Tensor, name))
_SHOW_HISTORY = {"__repr__", "__format__", "__deepcopy__"}


def install(kind: type[Handle]) -> None:
    for name in METHODS:
        setattr(kind, name, _method(name))
    internals.before_assigning_data(_compute_for_data)


def _compute_for_data(new: torch.Tensor) -> None:
    if not internals.is_compiling():
        compute(pending(new), "data")


def _method(name: str) -> Callable[..., Any]:
    method = getattr(torch.Tensor, name)

    @torch.compiler.disable
    @functools.wraps(method)
    def read(self: Handle, *args: Any, **kwargs: Any) -> Any:
        with internals.without_overrides():
            if internals.is_compiling():
                return method(self, *args, **kwargs)
            compute(pending((self, *args[:2])) if name.startswith("map") else [self], name)
            twin = _twin(self, name)
            if name == "__deepcopy__":  # its memo goes by id, so the twin must outlive the call
                args[0].setdefault(id(args[0]), []).append(twin)
            elif name.startswith("map"):
                args = replaced(Handle, bare, args)
            result = method(twin, *args, **kwargs)
            if isinstance(result, str) and twin.grad_fn is not None:
                return result.replace(type(twin.grad_fn).__name__, type(self.grad_fn).__name__)
            return self if result is twin else result

    return read


def _twin(handle: Handle, name: str) -> torch.Tensor:
    """A plain tensor in the place of a computed one, with the state that ``name`` reads."""
    if name == "as_subclass" or (name in _SHOW_HISTORY and not handle.is_leaf):
        return plain(handle)
    twin = bare(handle)
    with torch.inference_mode(handle.is_inference()):
        twin.requires_grad_(handle.requires_grad)
    if name == "__deepcopy__":
        twin.grad = handle.grad
    vars(twin).update({key: item for key, item in vars(handle).items() if key != "_gradient"})
    return twin
