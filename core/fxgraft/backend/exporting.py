"""Brings a graph from ``torch.export`` or ``make_fx`` into the form of Dynamo's, and back."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator

import torch
from torch._export.passes.lift_constants_pass import ConstantAttrMap, lift_constants_pass
from torch._ops import OperatorBase
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import GraphModule, Node
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from fxgraft.backend.expansion import Expansion
from fxgraft.errors import FxgraftError
from fxgraft.graph import Mode, is_call, tensors
from fxgraft.graph.aliasing import MAY_WRITE
from fxgraft.graph.fakes import VERBATIM, blank
from fxgraft.graph.modes import MODE
from fxgraft.graph.subgraphs import graph_modules
from fxgraft.graph.values import tensors_in
from fxgraft.host.instruments import Edit, Instrument, Rejected, Site

aten = torch.ops.aten
_TRACE_LITTER = (aten._assert_tensor_metadata.default, aten.alias.default, aten.detach.default)
"""A tracer leaves these beside casts and saved values, where each would spoil a match."""


def to_captured(gm: GraphModule) -> None:
    inputs = list(gm.graph.find_nodes(op="placeholder"))
    if inputs and not any("val" in node.meta for node in inputs):
        raise FxgraftError(
            "this graph has no shapes or dtypes. Make it with torch.export.export or make_fx"
        )
    values = [value for node in gm.graph.nodes for value in tensors(node)]
    modes = {value.fake_mode if isinstance(value, FakeTensor) else None for value in values}
    if len(modes) > 1 and all(type(size) is int for value in values for size in value.shape):
        _fake_again(gm, inputs)  # a trace on real tensors makes each value in a mode of its own
    for module in graph_modules(gm):
        for node in list(reversed(module.graph.nodes)):
            if node.target in _TRACE_LITTER and not node.users and is_call(node.args[0]):
                module.graph.erase_node(node)
            elif "val" in node.meta:
                node.meta["example_value"] = node.meta.pop("val")


def _fake_again(gm: GraphModule, inputs: list[Node]) -> None:
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    with torch.no_grad(), mode:
        values = [blank(node.meta.get("val")) for node in inputs]
        FakeTensorProp(gm, mode).run(*values, enable_io_processing=False)


def _in_aten_ops(gm: GraphModule) -> torch.fx.Graph:
    """A pass may call torch's Python functions, which an exported program cannot hold."""
    return Expansion(gm.graph, Mode.current(), {}).graph


def from_captured(gm: GraphModule) -> None:
    for module in graph_modules(gm):
        if not all(map(_is_exportable, module.graph.nodes)):
            module.graph = _in_aten_ops(module)
        for node in module.graph.nodes:
            if "example_value" in node.meta:
                node.meta["val"] = node.meta.pop("example_value")
            if is_call(node):
                node.meta.setdefault("val", None)
            for key in (MODE, VERBATIM, MAY_WRITE):
                node.meta.pop(key, None)
        module.recompile()


def _is_exportable(node: Node) -> bool:
    if node.op != "call_function":
        return node.op != "call_method"
    result = node.meta.get("val", node.meta.get("example_value"))
    is_arithmetic = node.target is operator.getitem or not tensors_in(result)
    return isinstance(node.target, OperatorBase) or is_arithmetic


class Exportable(Instrument):
    """Fails a plugin whose edit would have to stay a call of Python code."""

    @contextlib.contextmanager
    def around_stage(self, site: Site, gm: GraphModule) -> Iterator[None]:
        self._gm = gm
        self._edits: list[Edit] = []
        yield

    def after_edit(self, site: Site, edit: Edit) -> None:
        self._edits.append(edit)

    def before_commit(self, site: Site) -> None:
        edits, self._edits = self._edits, []
        for node in self._gm.graph.nodes:
            module = getattr(node.target, "__module__", None) or ""
            is_torchs = (
                module.partition(".")[0] in ("torch", "_operator") or node.op == "call_method"
            )
            is_own = not is_torchs or getattr(node.target, "__name__", "") == "apply"
            if edits and is_own and not _is_exportable(node):
                error = Rejected(
                    f"an exported program cannot hold a call of {node.target}. "
                    "Define it with torch.library.custom_op"
                )
                error.edit = next((edit for edit in edits if node in edit.came), edits[-1])
                raise error


def rebuilt(
    program: ExportedProgram, gm: GraphModule, signature: ExportGraphSignature
) -> ExportedProgram:
    """``program`` with this graph. Tensors that passes have added become its constants."""
    for node in gm.graph.find_nodes(op="get_attr"):
        node.meta.setdefault("nn_module_stack", {})
    added = lift_constants_pass(gm, signature, ConstantAttrMap())
    for spec, result in zip(signature.output_specs, gm.graph.output_node().args[0]):  # type: ignore[arg-type]
        if isinstance(result, Node):
            spec.arg.name = result.name
    gm.recompile()
    return program._update(gm, signature, constants={**program.constants, **added})
