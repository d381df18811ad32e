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

from fxgraft import graph
from fxgraft.graph import decode, encode, evaluate, is_tensor, value


class Packed(NamedTuple):
    """A call, as the arguments of ``RECORD``. ``REPLAY`` takes the states as well."""

    description: str
    tensors: list[Node]
    sizes: list[Node]


class NotReplayable(Exception):
    """The call has an argument or a result that the ops cannot carry. The message says which."""


def describe(node: Node) -> Packed:
    inputs: dict[str, list[Node]] = {"tensor": [], "size": []}

    def by_position(argument: Any) -> Any:
        if not isinstance(value(argument), (Tensor, int, torch.SymInt)):
            raise NotReplayable(f"its argument {argument} is not a tensor, a size or a constant")
        kind = "tensor" if is_tensor(argument) else "size"
        inputs[kind].append(argument)
        return {kind: len(inputs[kind]) - 1}

    results = value(node) if isinstance(value(node), (list, tuple)) else [value(node)]
    if not all(isinstance(result, Tensor) for result in results):
        raise NotReplayable("not all of its results are tensors")
    description = {
        "call": encode([node.target, node.args, node.kwargs], by_position),
        "generators": {str(device): len(_state(device)) for device in generators(node)},
    }
    return Packed(json.dumps(description), inputs["tensor"], inputs["size"])


def run_inside(node: Node, wrapper: Any, *args: Any) -> Node:
    """Turn ``node`` into this call of ``wrapper``. Returns the node that gives the result list."""
    node.meta.pop("eager_input_vals", None)
    if is_tensor(node):
        with node.graph.inserting_before(node):
            call = node.graph.call_function(wrapper, args)
        call.meta = dict(node.meta)
        node.target, node.args, node.kwargs = operator.getitem, (call, 0), {}
    else:
        node.target, node.args, node.kwargs = wrapper, args, {}
        call = node
    evaluate(call)
    return call


def generators(node: Node) -> list[torch.device]:
    """The devices whose default generators ``node`` may draw from."""
    used = [t.device for member in (node, *node.all_input_nodes) for t in graph.tensors(member)]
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


def run(description: str, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
    readers: Any = {"tensor": tensors.__getitem__, "size": sizes.__getitem__}
    op, args, kwargs = decode(_parse(description)["call"], readers)
    result = op(*args, **kwargs)
    return [result] if isinstance(result, Tensor) else list(result)


def _devices(description: str) -> list[torch.device]:
    return [torch.device(name) for name in _parse(description)["generators"]]


def current_states(description: str) -> list[Tensor]:
    return [_state(device) for device in _devices(description)]


def state_sizes(description: str) -> list[int]:
    return list(_parse(description)["generators"].values())


def _record(description: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    states = current_states(description)
    return run(description, tensors, sizes) + states


def _fake_record(description: str, tensors: list[Tensor], sizes: list[int]) -> list[Tensor]:
    states = [torch.empty(n, dtype=torch.uint8, device="cpu") for n in state_sizes(description)]
    return run(description, tensors, sizes) + states


def run_from(
    description: str, tensors: list[Tensor], sizes: list[int], states: list[Tensor]
) -> list[Tensor]:
    """Run from these states, and leave the generators as they were."""
    devices, current = _devices(description), current_states(description)
    try:
        _set_states(devices, states)
        return run(description, tensors, sizes)
    finally:
        _set_states(devices, current)


def _fake_replay(
    description: str, tensors: list[Tensor], sizes: list[int], states: list[Tensor]
) -> list[Tensor]:
    return run(description, tensors, sizes)


_LIBRARY = torch.library.Library("fxgraft_remat", "DEF")
# Which element gets which random number depends on the layout of the inputs.
TAGS = (torch.Tag.needs_exact_strides, torch.Tag.cudagraph_unsafe)
_LIBRARY.define(
    "record(str description, Tensor[] tensors, SymInt[] sizes) -> Tensor[]",
    tags=(*TAGS, torch.Tag.nondeterministic_seeded),
)
_LIBRARY.define(
    "replay(str description, Tensor[] tensors, SymInt[] sizes, Tensor[] states) -> Tensor[]",
    tags=TAGS,
)
for _name, _real, _fake in (("record", _record, _fake_record), ("replay", run_from, _fake_replay)):
    _LIBRARY.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fxgraft_remat::{_name}", _fake, lib=_LIBRARY)

RECORD = torch.ops.fxgraft_remat.record.default
"""Returns the inner op's results, and then the state of each generator before it ran."""
REPLAY = torch.ops.fxgraft_remat.replay.default
