"""Finds a compile's symbolic sizes in a call's arguments, and makes new ones for another."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import AttrSource, LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    StatelessSymbolicContext,
    SubclassSymbolicContext,
)
from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes, is_traceable_wrapper_subclass

from fxgraft.errors import describe
from fxgraft.graph import Mode, guess_size, size_key
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.subgraphs import graph_modules
from fxgraft.graph.values import plain_parts
from fxgraft.inductor.meters import unseen

T = TypeVar("T")
Arguments = Sequence[Any]
Numbers = tuple[int, ...]
"""A call's sizes, at the ``Places`` of its graph."""
MOST_VARIANTS = 10
"""The compiles of one captured graph, for other sizes or other room."""


class Places:
    """Where these example inputs have sizes that vary."""

    def __init__(self, examples: Arguments) -> None:
        found = {
            (position, index): size
            for position, example in enumerate(examples)
            for index, size in enumerate(_numbers(example))
            if not isinstance(size_key(size), int)
        }
        self.numbering = {place: number for number, place in enumerate(found)}
        self.hints: Numbers = tuple(map(guess_size, found.values()))

    def of(self, args: Arguments) -> Numbers:
        return tuple(int(_numbers(args[at])[index]) for at, index in self.numbering)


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

    def among(self, places: Places, sizes: Numbers) -> dict[str, int]:
        found = ((name, places.numbering.get(place)) for name, place in self._places.items())
        return {name: self.hints[name] if at is None else sizes[at] for name, at in found}


def _numbers(argument: Any) -> Sequence[Any]:
    if not isinstance(argument, torch.Tensor):
        return [argument] * (isinstance(argument, (int, torch.SymInt)) and not _is_ragged(argument))
    is_strided = argument.layout == torch.strided
    sizes = [*argument.shape, *argument.stride()] if is_strided else argument.shape
    if not is_traceable_wrapper_subclass(argument):
        return sizes
    inner = (size for part in plain_parts(argument) for size in _numbers(part))
    return [*(1 if _is_ragged(size) else size for size in sizes), *inner]


def _is_ragged(size: Any) -> bool:
    """Such a size of a jagged tensor stands for no number."""
    return isinstance(size, torch.SymInt) and size.node.is_nested_int()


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


class Later:
    """A call, as a compile outside Dynamo needs it. It holds none of the call's tensors."""

    def __init__(self, examples: Arguments, args: Arguments) -> None:
        """The new ``examples`` are symbolic where these were."""
        self._env, self.sizes = ShapeEnv(), Places(examples).of(args)
        self._fakes = FakeTensorMode(shape_env=self._env)
        self._mode, self._context = Mode.current(), contextvars.copy_context()
        self.examples: list[Any] = []
        self._failure: str | None = None
        try:
            with _apart(), enable_python_dispatcher():
                pairs = enumerate(zip(examples, args))
                self.examples = [_example(self._fakes, f"t{i}", *pair) for i, pair in pairs]
        except Exception as error:  # the call itself has a compile that serves it
            self._failure = describe(error)

    def compile(self, work: Callable[[], T]) -> T:
        """With the call's modes and settings, also on autograd's thread."""
        if self._failure:
            raise ValueError(f"its arguments cannot be faked: {self._failure}")

        def run() -> T:
            with contextlib.ExitStack() as stack:
                stack.enter_context(_apart())
                if Mode.current() != self._mode:
                    stack.enter_context(self._mode.entered())
                stack.enter_context(tracing(TracingContext(self._fakes)))
                return work()

        return self._context.copy().run(run)

    def guards(self) -> Callable[[Arguments], bool]:
        """Gives a test of whether all that the compiles so far have assumed holds for a call."""
        env, kinds = self._env, (torch.Tensor, torch.SymInt, int)
        traced = [x if isinstance(x, kinds) else None for x in _unwrapped(self.examples)]
        code = env.produce_guards_expression(traced, ignore_static=False)  # type: ignore[arg-type]
        return lambda args: not code or env.evaluate_guards_expression(code, _unwrapped(args))


def _unwrapped(args: Arguments) -> list[Any]:
    """With each tensor subclass as its sizes and its plain tensors."""
    return [
        item
        for x in args
        for item in ([*x.shape, *plain_parts(x)] if is_traceable_wrapper_subclass(x) else [x])
    ]


@contextlib.contextmanager
def _apart() -> Iterator[None]:
    """Out of the caller's modes, with no effect on its random numbers or its measured memory."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(compile_lock)
        for context in (_disable_current_modes(), torch.random.fork_rng(devices=[]), unseen()):
            stack.enter_context(context)  # type: ignore[arg-type]
        for _ in _get_current_function_mode_stack():
            stack.enter_context(_pop_mode_temporarily())
        yield


def _example(mode: Any, name: str, old: Any, real: Any) -> Any:
    source, env = LocalSource(name), mode.shape_env
    if isinstance(old, torch.SymInt) and real > 1:
        symbol = env.create_symbol(real, source, DimDynamic.DUCK)
        return env.create_symintnode(symbol, hint=real, source=source)
    if not isinstance(real, torch.Tensor):
        return real
    # A view's base would get symbols too, which no argument has.
    alone = real.detach().requires_grad_(real.requires_grad) if real._is_view() else real
    return mode.from_tensor(alone, source=source, symbolic_context=_varying_like(old, source))


def _varying_like(old: Any, source: Any) -> Any:
    varies = [not isinstance(size_key(size), int) for size in old.shape]
    kinds = [DimDynamic.DUCK if is_symbolic else DimDynamic.STATIC for is_symbolic in varies]
    if not is_traceable_wrapper_subclass(old):
        return StatelessSymbolicContext(dynamic_sizes=kinds)
    inner = {
        name: _varying_like(getattr(old, name), AttrSource(source, name))
        for name in old.__tensor_flatten__()[0]
        if isinstance(getattr(old, name), torch.Tensor)
    }
    return SubclassSymbolicContext(dynamic_sizes=kinds, tensor_source=source, inner_contexts=inner)
