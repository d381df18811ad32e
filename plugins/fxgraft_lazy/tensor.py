"""The lazy tensor: it records each use that can wait, and is computed for any other."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft_lazy import calls, capture
from fxgraft_lazy.handles import Handle, merge, new_handle
from fxgraft_lazy.recording import record
from fxgraft_lazy.results import compute, compute_small, store, unread
from fxgraft_lazy.rows import pick_rows, picks_rows
from fxgraft_lazy.tape import Tape, Value, instances, replaced
from fxgraft_lazy.tracing import ReadsNoValue, Unrecordable


class _OnInstancesOnly:
    """Shows ``__torch_dispatch__`` to the dispatcher, which looks at the instance.

    Dynamo looks at the class, and would refuse to trace one that has it.
    """

    def __get__(self, instance: Any, owner: type) -> Any:
        return torch.Tensor.__torch_dispatch__ if instance is None else _dispatch


class LazyTensor(Handle):
    __torch_dispatch__ = _OnInstancesOnly()  # type: ignore[assignment]
    _stored = capture.Stored()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            route = capture.route()
            if route == "store":
                args, kwargs = capture.stored(cls, (args, kwargs))
            if route != "break" or capture.is_metadata(func):
                with torch._C.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
        return _use(func, args, kwargs)

    @classmethod
    def fxgraft_run_graph(
        cls, gm: GraphModule, compile_it: Callable[[], Any]
    ) -> Callable[..., Any]:
        return capture.run_graph(gm, compile_it)


capture.only_inline(LazyTensor.__torch_function__)


@torch.compiler.disable
def _use(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = calls.name_of(func)
    if not (calls.is_metadata(func) or capture.is_inspecting()):
        args, kwargs = _forwarded((args, kwargs))
        pending = instances(LazyTensor, (args, kwargs))
        if func in calls.BACKWARDS or name in calls.WATCHES_GRADIENT:
            _prepare_autograd(func, args, kwargs)
        elif calls.is_inside_autograd():
            compute(pending, name, is_taken=True)
        elif pending:
            try:
                return _record(func, args, kwargs)
            except ReadsNoValue:
                args, kwargs = replaced(LazyTensor, _stand_in, (args, kwargs))
            except Unrecordable:
                compute(pending, name)
        if not instances(LazyTensor, (args, kwargs)) and pending:
            return func(*args, **kwargs)  # any other subclass among them has its turn now
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _record(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not calls.is_recordable(func):
        raise Unrecordable
    handles = instances(LazyTensor, (args, kwargs))
    large = [handle for handle in handles if handle._tape.is_large(handle._value)]
    tapes = list(dict.fromkeys(handle._tape for handle in large or handles))
    if len(tapes) > 1 and not large:
        raise Unrecordable  # a total over steps: each step's tape should end with its step
    compute([handle for handle in handles if handle._tape not in tapes], calls.name_of(func))
    tape = tapes[0] if len(tapes) == 1 else merge(tapes)
    result = _picked_rows(tape, *args) if func is torch.Tensor.__getitem__ else None
    result = result or record(tape, func, args, kwargs)
    unread.tapes.add(tape)
    known = {h._value: h for h in handles if isinstance(h, LazyTensor)}

    def handle_of(value: Value) -> Handle:
        return known[value] if value in known else new_handle(LazyTensor, tape, value)

    if isinstance(result, (tuple, list)):
        return type(result)(list(map(handle_of, result)))
    return None if result is None else handle_of(result)


def _picked_rows(tape: Tape, source: Any, index: Any) -> Value | None:
    if not (isinstance(source, LazyTensor) and tape.is_large(source._value)):
        return None
    if (leading := picks_rows(source._value, index)) is None:
        return None
    compute(instances(LazyTensor, leading), "an index")
    if not isinstance(source, LazyTensor):
        raise Unrecordable
    with contextlib.suppress(Unrecordable):
        return pick_rows(tape, source._value, leading)
    return None


def _prepare_autograd(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """A gradient that is asked for must pass through a real tensor. A backward needs its loss."""
    name = calls.name_of(func)
    watched = (args[1:2] if func is torch.autograd.grad else (), kwargs.get("inputs"))
    is_hooked = name in calls.WATCHES_GRADIENT
    if is_hooked or kwargs.get("create_graph"):
        watched = args  # type: ignore[assignment]
    for handle in instances(LazyTensor, watched):
        if isinstance(handle, LazyTensor) and not (is_hooked and _is_final(handle)):
            store(handle._tape, name, is_watched=True)
    compute(instances(LazyTensor, (args, kwargs)), name, for_backward=True)


def _is_final(handle: LazyTensor) -> bool:
    """Whether it is a small result that no recorded call reads, so no gradient can bypass it."""
    tape, value = handle._tape, handle._value
    is_read = any(value.storage is v.storage for entry in tape.entries for v in entry.inputs)
    return not (tape.is_large(value) or is_read)


def _dispatch(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """For C++, TorchScript and other subclasses, which call ops with no ``__torch_function__``."""
    args, kwargs = _forwarded((args, kwargs or {}))
    if capture.is_inspecting():
        raise RuntimeError("lazy logits have no values while a graph that takes them is compiled")
    with torch.overrides.enable_reentrant_dispatch():
        compute(instances(LazyTensor, (args, kwargs)), str(func), is_taken=True)
    with torch._C.DisableTorchFunctionSubclass():
        return func(*args, **kwargs)


def _forwarded(arguments: Any) -> Any:
    if all(handle._plain is None for handle in instances(LazyTensor, arguments)):
        return arguments
    return replaced(LazyTensor, lambda h: h if h._plain is None else h._plain, arguments)


def _stand_in(handle: LazyTensor) -> torch.Tensor:
    return torch.empty((), dtype=handle.dtype, device=handle.device).expand(handle.shape)


def start(
    options: Mapping[str, Any], matmul: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> torch.Tensor:
    """The result of a matmul of real tensors, on a tape of its own. Raises Unrecordable."""
    if calls.is_inside_autograd():
        raise Unrecordable
    for earlier in list(unread.tapes):
        compute_small(earlier)
    tape = Tape(options, torch.empty(0))
    value = record(tape, matmul, args, kwargs)
    tape.logits = value.fake
    return new_handle(LazyTensor, tape, value)
