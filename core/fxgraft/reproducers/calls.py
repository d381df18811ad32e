"""Says which calls a replayed graph may hold: those that compute on tensors, and do nothing else.

A replay runs its graph, on fake tensors and under ``verify`` on real ones. So a call that is not
known to be harmless must not get into it, as a node's target or as an argument.
"""

from __future__ import annotations

import inspect
import json
import operator
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from fxgraft.graph.frozen import Ref
from fxgraft.host.private import as_number
from fxgraft.inductor.internals.ops import (
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    is_bound_op,
    schema_of,
)
from fxgraft.inductor.internals.pytree import tree_leaves
from fxgraft.inductor.internals.settings import inductor_settings, setting_names

_FILE_OPS = {"aten::from_file", "aten::save", "debugprims::load_tensor"}
# They call only their operands. Others take a method's name, source code or a format string.
_HIGHER_ORDER_OPS = {
    *("associative_scan", "cond", "foreach_map", "map_impl", "scan"),
    *("while_loop", "while_loop_stack_output", "flex_attention", "flex_attention_backward"),
    *("auto_functionalized", "auto_functionalized_v2", "autograd_function_apply", "control_deps"),
    *("hints_wrapper", "invoke_quant", "invoke_subgraph", "out_dtype", "with_effects"),
    *("tag_activation_checkpoint", "wrap", "wrap_with_autocast", "wrap_with_set_grad_enabled"),
    *("graphsafe_run_with_rng_state", "run_and_save_rng_state", "run_with_rng_state"),
    *("triton_kernel_wrapper_functional", "triton_kernel_wrapper_mutation"),
}
_MODULES = {"math", "torch.functional", "torch.nn.functional", "torch._functorch.predispatch"}
_MODULES |= {f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft", "functorch")}
_FUNCTIONS = {
    "torch._C:_log_api_usage_once",
    "torch._C:_set_grad_enabled",
    "torch.amp.autocast_mode:_enter_autocast",
    "torch.amp.autocast_mode:_exit_autocast",
    *(f"builtins:{name}" for name in ("abs", "float", "int", "len", "max", "min", "round")),
}


def is_harmless(function: Any) -> bool:
    if isinstance(function, OpOverloadPacket):
        return function._qualified_op_name not in _FILE_OPS
    if isinstance(function, OpOverload):
        return is_harmless(function.overloadpacket)
    if isinstance(function, HigherOrderOperator):
        return function.name() in _HIGHER_ORDER_OPS
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if f"{module}:{name}" in _FUNCTIONS:
        return True
    if not isinstance(function, (types.FunctionType, types.BuiltinFunctionType)):
        return False
    if module == "torch":
        is_op = is_bound_op(function, name)
        return name != "from_file" if is_op else name.startswith(("sym_", "_sym_", "_check"))
    return module in _MODULES or (module == "_operator" and name != "call")


def is_harmless_call(op: str, target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """For a call whose functions are each harmless: whether its names and its text are too."""
    if op == "call_method" and not _is_harmless_method(target):
        return False
    if target is getattr:
        return _is_harmless_attribute(args[1])
    wrapper = target.name() if isinstance(target, HigherOrderOperator) else ""
    if wrapper == "with_effects":
        target, args = args[1], args[2:]
    elif wrapper.startswith("auto_functionalized"):
        target, args = args[0], ()
    given = tree_leaves((args, kwargs))
    return (
        not any(map(_text_parameters, given))
        and not _gets_computed_text(target, args, kwargs)
        and all(_is_harmless_text(text) for text in given if isinstance(text, str))
    )


def _text_parameters(op: Any) -> list[tuple[int, str]]:
    """The positions and names at which an op from outside ATen takes text."""
    if isinstance(op, OpOverloadPacket):
        return [found for name in op.overloads() for found in _text_parameters(getattr(op, name))]
    if not isinstance(op, OpOverload) or op.namespace in ("aten", "prims"):
        return []
    return [(i, a.name) for i, a in enumerate(schema_of(op).arguments) if "str" in str(a.type)]


def _gets_computed_text(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Text that another node makes cannot be looked at beforehand."""
    texts = [args[i] if i < len(args) else kwargs.get(name) for i, name in _text_parameters(op)]
    return any(isinstance(leaf, Ref) for leaf in tree_leaves(texts))


def _is_harmless_method(name: str) -> bool:
    """A storage is out of reach, because its methods take the names of files and of classes."""
    is_public = not name.startswith("__") or inspect.isbuiltin(vars(operator).get(name))
    return is_public and hasattr(torch.Tensor, name) and not name.endswith("storage")


def _is_harmless_attribute(name: Any) -> bool:
    """Whether ``getattr`` may read it: it is a tensor's public property, or a result's field."""
    if not isinstance(name, str) or name.startswith("_"):
        return False
    is_property = inspect.isdatadescriptor(getattr(torch.Tensor, name, None))
    return is_property or name in ("values", "indices")


def _is_harmless_text(text: str) -> bool:
    """A custom op may take a program in JSON. The ops and settings there get the same scrutiny."""
    try:
        program = json.loads(text)
    except ValueError:
        return True
    return all(_verdicts(program))


def _verdicts(value: Any) -> Iterator[bool]:
    if isinstance(value, dict):
        settings = setting_names(inductor_settings())
        yield all(as_number(value[key]) for key in value if key.replace("-", "_") in settings)
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _verdicts(item)
    elif isinstance(value, str):
        try:
            found = operator.attrgetter(value)(torch.ops)
        except (AttributeError, RuntimeError):
            found = None
        if callable(found):
            yield isinstance(found, (OpOverload, OpOverloadPacket)) and is_harmless(found)
        else:
            yield _is_harmless_text(value)
