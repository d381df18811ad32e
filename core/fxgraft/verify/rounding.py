"""Measures how much a change may move the results by rounding alone.

A rewrite may round differently in the ops that it replaces, and nowhere else. So the old graph
runs again with the last bits of just those ops' operands and results perturbed. How far each result
then moves takes in cancellation, 16-bit types and all that later ops amplify.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from fxgraft.graph.calls import bare_name
from fxgraft.graph.frozen import Frozen, FrozenNode
from fxgraft.inductor.internals import pytree
from fxgraft.verify.samples import is_plain

# These round nothing, and a graph may rely on that, as in ``x == x.amax()``.
_EXACT_OPS = """
    abs amax amin arange argmax argmin argsort cat ceil clamp clamp_max clamp_min clone copy
    constant_pad_nd embedding eq floor full full_like gather ge getitem gt index index_select le
    lift_fresh_copy lt masked_fill max maximum min minimum ne neg ones ones_like relu round
    scalar_tensor scatter select_scatter sign slice_scatter sort stack topk trunc where
"""
_EXACT = set(_EXACT_OPS.split())
_PERTURBATION = {
    torch.float64: 2.0**-46,
    torch.float32: 2.0**-18,  # 32 units in the last place: a long sum errs by more than one
    torch.float16: 2.0**-10,
    torch.bfloat16: 2.0**-7,
}
_TF32 = 2.0**-10
_CONVOLUTIONS = re.compile(r"conv(olution|_|\dd)")
_RECURRENT = re.compile(r"rnn|lstm|gru")


def replaced_calls(before: Frozen, after: Frozen) -> set[FrozenNode]:
    """The calls of ``before`` that ``after`` does not make in the same way."""
    now = {call.name: call for call in after.calls}
    found = {c for c in before.calls if c.name not in now or not c.same_as(now[c.name])}
    bodies = after.bodies()
    for name, body in before.bodies().items():
        found |= replaced_calls(body, bodies[name]) if name in bodies else set(body.walk())
    return found


def uses_tf32(calls: Iterable[FrozenNode]) -> bool:
    """Whether one of these calls may multiply fp32 values in TF32."""
    # Both ways to ask for TF32 show in these settings. Reading allow_tf32 raises after the newer.
    backends: Any = torch.backends
    for call in calls:
        tensors = filter(torch.is_tensor, pytree.tree_leaves(call.value))
        if not any(t.is_cuda and t.dtype == torch.float32 for t in tensors):
            continue
        name, library = bare_name(call.target), backends.cuda.matmul
        if _CONVOLUTIONS.search(name):
            library = backends.cudnn.conv  # where TF32 is the default
        elif _RECURRENT.search(name):
            library = backends.cudnn.rnn
        if library.fp32_precision == "tf32":
            return True
    return False


def with_other_rounding(
    call: FrozenNode, function: Callable[..., Any], generator: torch.Generator, as_tf32: bool
) -> Callable[..., Any]:
    name, schema = bare_name(call.target), getattr(call.target, "_schema", None)
    aliases = schema is not None and any(a.alias_info for a in schema.arguments)
    if name in _EXACT or name.endswith("_") or aliases or not _has_floats(call.value):
        return function
    # Another kind of call may write to its operands, so it must get the very ones.
    perturbs_operands = schema is not None and name not in ("_to_copy", "convert_element_type")
    amplitudes = _PERTURBATION | ({torch.float32: _TF32} if as_tf32 else {})

    def perturb(tensor: Tensor) -> Tensor:
        if is_plain(tensor) and tensor.dtype in _PERTURBATION and 0 not in tensor.stride():
            noise = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor.device)
            steps = tensor.data * noise.sub_(0.5).mul_(2 * amplitudes[tensor.dtype])
            tensor.data.add_(steps.nan_to_num_(0, 0, 0))  # an infinity stays one
        return tensor

    def perturbed(*args: Any, **kwargs: Any) -> Any:
        if perturbs_operands:
            args = pytree.tree_map_only(_has_floats, lambda t: perturb(t.clone()), args)
        result = function(*args, **kwargs)
        given = {t.untyped_storage().data_ptr() for t in pytree.tree_leaves(args) if is_plain(t)}
        for tensor in filter(is_plain, pytree.tree_leaves(result)):
            if tensor.untyped_storage().data_ptr() not in given:
                perturb(tensor)
        return result

    return perturbed


def _has_floats(value: Any) -> bool:
    return any(is_plain(t) and t.dtype in _PERTURBATION for t in pytree.tree_leaves(value))
