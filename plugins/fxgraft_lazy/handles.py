"""The tensor objects that stand for the values on a tape, and how they become plain tensors."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from fxgraft_lazy.calls import WATCHES_GRADIENT, name_of
from fxgraft_lazy.program import Program
from fxgraft_lazy.tape import Entry, Tape, Value, instances, needed


class Handle(torch.Tensor):
    """A tensor with no storage. It is pending on its tape, or else forwards to ``_plain``."""

    _tape: Tape
    _value: Value
    _plain: torch.Tensor | None = None

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError


def new_handle(kind: type[Handle], tape: Tape, value: Value) -> Handle:
    with torch.inference_mode(False), torch.enable_grad():
        if value.fake.requires_grad:
            sources = list(value.storage.sources)
            history = (
                tape.entries,
                len(tape.entries),
                value,
                sources,
                tape.options,
                tape.is_large(value),
            )
            handle = _Recompute.apply(history, *(source.snapshot for source in sources))
        else:
            handle = _blank(value.fake)
    handle.__class__ = kind
    _attach(handle, tape, value)
    return handle


def _attach(handle: Handle, tape: Tape, value: Value) -> None:
    handle._tape, handle._value = tape, value
    tape.handles.append((weakref.ref(handle), value))


def _blank(like: torch.Tensor) -> Handle:
    with torch._C.DisableTorchFunctionSubclass():
        handle = torch.Tensor._make_wrapper_subclass(
            Handle,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=like.device,
        )
        torch._C._set_throw_on_mutable_data_ptr(handle)  # or C++ would get a null pointer
    return handle


class _Recompute(torch.autograd.Function):
    """The history of a pending tensor, for what takes it with no call of ``__torch_function__``.

    ``Function.apply`` does, and so does ``torch.autograd.backward``. Other uses never come here.
    """

    @staticmethod
    def forward(ctx: Any, history: tuple[Any, ...], *snapshots: torch.Tensor) -> Handle:
        ctx.history = history
        return _blank(history[2].fake)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        entries, count, value, sources, options, is_large = ctx.history
        is_twice = torch.is_grad_enabled()
        with torch.enable_grad():
            # One snapshot may descend from another. Views of them keep their shares apart.
            views = {source: source.snapshot.view_as(source.snapshot) for source in sources}
        program = Program(needed(entries[:count], [value]), [value])
        result = program.run(views, None if is_large or is_twice else options)[value]
        inputs = list(views.values())
        return None, *torch.autograd.grad(
            result, inputs, gradient, create_graph=is_twice, allow_unused=True
        )


def renew_history(tape: Tape, entry: Entry) -> None:
    """After a write in place, every view of that memory has a longer history."""
    for handle, value in tape.live():
        if value.storage in entry.written and value.fake.requires_grad:
            torch._C._swap_tensor_impl(handle, new_handle(type(handle), tape, value))  # type: ignore[arg-type]


def merge(tapes: Sequence[Tape]) -> Tape:
    """One tape with the entries of all. Their order is free, since they share no memory."""
    largest = max(tapes, key=lambda tape: tape.logits.numel())
    merged = Tape(largest.options, largest.logits)
    for tape in tapes:
        merged.entries += tape.entries
        merged.computed += tape.computed
        merged.snapshot_bytes += tape.snapshot_bytes
        for handle, value in tape.live():
            _attach(handle, merged, value)  # type: ignore[arg-type]
        tape.handles = []
    return merged


def forward_to(handle: Any, plain: torch.Tensor) -> None:
    del handle._tape, handle._value
    handle._plain = plain


def become(handle: Any, plain: torch.Tensor, *, is_taken: bool = False) -> None:
    """Make the object that the program holds the plain tensor itself.

    What C++ holds of the old one forwards to it. ``is_taken`` says that a custom Function may have
    the old one among its inputs, so that some of the gradient will arrive there.
    """
    kind, old = type(handle), plain
    torch._C._swap_tensor_impl(handle, old)
    if kind is not torch.Tensor:
        del handle._tape, handle._value
    handle.__class__, old.__class__ = torch.Tensor, kind
    if is_taken and handle.requires_grad:
        old._plain = handle.detach()  # type: ignore[attr-defined]
        handle.__class__, handle._twin = Taken, old
    elif kind is not torch.Tensor:
        old._plain = handle  # type: ignore[attr-defined]


class Taken(torch.Tensor):
    """Computed logits that a custom Function took while they were lazy. They are plain otherwise.

    Their gradient comes in two parts: through that Function to ``_twin``, and through all else.
    """

    _twin: torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if torch.compiler.is_dynamo_compiling():
                return func(*args, **kwargs)
            if func is torch.autograd.grad and instances(Taken, args[1]):
                return _gradient_of_both(*args, **kwargs)
            if name_of(func) == "retain_grad":
                args[0]._twin.register_hook(_accumulator(weakref.ref(args[0])))
            elif name_of(func) in WATCHES_GRADIENT:
                func(args[0]._twin, *args[1:], **kwargs)
            elif name_of(func) in ("__deepcopy__", "__reduce_ex__"):
                plain = args[0].as_subclass(torch.Tensor)
                return func(plain, *args[1:], **kwargs)
            return func(*args, **kwargs)


def _gradient_of_both(outputs: Any, inputs: Sequence[Any], **options: Any) -> tuple[Any, ...]:
    twins = {i: tensor._twin for i, tensor in enumerate(inputs) if isinstance(tensor, Taken)}
    lenient: dict[str, Any] = options | {"allow_unused": True, "materialize_grads": False}
    found = list(torch.autograd.grad(outputs, [*inputs, *twins.values()], **lenient))
    for position, other in zip(twins, found[len(inputs) :]):
        if other is not None:
            found[position] = other if found[position] is None else found[position] + other
    del found[len(inputs) :]
    if options.get("materialize_grads"):
        return tuple(torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found))
    if not options.get("allow_unused") and any(gradient is None for gradient in found):
        raise RuntimeError("One of the tensors to differentiate by was not used in the graph.")
    return tuple(found)


def _accumulator(reference: weakref.ref[torch.Tensor]) -> Any:
    def accumulate(gradient: torch.Tensor) -> None:
        if (tensor := reference()) is not None:
            tensor.grad = gradient.clone() if tensor.grad is None else tensor.grad + gradient

    return accumulate
