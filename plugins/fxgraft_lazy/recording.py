"""Puts a call on a tape, with snapshots of its real operands."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fxgraft_lazy.handles import Handle, renew_history
from fxgraft_lazy.tape import Tape, Value, instances, replaced
from fxgraft_lazy.tracing import Unrecordable, operand, trace

# A tape that goes on from step to step, as a running average of logits would, must end somewhere.
_MAX_ENTRIES = 2048
_MAX_SNAPSHOTS = 2
"""In units of the logits' bytes."""


def record(
    tape: Tape, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Returns the call's result, with values for tensors. Raises Unrecordable.

    The operands may be values, the tape's own handles, and real tensors.
    """
    tensors = [t for t in instances(torch.Tensor, (args, kwargs)) if not isinstance(t, Handle)]
    real = {id(tensor): operand(tensor) for tensor in tensors}
    size = tape.snapshot_bytes + sum(tensor.nbytes for tensor in tensors)
    if tape.entries and (
        len(tape.entries) >= _MAX_ENTRIES or size > _MAX_SNAPSHOTS * tape.logits.nbytes
    ):
        raise Unrecordable
    args, kwargs = replaced(torch.Tensor, lambda t: real.get(id(t)) or t._value, (args, kwargs))
    snapshots = [value for value in instances(Value, (args, kwargs)) if value.snapshot is not None]
    entry = trace(function, args, kwargs, [*snapshots, *real.values()])
    # Copies, because neither a fused optimizer nor a write through .data leaves a sign.
    with torch.inference_mode(False), torch.set_grad_enabled(entry.mode.grad):
        for tensor in tensors:
            real[id(tensor)].snapshot = tensor.clone()
    tape.entries.append(entry)
    tape.snapshot_bytes = size
    if entry.written:
        renew_history(tape, entry)
    return entry.result
