"""Tries a call on fake tensors, to learn its results and whether it may be put off."""

from __future__ import annotations

import contextlib
import threading
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fxgraft.graph import Mode
from fxgraft_lazy.tape import Entry, Rows, Storage, Value, instances, replaced

aten = torch.ops.aten
_CONSTANTS = (bool, int, float, str, types.NoneType, types.EllipsisType, Value)
_CONSTANTS += (torch.dtype, torch.device, torch.layout, torch.memory_format)  # type: ignore[assignment]
_PRODUCTS = {aten.mm, aten.addmm}
_COPIES = {aten.clone, aten.view, aten._unsafe_view}
_MAPS = {aten._to_copy, aten.clone, aten.detach}

_fakes = FakeTensorMode(allow_fallback_kernels=False)
_lock = threading.RLock()  # a fake mode has state


class Unrecordable(Exception):
    """The call must run now."""


class ReadsNoValue(Unrecordable):
    """And it needs only the shapes, dtypes and devices of its lazy operands."""


def operand(tensor: torch.Tensor) -> Value:
    """A real tensor as a value. It has no snapshot yet."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
        raise Unrecordable
    needs_grad = tensor.requires_grad and torch.is_grad_enabled()
    with _faking(), torch.enable_grad():
        like = {"dtype": tensor.dtype, "device": tensor.device, "requires_grad": needs_grad}
        fake = torch.empty_strided(tensor.shape, tensor.stride(), **like).clone()  # type: ignore[arg-type]
    return Value(fake, Storage(tensor.numel()))


def trace(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    real: Sequence[Value],
) -> Entry:
    """Raises Unrecordable. ``real`` holds those of the operands that stand for real tensors."""
    if not all(isinstance(item, _CONSTANTS) for item in instances(object, (args, kwargs))):
        raise Unrecordable
    mode, inputs = Mode.current(), instances(Value, (args, kwargs))
    by_memory = {_memory(value.fake): value.storage for value in inputs}
    spy = _Spy({_memory(value.fake): value.storage for value in real})
    fake_args, fake_kwargs = replaced(Value, lambda value: value.fake, (args, kwargs))
    try:
        with _faking(), torch.set_grad_enabled(mode.grad), spy:
            result = function(*fake_args, **fake_kwargs)
    except Exception as error:  # it depends on the data, or it is an error in eager mode too
        raise Unrecordable from error
    written = {by_memory[memory] for memory in spy.written & by_memory.keys()}
    results = [] if result is None else result if isinstance(result, (tuple, list)) else [result]
    if not (results or written) or not all(map(_is_dense_tensor, results)):
        raise Unrecordable
    lazy = {memory for memory in by_memory if memory not in spy.real}
    if lazy and lazy.isdisjoint(spy.read | set(map(_memory, results))):
        raise ReadsNoValue
    if any(_memory(fake) in spy.real for fake in results):
        raise Unrecordable  # a view of a real tensor must follow that tensor

    def value_of(fake: torch.Tensor) -> Value:
        numel = fake.untyped_storage().nbytes() // fake.itemsize
        storage = by_memory.setdefault(_memory(fake), Storage(numel))
        return next((value for value in inputs if value.fake is fake), None) or Value(fake, storage)

    values = list(map(value_of, results))
    sources = {source: None for value in inputs for source in value.storage.sources}
    sources |= {value: None for value in real if value.fake.requires_grad}
    for storage in written | {value.storage for value in values if value.fake.requires_grad}:
        storage.sources |= sources
    if result is not None:
        result = type(result)(values) if isinstance(result, (tuple, list)) else values[0]
    return Entry(
        function, args, kwargs, mode, result, written, _rows(spy.ops, inputs, real, result)
    )


def _rows(ops: set[Any], inputs: Sequence[Value], real: Sequence[Value], result: Any) -> Rows:
    if not isinstance(result, Value) or not result.fake.dim():
        return Rows.MIXED
    shape, packets = result.fake.shape, {op.overloadpacket for op in ops}
    if len(real) == len(inputs):
        return Rows.PRODUCT if packets & _PRODUCTS else Rows.MIXED
    if len(inputs) == 1 and packets <= _COPIES and inputs[0].fake.shape[-1:] == shape[-1:]:
        return Rows.COPIED
    is_pointwise = all(torch.Tag.pointwise in op.tags or op.overloadpacket in _MAPS for op in ops)
    is_aligned = all(
        value.fake.shape == shape or (value.fake.dim() <= 1 and value in real) for value in inputs
    )
    return Rows.MAPPED if is_pointwise and is_aligned else Rows.MIXED


class _Spy(TorchDispatchMode):
    """Notes what the ops of a call read and write. It stops one that cannot run later."""

    def __init__(self, real: Mapping[int, Storage]) -> None:
        super().__init__()
        self.real = real
        self.ops: set[Any] = set()
        self.read: set[int] = set()
        self.written: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim":  # a question about the device or the layout
            return func(*args, **kwargs)
        if func.namespace != "aten" or {
            torch.Tag.nondeterministic_seeded,
            torch.Tag.inplace_view,
        } & {*func.tags}:
            raise Unrecordable
        declared = func._schema.arguments
        given = dict(zip((argument.name for argument in declared), args)) | kwargs
        changed = [given.get(a.name) for a in declared if a.alias_info and a.alias_info.is_write]
        changed += [given.get("running_mean"), given.get("running_var")]
        self.written.update(map(_memory, instances(torch.Tensor, changed)))
        if not self.written.isdisjoint(self.real):
            raise Unrecordable
        # A large tensor like the logits stays lazy. One like a loss is the seed of its backward.
        is_like_scalar = func._opname.endswith("_like") and args[0].numel() == 1
        if not (is_like_scalar or func._opname.startswith("new_")):
            self.read.update(map(_memory, instances(torch.Tensor, (args, kwargs))))
        self.ops.add(func)
        return func(*args, **kwargs)


@contextlib.contextmanager
def _faking() -> Iterator[None]:
    """The user's modes and hooks must not count, save or offload what is never computed."""
    with _lock, _disable_current_modes(), outside_hooks(), torch.inference_mode(False), _fakes:
        yield


def outside_hooks() -> contextlib.AbstractContextManager[Any]:
    """Hides what autograd saves from the user's hooks, such as those of a checkpoint."""
    if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)


def _is_dense_tensor(item: Any) -> bool:
    return isinstance(item, torch.Tensor) and item.layout == torch.strided


def _memory(fake: torch.Tensor) -> int:
    return fake.untyped_storage()._cdata
