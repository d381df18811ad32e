"""Compiles a function of ATen ops with Inductor alone, from inside a custom op that is running."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._prims_common import make_contiguous_strides_for
from torch._subclasses import FakeTensorMode
from torch.fx import Graph, GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fxgraft.inductor.eager import inside_compile
from fxgraft.inductor.row_buffers import keep_rows_apart
from fxgraft.inductor.timing import fastest
from fxgraft.inductor.write_order import writes_kept_in_order

__all__ = ["RowKernel", "fastest", "has_cpp_wrapper"]

_CONFIG = {"triton.cudagraphs": False, "freezing": False, "cpp_wrapper": False}
_MOST_ROW_COUNTS, _MOST_VARIANTS = 64, 16
_user_options: ContextVar[Mapping[str, Any]] = ContextVar("fxgraft_inductor_options")
_Variant = tuple[Callable[[int], bool], Callable[..., Any]]
"""Whether a compiled function serves a row count, and that function."""


def has_cpp_wrapper() -> bool:
    """Whether this compile calls its kernels from C++, which cannot pass every op its arguments."""
    from torch._inductor import config

    return bool(config.cpp_wrapper)


@contextlib.contextmanager
def compiling_with(options: Mapping[str, Any]) -> Iterator[None]:
    """Tell ``RowKernel.user_settings`` the Inductor options of the compile inside."""
    token = _user_options.set(options)
    try:
        yield
    finally:
        _user_options.reset(token)


class RowKernel:
    """``fn(*blocks, *fixed)``, compiled once for any number of rows.

    The ``blocks`` are contiguous, but for padding after each row. They share their first
    dimension, which may differ from call to call. All else about the arguments must stay as in the
    first call. Dynamo takes no part, so this neither counts as a recompile nor depends on the
    compiler's stance.
    """

    def __init__(self, fn: Callable[..., Sequence[torch.Tensor]]) -> None:
        self._fn = fn
        self._key: str | None = None
        self._settings: Mapping[str, Any] = {}
        self._variants: list[_Variant] = []
        self._by_rows: dict[int, Callable[..., Any]] = {}

    @classmethod
    def cached(
        cls,
        fn: Callable[..., Sequence[torch.Tensor]],
        key: str,
        settings: Mapping[str, Any] | None = None,
    ) -> RowKernel:
        """A kernel that later processes load from Inductor's cache, without tracing ``fn``.

        ``key`` must change whenever ``fn`` would run other ops on the same arguments. The layouts
        and devices of those, torch's version and Inductor's config are added to it here.
        ``settings`` are Inductor options.
        """
        kernel = cls(fn)
        kernel._key, kernel._settings = key, settings or {}
        return kernel

    @staticmethod
    def user_settings() -> dict[str, Any]:
        """In a pass: those of the user's ``mode`` and ``inductor`` options that are JSON values."""
        options = _user_options.get({})
        return {k: v for k, v in options.items() if isinstance(v, bool | int | float | str | None)}

    def prepare(
        self, blocks: Sequence[torch.Tensor], fixed: Sequence[torch.Tensor]
    ) -> Callable[..., Sequence[torch.Tensor]]:
        """The compiled function for arguments like these. It runs nothing."""
        if inside_compile.get():
            return self._fn
        rows = blocks[0].shape[0]
        if (compiled := self._by_rows.get(rows)) is None:
            with compile_lock:
                compiled = self._find_or_compile(blocks, fixed)
                if len(self._by_rows) >= _MOST_ROW_COUNTS:
                    del self._by_rows[next(iter(self._by_rows))]
                self._by_rows[rows] = compiled
        return compiled

    def _find_or_compile(
        self, blocks: Sequence[torch.Tensor], fixed: Sequence[torch.Tensor]
    ) -> Callable[..., Any]:
        for fits, compiled in self._variants:
            if fits(blocks[0].shape[0]):
                return compiled
        if len(self._variants) >= _MOST_VARIANTS:
            return self._fn  # it fixes its row count, and would compile anew for ever
        with _outside_any_op(), _marked_as_compiling(), writes_kept_in_order():
            self._variants.append(self._compile(blocks, fixed))
        return self._variants[-1][1]

    def _compile(self, blocks: Sequence[torch.Tensor], fixed: Sequence[torch.Tensor]) -> _Variant:
        from torch._inductor import config

        mode = FakeTensorMode(shape_env=ShapeEnv())
        with tracing(TracingContext(mode)), config.patch({**self._settings, **_CONFIG}):
            entry = _CacheEntry(self._key, blocks, fixed)
            fits, compiled = entry.load() or _trace_and_compile(self._fn, blocks, fixed, entry)
        # Inductor finds a symbol's value in an argument of its own.
        return fits, lambda *tensors: compiled(tensors[0].shape[0], *tensors)


def _trace_and_compile(
    fn: Callable[..., Sequence[torch.Tensor]],
    blocks: Sequence[torch.Tensor],
    fixed: Sequence[torch.Tensor],
    entry: _CacheEntry,
) -> _Variant:
    from torch._functorch import config as functorch_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    mode: Any = TracingContext.get().fake_mode
    example, shapes, source = blocks[0].shape[0], mode.shape_env, LocalSource("rows")
    symbol = shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
    rows = shapes.create_symintnode(symbol, hint=example, source=source)
    with mode:
        layouts = [((rows, *t.shape[1:]), _block_strides(t)) for t in blocks]
        layouts += [(t.shape, t.stride()) for t in fixed]
        fakes = [
            torch.empty_strided(*layout, dtype=t.dtype, device=t.device)
            for layout, t in zip(layouts, (*blocks, *fixed))
        ]
        traced = make_fx(lambda _, *tensors: tuple(fn(*tensors)))(rows, *fakes)
    signature = _signature(traced)

    def inner_compile(gm: GraphModule, *args: Any, **kwargs: Any) -> Any:
        # A loaded graph runs without AOTAutograd's wrapper, so that must have nothing to do.
        is_complete = _signature(gm) == signature
        keep_rows_apart(gm)
        graph = compile_fx_inner(gm, *args, **kwargs)
        if is_complete:
            entry.save(graph, rows)
        return graph

    # A hit in AOTAutograd's cache would skip inner_compile, and leave the entry empty.
    with functorch_config.patch({"enable_autograd_cache": False} if entry.key else {}):  # type: ignore[attr-defined]
        compiled: Any = compile_fx(traced, [rows, *fakes], inner_compile)

    def fits(count: int) -> bool:
        if count < 2 or example < 2:  # sizes 0 and 1 are never symbolic
            return count == example
        return all(guard.expr.xreplace({symbol: count}) for guard in shapes.guards)

    return fits, compiled


def _block_strides(block: torch.Tensor) -> tuple[int, ...]:
    """A dimension of size 1 may have any stride, so those of a contiguous block are derived."""
    return make_contiguous_strides_for(block.shape) if block.is_contiguous() else block.stride()


def _signature(gm: GraphModule) -> tuple[int, int]:
    """The numbers of inputs and of outputs."""
    outputs: Any = gm.graph.output_node().args[0]
    return len(gm.graph.find_nodes(op="placeholder")), len(outputs)


class _CacheEntry:
    """A place in Inductor's FX graph cache, named by a caller's key instead of by a graph.

    Inductor stores the guards on the row count with each graph. Loading checks them on plain
    integers, since starting the symbolic machinery would take longer than all the rest.
    """

    def __init__(
        self, key: str | None, blocks: Sequence[torch.Tensor], fixed: Sequence[torch.Tensor]
    ) -> None:
        from torch._inductor import codecache, config

        self._cache, self._rows = codecache.FxGraphCache, blocks[0].shape[0]
        self.key: str | None = None
        if key is None or not config.fx_graph_cache or config.force_disable_caches:
            return
        layouts = [
            (min(len(t), 2), t.shape[1:], _block_strides(t), t.dtype, t.device) for t in blocks
        ]
        with _logging_faults("name"):
            # Inductor's key for an empty graph covers its config, torch and the devices.
            empty = Graph()
            empty.output(())
            samples: Any = [t.new_empty(0) for t in (*blocks, *fixed)]
            found, _ = self._cache.prepare_key(GraphModule({}, empty), samples, {}, (), False)
            if found is not None:
                parts = found[0], key, layouts, [(t.shape, t.stride()) for t in fixed]
                source = Path(__file__).read_bytes()
                self.key = "f" + codecache.sha256_hash(repr(parts).encode() + source)

    def load(self) -> _Variant | None:
        from torch._inductor.output_code import CompiledFxGraphConstants

        if self.key is None:
            return None
        with _logging_faults("load"):
            shapes, constants = ShapeEnv(), CompiledFxGraphConstants()

            def holds(guards: str | None, rows: int) -> bool:
                if min(rows, self._rows) < 2:
                    return rows == self._rows
                return not guards or bool(shapes.evaluate_guards_expression(guards, [rows]))

            graph, _ = self._cache._lookup_graph(
                self.key, [], True, None, constants, lambda guards, _: holds(guards, self._rows)
            )
            if graph is not None:
                graph.post_compile([], constants, graph.fx_kwargs)
                return functools.partial(holds, graph.guards_expr), lambda *args: graph([*args])
        return None

    def save(self, graph: Any, rows: Any) -> None:
        # Inductor gives a graph no key if it holds something that must not be cached.
        if self.key is not None and getattr(graph, "_fx_graph_cache_key", None):
            with _logging_faults("save"):
                self._cache._save_graph(self.key, graph, [rows], True, None)


@contextlib.contextmanager
def _logging_faults(action: str) -> Iterator[None]:
    """A fault in the cache costs only a compile, so it is not raised."""
    try:
        yield
    except Exception:
        logging.getLogger("fxgraft").info("cannot %s a cached kernel", action, exc_info=True)


@contextlib.contextmanager
def _outside_any_op() -> Iterator[None]:
    """Leave the caller's inference mode, autocast and dispatch modes out of the trace."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.utils._python_dispatch._disable_current_modes(),
        torch._C._DisableAutocast(),
    ):
        yield


@contextlib.contextmanager
def _marked_as_compiling() -> Iterator[None]:
    """FX marks a trace in a global flag, and a compiled function refuses to run under that flag.

    So other threads would fail while this one traces, unless torch knows that it is a compile.
    """
    if not hasattr(torch.compiler, "_is_compiling_flag"):  # in torch 2.16 each thread has its own
        yield
        return
    outer, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = outer
