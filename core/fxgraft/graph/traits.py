"""How Inductor will run a node, going by its tables and by the op's tags and schema."""

from __future__ import annotations

import enum
import math

import torch
from torch.fx import Node

from fxgraft.graph.aliasing import is_view, written
from fxgraft.graph.calls import arguments, bare_name, invocation, operands, parameters
from fxgraft.graph.collectives import collective_kind
from fxgraft.graph.effects import Effect, effect_of
from fxgraft.graph.facts import is_pointwise, learns_a_size
from fxgraft.graph.sizes import guess_size
from fxgraft.graph.values import is_scalar, is_tensor, numel, shape, tensors, value
from fxgraft.inductor.internals import lowerings
from fxgraft.inductor.internals.ops import OpOverload
from fxgraft.inductor.internals.settings import inductor_settings

aten = torch.ops.aten


class Kind(enum.Enum):
    INLINED = enum.auto()
    """A reader's kernel can compute it on the way."""
    LOOKUP = enum.auto()
    """The same, but it reads at positions that a tensor gives."""
    MASK = enum.auto()
    """The same, but it draws numbers only to compare them, as dropout does."""
    STORED = enum.auto()
    """A generated kernel that stores its result, as a reduction does."""
    UPDATE = enum.auto()
    """It stores its first operand, and then writes into that."""
    OTHER = enum.auto()
    """A call of a library, or no kernel at all."""


def is_fusible(node: Node) -> bool:
    """Whether Inductor may generate the node's code into one kernel with its neighbours'."""
    op = node.target
    if node.op != "call_function" or learns_a_size(node):
        return False
    if not isinstance(op, OpOverload):
        return op is invocation(node).target and (is_view(node) or is_scalar(node))
    if is_scalar(node):
        return True
    if not lowerings.generates_code(op) or collective_kind(node):
        return False
    if effect_of(node) & (Effect.COMMUNICATES | Effect.FENCE | Effect.UNKNOWN):
        return False
    if op is aten.cat.default:
        return len(arguments(node)["tensors"]) <= inductor_settings().max_pointwise_cat_inputs
    return is_view(node) or _is_plain(node)


def _is_plain(node: Node) -> bool:
    """Inductor generates no code for complex or sparse tensors."""
    values = (tensor for n in (node, *node.all_input_nodes) for tensor in tensors(n))
    return all(tensor.layout == torch.strided and not tensor.is_complex() for tensor in values)


def kind_of(node: Node) -> Kind:
    op = node.target
    if not isinstance(op, OpOverload) or is_view(node) or not tensors(node):
        return Kind.OTHER
    if is_pointwise(node):
        return Kind.INLINED if _is_plain(node) else Kind.OTHER
    given = [operand for operand in operands(node) if is_tensor(operand)]
    if not given:
        return _kind_of_factory(node)
    if not is_fusible(node):
        return Kind.OTHER
    if written(node) or not is_tensor(node) or _reads_many_for_one(op):
        return Kind.STORED
    if hasattr(aten, f"{bare_name(op)}_"):
        # A scatter of a number into a constant tensor becomes a comparison.
        is_one_hot = op is aten.scatter.value and given[0].target is aten.full.default
        return Kind.INLINED if is_one_hot else Kind.UPDATE
    if op is aten.cat.default:  # each part is computed into its place in the result
        return Kind.STORED
    return Kind.LOOKUP if any(value(n).dtype == torch.int64 for n in given) else Kind.INLINED


def _kind_of_factory(node: Node) -> Kind:
    if Effect.RANDOM not in effect_of(node):
        return Kind.INLINED if is_fusible(node) else Kind.OTHER
    is_mask = all(getattr(value(user), "dtype", None) == torch.bool for user in node.users)
    return Kind.MASK if is_mask and not inductor_settings().fallback_random else Kind.OTHER


def _reads_many_for_one(op: OpOverload) -> bool:
    is_windowed = "kernel_size" in parameters(op).names
    return torch.Tag.reduction in op.tags or is_windowed or lowerings.needs_stored_operands(op)


def moves_elements(node: Node) -> bool:
    """Whether the node reads an operand at another position than the one that it writes."""
    if not (isinstance(node.target, OpOverload) and node.args and is_tensor(node.args[0])):
        return False
    if is_pointwise(node):
        return node.target is aten.clone.default
    if is_view(node) and is_tensor(node) and numel(node) == numel(node.all_input_nodes[0]):
        return False
    return (is_view(node) or kind_of(node) is not Kind.UPDATE) and not _is_prefix(node)


def _is_prefix(node: Node) -> bool:
    """Whether a slice keeps the leading columns, or the leading rows of a single matrix."""
    named = arguments(node)
    if not named.keys() >= {"dim", "start", "step"}:
        return False
    sizes = [guess_size(size) for size in shape(node)]
    dim = named["dim"] % len(sizes)
    is_simple = dim == len(sizes) - 1 or math.prod(sizes[:dim]) == 1
    return is_simple and named["start"] in (None, 0) and named["step"] == 1


def is_slow_on_a_cpu(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and lowerings.is_slow_on_a_cpu(node.target)
