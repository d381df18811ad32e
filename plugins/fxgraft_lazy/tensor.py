"""The lazy tensor: it records each op that can wait, and is computed for any other.

Ops are recorded in ``__torch_dispatch__``, below autograd, so each result gets eager's history from
autograd itself. ``__torch_function__`` is above autograd, and hands its new nodes to ``history``.
"""

from __future__ import annotations

import contextlib
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fxgraft.graph import is_custom_op
from fxgraft_lazy import calls, capture, history, internals, raw, tracing
from fxgraft_lazy.handles import Handle, bare, heads_of, is_real, lock, pending, plain
from fxgraft_lazy.record import Head, Unrecordable, instances, is_small, replaced
from fxgraft_lazy.recording import check_rule, record
from fxgraft_lazy.results import compute, compute_unread, report_whole
from fxgraft_lazy.rules import Rules

aten = torch.ops.aten
_NO_MEMORY = re.compile("access data pointer|data is not allocated")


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
                # Modes have had their turn, and under one Dynamo would call us without end.
                with internals.without_overrides_or_modes():
                    return func(*args, **kwargs)
        return _use(func, types, args, kwargs)

    def __coerce_same_metadata_as_tangent__(self, metadata: Any, kind: Any = None) -> Any:
        """For a compiled backward that is given one, as by ``hidden.backward(lazy)``."""
        compute([self], "a compiled backward")
        return bare(self) if kind is torch.Tensor else None

    @classmethod
    def fxgraft_run_graph(
        cls, gm: GraphModule, compile_it: Callable[[], Any]
    ) -> Callable[..., Any]:
        return capture.run_graph(gm, compile_it)


internals.only_inline(LazyTensor.__torch_function__)
raw.install(LazyTensor)


@torch.compiler.disable
def start(
    options: Mapping[str, Any],
    rules: Rules,
    shape: Sequence[int],
    matmul: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    own: Collection[int] = (),
) -> torch.Tensor:
    """The result, of this shape, of a matmul of real tensors. It is lazy if it can be.

    ``own`` has the ids of the operands that were made for this call, and so need no copy.
    """
    operands = instances(torch.Tensor, (args, kwargs))
    dtype, device = operands[0].dtype, operands[0].device.type
    if torch.is_autocast_enabled(device) and dtype == torch.float32:
        dtype = torch.get_autocast_dtype(device)
    head = Head(LazyTensor, options, rules, tuple(shape), dtype.itemsize, internals.next_rank())
    if obstacle := _obstacle(operands):
        report_whole(head, obstacle)
        return matmul(*args, **kwargs)
    if internals.running_node() is None:  # a checkpoint's second forward is no new step
        compute_unread()
    lifted = {id(t): history.lifted(t, frozenset([head]), id(t) in own) for t in operands}
    args, kwargs = replaced(torch.Tensor, lambda tensor: lifted[id(tensor)], (args, kwargs))
    return matmul(*args, **kwargs)


def _obstacle(operands: Sequence[torch.Tensor]) -> str | None:
    if internals.is_in_custom_forward():
        return "the forward of a custom Function"
    if internals.is_transformed():
        return "a functorch transform or forward-mode autograd"
    if not (all(map(is_real, operands)) and internals.has_overrides()):
        return "a graph with a tensor subclass"
    return None


# Above autograd


class _Call(threading.local):
    name: str | None = None
    """The function that the program has called on a lazy tensor, while that runs."""


_call = _Call()


@contextlib.contextmanager
def _calling(name: str | None) -> Iterator[None]:
    outer, _call.name = _call.name, name
    try:
        yield
    finally:
        _call.name = outer


@torch.compiler.disable
def _use(func: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if calls.is_metadata(func) or internals.is_compiling():
        with internals.without_overrides():
            return func(*args, **kwargs)
    if func in calls.BACKWARDS:
        with _calling(None):
            return internals.past_overrides(func)(*args, **kwargs)
    name, lazy = calls.name_of(func), pending((args, kwargs))
    if name in raw.METHODS and args and isinstance(args[0], LazyTensor):
        return getattr(args[0], name)(*args[1:], **kwargs)
    if not all(issubclass(kind, Handle) or kind is torch.Tensor for kind in types):
        compute(lazy, name)
        args, kwargs = replaced(Handle, plain, (args, kwargs))
        return func(*args, **kwargs)  # the other subclass has its turn now
    if name == "data" and len(args) == 1 and _is_inference_tensor_outside(args[0]):
        compute(lazy, name)
        return bare(args[0]).data  # torch lets only a plain tensor's be written there
    if lazy and _needs_values(func, name):
        compute(lazy, name)
    with internals.without_overrides(), _calling(name):
        try:
            return _with_history(func, args, kwargs)
        except RuntimeError as error:
            if not (_NO_MEMORY.search(str(error)) and pending(lazy)):
                raise
        compute(lazy, name)  # its C++ reads an operand with no op, as tensor_split does its indices
        return func(*args, **kwargs)


def _is_inference_tensor_outside(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def _needs_values(func: Any, name: str) -> bool:
    if internals.is_in_custom_forward() and name not in calls.PASSES_ON:
        return True  # it may hand whatever it gets to a kernel of its own
    is_replaced = calls.is_setter(func) and name == "data"
    return is_replaced or internals.is_dispatch_off() or internals.is_transformed()


def _with_history(func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if not (lazy := pending((args, kwargs))):
        return func(*args, **kwargs)
    heads = heads_of(lazy)
    if lifted := _lifted_operands(func, args, kwargs, heads):
        args, kwargs = replaced(torch.Tensor, lambda t: lifted.get(id(t), t), (args, kwargs))
    since = internals.next_rank()
    result = func(*args, **kwargs)
    if internals.next_rank() != since:
        history.adopt(pending((lazy, result)), heads, since)
    return result


def _lifted_operands(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], heads: frozenset[Head]
) -> dict[int, Handle]:
    """Lazy copies of the real operands that need a gate, or are too large to copy at each op."""
    wanted = [
        tensor
        for tensor in instances(torch.Tensor, (args, kwargs))
        if is_real(tensor)
        and ((tensor.requires_grad and torch.is_grad_enabled()) or not is_small(tensor, heads))
    ]
    if not wanted or calls.is_setter(func):
        return {}
    try:
        if custom := calls.custom_call(func, args, kwargs):
            check_rule(*custom)  # which it passes only if it just reads its operands
        else:
            wanted = calls.only_read(func, args, kwargs, wanted)
        tracing.check_room(heads, wanted)
    except Unrecordable:
        return {}
    return {id(tensor): history.lifted(tensor, heads) for tensor in wanted}


# Below autograd


@torch.compiler.disable
def _dispatch(op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    kwargs = kwargs or {}
    with internals.without_overrides():
        if lazy := pending((args, kwargs)):
            if internals.is_composite(op):
                return internals.run_composite(op, args, kwargs)
            if internals.is_compiling() and not op.is_view:
                raise RuntimeError("lazy logits have no values while their reader is compiled")
            node = internals.running_node()
            is_backward = node is not None and not torch.is_grad_enabled()
            if not is_backward and _reads_no_value(op, args, lazy):
                return op(*replaced(Handle, _stand_in, args), **kwargs)
            if op is aten.index.Tensor:  # a mask decides the result's size
                compute([m for m in pending(args[1]) if m.dtype == torch.bool], "a mask")
            why = ""
            if pending(lazy) and _may_wait(op, node):
                try:
                    with lock:
                        return record(op, args, kwargs, is_backward)
                except Unrecordable as error:
                    why = str(error)
            use = _call.name or (str(op) if node is None else node.name())
            compute(lazy, use, why and f"{op} cannot wait, because {why}")
        return _run(op, args, kwargs)


def _may_wait(op: Any, node: internals.Node | None) -> bool:
    """Only where ``history`` will see to it that a lazy result's gradient reaches no real tensor.

    It does not for an op that C++, TorchScript or a backward with ``create_graph`` calls. And what
    runs inside another's node, short of a checkpoint's second forward, may return a gradient.
    """
    if node is not None and not torch.is_grad_enabled():
        return op is aten.detach.default or history.is_ours(node)  # autograd saves by detaching
    return op.is_view or _call.name is not None


def _reads_no_value(op: Any, args: Sequence[Any], lazy: Sequence[Handle]) -> bool:
    """A wide tensor like the logits stays lazy. One like a loss is the seed of its backward."""
    if is_custom_op(op):
        return False
    name = internals.name_of_op(op)
    if name.endswith("_like") and len(lazy) == 1 and lazy[0] is args[0]:
        return args[0].is_contiguous() and not (args[0]._value.is_wide and tracing.can_wait(op))
    return name.startswith("new_") or name == "is_same_size"


def _stand_in(handle: Handle) -> torch.Tensor:
    return torch.empty((), dtype=handle.dtype, device=handle.device).expand(handle.shape)


def _run(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """An op on computed tensors. Its results are plain."""
    if op is aten.detach.default:  # nn.Parameter insists on the same type
        return internals.as_kind(LazyTensor, bare(args[0]))
    changed = instances(Handle, tracing.written(op, args, kwargs))
    if changed and not tracing.can_wait(op) and op.namespace == "aten":
        with internals.without_dispatch():  # it may change the tensor's own sizes or storage
            return op(*args, **kwargs)
    handles = instances(Handle, (args, kwargs))
    aliases = {id(handle): bare(handle) for handle in handles}
    args, kwargs = replaced(Handle, lambda handle: aliases[id(handle)], (args, kwargs))
    result = op(*args, **kwargs)
    originals = {id(aliases[id(handle)]): handle for handle in changed}
    return replaced(torch.Tensor, lambda t: originals.get(id(t), t), result) if changed else result
