"""What a node does besides returning a value. What is not known is taken to be unsafe."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.fx import GraphModule, Node

from fxgraft.graph.aliasing import MAY_WRITE, written
from fxgraft.graph.calls import Invocation, attribute, invocation, is_lowering, parameters
from fxgraft.graph.collectives import COMMUNICATION, communicates, kind_of
from fxgraft.graph.values import is_scalar
from fxgraft.inductor.internals.ops import HigherOrderOperator, OpOverload, is_marked_impure

_PURE_NAMESPACES = ("aten", "prims", "mkldnn", "mkl", "onednn", "quantized_decomposed")
_ARITHMETIC_MODULES = ("_operator", "math", "builtins")
_CHECKS = ("_assert", "_functional_assert", "sym_constrain", "_functional_sym", "_linalg_check")
_NEVER_DRAW: set[Any] = set()
_Op = TypeVar("_Op")


class Effect(enum.Flag):
    """A node with no effect may be dropped if it is unused, run twice, and moved freely."""

    NONE = 0
    WRITES = enum.auto()
    """It changes the inputs that ``written`` names."""
    RANDOM = enum.auto()
    """It draws random numbers, so it moves the generator on even if its result is unused."""
    OPAQUE = enum.auto()
    """A custom or higher-order op. It declares no effect, yet may draw random numbers."""
    ASSERTS = enum.auto()
    """It may raise. It must run, and may run twice."""
    SIDE_EFFECT = enum.auto()
    """It must run exactly once, as a print or a send must."""
    COMMUNICATES = enum.auto()
    """It talks to other ranks, which must all make the same calls in the same order."""
    WAITS = enum.auto()
    """It completes a collective."""
    FENCE = enum.auto()
    """It takes and returns nothing, so its place among the kernels is all that it means."""
    UNKNOWN = enum.auto()
    """Anything may happen. Nothing may move past it."""


def effect_of(node: Node) -> Effect:
    """The node's effects, with those of the subgraphs that it runs."""
    if not node.op.startswith("call"):
        return Effect.NONE
    if isinstance(node.target, OpOverload) and _is_pure(node.target) and MAY_WRITE not in node.meta:
        return Effect.NONE
    return _of_call(node) | Effect.WRITES if written(node) else _of_call(node)


@functools.cache
def _is_pure(op: OpOverload) -> bool:
    """Whatever its arguments are. Most ops are, and every analysis asks about every node."""
    return not (_of_op(op) or op._schema.is_mutable or "running_mean" in parameters(op).names)


def _of_call(node: Node) -> Effect:
    if node.op == "call_module":
        is_pure = getattr(attribute(node), "_is_impure", True) is False
        return Effect.NONE if is_pure else Effect.UNKNOWN
    call = invocation(node)
    if isinstance(call.target, OpOverload):
        effect = _of_op(call.target)
        return effect & ~Effect.RANDOM if Effect.RANDOM in effect and _is_off(call) else effect
    if isinstance(call.target, HigherOrderOperator):
        return _of_higher_order_op(node, call)
    is_arithmetic = getattr(call.target, "__module__", None) in _ARITHMETIC_MODULES
    if is_lowering(call.target) or is_scalar(node) or (is_arithmetic and not written(node)):
        return Effect.NONE
    return Effect.UNKNOWN


def is_custom_op(target: Any) -> bool:
    """Whether this op comes from outside torch, and so may draw without a tag that says so."""
    return (
        isinstance(target, OpOverload) and target.namespace not in _PURE_NAMESPACES + COMMUNICATION
    )


def may_draw(subject: Any) -> bool:
    """Whether a node, or any call of an op, may draw random numbers. A custom op may, untagged."""
    if not isinstance(subject, Node):
        is_tagged = isinstance(subject, OpOverload) and Effect.RANDOM in _of_op(subject)
        return is_tagged or _may_hide_a_draw(subject)
    if not (effect := effect_of(subject)):
        return False
    # A higher-order op may take the op that it runs as an argument.
    ops = (op for node in (subject, *inner_nodes(subject)) for op in (node.target, *node.args))
    return Effect.RANDOM in effect or any(map(_may_hide_a_draw, ops))


def never_draws(op: _Op) -> _Op:
    """Declare that this overload of a custom op draws no random numbers. Returns it."""
    _NEVER_DRAW.add(op)
    return op


def _may_hide_a_draw(op: Any) -> bool:
    # The host's own ops only copy and mark.
    return is_custom_op(op) and not (op.is_view or op.namespace == "fxgraft" or op in _NEVER_DRAW)


@functools.cache
def _of_op(op: OpOverload) -> Effect:
    if kind := kind_of(op):
        return Effect.WAITS if kind == "wait" else Effect.COMMUNICATES
    if op.namespace == "streams" or op._opname in ("set_", "resize_storage_bytes_"):
        return Effect.UNKNOWN
    schema = op._schema
    if not schema.arguments and not schema.returns:
        return Effect.FENCE | Effect.SIDE_EFFECT
    effect = Effect.OPAQUE if is_custom_op(op) else Effect.NONE
    if torch.Tag.nondeterministic_seeded in op.tags:
        effect |= Effect.RANDOM
    if communicates(op):
        is_functional = op.namespace == "_dtensor" or is_custom_op(op)
        effect |= Effect.COMMUNICATES if is_functional else Effect.COMMUNICATES | Effect.SIDE_EFFECT
    if op.namespace == "aten" and op._opname.startswith(_CHECKS):
        return effect | Effect.ASSERTS
    if is_marked_impure(op) or not (schema.returns or schema.is_mutable):
        return effect | Effect.SIDE_EFFECT
    return effect


def _is_off(call: Invocation) -> bool:
    """Attention and dropout are tagged as random even where their arguments rule that out."""
    given = call.named() if call.target.namespace == "aten" else {}
    is_evaluating = given.get("train") is False or given.get("training") is False
    return is_evaluating or given.get("dropout_p") == 0


def _of_higher_order_op(node: Node, call: Invocation) -> Effect:
    name, effect = call.target.name(), Effect.OPAQUE
    if "mutation" in name:
        return Effect.UNKNOWN
    if name in ("with_effects", "call_torchbind"):
        effect |= Effect.SIDE_EFFECT | Effect.COMMUNICATES
    for op in call.args:
        if isinstance(op, OpOverload):
            effect |= _of_op(op)
    for inner in inner_nodes(node):
        effect |= Effect.UNKNOWN if written(inner) else effect_of(inner)
    return effect & ~(Effect.FENCE | Effect.WAITS)


def inner_nodes(node: Node) -> Iterator[Node]:
    """The nodes of the subgraphs that a higher-order op runs, at any depth."""
    for source in node.all_input_nodes:
        if source.op == "get_attr" and isinstance(body := attribute(source), GraphModule):
            for module in body.modules():
                if isinstance(module, GraphModule):
                    yield from module.graph.nodes
