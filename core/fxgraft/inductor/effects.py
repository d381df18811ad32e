"""What a node does besides returning a value: aliasing, mutation, communication, side effects."""

from __future__ import annotations

import enum
import functools
import operator
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator, OpOverload
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.fx.node import _side_effectful_functions

FUNCTIONAL_COLLECTIVES = ("_c10d_functional", "_c10d_functional_autograd", "c10d_functional")
COMMUNICATION = ("c10d", "symm_mem", "torchrec", "_dtensor", *FUNCTIONAL_COLLECTIVES)
_KINDS = ("all_gather", "reduce_scatter", "all_reduce", "all_to_all", "broadcast")
_PURE_NAMESPACES = ("aten", "prims", "mkldnn", "mkl", "onednn", "quantized_decomposed")
_SCALAR_MODULES = ("_operator", "math", "builtins")
_IN_PLACE_OPERATORS = {
    getattr(operator, name)
    for name in dir(operator)
    if name in ("setitem", "delitem")
    or (name.startswith("i") and hasattr(operator, f"__{name[1:]}__"))
}


class Call(NamedTuple):
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def named(self) -> dict[str, Any]:
        """The arguments of an ATen-style op, by the names in its schema."""
        names = (argument.name for argument in self.target._schema.arguments)
        return dict(zip(names, self.args)) | dict(self.kwargs)


class Effect(enum.Flag):
    """The nodes, other than its inputs and users, that a node must keep its place among."""

    NONE = 0
    SERIAL = enum.auto()
    """Others that may draw random numbers or have a side effect."""
    COMMUNICATES = enum.auto()
    """Others that talk to other ranks."""
    FENCE = enum.auto()
    """Kernels. It takes and returns nothing, so its place among them is all that it means."""
    BARRIER = enum.auto()
    """All of them: nothing is known about it."""


def call_of(node: Node) -> Call:
    """The node's call, looking through the ``control_deps`` wrapper of a pinned node."""
    call = Call(node.target if node.op == "call_function" else None, node.args, node.kwargs)
    while _is_pin(call.target):
        body = _attribute(call.args[1]).graph
        inner = [n for n in body.nodes if n.op == "call_function"]
        if len(inner) != 1 or body.output_node().args[0] is not inner[0]:
            break
        outer = dict(zip(body.find_nodes(op="placeholder"), call.args[2:]))
        args, kwargs = map_arg((inner[0].args, inner[0].kwargs), outer.get)
        call = Call(inner[0].target, args, kwargs)
    return call


def _is_pin(target: Any) -> bool:
    return isinstance(target, HigherOrderOperator) and target.name() == "control_deps"


def _attribute(node: Node) -> Any:
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def collective_kind(node: Node) -> str | None:
    """For a node that starts a transfer or waits for one, its kind or "wait"; otherwise None."""
    target = call_of(node).target
    return _kind(target) if isinstance(target, OpOverload) else None


@functools.cache
def _kind(op: OpOverload) -> str | None:
    if op.namespace not in FUNCTIONAL_COLLECTIVES:
        return None
    if op._opname == "wait_tensor":
        return "wait"
    return next((kind for kind in _KINDS if op._opname.startswith(kind)), None)


def awaited(wait: Node) -> Node | None:
    """The collective that ``wait`` completes, or None if it started outside the graph."""
    node: Node | None = call_of(wait).args[0]
    while node is not None and collective_kind(node) in (None, "wait"):
        node = call_of(node).args[0] if node.target is operator.getitem else aliased(node)
    return node


def is_view(node: Node) -> bool:
    """Whether the node only renames memory that exists already. ``getitem`` does."""
    target = call_of(node).target
    if isinstance(target, OpOverload):
        return target.is_view or target is torch.ops.aten._unsafe_view.default
    if target is not operator.getitem:
        return False
    return not isinstance(node.all_input_nodes[0].meta.get("val"), torch.Tensor)


def aliased(node: Node) -> Node | None:
    """The input whose memory the node's result lives in, if there is one.

    One of an op's several fresh results has memory of its own, though ``getitem`` names it.
    """
    call = call_of(node)
    if call.target is operator.getitem:
        source, index = call.args
        changed = written(source)
        if changed and isinstance(index, int) and index < len(changed):
            return changed[index]
        return source if is_view(source) or not is_view(node) else None
    if not isinstance(call.target, OpOverload):
        return None
    if is_view(node) or _kind(call.target) == "wait":
        return call.args[0] if call.args and isinstance(call.args[0], Node) else None
    returns = call.target._schema.returns
    if len(returns) == 1 and returns[0].alias_info is not None:
        return next(iter(written(node)), None)
    return None


def written(node: Node) -> list[Node]:
    """The inputs that the node's schema says it changes in place."""
    call = call_of(node)
    if not isinstance(call.target, OpOverload) or not (names := _written_names(call.target)):
        return []
    named = call.named()
    return nodes_in([named.get(name) for name in names])


@functools.cache
def _written_names(op: OpOverload) -> tuple[str, ...]:
    return tuple(a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write)


def nodes_in(arguments: Any) -> list[Node]:
    found: list[Node] = []
    map_arg(arguments, found.append)
    return found


def effect_of(node: Node) -> Effect:
    """What orders the node, apart from its inputs and what it is ``written`` to."""
    if node.op == "call_module":
        pure = getattr(_attribute(node), "_is_impure", True) is False
        return Effect.NONE if pure else Effect.BARRIER
    if node.op != "call_function":
        return Effect.BARRIER if node.op == "call_method" else Effect.NONE
    call = call_of(node)
    if isinstance(call.target, OpOverload):
        return _op_effect(call.target)
    if isinstance(call.target, HigherOrderOperator):
        return _higher_order_effect(call)
    if getattr(call.target, "_inductor_lowering_function", False):
        return Effect.NONE
    is_arithmetic = getattr(call.target, "__module__", None) in _SCALAR_MODULES
    if is_arithmetic and call.target not in _IN_PLACE_OPERATORS:
        return Effect.NONE
    return Effect.NONE if is_scalar(node) else Effect.BARRIER


@functools.cache
def _op_effect(op: OpOverload) -> Effect:
    if _kind(op) == "wait":
        return Effect.NONE
    if op.namespace == "streams" or op._opname in ("set_", "resize_storage_bytes_"):
        return Effect.BARRIER
    if not op._schema.arguments and not op._schema.returns:
        return Effect.FENCE | Effect.SERIAL
    takes_group = any(
        argument.name in ("group", "group_name", "process_group", "pg")
        and str(argument.type) != "int"
        for argument in op._schema.arguments
    )
    if op.namespace in COMMUNICATION or takes_group:
        return Effect.COMMUNICATES
    # A custom op may draw random numbers without saying so.
    is_pure = op.namespace in _PURE_NAMESPACES and op not in _side_effectful_functions
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return Effect.NONE if is_pure and not is_random else Effect.SERIAL


def _higher_order_effect(call: Call) -> Effect:
    name = call.target.name()
    if "mutation" in name:
        return Effect.BARRIER
    effect = Effect.SERIAL
    if name in ("with_effects", "call_torchbind"):
        effect |= Effect.COMMUNICATES
    for op in call.args:
        if isinstance(op, OpOverload):
            effect |= _op_effect(op)
    for node in nodes_in((call.args, call.kwargs)):
        if node.op == "get_attr" and isinstance(body := _attribute(node), GraphModule):
            for inner in body.graph.nodes:
                effect |= Effect.BARRIER if written(inner) else effect_of(inner)
    return effect & ~Effect.FENCE


def launches_kernel(node: Node) -> bool:
    """False for inputs, constants, views, arithmetic on sizes and ops that only mark or check."""
    target = call_of(node).target
    if isinstance(target, OpOverload) and not (target._schema.returns or _written_names(target)):
        return False
    return node.op.startswith("call") and not is_view(node) and not is_scalar(node)


def is_scalar(node: Node) -> bool:
    """Whether the node's value is a size or another number on the host."""
    return isinstance(node.meta.get("val"), (int, float, *torch.types.py_sym_types))


def learns_a_size(node: Node) -> bool:
    """Whether the node reads a size out of tensor data, as ``item`` and ``nonzero`` do."""
    return node.op != "placeholder" and bool(node.meta.get("unbacked_bindings"))


def has_learned_size(node: Node) -> bool:
    value = node.meta.get("val")
    values = value if isinstance(value, (list, tuple)) else [value]
    sized = [v for v in values if isinstance(v, (torch.Tensor, *torch.types.py_sym_types))]
    return bool(free_unbacked_symbols(sized))


def storage_of(node: Node) -> int | None:
    """An identity for the memory of the node's example value."""
    value = node.meta.get("val")
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.untyped_storage()._cdata
    return None
