"""The JSON form of a graph: its calls, their metadata, its bodies and its small constants."""

from __future__ import annotations

import contextlib
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from fxgraft.graph.fakes import evaluate
from fxgraft.graph.frozen import Frozen, FrozenNode
from fxgraft.inductor.eager import real_tensors
from fxgraft.inductor.fences import PIN
from fxgraft.reproducers.imports import Unsavable
from fxgraft.reproducers.values import Decoder, Encoder

SHAPE = {
    "nodes": [
        {"name": str, "op": str, "target": object, "args": list, "kwargs": dict, "meta": dict}
    ],
    "bodies": dict,
    "constants": {str: {"like": object}},
}
_MAX_CONSTANT = 4096
"""A constant with more elements is saved without its numbers."""
# Derived from the rest, or tied to the compile that made them.
_LEFT_OUT = {"tensor_meta", "example_value", "eager_input_vals", "unbacked_bindings", "from_node"}
_LEFT_OUT |= {"grapharg", "source_fn_stack", "fwd_source_fn_stack", "tensor_dict"}


def encode_graph(graph: Frozen, encode: Encoder) -> dict[str, Any]:
    members = {n: m for n, m in graph.members.items() if not isinstance(m, Frozen)}
    return {
        "nodes": [_encode_call(call, encode) for call in graph.calls],
        "bodies": {name: encode_graph(body, encode) for name, body in graph.bodies().items()},
        "constants": {name: _encode_constant(member, encode) for name, member in members.items()},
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


def _encode_constant(member: Any, encode: Encoder) -> dict[str, Any]:
    saved = {"like": _or_opaque(member, encode)}
    if type(member) is torch.Tensor and not member.is_meta and member.numel() <= _MAX_CONSTANT:
        with real_tensors():
            saved["numbers"] = encode(member.flatten().tolist())
    return saved


def decode_graph(saved: Mapping[str, Any], decode: Decoder, missing: set[str]) -> GraphModule:
    """What this process cannot find gets a stand-in, and its name is added to ``missing``."""
    members = {name: decode_graph(body, decode, missing) for name, body in saved["bodies"].items()}
    for name, constant in saved["constants"].items():
        members[name] = _decode_constant(constant, decode, missing)
    calls = [_decode_call(node, decode, missing) for node in saved["nodes"]]
    gm = Frozen(calls, members).thaw()
    for node in gm.graph.nodes:
        returns = getattr(getattr(node.target, "_schema", None), "returns", ())
        if node.target is operator.getitem or any(result.alias_info for result in returns):
            with contextlib.suppress(Exception):
                evaluate(node)  # a view must share its base's fake storage
    return gm


def _or_stand_in(saved: Any, decode: Decoder, missing: set[str], like: Any = None) -> Any:
    tag = next(iter(saved), None) if isinstance(saved, dict) else None
    if tag != "opaque":
        try:
            return decode(saved)
        except Exception:
            if tag not in ("op", "higher_order_op", "import"):
                raise
    name = saved[tag][0] if tag == "op" else saved[tag]
    missing.add(name)
    return _stand_in(name, like)


def _stand_in(name: str, value: Any) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if torch._guards.active_fake_mode() is None:
            raise NotImplementedError(f"{name} is not available in this replay")
        return pytree.tree_map_only(torch.Tensor, torch.empty_like, value)

    call.__name__ = call.__qualname__ = "missing_" + re.sub(r"\W", "_", name)
    return call


def _decode_call(saved: Mapping[str, Any], decode: Decoder, missing: set[str]) -> FrozenNode:
    if saved["target"] == {"import": "fxgraft.inductor.pinning:fence"}:  # now an op on a list
        saved = {**saved, "target": {"op": [str(PIN), None]}, "args": [saved["args"]]}
    meta = {}
    for key, value in saved["meta"].items():
        with contextlib.suppress(Exception):  # its class may have gone from torch since
            meta[key] = decode(value)
    if meta.get("val") is None:
        meta.pop("val", None)
    target = _or_stand_in(saved["target"], decode, missing, meta.get("val"))
    args = tuple(_or_stand_in(value, decode, missing) for value in saved["args"])
    kwargs = {name: _or_stand_in(v, decode, missing) for name, v in saved["kwargs"].items()}
    return FrozenNode(saved["name"], saved["op"], target, args, kwargs, meta)


def _decode_constant(saved: Mapping[str, Any], decode: Decoder, missing: set[str]) -> Any:
    like = _or_stand_in(saved["like"], decode, missing)
    if not torch.is_tensor(like):
        return like
    if "numbers" not in saved:
        return torch.ones(like.shape, dtype=like.dtype, device=like.device)
    numbers = torch.tensor(decode(saved["numbers"]), dtype=like.dtype, device=like.device)
    return numbers.view(like.shape)
