"""The private names of torch that lazy tensors need."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

C: Any = torch._C
Op = torch._ops.OpOverload
HigherOrderOp = torch._ops.HigherOrderOperator
Node = torch.autograd.graph.Node
tree_map = torch.utils._pytree.tree_map

without_overrides = C.DisableTorchFunctionSubclass
without_overrides_or_modes = C.DisableTorchFunction
with_overrides = C._EnableTorchFunction
without_dispatch = C._DisableTorchDispatch
without_dispatch_modes = _disable_current_modes
has_overrides = C._is_torch_function_enabled

_KEY = C.DispatchKey
_USUAL_KEYS = C.DispatchKeySet(_KEY.BackendSelect).add(_KEY.ADInplaceOrView)
_AUTOCAST_KEYS = functools.reduce(
    lambda keys, name: keys.add(getattr(_KEY, name)),
    [name for name in dir(_KEY) if name.startswith("Autocast")],
    C.DispatchKeySet(_KEY.AutocastCPU),
)
_fakes = FakeTensorMode(allow_fallback_kernels=False)
_fakes.cache_enabled = False  # it is keyed by sizes, and never forgets one
_library = torch.library.Library("aten", "FRAGMENT")


# Where ops run


@contextlib.contextmanager
def plain_torch() -> Iterator[None]:
    """Ops run as at the top of a script under ``no_grad``, from wherever this is entered.

    The user's modes have seen each op when it was recorded, and autocast has cast its operands.
    """
    modes = [C._pop_torch_function_stack() for _ in range(C._len_torch_function_stack())]
    try:
        with (
            _disable_current_modes(),
            temporarily_clear_interpreter_stack(),
            C._InferenceMode(False),
            C._ForceDispatchKeyGuard(_USUAL_KEYS, _AUTOCAST_KEYS),
            torch.no_grad(),
            with_overrides(),
        ):
            yield
    finally:
        for mode in reversed(modes):
            C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def faking() -> Iterator[None]:
    with plain_torch(), _fakes:
        yield


def is_dispatch_off() -> bool:
    """``torch.tensor([loss])`` reads its items so: no op reaches ``__torch_dispatch__``."""
    return C._dispatch_tls_is_dispatch_key_excluded(_KEY.Python)


def is_transformed() -> bool:
    """Whether this is inside a functorch transform, or forward-mode autograd."""
    return C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def is_in_custom_forward() -> bool:
    # torch switches forward-mode gradients off in just two places: there, and in inference mode.
    return not (C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


# Dynamo


def is_compiling() -> bool:
    """Whether a compiler is looking at a tensor, and not the program using it."""
    return torch._guards.CompileContext.try_get() is not None


COMPILE_ERRORS = (TorchDynamoException, FailOnRecompileLimitHit)


def forget_compiles(function: Callable[..., Any]) -> None:
    torch._dynamo.reset_code(function.__code__)


def only_inline(method: Any) -> None:
    """Dynamo may trace this as part of a function, but must never compile it as one."""
    skip_code(method.__code__)


def running_backend() -> Any:
    """The function that will compile the graph which is being captured, or None."""
    backend: Any = InstructionTranslator.current_tx().output.compiler_fn
    while not hasattr(backend, "compiler_name") and hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    return getattr(backend, "compiler_fn", None)


def forbids_graph_breaks() -> bool:
    translator = InstructionTranslator.current_tx()
    return translator.one_graph or translator.error_on_graph_break


def is_in_ddp() -> bool:
    return torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None


@contextlib.contextmanager
def outside_the_compile() -> Iterator[None]:
    with torch._guards.tracing(None), torch._guards.compile_context(None):
        yield


# Ops

_TORCH_MODULES = {None, "torch", "torch._tensor", "torch.functional", "torch.nn.functional"}
_TORCH_MODULES |= {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft")}
_TORCH_MODULES |= {"torch._ops.aten"}


def only_calls_ops(function: Callable[..., Any]) -> bool:
    """True for torch's own functions."""
    return getattr(function, "__module__", None) in _TORCH_MODULES


def sole_overload(function: Any) -> Op | None:
    """The op that a call of ``function`` reaches, if that does not depend on the arguments."""
    if isinstance(function, torch._ops.OpOverloadPacket) and len(function.overloads()) == 1:
        return getattr(function, function.overloads()[0])
    return function if isinstance(function, Op) else None


def has_schema(target: Any) -> bool:
    return hasattr(target, "_schema")


def schema(op: Op) -> torch.FunctionSchema:
    return op._schema


def name_of_op(op: Op) -> str:
    return op._opname


def out_of_place(op: Op) -> Op | None:
    """``aten.div.Tensor`` for ``aten.div_.Tensor``."""
    packet = getattr(torch.ops.aten, op._opname.removesuffix("_"), None)
    other = getattr(packet, op._overloadname, None)
    return None if other is None or other._schema.is_mutable else other


def is_composite(op: Op) -> bool:
    """Autograd takes such an op apart, so it arrives whole only in inference mode."""
    return _has_kernel(op, _KEY.CompositeImplicitAutograd) and not _has_kernel(op, _KEY.CPU)


def _has_kernel(op: Op, key: Any) -> bool:
    return op.namespace == "aten" and C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def run_composite(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with torch.overrides.enable_reentrant_dispatch():
        return op._op_dk(_KEY.CompositeImplicitAutograd, *args, **kwargs)


def before_assigning_data(prepare: Callable[[torch.Tensor], None]) -> None:
    """Call ``prepare(new)`` at ``tensor.data = new``, if ``new`` has ``__torch_dispatch__``.

    That statement takes the storage of ``new`` and tells no subclass. The one op that it calls is
    this check, and only tensors that dispatch to Python have the key at which we catch it.
    """
    op, key = torch.ops.aten._has_compatible_shallow_copy_type.default, "PythonTLSSnapshot"
    original = torch.library.get_kernel(op, key)

    def check(keys: Any, tensor: torch.Tensor, new: torch.Tensor) -> bool:
        prepare(new)
        return original.call_boxed(keys, tensor, new)

    _library.impl(op, check, key, with_keyset=True)


# Tensors


def blank(
    kind: type[torch.Tensor],
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Any:
    """A tensor with no memory."""
    tensor = torch.Tensor._make_wrapper_subclass(
        kind, shape, strides, offset, dtype=dtype, device=device
    )
    C._set_throw_on_mutable_data_ptr(tensor)  # or C++ would get a null pointer
    return tensor


def give_storage(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    """Autograd does not see this, so the tensor keeps its history, its hooks and its version."""
    with without_overrides(), without_dispatch(), C._AutoDispatchBelowADInplaceOrView():
        torch.ops.aten.set_.source_Storage_storage_offset(
            tensor, storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        )


def bare_alias(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor on the same memory, of which autograd knows nothing."""
    with without_overrides(), without_dispatch(), C._AutoDispatchBelowADInplaceOrView():
        return torch.ops.aten.alias.default(tensor)


def as_kind(kind: type[torch.Tensor], tensor: torch.Tensor) -> Any:
    with without_dispatch(), C._AutoDispatchBelowADInplaceOrView():
        return torch.Tensor._make_subclass(kind, tensor)


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its values are simply what its storage holds."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        return False
    is_wrapped = C._functorch.is_functorch_wrapped_tensor(tensor) or not C._has_storage(tensor)
    return not (is_wrapped or tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())


def address(tensor: torch.Tensor) -> int:
    """The same for tensors that share a storage, also a fake one."""
    return tensor.untyped_storage()._cdata


def was_written(tensor: torch.Tensor) -> bool:
    return tensor._version > 0


# Autograd


def running_node() -> Node | None:
    """The node whose backward, or one of whose hooks, is running in this thread."""
    return C._current_autograd_node()


def is_of_custom_op(node: Node) -> bool:
    """Whether its formula was given to ``register_autograd``."""
    return node.name().startswith("GeneratedBackwardFor_")


def next_rank() -> int:
    """Nodes are ranked as they are made. Of those that are ready, the highest runs first."""
    return C._autograd._get_sequence_nr()


def rank(node: Any) -> int:
    return node._sequence_nr()


def set_rank(node: Any, new: int) -> None:
    node._set_sequence_nr(new)


class _Catching(TorchDispatchMode):
    def __init__(self, op: Op, replacement: Callable[..., Any]) -> None:
        super().__init__()
        self._op, self._replacement = op, replacement

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # a checkpoint may run a compiled function again from inside the node

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._replacement if func is self._op else func)(*args, **(kwargs or {}))


def catch_in_this_node(op: Op, replacement: Callable[..., Any]) -> None:
    """The engine restores the thread's modes after each node, even one that raises."""
    C._push_on_torch_dispatch_stack(_Catching(op, replacement))


def past_overrides(function: Any) -> Callable[..., Any]:
    """A Python function of torch, less its first step of looking for ``__torch_function__``.

    Switching overrides off around a backward would switch them off for all its hooks too.
    """
    scope = dict(function.__globals__)
    scope["has_torch_function"] = scope["has_torch_function_unary"] = lambda operands: False
    copy = types.FunctionType(
        function.__code__, scope, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
