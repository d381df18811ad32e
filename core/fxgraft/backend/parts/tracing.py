"""Restates a captured graph as the ATen ops of its forward, for autograd to differentiate.

A call that such ops cannot stand for stays as it was captured: a custom Function, another
higher-order op, a call on a tensor subclass, or a function from outside torch. A plain checkpoint
is taken apart, since a plan in parts recomputes in its own way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses import FakeTensor
from torch.fx import GraphModule, Interpreter, Node, Proxy
from torch.fx.experimental.proxy_tensor import (
    disable_proxy_modes_tracing,
    get_proxy_mode,
    make_fx,
    track_tensor_tree,
)
from torch.fx.experimental.symbolic_shapes import rebind_unbacked
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_map_only

from fxgraft.backend.expansion import TORCH_MODULES, call
from fxgraft.backend.parts.aliases import BASE, WHOLE, make_out_of_place
from fxgraft.backend.parts.decompositions import decompositions
from fxgraft.backend.pieces.facts import example, is_number, memory_of
from fxgraft.graph import (
    Mode,
    effect_of,
    is_call,
    learns_a_size,
    same_size,
    shape,
    unpacked,
    written,
)
from fxgraft.graph.calls import attribute
from fxgraft.graph.fakes import fake_mode_of
from fxgraft.graph.sizes import SYMBOLIC
from fxgraft.graph.values import leaves, tensors_in

aten = torch.ops.aten
ORIGIN = "fxgraft_origin"
"""In ``meta``, the place of the captured node that an op comes from."""
CAPTURED = "fxgraft_captured"
"""In ``meta``, the ``Captured`` of a call that stays as it was."""
UNDER = "fxgraft_under"
"""In ``meta``, the mode that such a call needs, or a write under ``no_grad``."""
LABELS = ("stack_trace", "nn_module_stack", "custom", "autograd_backward")
_OF_AUTOGRAD = ("requires_grad_", "detach_", "retain_grad", "register_hook", "backward")


class NoParts(Exception):
    """Its text says why the graph cannot be run in parts."""


class Captured(NamedTuple):
    trained: Sequence[bool]
    """For each of the call's input nodes, whether it requires a gradient."""
    may_be_pure: bool


def traced(gm: GraphModule, examples: Sequence[Any]) -> GraphModule:
    """``examples`` are fake, and their mode is entered. Raises NoParts."""
    tracer, fakes = _Tracer(gm, set()), fake_mode_of(examples)
    fakes.epoch += 1  # else an input remembers the size that was learned from it
    with (mode := Mode.current()).entered():
        forward = make_fx(tracer.run, decomposition_table=decompositions())(*examples)
        if Mode.current() != mode:
            raise NoParts("it leaves grad mode or autocast changed")
    graph = forward.graph
    _undo_saves(graph.find_nodes(op="call_function", target=aten.detach.default), tracer.inner)
    for node in graph.find_nodes(op="call_function", target=aten.lift_fresh_copy.default):
        _spell_out(node, forward)
    tidy(forward)
    if any(torch.is_tensor(attribute(node)) for node in graph.find_nodes(op="get_attr")):
        raise NoParts("it holds a constant tensor")
    return forward


def tidy(gm: GraphModule) -> None:
    for node in [*gm.graph.nodes]:
        make_out_of_place(node)
    for node in gm.graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if same_size(shape(node), shape(node.all_input_nodes[0])):  # as in ``x[:, 0]``
            node.target, node.args, node.kwargs = aten.alias.default, node.args[:1], {}
    for node in gm.graph.find_nodes(op="call_function", target=aten.slice_scatter.default):
        if same_size(shape(node), shape(node.args[1])):  # type: ignore[arg-type]
            node.target, node.args, node.kwargs = aten.clone.default, node.args[1:2], {}
    for node in reversed([*gm.graph.nodes]):
        if not (node.users or node.op in ("placeholder", "output") or must_run(node)):
            gm.graph.erase_node(node)


def must_run(node: Node) -> bool:
    is_call_with_effect = unpacked(node) is None and effect_of(node)
    return CAPTURED in node.meta or learns_a_size(node) or bool(is_call_with_effect)


def is_plain(tensor: torch.Tensor) -> bool:
    is_fake = type(tensor) is FakeTensor or is_functorch_wrapped_tensor(tensor)
    return is_fake and tensor.layout == torch.strided


class _Tracer(Interpreter):
    def __init__(self, gm: GraphModule, inner: set[Node], outer: _Tracer | None = None) -> None:
        """An ``outer`` one has met the checkpoint that has this body."""
        super().__init__(gm)
        self.extra_traceback, self.inner = False, inner
        """The ops of a backward that the graph runs itself, as ``torch.func.grad`` does."""
        self._trains: bool = outer._trains if outer else torch.is_grad_enabled()
        self._place: int = outer._place if outer else 0
        self._places = {} if outer else {node: place for place, node in enumerate(gm.graph.nodes)}

    def fetch_args_kwargs_from_env(self, node: Node) -> tuple[Any, Any]:
        """The ops will run with gradients on, so ``no_grad`` must show in them."""
        arguments = super().fetch_args_kwargs_from_env(node)
        if torch.is_grad_enabled() or not self._trains or not is_call(node):
            return arguments
        return tree_map_only(
            torch.Tensor, lambda x: x.detach() if x.requires_grad and is_plain(x) else x, arguments
        )

    def run_node(self, node: Node) -> Any:
        self._place = self._places.get(node, self._place)
        if _is_plain_checkpoint(node):
            body, *args = super().fetch_args_kwargs_from_env(node)[0]
            return _Tracer(body, self.inner, self).run(*args)
        graph = get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        last = graph._root.prev
        result = self._keep(node) if _must_stay(node) else super().run_node(node)
        rebind_unbacked(TracingContext.get().fake_mode.shape_env, node, result)  # type: ignore[union-attr]
        if not self._trains and is_call(node) and any(map(_has_history, tensors_in(result))):
            raise NoParts("it turns gradients on")
        is_inner = getattr(node.target, "__name__", "") == "_autograd_grad"
        while (last := last.next).op != "root":
            last.meta |= {key: node.meta[key] for key in LABELS if key in node.meta}
            last.meta[ORIGIN] = self._place
            self.inner.update([last] * is_inner)
            if not torch.is_grad_enabled() and written(last):
                last.meta.setdefault(UNDER, Mode(False))
        return result

    def _keep(self, node: Node) -> Any:
        tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        arguments = super().fetch_args_kwargs_from_env(node)
        if any(map(is_functorch_wrapped_tensor, given := tensors_in(arguments))):
            raise NoParts(f"it calls {_name(node)} inside a torch.func transform")

        def proxy(item: Any) -> Any:
            if isinstance(item, GraphModule):
                tracer.root.register_module(name := f"body_{len(tracer.graph.nodes)}", item)
                return tracer.create_proxy("get_attr", name, (), {})
            return (
                tracer.unwrap_proxy(item) if isinstance(item, (torch.Tensor, *SYMBOLIC)) else item
            )

        proxies, versions = map_aggregate(arguments, proxy), _versions(given)
        pairs = zip(leaves(proxies), leaves(arguments))
        values = {each.node: value for each, value in pairs if isinstance(each, Proxy)}
        trained = {source: getattr(x, "requires_grad", False) for source, x in values.items()}
        with disable_proxy_modes_tracing():
            result = call(node, *arguments)
        kept = tracer.create_proxy(node.op, node.target, *proxies)
        new, memory = kept.node, memory_of(result)
        bases = [source for source, x in values.items() if not memory.isdisjoint(memory_of(x))]
        if node.target is torch.autograd.grad:
            needed = new.kwargs.get("inputs") or new.args[1]
        else:
            is_odd = len(bases) > 1 or not memory or _versions(given) != versions
            needed = new.all_input_nodes * (is_odd or _acts_on_operands(node))
        for source in leaves(needed):
            source.meta[WHOLE] = True
        is_foreign = isinstance(node.target, HigherOrderOperator) and not _is_function(node)
        captured = Captured([*map(trained.get, new.all_input_nodes)], not (needed or is_foreign))  # type: ignore[list-item]
        new.meta |= {CAPTURED: captured, UNDER: Mode.current()} | dict(zip([BASE], bases))
        return track_tensor_tree(result, kept, constant=None, tracer=tracer)


def _must_stay(node: Node) -> bool:
    target: Any = node.target
    if isinstance(target, HigherOrderOperator):
        return True
    operands = tensors_in([*map(example, (node, *node.all_input_nodes))])
    if node.op not in ("call_function", "call_method") or not operands or is_number(example(node)):
        return False
    if _name(node) == "getitem" and not torch.is_tensor(example(node.all_input_nodes[0])):
        return False
    if target in _OF_AUTOGRAD or node.kwargs.get("requires_grad"):
        return True
    module = getattr(target, "__module__", None) or ""
    is_known = isinstance(target, (str, OpOverload, OpOverloadPacket)) or target is getattr
    is_known |= module in TORCH_MODULES or "_functorch" in module
    return not (is_known and all(map(is_plain, operands)))


def _acts_on_operands(node: Node) -> bool:
    """Whether it may put a hook on one, or write it with no trace."""
    if isinstance(node.target, HigherOrderOperator):
        return "triton" in _name(node) or "hook" in _name(node)
    return node.target in _OF_AUTOGRAD or "hook" in _name(node)


def _is_function(node: Node) -> bool:
    return _name(node) == "autograd_function_apply"


def _is_plain_checkpoint(node: Node) -> bool:
    """Not one with a policy, which must hold."""
    if _name(node) != "tag_activation_checkpoint":
        return False
    return "_checkpoint_context_fn" not in attribute(node.all_input_nodes[0]).meta


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", str(node.target))


def _versions(tensors: Sequence[torch.Tensor]) -> list[Any]:
    """An inference tensor has none, so it counts as written."""
    return [object() if x.is_inference() else x._version for x in tensors]


def _has_history(tensor: torch.Tensor) -> bool:
    is_new = torch.is_grad_enabled() and tensor.grad_fn is not None
    return is_new and not is_functorch_wrapped_tensor(tensor)


def _undo_saves(detaches: Sequence[Node], inner: set[Node]) -> None:
    """Autograd detaches a result to save it, and gives it its history back for the backward."""
    for node in reversed(detaches):
        if node in inner or inner.issuperset(node.users):
            node.replace_all_uses_with(node.args[0])  # type: ignore[arg-type]
            node.graph.erase_node(node)


def _spell_out(node: Node, forward: GraphModule) -> None:
    constant = getattr(forward, str(node.all_input_nodes[0].target), None)
    if type(constant) is torch.Tensor:
        with torch.utils._python_dispatch._disable_current_modes():
            node.target, node.args = torch.tensor, (constant.tolist(),)
        node.kwargs = {"dtype": constant.dtype, "device": constant.device}
