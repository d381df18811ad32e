"""Finds a compile's symbolic sizes in a call's arguments, and makes new ones for another."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from fxgraft.graph import size_key
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.subgraphs import graph_modules

Arguments = Sequence[Any]


class Symbols:
    """Where each symbol of these example inputs stands."""

    def __init__(self, examples: Arguments) -> None:
        self._places: dict[str, tuple[int, int]] = {}
        self.hints: dict[str, int] = {}
        for position, example in enumerate(examples):
            for index, size in enumerate(_numbers(example)):
                if getattr(symbol := size_key(size), "is_Symbol", False) and size.node.has_hint():
                    self._places.setdefault(symbol.name, (position, index))
                    self.hints[symbol.name] = int(size.node.hint)

    def of(self, args: Arguments) -> dict[str, int]:
        return {name: _numbers(args[at])[index] for name, (at, index) in self._places.items()}


def _numbers(argument: Any) -> Sequence[Any]:
    if not isinstance(argument, torch.Tensor):
        return [argument] if isinstance(argument, (int, torch.SymInt)) else []
    is_strided = argument.layout == torch.strided
    return [*argument.shape, *argument.stride()] if is_strided else argument.shape


def has_other_symbols(old: Arguments, new: Arguments) -> bool:
    envs = [{x.node.shape_env for x in each if isinstance(x, torch.SymInt)} for each in (old, new)]
    return envs[0] != envs[1]


def with_examples(gm: GraphModule, examples: Arguments) -> GraphModule:
    """A copy of a captured graph for a later compile, whose symbols are others."""
    gm = copy_graph(gm)
    for node in (node for module in graph_modules(gm) for node in module.graph.nodes):
        node.meta.pop("unbacked_bindings", None)
    for node, example in zip(gm.graph.find_nodes(op="placeholder"), examples):
        node.meta["example_value"] = example
    return gm


@contextlib.contextmanager
def tracing_again(
    examples: Arguments, args: Arguments
) -> Iterator[tuple[list[Any], Callable[[], Callable[[Arguments], bool]]]]:
    """Sets up a compile outside Dynamo, for a call whose ``args`` stand for the ``examples``.

    It yields new examples, symbolic where those were. It also yields a function to call after the
    compile, which gives a test of whether all that the compile has assumed holds for other calls.
    """
    env = ShapeEnv()
    mode = FakeTensorMode(shape_env=env)

    def guards() -> Callable[[Arguments], bool]:
        traced = [x if isinstance(x, (torch.Tensor, torch.SymInt, int)) else None for x in fresh]
        code = env.produce_guards_expression(traced, ignore_static=False)  # type: ignore[arg-type]
        return lambda args: not code or env.evaluate_guards_expression(code, args)

    with contextlib.ExitStack() as stack:
        for context in (compile_lock, _disable_current_modes(), torch.random.fork_rng(devices=[])):
            stack.enter_context(context)  # type: ignore[arg-type]
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        fresh = [_example(mode, f"t{i}", *pair) for i, pair in enumerate(zip(examples, args))]
        with tracing(TracingContext(mode)):
            yield fresh, guards


def _example(mode: Any, name: str, old: Any, real: Any) -> Any:
    source, env = LocalSource(name), mode.shape_env
    if isinstance(old, torch.SymInt) and real > 1:
        symbol = env.create_symbol(real, source, DimDynamic.DUCK)
        return env.create_symintnode(symbol, hint=real, source=source)
    if not isinstance(real, torch.Tensor):
        return real
    varies = [not isinstance(size_key(size), int) for size in old.shape]
    kinds = [DimDynamic.DUCK if is_symbolic else DimDynamic.STATIC for is_symbolic in varies]
    # A view's base would get symbols too, which no argument has.
    alone = real.detach().requires_grad_(real.requires_grad) if real._is_view() else real
    context: Any = StatelessSymbolicContext(dynamic_sizes=kinds)
    return mode.from_tensor(alone, source=source, symbolic_context=context)
