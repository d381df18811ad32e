"""Puts the answers of ``codegen_wrapper`` where AOTAutograd would put its own wrappers.

torch has no setting for this, so two of its functions are swapped while any of our compiles runs.
The stand-ins hand every other compile, on this thread or another, straight back to torch.
"""

from __future__ import annotations

import contextlib
import functools
import pkgutil
import re
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch._guards import TracingContext

from fxgraft.backend import seams
from fxgraft.backend import subclass_layouts as layouts
from fxgraft.backend.subclass_outputs import complete_outputs
from fxgraft.drivers import wrappers
from fxgraft.host.host import Host
from fxgraft.wrappers import Spec

Function = Callable[..., Any]
# What a translation raises when torch has renamed or reshaped something that it reads.
_UNREADABLE = (layouts.Unknown, AttributeError, TypeError, ValueError)

_compiling: ContextVar[tuple[Host, TracingContext | None] | None] = ContextVar(
    "fxgraft_subclass_wrappers", default=None
)


@contextlib.contextmanager
def asking(host: Host) -> Iterator[None]:
    """Inside the block, the current compile gets its subclass wrappers from ``host``."""
    token = _compiling.set((host, TracingContext.try_get()))
    try:
        with _SWAP.held():
            yield
    finally:
        _compiling.reset(token)


def _current_host() -> Host | None:
    host, context = _compiling.get() or (None, None)
    # A compile that a pass starts inherits the variable, but has a tracing context of its own.
    return host if context is None or context is TracingContext.try_get() else None


def _forward(host: Host, stock: Function, *args: Any, **kwargs: Any) -> Function:
    """Stands in for ``post_compile(self, compiled_fn, aot_config, *, runtime_metadata)``."""
    phase = ""
    try:
        wrapper, compiled_fn, _ = args
        (metadata,) = kwargs.values()
        if wrapper.maybe_subclass_meta is None and not layouts.collectives(metadata):
            return stock(*args, **kwargs)
        saved = wrapper.num_fw_outs_saved_for_bw
        phase = "inference" if saved is None else "forward"
        spec = layouts.forward_spec(metadata, saved)
    except _UNREADABLE as error:
        _decline(host, phase, error)
        return stock(*args, **kwargs)
    code = wrappers.generate(host, spec, phase, compiled_fn=compiled_fn)
    if code is None:
        return stock(*args, **kwargs)
    complete_outputs(spec, code.namespace)
    # torch reads the FX cache key off this function, and finds the graph by its __wrapped__.
    functools.update_wrapper(code.function, compiled_fn)
    vars(code.function)["_boxed_call"] = True
    return code.function


def _backward(host: Host, stock: Function, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """Stands in for ``codegen_backward_subclass_fns(grad_input_metas=None)``."""
    try:
        (metas,) = (*args, *kwargs.values()) or (None,)
        specs = [Spec("unwrap"), *([] if metas is None else [layouts.gradient_spec(metas)])]
    except _UNREADABLE as error:
        _decline(host, "backward", error)
        return stock(*args, **kwargs)
    codes = [wrappers.generate(host, spec, "backward") for spec in specs]
    pair = [None, None] if all(codes) else list(stock(*args, **kwargs))
    for position, code in enumerate(codes):
        if code is not None:
            pair[position] = code.function
    return pair[0], pair[1]


def _decline(host: Host, phase: str, error: Exception) -> None:
    reason = f"torch's subclass metadata holds something unknown to fxgraft ({error})"
    wrappers.decline(host, phase, reason)


def _seams() -> Iterator[tuple[Any, str, Function]]:
    for path, ours in ((seams.FORWARD_WRAPPER, _forward), (seams.BACKWARD_WRAPPER, _backward)):
        owner, name = re.split(r"[.:](?=\w+$)", path)
        with contextlib.suppress(ImportError, AttributeError):  # 2.11 has no backward seam
            yield pkgutil.resolve_name(owner), name, ours


def _stand_in(stock: Function, ours: Function) -> Function:
    @functools.wraps(stock)
    def choose(*args: Any, **kwargs: Any) -> Any:
        host = _current_host()
        return stock(*args, **kwargs) if host is None else ours(host, stock, *args, **kwargs)

    return choose


class _Swap:
    """The first compile to start swaps the functions, and the last to end swaps them back."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holders = 0
        self._swapped: list[tuple[Any, str, Function, Function]] = []

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._install()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._restore()

    def _install(self) -> None:
        for owner, name, ours in _seams():
            if (stock := getattr(owner, name, None)) is not None:
                stand_in = _stand_in(stock, ours)
                setattr(owner, name, stand_in)
                self._swapped.append((owner, name, stock, stand_in))

    def _restore(self) -> None:
        while self._swapped:
            owner, name, stock, stand_in = self._swapped.pop()
            if getattr(owner, name) is stand_in:  # or someone has patched over ours since
                setattr(owner, name, stock)


_SWAP = _Swap()
