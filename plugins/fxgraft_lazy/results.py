"""Computes what is pending on a tape: its small results in one compiled pass, or all of it."""

from __future__ import annotations

import os
import threading
import traceback
import weakref
from collections.abc import Iterable, Sequence

import torch

import fxgraft
from fxgraft_lazy.handles import Handle, become, forward_to
from fxgraft_lazy.program import Program
from fxgraft_lazy.tape import Entry, Tape, Value, needed

_NOT_THE_USERS = tuple(os.path.dirname(module) + os.sep for module in (torch.__file__, __file__))


class _Unread(threading.local):
    def __init__(self) -> None:
        self.tapes: weakref.WeakSet[Tape] = weakref.WeakSet()


unread = _Unread()
"""The tapes that may have small results pending. Each holds a copy of the weights until then."""


def compute(
    handles: Iterable[Handle], use: str, *, for_backward: bool = False, is_taken: bool = False
) -> None:
    """Make plain tensors of these. ``use`` names the op that needs them."""
    for handle in handles:
        if isinstance(handle, Handle) and handle._plain is None:
            if is_taken or handle._tape.is_large(handle._value):
                store(handle._tape, use, is_taken=is_taken)
            else:
                compute_small(handle._tape, for_backward=for_backward)


def compute_small(tape: Tape, *, for_backward: bool = False) -> None:
    """All the small results that the program still holds share one pass over the chunks."""
    unread.tapes.discard(tape)
    live = [(handle, value) for handle, value in tape.live() if not tape.is_large(value)]
    if not live:
        return
    wanted = list(dict.fromkeys(value for _, value in live))
    tail = _tail(needed(tape.entries, wanted), wanted)
    in_tail = {value for entry in tail for value in entry.outputs}
    compiled = [value for value in wanted if value not in in_tail]
    # No backward may ever follow a read, so gradients are not computed ahead of one.
    options = tape.options if for_backward else {"chunking.strategy": "recompute", **tape.options}
    try:
        results = Program(needed(tape.entries, compiled), compiled).run({}, options)
    except torch._dynamo.exc.TorchDynamoException as error:
        if isinstance(getattr(error, "inner_exception", None), fxgraft.FxgraftError):
            raise
        store(tape, f"a record that cannot be compiled ({type(error).__name__})")
        return
    results = Program(tail, wanted).run(results) if tail else results
    tape.handles = [pair for pair in tape.handles if tape.is_large(pair[1])]
    for (handle, value), plain in zip(live, _distinct(results[value] for _, value in live)):
        become(handle, plain)
        tape.computed.append((weakref.ref(handle), value, handle._version))


def _tail(entries: Sequence[Entry], wanted: Sequence[Value]) -> list[Entry]:
    """The entries that need nothing but wanted results, such as ``loss / steps``.

    They run in eager mode. Compiled, two losses would come out where there is one, and chunking
    would pay a fourth matmul for that.
    """
    written = {storage for entry in entries for storage in entry.written}
    known: set[Value] = set()
    tail = []
    for entry in entries:
        pending = {value for value in entry.inputs if value.snapshot is None}
        is_read_only = written.isdisjoint(v.storage for v in (*entry.inputs, *entry.outputs))
        if pending and pending <= known and is_read_only:
            tail.append(entry)
            known.update(entry.outputs)
        known.update(value for value in entry.outputs if value in wanted)
    return tail


def store(
    tape: Tape, use: str, *, is_taken: bool = False, is_watched: bool = False, swap: bool = True
) -> None:
    """Run the whole tape in eager mode, after which none of its tensors is lazy.

    ``is_watched``: the gradient of one is asked for, so small results that were computed past it
    are made again. Without ``swap`` the tensors keep their class, and forward to the plain ones.
    """
    live = tape.live()
    if is_watched:
        earlier = ((reference(), value, version) for reference, value, version in tape.computed)
        live += [
            (t, value) for t, value, version in earlier if t is not None and t._version == version
        ]
    wanted = list(dict.fromkeys(value for _, value in live))
    results = Program(needed(tape.entries, wanted), wanted).run({})
    tape.handles, tape.computed = [], []
    for (handle, _), plain in zip(live, _distinct(results[value] for _, value in live)):
        if swap:
            become(handle, plain, is_taken=is_taken)
        else:
            forward_to(handle, plain)
    frames = (
        f for f in reversed(traceback.extract_stack()) if not f.filename.startswith(_NOT_THE_USERS)
    )
    source = next((f"{frame.filename}:{frame.lineno}" for frame in frames), "")
    shape, size = list(tape.logits.shape), tape.logits.nbytes
    message = f"computed the logits {list(shape)} of {size / 2**20:.1f} MiB whole, for {use}"
    data = {"op": use, "bytes": size}
    fxgraft.Remark("lazy", "declined", message, source, stage="run", data=data).publish()


def _distinct(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Each handle takes over an object, so none may come twice."""
    found: dict[int, torch.Tensor] = {}
    with torch.enable_grad():
        for tensor in tensors:
            own = tensor.view_as(tensor) if id(tensor) in found else tensor
            found[id(own)] = own
    return list(found.values())
