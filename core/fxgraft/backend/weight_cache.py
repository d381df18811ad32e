"""Keeps what was computed from weights, for every graph that needs it, until they change.

A write through ``.data`` or by a fused optimizer does not move a tensor's version. So its memory is
also marked copy-on-write. No copy is kept and none is made, but any write clears the mark.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from fxgraft.graph import Mode

_results: dict[Hashable, tuple[Hashable, list[Tensor]]] = {}
_contents: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, bool]] = (
    weakref.WeakKeyDictionary()
)
"""For each storage, a token that stands for its contents, and whether it can carry the mark."""


@dataclass
class Part:
    compute: GraphModule
    positions: list[int]
    """Of its weights, among the inputs of the graph."""
    mode: Mode

    def results(self, inputs: Sequence[Any]) -> list[Tensor]:
        weights = [inputs[position] for position in self.positions]
        # Results go with the weights' storages. A weak reference to a weight itself would make
        # ``torch.utils.swap_tensors`` refuse it.
        storages = [weight.untyped_storage() for weight in weights]
        offsets = (weight.storage_offset() for weight in weights)
        key = (self.compute.code, self.mode, *map(id, storages), *offsets)
        state = tuple(map(_state, weights))
        if key not in _results:
            for storage in storages:
                weakref.finalize(storage, _results.pop, key, None)
        elif _results[key][0] == state:
            return _results[key][1]
        _results[key] = None, []  # frees the old results first
        with torch.inference_mode(False), self.mode.entered(), torch.no_grad():
            values = self.compute(*weights)
        for weight in weights:
            _mark(weight)
        _results[key] = state, values
        return values


def feeding(compiled: Callable[..., Any], parts: Sequence[Part]) -> Callable[..., Any]:
    """``compiled``, with the results of ``parts`` after its other inputs."""
    positions = sorted({position for part in parts for position in part.positions})

    def run(*inputs: Any) -> Any:
        outputs = compiled(*inputs, *(value for part in parts for value in part.results(inputs)))
        for position in positions:  # a kernel that only reads a weight may clear its mark too
            _mark(inputs[position])
        return outputs

    return run


def _state(weight: Tensor) -> Hashable:
    storage = weight.untyped_storage()
    token, can_mark = _contents.get(storage, (None, True))
    if token is None or (can_mark and not _is_marked(weight)):
        _mark(weight)
        token, _ = _contents[storage] = object(), _is_marked(weight)
    # Assigning to ``.data`` can change how the same memory is read, with no write at all.
    view = weight.shape, weight.stride(), weight.dtype, weight.is_conj(), weight.is_neg()
    return token, id(weight), weight._version, view


def _is_marked(weight: Tensor) -> bool:
    return torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined]


def _mark(weight: Tensor) -> None:
    if not _is_marked(weight):
        # Memory that torch did not allocate, such as that of a mapped file, takes no mark.
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(weight.detach())
            _unmark_before_resizing(weight.untyped_storage())


def _unmark_before_resizing(storage: torch.UntypedStorage) -> None:
    """torch cannot resize marked memory, as FSDP2 would: every later write to it would raise.

    A storage keeps one Python object for life, so an attribute of that object reaches all callers.
    """
    if "resize_" not in vars(storage):
        vars(storage)["resize_"] = functools.partial(_resize, weakref.ref(storage))


def _resize(reference: Callable[[], Any], size: int) -> torch.UntypedStorage:
    storage = reference()
    storage.data_ptr()  # a writable pointer, so it clears the mark
    return type(storage).resize_(storage, size)
