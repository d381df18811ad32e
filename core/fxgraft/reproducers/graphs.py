"""The JSON form of a graph: its calls, their metadata, its bodies and its constants' shapes."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft.errors import brief
from fxgraft.formats import conform
from fxgraft.graph.fakes import evaluate
from fxgraft.graph.frozen import Frozen, FrozenNode
from fxgraft.graph.sizes import SYMBOLIC
from fxgraft.graph.values import leaves
from fxgraft.inductor.fences import PIN
from fxgraft.inductor.internals import pytree
from fxgraft.inductor.internals.fakes import is_faking
from fxgraft.inductor.internals.ops import returns_alias
from fxgraft.reproducers.calls import is_harmless_call
from fxgraft.reproducers.imports import Unsavable
from fxgraft.reproducers.values import Decoder, Encoder, Missing

SHAPE = {
    "nodes": [
        {"name": str, "op": str, "target": object, "args": list, "kwargs": dict, "meta": dict}
    ],
    "bodies": dict,
    "constants": {str: {"like": object}},
}
_MAX_DENSE = 1 << 20
"""A constant with more elements is replayed as one that takes no memory."""
_MEMBER = re.compile(r"(?!__)[\w-]+")
_VALUES = (torch.Tensor, *SYMBOLIC, int, float, complex, str, torch.dtype, torch.device, type(None))
# Derived from the rest, or tied to the compile that made them.
_LEFT_OUT = {"tensor_meta", "example_value", "eager_input_vals", "unbacked_bindings", "from_node"}
_LEFT_OUT |= {"grapharg", "source_fn_stack", "fwd_source_fn_stack", "tensor_dict"}


def encode_graph(graph: Frozen, encode: Encoder) -> dict[str, Any]:
    """No constant's numbers are saved: a frozen weight looks like any other constant."""
    members = {n: m for n, m in graph.members.items() if not isinstance(m, Frozen)}
    return {
        "nodes": [_encode_call(call, encode) for call in graph.calls],
        "bodies": {name: encode_graph(body, encode) for name, body in graph.bodies().items()},
        "constants": {name: {"like": _or_opaque(m, encode)} for name, m in members.items()},
    }


def _or_opaque(value: Any, encode: Encoder) -> Any:
    try:
        return encode(value)
    except Unsavable:
        return {"opaque": str(getattr(value, "__name__", type(value).__name__))}


def _encode_call(call: FrozenNode, encode: Encoder) -> dict[str, Any]:
    meta = {}
    for key, value in {**call.meta, "val": call.value}.items():
        if key not in _LEFT_OUT:
            with contextlib.suppress(Unsavable, RecursionError):
                meta[str(key)] = encode(value)
    return {
        "name": call.name,
        "op": call.op,
        "target": _or_opaque(call.target, encode),
        "args": [_or_opaque(value, encode) for value in call.args],
        "kwargs": {name: _or_opaque(value, encode) for name, value in call.kwargs.items()},
        "meta": meta,
    }


def decode_graph(saved: Mapping[str, Any], decode: Decoder, missing: list[Missing]) -> GraphModule:
    """What this process cannot find or must not call gets a stand-in, and goes in ``missing``."""
    conform(saved, SHAPE, "graph")
    members = {name: decode_graph(body, decode, missing) for name, body in saved["bodies"].items()}
    for name, constant in saved["constants"].items():
        members[name] = _decode_constant(name, constant, decode, missing)
    calls = [_decode_call(node, decode, missing) for node in saved["nodes"]]
    _check_names(calls, members)
    gm = Frozen(calls, members).thaw()
    for node in gm.graph.nodes:
        if node.target is operator.getitem or returns_alias(node.target):
            with contextlib.suppress(Exception):
                evaluate(node)  # a view must share its base's fake storage
    return gm


def _check_names(calls: list[FrozenNode], members: Mapping[str, Any]) -> None:
    """fx pastes these into Python source as they are, and runs that."""

    def require(name: Any, is_valid: Any) -> None:
        if not is_valid:
            raise ValueError(f"{brief(name)} is not a valid name")

    for name in members:
        parts = name.split(".")
        require(name, all(_MEMBER.fullmatch(p) for p in parts) and not hasattr(GraphModule, name))
    for call in calls:
        for name in (call.name, *call.kwargs):
            require(name, name.isidentifier())
        if call.op in ("get_attr", "call_module"):
            require(call.target, call.target in members)
        elif call.op == "placeholder":
            require(call.target, call.target.lstrip("*").isidentifier())


def _argument(saved: Any, decode: Decoder, missing: list[Missing]) -> Any:
    """None stands in for what is missing, since fx cannot write a function as an argument."""
    try:
        return decode.argument(saved)
    except Missing as absent:
        missing.append(absent)
        return None


def _target(saved: Any, decode: Decoder, missing: list[Missing], value: Any) -> Any:
    if saved == {"import": "builtins:getattr"}:  # harmless for some names, and never an argument
        return getattr
    try:
        return decode.argument(saved)
    except Missing as absent:
        return _stand_in(absent, missing, value)


def _stand_in(absent: Missing, missing: list[Missing], value: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_faking():
            raise NotImplementedError(f"{absent.name} is not available in this replay")
        return pytree.tree_map_only(torch.Tensor, torch.empty_like, value)

    missing.append(absent)
    call.__name__ = call.__qualname__ = "missing_" + re.sub(r"(?a)\W", "_", absent.name)
    return call


def _decode_call(saved: Mapping[str, Any], decode: Decoder, missing: list[Missing]) -> FrozenNode:
    if saved["target"] == {"import": "fxgraft.inductor.pinning:fence"}:  # now an op on a list
        saved = {**saved, "target": {"op": [str(PIN), None]}, "args": [saved["args"]]}
    meta = _decode_meta(saved["meta"], decode)
    args = tuple(_argument(value, decode, missing) for value in saved["args"])
    kwargs = {name: _argument(value, decode, missing) for name, value in saved["kwargs"].items()}
    op, target = saved["op"], saved["target"]
    if op == "call_function":
        target = _target(target, decode, missing, meta.get("val"))
    if op.startswith("call") and not is_harmless_call(op, target, args, kwargs):
        absent = Missing("getattr" if target is getattr else str(target))
        op, target = "call_function", _stand_in(absent, missing, meta.get("val"))
    return FrozenNode(saved["name"], op, target, args, kwargs, meta)


def _decode_meta(saved: Mapping[str, Any], decode: Decoder) -> dict[str, Any]:
    meta: dict[str, Any] = {}
    for key, value in saved.items():
        with contextlib.suppress(Exception):  # its class may have gone from torch since
            meta |= {} if key in _LEFT_OUT else {key: decode(value)}
    # verify takes an input's example for its value, so a function there could get called.
    if meta.get("val") is None or not all(isinstance(x, _VALUES) for x in leaves(meta["val"])):
        meta.pop("val", None)
    return meta


def _decode_constant(
    name: str, saved: Mapping[str, Any], decode: Decoder, missing: list[Missing]
) -> Any:
    like = _argument(saved["like"], decode, [])
    if not torch.is_tensor(like):
        return _stand_in(Missing(name), missing, None)
    kind: Any = {"dtype": like.dtype, "device": like.device}
    if "numbers" in saved:  # the first release stored those of small constants
        return torch.tensor(decode.argument(saved["numbers"]), **kind).view(like.shape)
    ones = torch.ones((), **kind).expand(like.shape)
    return ones.contiguous() if ones.numel() <= _MAX_DENSE else ones
