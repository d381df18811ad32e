"""Stand-ins for the ops that must not, or cannot, run as they are during a check."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxgraft.errors import PluginError
from fxgraft.graph.calls import bare_name, is_lowering
from fxgraft.graph.collectives import COMMUNICATION, FUNCTIONAL_COLLECTIVES, ranks_in
from fxgraft.graph.frozen import Frozen, FrozenNode
from fxgraft.inductor.eager import SEEDED_DRAWS, compile_lowering, is_subclass
from fxgraft.inductor.internals import pytree
from fxgraft.inductor.internals.ops import OperatorBase

_TORCH = ("aten", "prims", "mkldnn", "mkl", "onednn", "inductor", "profiler", "higher_order")
_EFFECTS = ("with_effects", "call_torchbind", "print", "_print", "resize_storage_bytes_")
_UNINITIALISED = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty")


class Uncheckable(Exception):
    """A change can be shown neither right nor wrong. The message says why."""


def _namespace(target: Any) -> str:
    qualified = getattr(target, "_qualified_op_name", "").partition("::")[0]
    return getattr(target, "namespace", qualified)


def collectives(graph: Frozen) -> list[str]:
    """What the graph sends and receives, in order."""
    found = (c for c in graph.walk() if _namespace(c.target) in COMMUNICATION)
    return [
        f"{c.target} {getattr(c.value, 'shape', '')}"
        for c in found
        if "wait" not in bare_name(c.target)
    ]


def opaque_code(graph: Frozen) -> str | None:
    """Something in the graph that might talk to other ranks without our seeing it."""
    for call in graph.walk():
        if any(map(is_subclass, pytree.tree_leaves(call.value))):
            return f"the tensor subclass in {call.name}"
        if call.op == "call_module":
            return f"the module {call.target}"
        wrapped = [arg for arg in call.args if isinstance(arg, OperatorBase)]
        for target in [call.target, *wrapped] if call.op == "call_function" else ():
            if namespace := _namespace(target):
                if namespace not in _TORCH + COMMUNICATION and not namespace.startswith("fxgraft"):
                    return f"the custom op {target}"
            elif not is_lowering(target) and not _is_plain_function(target):
                return f"the function {getattr(target, '__name__', target)}"
    return None


def _is_plain_function(target: Any) -> bool:
    module = getattr(target, "__module__", None) or ""
    if module.startswith(("torch.distributed", "torch._dynamo")):
        return False
    return module.partition(".")[0] in ("torch", "_operator", "math", "builtins")


class StandIns:
    """Gives the function to run for each call. It keeps the lowerings that it has compiled."""

    def __init__(self) -> None:
        self._compiled: dict[Any, Callable[[list[Any]], Any]] = {}

    def __call__(self, call: FrozenNode) -> Callable[..., Any]:
        target, name, namespace = call.target, bare_name(call.target), _namespace(call.target)
        if call.op == "call_method":
            return lambda value, *args, **kwargs: getattr(value, target)(*args, **kwargs)
        if is_lowering(target):
            return _nothing if call.value is None else self._lowering(target)
        if namespace in COMMUNICATION:
            return _collective(namespace, name)
        for op in call.args:
            if _namespace(op) in COMMUNICATION:
                raise Uncheckable(f"the graph holds the collective {op}, which has no stand-in")
        if namespace in _TORCH and name in _EFFECTS:
            raise Uncheckable(f"the graph holds {name}, whose side effect must not be repeated")
        if namespace in _TORCH and name in _REPLACED:
            return _REPLACED[name]
        if name in _UNINITIALISED and (namespace == "aten" or _is_plain_function(target)):
            return lambda *args, **kwargs: _zeroed(target(*args, **kwargs))
        return target

    def _lowering(self, target: Any) -> Callable[..., Any]:
        def lowered(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = pytree.tree_map_only(Tensor, torch.clone, (args, kwargs))
            leaves = pytree.tree_leaves((args, kwargs))
            key = (
                target,
                *((t.shape, t.stride()) if torch.is_tensor(t) else id(t) for t in leaves),
            )
            if key not in self._compiled:
                try:
                    self._compiled[key] = compile_lowering(target, args, kwargs)
                except Exception as error:
                    if isinstance(error.__cause__ or error.__context__, PluginError):
                        raise error.__cause__ or error.__context__ from None  # type: ignore[misc]
                    reason = str(error).strip().partition("\n")[0]
                    raise Uncheckable(f"a lowering cannot be compiled alone: {reason}") from error
            return self._compiled[key](list(filter(torch.is_tensor, leaves)))

        return lowered


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _zeroed(tensor: Tensor) -> Tensor:
    tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return tensor


# In eager mode the higher-order ops would trace their bodies again.
_REPLACED: dict[str, Callable[..., Any]] = {
    **SEEDED_DRAWS,
    "cond": lambda test, yes, no, operands: (yes if test else no).forward(*operands),
    "invoke_subgraph": lambda body, _, *operands: body.forward(*operands),
    "tag_activation_checkpoint": lambda body, *operands, **options: body.forward(*operands),
}


# A collective gives what rank 0 would get if every rank held this rank's numbers.


def _reduce(x: Tensor, op: str, ranks: int) -> Tensor:
    if x.dtype != torch.bool and op.lower() in ("sum", "product"):
        return (x * ranks if op.lower() == "sum" else x**ranks).contiguous()
    return x.clone(memory_format=torch.contiguous_format)


def _all_to_all(x: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    rows = torch.arange(sum(received), device=x.device)
    return x[rows % len(x)] if len(x) else x.new_zeros(len(rows), *x.shape[1:])


_COLLECTIVES: dict[str, Callable[..., Tensor]] = {
    "wait_tensor": lambda x: x,
    "_wrap_tensor_autograd": lambda x: x,
    "broadcast": lambda x, source, group: x.clone(),
    "all_reduce": lambda x, op, group: _reduce(x, op, ranks_in(group)),
    "all_gather_into_tensor": lambda x, ranks, group: torch.cat([torch.atleast_1d(x)] * ranks),
    "reduce_scatter_tensor": lambda x, op, ranks, group: _reduce(x.chunk(ranks)[0], op, ranks),
    "all_to_all_single": _all_to_all,
}


@functools.cache
def _collective(namespace: str, name: str) -> Callable[..., Any]:
    plain = name.removesuffix("_").removesuffix("_coalesced")
    if namespace not in FUNCTIONAL_COLLECTIVES[:2] or plain not in _COLLECTIVES:
        raise Uncheckable(f"the graph holds {namespace}.{name}, a collective with no stand-in")

    def collective(given: Any, *args: Any) -> Any:
        def one(x: Tensor) -> Tensor:
            result = _COLLECTIVES[plain](x, *args)
            return x.copy_(result) if name.endswith("_") else result

        return pytree.tree_map_only(Tensor, one, given)

    return collective
