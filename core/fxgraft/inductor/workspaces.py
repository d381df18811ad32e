"""Measures what a library takes for itself during a call, by making that call once on zeros.

No table could hold this: it depends on the library's build, the device, the layouts and the
threads. Calls of torch's own pure ops are tried, each distinct one once in a process.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import sympy
import torch
from torch._C import _profiler
from torch._inductor import ir
from torch._inductor.select_algorithm import extern_kernels
from torch.utils import _python_dispatch
from torch.utils import _pytree as pytree

from fxgraft.graph.effects import Effect, effect_of

_NOT_TRIED = ~(Effect.WRITES | Effect.RANDOM)
_RETURNED = "fxgraft: the call has returned"
_known: dict[str, int | None] = {}


def operands(call: Any) -> list[Any]:
    leaves = pytree.tree_leaves((call.inputs, call.kwargs))
    return [leaf for leaf in leaves if isinstance(leaf, ir.IRNode) and leaf.has_tensor_output()]


def of_call(call: Any, at: Callable[[Any], int], room: int | None) -> int:
    """``at`` gives a symbolic size its value. A call with operands beyond ``room`` is not made."""
    op = call.op_overload
    if (
        getattr(op, "namespace", "") not in ("aten", "mkldnn")
        or effect_of(call.fx_node) & _NOT_TRIED
    ):
        return 0
    try:
        function, arguments = _spelled_out(call)
        given = pytree.tree_map(lambda leaf: _concrete(leaf, at), arguments)
    except (AssertionError, NotImplementedError, TypeError):
        return 0
    blanks = [leaf for leaf in pytree.tree_leaves(given) if isinstance(leaf, _Blank)]
    if not blanks or (isinstance(call, ir.ExternKernelOut) and all(b.is_matrix for b in blanks)):
        return 0  # BLAS takes such operands as they are
    if room is not None and sum(blank.bytes for blank in blanks) > room:
        return _known_to_take(call, blanks)
    key = f"{op} {given} {torch.get_num_threads()} {torch.are_deterministic_algorithms_enabled()}"
    if key not in _known:
        draws = Effect.RANDOM in effect_of(call.fx_node)
        _known[key] = _try_out(function, given, blanks[0].device, draws)
    return _known_to_take(call, blanks) if (measured := _known[key]) is None else measured


def _spelled_out(call: Any) -> tuple[Any, Any]:
    """The function that the wrapper calls, with its arguments and its keywords."""
    if isinstance(call, ir.FallbackKernel):
        return call.op_overload, call.unflatten_args(call.inputs, call.constant_args)
    module, _, name = (call.python_kernel_name or "").partition(".")
    if module == "extern_kernels":
        out = {"out": call} if isinstance(call, ir.ExternKernelOut) else {}
        arguments = [*call.inputs, *call.constant_args]
        return getattr(extern_kernels, name), (arguments, call.kwargs | out)
    # The node's own call, on the operands as Inductor has laid them out.
    node, laid_out = call.fx_node, operands(call)
    sources = [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), torch.Tensor)]
    matched = dict(zip(sources, laid_out)) if len(sources) == len(laid_out) else {}
    given = torch.fx.map_arg((node.args, node.kwargs), lambda n: matched.get(n, n.meta["val"]))
    is_in_place = call.op_overload._schema.is_mutable
    return call.op_overload if is_in_place else node.target, given


class _Blank:
    """An operand's layout."""

    def __init__(self, layout: Any, shape: Any, strides: Any, at: Callable[[Any], int]) -> None:
        self.shape, self.strides = [*map(at, shape)], [*map(at, strides)]
        self.dtype, self.device = layout.dtype, layout.device
        ends = ((size - 1) * stride for size, stride in zip(self.shape, self.strides))
        self.count = 1 + sum(ends) if all(self.shape) else 0
        self.bytes = self.count * self.dtype.itemsize
        inner = sorted(zip(self.strides[-2:], self.shape[-2:]))
        self.is_matrix = len(inner) < 2 or (inner[0][0] == 1 and inner[1][0] >= inner[0][1])

    def zeros(self) -> torch.Tensor:
        flat = torch.zeros(self.count, dtype=self.dtype, device=self.device)
        return flat.as_strided(self.shape, self.strides)

    def __repr__(self) -> str:
        return f"{self.dtype} {self.shape} {self.strides} {self.device}"


def _concrete(leaf: Any, at: Callable[[Any], int]) -> Any:
    def number(size: Any) -> int:
        return at(size.node.expr if isinstance(size, torch.SymInt) else size)

    if isinstance(leaf, ir.ShapeAsConstantBuffer):
        return at(leaf.expr)
    if isinstance(leaf, ir.NoneAsConstantBuffer):
        return None
    if isinstance(leaf, ir.IRNode):
        return _Blank(layout := leaf.get_layout(), layout.size, layout.stride, at)
    if isinstance(leaf, torch.Tensor):
        return _Blank(leaf, leaf.shape, leaf.stride(), number)
    return number(leaf) if isinstance(leaf, (torch.SymInt, sympy.Expr)) else leaf


def _try_out(
    function: Callable[..., Any], given: Any, device: torch.device, draws: bool
) -> int | None:
    """A thread of its own has none of the compile's modes, and no profiler of the user's."""

    def run() -> int:
        devices = [device] * (device.type != "cpu")
        with torch.no_grad(), torch.random.fork_rng(devices, enabled=draws):
            args, kwargs = pytree.tree_map_only(_Blank, _Blank.zeros, given)
            return workspace(lambda: function(*args, **kwargs), device)

    # An op may refuse zeros, and the device may lack the room.
    refusals = (RuntimeError, AssertionError, TypeError, ValueError, IndexError)
    with contextlib.suppress(*refusals), ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()
    return None


def _known_to_take(call: Any, blanks: Sequence[_Blank]) -> int:
    """For a call that cannot be tried. On a GPU, attention's backward sums the query's gradient in
    float32, and with grouped queries it first gives each head a key's and a value's of its own."""
    name = call.op_overload.name()
    if not ("attention" in name and "backward" in name and blanks[0].device.type == "cuda"):
        return 0
    _, query, key, *_ = blanks
    repeats = query.shape[1] // max(1, key.shape[1])
    return 4 * math.prod(query.shape) + 2 * repeats * key.bytes * (repeats > 1)


def workspace(call: Callable[[], object], device: torch.device) -> int:
    """The most that ``call`` holds, less what it leaves allocated. Unlike torch's usual profiler,
    the legacy one watches a single thread, and so can run while another is on."""
    autograd: Any = torch.autograd
    only_memory = (False, True, False, False, False, _profiler._ExperimentalConfig())
    autograd._enable_profiler_legacy(
        autograd.ProfilerConfig(autograd.ProfilerState.CPU, *only_memory)
    )
    try:
        results = call()
        with torch.profiler.record_function(_RETURNED):
            del results
    finally:
        threads = autograd._disable_profiler_legacy()
    events = itertools.takewhile(lambda event: event.name() != _RETURNED, threads[0])
    changes = (
        e.cpu_memory_usage() if device.type == "cpu" else e.cuda_memory_usage() for e in events
    )
    live = list(itertools.accumulate(changes, initial=0))
    return max(live) - live[-1]


class _Multiplies(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: torch.Tensor) -> torch.Tensor:
        return torch.addmm(matrix[0], matrix, matrix) @ matrix

    @staticmethod
    def backward(ctx: Any, matrix: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        return torch.addmm(matrix[0], matrix, matrix) @ matrix


def of_cublas(device: torch.device, is_training: bool) -> int:
    """The bytes that cuBLAS takes for good at its first call on this thread and on autograd's.

    It has them afterwards, so a second call gives 0.
    """
    if device.type != "cuda" or not torch.cuda.is_available():
        return 0
    before = torch.cuda.memory_allocated(device)
    with _python_dispatch._disable_current_modes(), torch._dynamo.compiled_autograd._disable():
        matrix = torch.ones(16, 16, device=device, requires_grad=is_training)
        product = _Multiplies.apply(matrix)
        if product.requires_grad:
            torch.autograd.grad(product, matrix, matrix.detach())
        del matrix, product
    return max(0, torch.cuda.memory_allocated(device) - before)
