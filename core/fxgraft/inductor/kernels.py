"""Compiles a function of ATen ops with Inductor alone, from inside a custom op that is running."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.source import LocalSource
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from fxgraft.inductor.eager import inside_compile

__all__ = ["RowKernel", "has_cpp_wrapper"]


def has_cpp_wrapper() -> bool:
    """Whether this compile calls its kernels from C++, which cannot pass every op its arguments."""
    from torch._inductor import config

    return bool(config.cpp_wrapper)


class RowKernel:
    """``fn(*blocks, *fixed)``, compiled once for any number of rows.

    The ``blocks`` are contiguous and share their first dimension, which may differ from call to
    call. All else about the arguments must stay as in the first call. Dynamo takes no part, so
    this neither counts as a recompile nor depends on the compiler's stance.
    """

    def __init__(self, fn: Callable[..., Sequence[torch.Tensor]]) -> None:
        self._fn = fn
        self._variants: list[tuple[Callable[[int], bool], Callable[..., Any]]] = []
        self._by_rows: dict[int, Callable[..., Any]] = {}

    def prepare(
        self, blocks: Sequence[torch.Tensor], fixed: Sequence[torch.Tensor]
    ) -> Callable[..., Sequence[torch.Tensor]]:
        """The compiled function for arguments like these. It runs nothing."""
        if inside_compile.get():
            return self._fn
        rows = blocks[0].shape[0]
        if rows not in self._by_rows:
            with compile_lock:
                compiled = next((run for fits, run in self._variants if fits(rows)), None)
                if compiled is None:
                    with _outside_any_op(), _marked_as_compiling():
                        self._variants.append(self._compile(blocks, fixed))
                    compiled = self._variants[-1][1]
                self._by_rows[rows] = compiled
        return self._by_rows[rows]

    def _compile(
        self, blocks: Sequence[torch.Tensor], fixed: Sequence[torch.Tensor]
    ) -> tuple[Callable[[int], bool], Callable[..., Any]]:
        from torch._inductor.compile_fx import compile_fx

        example = blocks[0].shape[0]
        shapes = ShapeEnv()
        mode = FakeTensorMode(shape_env=shapes)
        source = LocalSource("rows")
        symbol = shapes.create_symbol(example, source, DimDynamic.DYNAMIC)
        rows = shapes.create_symintnode(symbol, hint=example, source=source)
        with mode:
            fakes = [
                torch.empty((rows, *t.shape[1:]), dtype=t.dtype, device=t.device) for t in blocks
            ]
            fakes += [
                torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device)
                for t in fixed
            ]
            # Inductor finds a symbol's value in an argument of its own.
            gm = make_fx(lambda _, *tensors: tuple(self._fn(*tensors)))(rows, *fakes)
        with tracing(TracingContext(mode)):
            compiled: Any = compile_fx(gm, [rows, *fakes], config_patches=_CONFIG)

        def fits(count: int) -> bool:
            if count < 2 or example < 2:  # sizes 0 and 1 are never symbolic
                return count == example
            return all(guard.expr.xreplace({symbol: count}) for guard in shapes.guards)

        return fits, lambda *tensors: compiled(tensors[0].shape[0], *tensors)


_CONFIG = {"triton.cudagraphs": False, "freezing": False, "cpp_wrapper": False}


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
    outer, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = outer
