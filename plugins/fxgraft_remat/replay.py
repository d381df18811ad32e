"""Two ops that run another: one records the generators' state, and one starts from that state.

Each does so in a single step, so no reordering can come between a state and its draw. The inner
call travels as JSON, so code loaded from a cache needs nothing but this module.
"""

from __future__ import annotations

import functools
import json
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxgraft_remat import nodes

_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)


class Call(NamedTuple):
    """The arguments of ``RECORD``. ``REPLAY`` takes the states as well."""

    description: str
    tensors: list[Node]
    sizes: list[Node]


class NotReplayable(Exception):
    """The call has an argument or a result that the ops cannot carry. The message says which."""


def describe(node: Node) -> Call:
    tensors: list[Node] = []
    sizes: list[Node] = []

    def encode(value: Any) -> Any:
        if isinstance(value, Node) and isinstance(value.meta.get("val"), Tensor):
            tensors.append(value)
            return {"tensor": len(tensors) - 1}
        if isinstance(value, Node) and isinstance(value.meta.get("val"), (int, torch.SymInt)):
            sizes.append(value)
            return {"size": len(sizes) - 1}
        if isinstance(value, (list, tuple)):
            return [encode(item) for item in value]
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, _CONSTANTS):
            return {"constant": str(value).removeprefix("torch.")}
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        raise NotReplayable(f"its argument {value} is not a tensor, a size or a constant")

    value = node.meta["val"]
    results = value if isinstance(value, (list, tuple)) else [value]
    if not all(isinstance(result, Tensor) for result in results):
        raise NotReplayable("not all of its results are tensors")
    description = {
        "op": str(node.target),
        "args": encode(node.args),
        "kwargs": {name: encode(argument) for name, argument in node.kwargs.items()},
        "generators": {str(device): len(_state(device)) for device in generators(node)},
    }
    return Call(json.dumps(description), tensors, sizes)


def generators(node: Node) -> list[torch.device]:
    """The devices whose default generators ``node`` may draw from."""
    used = [t.device for member in (node, *node.all_input_nodes) for t in nodes.tensors(member)]
    devices = [d for d in dict.fromkeys(used) if d.type not in ("cpu", "meta")]
    return [torch.device("cpu"), *devices]


def _state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_states(devices: Sequence[torch.device], states: Sequence[Tensor]) -> None:
    for device, state in zip(devices, states):
        if device.type == "cpu":
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)


_parse = functools.lru_cache(maxsize=4096)(json.loads)


def _run(description: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    call = _parse(description)
    op = operator.attrgetter(call["op"])(torch.ops)
    kwargs = {name: _decode(value, tensors, sizes) for name, value in call["kwargs"].items()}
    result = op(*_decode(call["args"], tensors, sizes), **kwargs)
    return [result] if isinstance(result, Tensor) else list(result)


def _decode(value: Any, tensors: Sequence[Tensor], sizes: Sequence[int]) -> Any:
    match value:
        case {"tensor": index}:
            return tensors[index]
        case {"size": index}:
            return sizes[index]
        case {"device": name}:
            return torch.device(name)
        case {"constant": name}:
            return getattr(torch, name)
        case list():
            return [_decode(item, tensors, sizes) for item in value]
    return value


def _devices(description: str) -> list[torch.device]:
    return [torch.device(name) for name in _parse(description)["generators"]]


def _record(description: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    states = [_state(device) for device in _devices(description)]
    return _run(description, tensors, sizes) + states


def _fake_record(description: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    lengths = _parse(description)["generators"].values()
    states = [torch.empty(length, dtype=torch.uint8, device="cpu") for length in lengths]
    return _run(description, tensors, sizes) + states


def _replay(
    description: str, tensors: list[Tensor], sizes: list[int], states: list[Tensor]
) -> list[Tensor]:
    devices = _devices(description)
    current = [_state(device) for device in devices]
    try:
        _set_states(devices, states)
        return _run(description, tensors, sizes)
    finally:
        _set_states(devices, current)


def _fake_replay(
    description: str, tensors: list[Tensor], sizes: list[int], states: list[Tensor]
) -> list[Tensor]:
    return _run(description, tensors, sizes)


_LIBRARY = torch.library.Library("fxgraft_remat", "DEF")
# Which element gets which random number depends on the layout of the inputs.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)
_LIBRARY.define(
    "record(str description, Tensor[] tensors, SymInt[] sizes) -> Tensor[]",
    tags=(*_TAGS, torch.Tag.nondeterministic_seeded),
)
_LIBRARY.define(
    "replay(str description, Tensor[] tensors, SymInt[] sizes, Tensor[] states) -> Tensor[]",
    tags=_TAGS,
)
for _name, _real, _fake in (("record", _record, _fake_record), ("replay", _replay, _fake_replay)):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxgraft_remat::{_name}", _fake, lib=_LIBRARY)

RECORD = torch.ops.fxgraft_remat.record.default
"""Returns the inner op's results, and then the state of each generator before it ran."""
REPLAY = torch.ops.fxgraft_remat.replay.default
