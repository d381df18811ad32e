"""Expands one of Dynamo's graphs into ATen ops, call by call, and collapses it afterwards.

A call that ATen ops cannot stand for exactly is copied as it is: a higher-order op, a switch of
grad mode or autocast, ``item``, anything on a tensor subclass, a function that Dynamo was told
to allow. Nothing is run but single ops on fake tensors, and Dynamo's own values are kept.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from fxgraft.graph.aliasing import MAY_WRITE
from fxgraft.graph.fakes import VERBATIM, blank, fake_mode_of, faking
from fxgraft.graph.modes import MODE, Mode, ModeTracker, mode_of
from fxgraft.graph.sizes import same_size
from fxgraft.graph.values import leaves, summary, tensors_in
from fxgraft.inductor.recording import Recording, Untraceable, Writer, record, signature

TORCH_MODULES = {"torch", "torch._tensor", "torch.functional", "torch.nn.functional", "_operator"}
TORCH_MODULES |= {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft")}
CHANGE_METADATA = {"as_strided_", "detach_", "resize_", "resize_as_", "set_", "squeeze_", "t_"}
CHANGE_METADATA |= {"swapaxes_", "swapdims_", "transpose_", "unsqueeze_"}
_OURS = ("val", "tensor_meta", MODE, VERBATIM, MAY_WRITE)


class _Group(NamedTuple):
    """The ATen nodes of one call, as they were first written."""

    original: Node
    inputs: dict[Node, Node]
    members: list[tuple[Node, Any, Any]]
    result: Node


class Expansion:
    def __init__(self, original: Graph, mode: Mode, recordings: dict[Hashable, Any]) -> None:
        """``recordings`` is shared by the graphs of a compile: layers repeat their calls."""
        self.original, self.graph = original, Graph()
        self.graph._codegen = original._codegen
        self._recordings = recordings
        self._writer = Writer(self.graph)
        self._copies: dict[Node, Node] = {}
        self._groups: list[_Group] = []
        self._reshaped = _reshaped_in_place(original)
        modes = ModeTracker(mode)
        for node in original.nodes:
            mode = modes.step(node)
            self._copies[node] = self._expand(node, mode) or self._copy(node, mode)
            self._writer.know(self._copies[node])

    def _copy(self, node: Node, mode: Mode) -> Node:
        copy = self.graph.node_copy(node, self._copies.__getitem__)
        copy.meta |= {"val": _example(node), MODE: mode}
        is_part = node.target is operator.getitem and isinstance(
            _example(node.args[0]), tuple | list
        )
        if node.op.startswith("call") and not is_part:
            copy.meta[VERBATIM] = summary([n.meta["val"] for n in copy.all_input_nodes])
            copy.meta[MAY_WRITE] = _may_write(node)
        return copy

    def _expand(self, node: Node, mode: Mode) -> Node | None:
        tensors = tensors_in([_example(n) for n in (node, *node.all_input_nodes)])
        if not _is_torch_call(node) or not all(map(self._is_plain, tensors)):
            return None
        inputs = {source: self._copies[source] for source in node.all_input_nodes}
        values, recording = self._record(node, inputs, mode)
        if recording is None or not _same_kind(recording.result, _example(node)):
            return None
        last = recording.calls[-1]
        if [id(t) for t in tensors_in(last.result)] != [
            id(t) for t in tensors_in(recording.result)
        ]:
            return None
        try:
            self._writer.write(recording, zip(values, inputs.values()))
        except Untraceable:
            return None
        members = self._writer.written
        while members[-1].target is not last.op:  # Dynamo's graph has its own getitems
            self.graph.erase_node(members.pop())
        meta = {key: value for key, value in node.meta.items() if key != "example_value"}
        for member in members:
            member.meta = meta | member.meta | {MODE: mode}
        members[-1].meta["val"] = _example(node)
        written = [(member, member.target, (member.args, member.kwargs)) for member in members]
        self._groups.append(_Group(node, inputs, written, members[-1]))
        return members[-1]

    def _is_plain(self, tensor: torch.Tensor) -> bool:
        return (
            type(tensor) is FakeTensor
            and tensor.layout == torch.strided
            and id(tensor) not in self._reshaped
        )

    def _record(
        self, node: Node, inputs: dict[Node, Node], mode: Mode
    ) -> tuple[list[Any], Recording | None]:
        order = {source: (index, inputs[source]) for index, source in enumerate(inputs)}
        key = (node.target, mode, signature(map_arg((node.args, node.kwargs), order.__getitem__)))
        if key in self._recordings:
            return self._recordings[key]
        values: dict[Node, Any] = {}
        recording = None
        fake_mode = fake_mode_of(_example(n) for n in (node, *inputs))
        with contextlib.suppress(Exception), faking(fake_mode), mode.entered():
            values = {source: blank(_example(source)) for source in inputs}
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            recording = record(lambda: call(node, args, kwargs))
        if recording and not (recording.faithful and recording.calls):
            recording = None
        found = list(values.values()), recording
        # Calls that shared the values between their ops would seem to alias.
        if recording is None or len(recording.calls) == 1:
            self._recordings[key] = found
        return found

    def collapse(self, graph: Graph) -> None:
        """Make the edited graph one that AOTAutograd takes, with untouched calls as they were."""
        by_name = {node.name: node for node in graph.nodes}  # a rollback makes new nodes
        for group in self._groups:
            _restore(graph, group, by_name)
        pairs = zip(*(g.find_nodes(op="placeholder") for g in (graph, self.original)))
        for new, old in pairs:
            if hasattr(old, "_dynamo_source"):  # AOTAutograd guards on aliased inputs with it
                new._dynamo_source = old._dynamo_source
        dynamos = {id(_example(node)) for node in self.original.nodes}
        for node in graph.nodes:
            if (found := node.meta.get("val")) is not None and "example_value" not in node.meta:
                node.meta["example_value"] = found if id(found) in dynamos else _with_history(node)
        for node in graph.nodes:
            for key in _OURS:
                node.meta.pop(key, None)


def _with_history(node: Node) -> Any:
    """A value that was computed below autograd. It requires a gradient wherever it might."""
    given = tensors_in([_example(source) for source in node.all_input_nodes])
    mode, is_detached = mode_of(node), node.target is torch.ops.aten.detach.default
    if is_detached or not (mode and mode.grad and any(tensor.requires_grad for tensor in given)):
        return node.meta["val"]

    def marked(leaf: Any) -> Any:
        if not (torch.is_tensor(leaf) and (leaf.is_floating_point() or leaf.is_complex())):
            return leaf
        with faking(fake_mode_of([leaf])):
            return leaf if leaf.requires_grad else leaf.detach().requires_grad_()

    return map_aggregate(node.meta["val"], marked)


def _restore(graph: Graph, group: _Group, by_name: dict[str, Node]) -> None:
    """Put the original call back if its ops are as they were, whatever feeds them now."""
    now: dict[Node, Node] = {}
    for member, target, arguments in group.members:
        current = by_name.get(member.name)
        if current is None or current.target is not target:
            return
        old, new = leaves(arguments), leaves((current.args, current.kwargs))
        if len(old) != len(new) or list(arguments[1]) != list(current.kwargs):
            return
        for a, b in zip(old, new):
            if (now.setdefault(a, b) is not b) if isinstance(a, Node) else (a is not b and a != b):
                return
        now[member] = current
    members = [now[member] for member, _, _ in group.members]
    if any(user not in members for member in members[:-1] for user in member.users):
        return
    inputs = {old: now.get(new, by_name.get(new.name)) for old, new in group.inputs.items()}
    result = members[-1]
    if not all(isinstance(n, Node) and not n._erased and n < result for n in inputs.values()):
        return
    original = group.original
    result.op, result.target = original.op, original.target
    result.args, result.kwargs = map_arg((original.args, original.kwargs), inputs.__getitem__)
    for member in reversed(members[:-1]):
        graph.erase_node(member)


def _example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else None


def call(node: Node, args: Any, kwargs: Any) -> Any:
    """Makes the call of one of Dynamo's nodes."""
    target: Any = node.target
    if target == "contiguous":  # Python's binding skips the op when it has nothing to do
        return torch.ops.aten.contiguous.default(*args, **kwargs)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return target(*args, **kwargs)


def _is_torch_call(node: Node) -> bool:
    if node.meta.get("unbacked_bindings") or node.kwargs.get("requires_grad"):
        return False
    if isinstance(node.target, (OpOverload, OpOverloadPacket)):
        return bool(tensors_in([_example(n) for n in (node, *node.all_input_nodes)]))
    if not node.op.startswith("call") or not tensors_in(_example(node)):
        return False
    if node.op == "call_method" or node.target is operator.getitem:
        return isinstance(_example(node.args[0]), torch.Tensor)
    if node.target is getattr:
        return node.args[1] in ("T", "mT")
    return getattr(node.target, "__module__", None) in TORCH_MODULES


def _same_kind(ours: Any, dynamos: Any) -> bool:
    a, b = tensors_in(ours), tensors_in(dynamos)
    return len(a) == len(b) and all(
        x.dtype == y.dtype and same_size(x.shape, y.shape) for x, y in zip(a, b)
    )


def _reshaped_in_place(graph: Graph) -> set[int]:
    """The values that hold only their last shape, because Dynamo changed it in place."""
    found = set()
    for node in graph.nodes:
        name = str(getattr(node.target, "__name__", node.target)).partition(".")[0]
        if node.op.startswith("call") and name in CHANGE_METADATA and node.args:
            found.add(id(_example(node.args[0])))
    return found


def _may_write(node: Node) -> bool:
    tensors = tensors_in([_example(source) for source in node.all_input_nodes])
    if isinstance(node.target, HigherOrderOperator):
        # Dynamo ran the body, so a write in it would have moved a version counter.
        return "triton" in node.target.name() or any(
            t.is_inference() or t._version for t in tensors
        )
    is_query = _example(node) is not None and not tensors_in(_example(node))
    return bool(tensors) and not is_query and node.target is not getattr
