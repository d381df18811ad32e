"""Runs real tensors in the middle of a compile, and leaves no trace of having done so."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch._dispatch.python import no_python_dispatcher
from torch._guards import tracing
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule, traceback
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

from fxgraft.graph.values import plain_parts

inside_compile: ContextVar[bool] = ContextVar("fxgraft_inside_compile", default=False)
"""Whether real tensors are running under Inductor, which cannot start a second compile there."""


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Step out of the compiler's modes. Grad mode is put back afterwards."""
    token = inside_compile.set(True)
    try:
        with (
            _python_dispatch._disable_current_modes(),
            no_python_dispatcher(),
            tracing(None),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            # A user's hooks must not see, count or offload these tensors.
            torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda t: t),
        ):
            yield
    finally:
        inside_compile.reset(token)


@contextlib.contextmanager
def after_autograd() -> Iterator[None]:
    """Such a graph spells out its casts and its backward."""
    with torch.no_grad(), torch._C._DisableAutocast():
        yield


@contextlib.contextmanager
def before_autograd() -> Iterator[None]:
    """Such a graph switches grad mode and autocast, and may fail before it switches back."""
    devices = ["cpu", *filter(None, [getattr(torch.accelerator.current_accelerator(), "type", "")])]
    states = {d: (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices}
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        for device, (enabled, dtype) in states.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


@contextlib.contextmanager
def borrowed_random_state(devices: Collection[torch.device]) -> Iterator[None]:
    """Every such block draws the same numbers, and the user's draws go on as if there were none."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(random.setstate, random.getstate())
        if numpy := sys.modules.get("numpy"):
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        for device in devices:
            if device.type not in ("cpu", "meta"):
                module = torch.get_device_module(device)
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        yield


def _seeded(seed: torch.Tensor) -> dict[str, Any]:
    return {"generator": torch.Generator(seed.device).manual_seed(int(seed)), "device": seed.device}


def _random(size: Any, seed: torch.Tensor, mode: str, **unused: Any) -> torch.Tensor:
    return getattr(torch, mode)(size, dtype=torch.float32, **_seeded(seed))


def _randint(low: int, high: int, size: Any, seed: torch.Tensor) -> torch.Tensor:
    return torch.randint(low, high, size, **_seeded(seed))


SEEDED_DRAWS: dict[str, Callable[..., torch.Tensor]] = {
    "inductor_random": _random,
    "inductor_randint": _randint,
}
"""By op name. torch's eager versions ignore the seed, so a copy of such a draw would draw anew."""


def captured_value(description: Any, captured: Sequence[Any]) -> Any:
    """The input of Dynamo's graph, or the part of one, that AOTAutograd's descriptor names."""
    kind = type(description).__name__
    if kind == "PlainAOTInput":
        return captured[description.idx] if description.idx < len(captured) else None
    if kind == "SubclassGetAttrAOTInput":
        return getattr(captured_value(description.base, captured), description.attr, None)
    if kind in ("ViewBaseAOTInput", "SyntheticBaseAOTInput"):
        view = captured_value(description.base_of, captured)
        return view if getattr(view, "_base", None) is None else view._base
    return None


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The plain, dense tensors that hold a tensor's numbers."""
    return [x if x.layout == torch.strided else x.to_dense() for x in plain_parts(tensor)]


def is_subclass(value: Any) -> bool:
    return _python_dispatch.is_traceable_wrapper_subclass(value)


def compile_lowering(target: Any, args: Any, kwargs: Any) -> Callable[[list[Any]], Any]:
    """Have Inductor generate code for one call of a lowering, at the sizes of these arguments.

    The result takes the tensors among the arguments.
    """
    from torch._inductor import config
    from torch._inductor.debug import DebugContext
    from torch._inductor.graph import GraphLowering
    from torch._inductor.virtualized import V

    mode, graph = FakeTensorMode(shape_env=ShapeEnv()), Graph()
    fakes = []

    def placeholder(tensor: torch.Tensor) -> Any:
        with mode:
            like = {"dtype": tensor.dtype, "device": tensor.device}
            fakes.append(torch.empty_strided(tensor.shape, tensor.stride(), **like))  # type: ignore[arg-type]
        node = graph.placeholder(f"arg{len(fakes)}")
        node.meta["val"] = fakes[-1]
        return node

    args, kwargs = pytree.tree_map_only(torch.Tensor, placeholder, (args, kwargs))
    call = graph.call_function(target, args, kwargs)
    call.meta["val"] = None  # torch 2.11 looks it up on every output
    graph.output((call,))
    gm = GraphModule(torch.nn.Module(), graph)
    plain = {"cpp_wrapper": False, "max_autotune": False, "max_autotune_gemm": False}
    with (
        config.patch(plain),
        traceback.preserve_node_meta(False),
        V.set_fake_mode(mode),
        V.set_debug_handler(DebugContext()),
    ):
        lowering = GraphLowering(gm, fakes, shape_env=mode.shape_env, is_inference=True)
        with V.set_graph_handler(lowering):
            lowering.run(*fakes)
            module = lowering.compile_to_module()
    return lambda tensors: module.call(tensors)[0]
