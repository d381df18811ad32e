"""Runs ops on fake tensors: to recompute the metadata of nodes, or to try a function out."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.fx.experimental import symbolic_shapes

from fxgraft.errors import FxgraftError
from fxgraft.graph.aliasing import storages
from fxgraft.graph.calls import attribute, is_lowering
from fxgraft.graph.modes import under_mode_of
from fxgraft.graph.sizes import same_size, size_hint
from fxgraft.graph.values import summary, tensors_in
from fxgraft.inductor.internals.fakes import (
    FakeTensor,
    FakeTensorMode,
    detect_fake_mode,
    enable_python_dispatcher,
)
from fxgraft.inductor.internals.nodes import tensor_meta

VERBATIM = "fxgraft_verbatim"
"""In ``meta``, marks a pre_grad call that has no ATen spelling, with a summary of its inputs."""


class BadGraph(FxgraftError):
    """An edit is impossible, or has left a graph that cannot run. ``node`` is where, if known."""

    def __init__(self, message: str, node: Node | None = None) -> None:
        super().__init__(message)
        self.node = node


def interchangeable(old: Any, new: Any) -> bool:
    """Whether a value can stand in for another, as far as kinds and sizes tell."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        same_kind = (old.dtype, old.device) == (new.dtype, new.device)
        return same_kind and same_size(old.shape, new.shape)
    if isinstance(old, (int, torch.SymInt)) and isinstance(new, (int, torch.SymInt)):
        return same_size([old], [new])
    return type(old) is type(new)


def evaluate(node: Node) -> Any:
    """Set and return ``node.meta["val"]``, computed from the values of the node's inputs."""
    inputs = [n.meta.get("val") for n in node.all_input_nodes]
    with _under_mode_of_values(
        inputs or [n.meta.get("val") for n in node.graph.find_nodes(op="placeholder")]
    ):
        _store(node, _run(node))
    return node.meta["val"]


def recompute(gm: GraphModule, trusted: Mapping[Node, Any], edited: Collection[Node]) -> None:
    """Refresh the metadata of the ``edited`` nodes and of all that follows from them.

    ``trusted`` holds the values from before the edit. They replace whatever a pass wrote.
    """
    stale: set[Node] = set()
    inputs = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
    with _under_mode_of_values(inputs):
        for node in gm.graph.nodes:
            if node.op in ("placeholder", "output"):
                continue
            if node not in edited and stale.isdisjoint(node.all_input_nodes):
                if node in trusted:
                    node.meta["val"] = trusted[node]
                continue
            try:
                value = _run(node)
            except Exception as error:
                reason = str(error).partition("\n")[0]
                raise BadGraph(f"{node.name} ({node.target}) cannot run: {reason}", node) from error
            if node in trusted and _can_keep(trusted[node], value, node):
                node.meta["val"] = trusted[node]
            elif not isinstance(value, torch.nn.Module):
                _store(node, value)
                stale.add(node)


@contextlib.contextmanager
def _under_mode_of_values(values: Sequence[Any]) -> Iterator[None]:
    mode = detect_fake_mode(values) or FakeTensorMode(allow_non_fake_inputs=True)
    # Restores the grad mode too, which a graph from before autograd may switch.
    with mode, enable_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
        yield


def _value(node: Node) -> Any:
    if node.op == "get_attr" and "val" not in node.meta:
        return _run(node)
    return node.meta.get("val")


def _is_saved_rng_state(node: Node) -> bool:
    """torch's partitioner may give it a symbolic length, which the backward's input has too."""
    source: Any = node.args[0] if node.args else None
    name = getattr(getattr(source, "target", None), "__name__", "")
    return name == "run_and_save_rng_state" and node.args[1:] == (0,) and "val" in node.meta


def _run(node: Node) -> Any:
    if _is_saved_rng_state(node):
        return node.meta["val"]
    if VERBATIM in node.meta:
        # It may have effects, so it runs again only if its inputs are of another kind.
        inputs = [source.meta.get("val") for source in node.all_input_nodes]
        if node.meta[VERBATIM] == summary(inputs):
            return node.meta["val"]
    with under_mode_of(node):
        if node.meta.get("unbacked_bindings") and isinstance(node.meta.get("val"), torch.Tensor):
            return _with_learned_sizes(node)
        return _call(node)


def _with_learned_sizes(node: Node) -> torch.Tensor:
    """Each run names a size that depends on data anew, while the node's users keep the old name."""
    old = node.meta["val"]
    with old.fake_mode.shape_env.ignore_fresh_unbacked_symbols():
        new = _call(node)
    if not isinstance(new, torch.Tensor) or (new.dtype, new.ndim) != (old.dtype, old.ndim):
        return new
    sizes = zip(old.shape, new.shape)
    is_alike = all(size_hint(a) is None or same_size([a], [b]) for a, b in sizes)
    return old if is_alike else new


def call_node(node: Node, value_of: Callable[[Node], Any]) -> Any:
    """Make the node's call, under a fake mode, with ``value_of`` each of its inputs."""
    mode = detect_fake_mode()
    assert mode is not None
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    target: Any = node.target
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    if node.op != "call_function":
        target = attribute(node)
    if node.op == "get_attr":
        return mode.from_tensor(target, static_shapes=True) if torch.is_tensor(target) else target
    if node.op == "call_module":
        state = (*target.named_parameters(), *target.named_buffers())
        fakes: Any = {name: mode.from_tensor(tensor, static_shapes=True) for name, tensor in state}
        return torch.func.functional_call(target, fakes, args, kwargs)
    if is_lowering(target):
        # A lowering takes Inductor IR, so only its declared metadata can be run.
        target = getattr(target, "_inductor_lowering_output_metadata_fn", None)
        if target is None:
            return node.meta["val"]
    if getattr(target, "__name__", "") == "control_deps":
        target, args = args[1], args[2:]  # torch 2.11 cannot run it, and its value is its body's
    return target(*args, **kwargs)


def _call(node: Node) -> Any:
    mode = detect_fake_mode()
    assert mode is not None
    if mode.shape_env is None:
        return call_node(node, _value)
    if node.meta.get("unbacked_bindings"):
        # A second run would mint new symbols for sizes that the rest of the graph has named.
        with mode.shape_env.ignore_fresh_unbacked_symbols():
            call_node(node, _value)
        return node.meta["val"]
    value = call_node(node, _value)
    if bindings := symbolic_shapes.compute_unbacked_bindings(mode.shape_env, value):
        node.meta["unbacked_bindings"] = bindings
    return value


def _store(node: Node, value: Any) -> None:
    node.meta["val"] = value
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        node.meta["tensor_meta"] = tensor_meta(value)
    else:
        node.meta.pop("tensor_meta", None)


def _can_keep(old: Any, new: Any, node: Node) -> bool:
    """Whether the node's users need no second look.

    Inductor reads aliasing from fake storages, so a view must follow its base to a new one.
    """
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return False
    if not (old.layout == new.layout == torch.strided):
        return False
    read = storages([source.meta.get("val") for source in node.all_input_nodes])
    return (
        not old._is_view()
        and read.isdisjoint(storages([old, new]))
        and interchangeable(old, new)
        and same_size(old.stride(), new.stride())
    )


def fake_mode_of(values: Iterable[Any]) -> FakeTensorMode:
    fakes = (t for value in values for t in tensors_in(value) if isinstance(t, FakeTensor))
    return next((fake.fake_mode for fake in fakes), None) or FakeTensorMode(
        allow_non_fake_inputs=True
    )


def blank(value: Any) -> Any:
    """Under a fake mode: a tensor like ``value`` that shares neither storage nor history."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.layout != torch.strided:
        return value.detach()
    return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)


@contextlib.contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """Run on fake tensors, for a trial whose data-dependent sizes no graph will hold."""
    env = mode.shape_env
    trial = contextlib.nullcontext() if env is None else env.ignore_fresh_unbacked_symbols()
    # torch logs a traceback for each op that raises, and a trial expects some to.
    log, mute = logging.getLogger(FakeTensor.__module__), lambda record: not record.exc_info
    log.addFilter(mute)
    try:
        with mode, trial:
            yield
    finally:
        log.removeFilter(mute)
