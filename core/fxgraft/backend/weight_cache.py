"""Keeps what was computed from weights, for every graph that needs it, until they change.

A write through ``.data`` or by a fused optimizer does not move a tensor's version. So its memory is
also marked copy-on-write. No copy is kept and none is made, but any write clears the mark.
"""

from __future__ import annotations

import contextlib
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
        key = (self.compute.code, self.mode, *map(id, weights))
        state = tuple(map(_state, weights))
        if key not in _results:
            for weight in weights:
                weakref.finalize(weight, _results.pop, key, None)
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
    return token, weight._version, weight.storage_offset()


def _is_marked(weight: Tensor) -> bool:
    return torch._C._is_cow_tensor(weight)  # type: ignore[attr-defined]


def _mark(weight: Tensor) -> None:
    if not _is_marked(weight):
        # Memory that torch did not allocate, such as that of a mapped file, takes no mark.
        with contextlib.suppress(RuntimeError):
            torch._lazy_clone(weight.detach())
