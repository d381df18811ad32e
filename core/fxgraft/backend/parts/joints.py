"""The rules for a call that stays as it was captured, as a custom Function does.

Its backward is its own, so the rows must stay apart there too. Both halves are traced as one graph
of ATen ops. A part then makes the same call, if that runs the same ops at the part's size.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from fxgraft.backend.expansion import call
from fxgraft.backend.parts.aliases import base_of
from fxgraft.backend.parts.rows import FILLS, RESHAPES, Ask, Member, Rows, Rules
from fxgraft.backend.parts.tracing import CAPTURED, UNDER, is_plain, tidy
from fxgraft.graph import (
    Effect,
    effect_of,
    is_call,
    is_tensor,
    may_draw,
    packet,
    shape,
    size_key,
    tensors,
    value,
)
from fxgraft.graph.calls import attribute, op_name
from fxgraft.graph.sizes import SYMBOLIC
from fxgraft.graph.subgraphs import graph_modules
from fxgraft.graph.values import is_scalar, plain_parts, tensors_in
from fxgraft.host.containment import is_fatal

aten = torch.ops.aten
_LINEAR = (aten._to_copy, aten.clone, aten.mul, aten.neg)
Shapes = Mapping[Node, Sequence[Any]]


class Unlike(Exception):
    """A call does something else at a part's size. Its rules refuse it from now on."""


class _Found(NamedTuple):
    member: Member
    rows: list[Any]
    """Where each of the joint graph's ops has them."""


class _Joint(NamedTuple):
    gm: GraphModule
    results: list[Node]
    gradients: list[list[Node]]
    """For each of the call's input nodes, the plain tensors of its gradient."""


class CallRules(Rules):
    def __init__(self, ask: Ask, may_draw: bool) -> None:
        super().__init__(ask, may_draw)
        self._joints: dict[Hashable, _Joint | None] = {}
        self._unlike: set[Hashable] = set()

    def effect_of(self, node: Node) -> Effect:
        if CAPTURED not in node.meta:
            return Effect.NONE if node.target is torch.tensor else effect_of(node)
        is_pure = node.meta[CAPTURED].may_be_pure and self._joint(node, {})
        return Effect.NONE if is_pure else Effect.UNKNOWN

    def following(self, node: Node, source: Node, rows: Any) -> Member | None:
        if CAPTURED not in node.meta:
            return super().following(node, source, rows)
        if _kind(node, {}) not in self._unlike and (found := self._find(node, source, rows)):
            return found.member
        why = f"{op_name(node.target)} works across the rows, or depends on their number"
        self.refusals[node, source, rows.dim] = why
        return None

    def confirm(self, node: Node, member: Member, shapes: Shapes) -> None:
        """``shapes`` are those of a part's operands. Raises Unlike."""
        found = self._find(node, *next(iter(member.inputs.items())))
        whole, part = self._joint(node, {}), self._joint(node, shapes)
        if not (found and part and whole and _spelled(part, found) == _spelled(whole, found)):
            self._unlike.add(_kind(node, {}))
            raise Unlike

    def _joint(self, node: Node, shapes: Shapes) -> _Joint | None:
        if (key := _kind(node, shapes)) not in self._joints:
            self._joints[key] = _traced(node, shapes)
        return self._joints[key]

    def _find(self, node: Node, source: Node, rows: Rows) -> _Found | None:
        operands = _operands(node)
        if source not in operands or self.effect_of(node) or not (joint := self._joint(node, {})):
            return None
        gm, results, gradients = joint
        given = dict(zip(operands, gm.graph.find_nodes(op="placeholder")))
        members = self.flood(given[source], rows, lambda n: is_call(n) and bool(tensors(n)))
        held: dict[Node, Any] = {
            s: own for m in members.values() for s, own in m.inputs.items() if not is_call(s)
        }
        held |= {given[source]: rows} | {n: member.result for n, member in members.items()}
        summed: set[Node] = set()
        for op in (op for op in gm.graph.nodes if is_call(op) and tensors(op)):
            own = members[op].inputs if op in members else {}
            terms = [n for n in (*op.args, *op.kwargs.values()) if isinstance(n, Node)]
            is_linear = sum(n in summed for n in terms) == 1 and op not in members
            is_linear &= bool(base_of(op)) or packet(op) in _LINEAR
            sources = [*filter(tensors, op.all_input_nodes)]
            if any(own.get(s) != held.get(s) or (s in summed and not is_linear) for s in sources):
                return None
            summed.update([op] * (is_linear or (op in members and held[op] is None)))
        for operand, parts in zip(node.all_input_nodes, gradients):
            wanted = held.get(given.get(operand))  # type: ignore[arg-type]
            if not all(held.get(n) == wanted if wanted else n in summed for n in parts):
                return None
        found = tuple(map(held.get, results))
        inputs = {operand: held[n] for operand, n in given.items() if n in held}
        if not all(found) or len(found) != len(_results(value(node))):
            return None
        member = Member(found[0] if is_tensor(node) else found, inputs)
        return _Found(member, [*map(held.get, _ops(gm))])


def _operands(node: Node) -> list[Node]:
    """The plain tensors and the sizes, which become the inputs of the traced graph."""
    return [
        source
        for source in node.all_input_nodes
        if isinstance(x := value(source), SYMBOLIC) or (torch.is_tensor(x) and is_plain(x))
    ]


def _results(result: Any) -> Sequence[Any]:
    return result if isinstance(result, (list, tuple)) else [result]


def _kind(node: Node, shapes: Shapes) -> Hashable:
    """Calls that are alike, as those of each layer are, share one trace."""

    def of(source: Node) -> Any:
        if source.op == "get_attr":
            return [body.code for body in graph_modules(attribute(source))]
        x, place = value(source), node.all_input_nodes.index(source)
        if not torch.is_tensor(x):
            return place, str(x)
        if not is_plain(x):
            return source
        return place, x.dtype, x.device, [*map(size_key, shapes.get(source, x.shape))]

    arguments = repr(map_arg((node.args, node.kwargs), of))
    return node.target, arguments, node.meta[UNDER], tuple(node.meta[CAPTURED].trained)


def _traced(node: Node, shapes: Shapes) -> _Joint | None:
    """None if the call fails at these shapes, or has an effect."""
    counts: list[int] = []

    def blank(source: Node, is_trained: bool) -> Any:
        if not torch.is_tensor(x := value(source)):
            return attribute(source) if source.op == "get_attr" else x
        made = x.new_empty(shapes.get(source, shape(source))) if is_plain(x) else x.detach()
        return made.requires_grad_(is_trained)

    def joint(*_: Any) -> list[Any]:
        results = _results(call(node, *map_arg((node.args, node.kwargs), values.__getitem__)))
        ends = [x for x in tensors_in(results) if x.requires_grad]
        trained = [x for x in values.values() if getattr(x, "requires_grad", False)]
        found: Sequence[Any] = ()
        if ends and trained:
            tangents = [*map(torch.ones_like, ends)]
            found = torch.autograd.grad(ends, trained, tangents, allow_unused=True)
        of = {id(x): plain_parts(own) for x, own in zip(trained, found) if own is not None}
        groups = [results, *(of.get(id(x), ()) for x in values.values())]
        counts.extend(map(len, groups))
        return [x for group in groups for x in group]

    try:
        values = {n: blank(n, t) for n, t in zip(node.all_input_nodes, node.meta[CAPTURED].trained)}
        with node.meta[UNDER].entered():
            gm = make_fx(joint)(*map(values.__getitem__, _operands(node)))
    except Exception as error:
        if is_fatal(error):
            raise
        return None
    tidy(gm)
    harmless = Effect.ASSERTS | Effect.OPAQUE
    if any(may_draw(op) or effect_of(op) & ~harmless for op in gm.graph.nodes):
        return None
    outputs: Any = iter(gm.graph.output_node().args[0])  # type: ignore[arg-type]
    results, *gradients = ([next(outputs) for _ in range(count)] for count in counts)
    return _Joint(gm, results, gradients)


def _ops(gm: GraphModule) -> list[Node]:
    return [node for node in gm.graph.nodes if not is_scalar(node)]


def _spelled(joint: _Joint, found: _Found) -> list[Any]:
    """All that the call does, but for the number of its rows."""
    places, spelled = {node: place for place, node in enumerate(_ops(joint.gm))}, []
    for node, rows in itertools.zip_longest(places, found.rows[: len(places)]):
        args, sizes = [*node.args], []
        if isinstance(rows, Rows) and is_tensor(node):
            sizes = [size for dim, size in enumerate(shape(node)) if dim != rows.dim]
            if packet(node) in (*RESHAPES, *FILLS, aten.expand):
                del args[(place := int(packet(node) not in FILLS)) : place + 1]
        arguments = map_arg((args, node.kwargs), lambda n: places.get(n, str(value(n))))
        spelled.append((packet(node), repr(arguments), str(sizes)))
    return spelled
