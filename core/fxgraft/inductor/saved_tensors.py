"""Guards saved tensors against the caller's writes between the forward and the backward.

Autograd notices such a write by a version that a tensor shares with its views. The views that
generated code makes share none. So after each forward, a hook on a saved tensor takes over the
check. Autograd frees that hook with the tensor, and with it whatever the hook holds.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxgraft.graph import results_of, source_of
from fxgraft.graph.boundary import is_saved, position_of
from fxgraft.graph.values import summary
from fxgraft.report import Remark


class Guard(NamedTuple):
    saved: int
    """Its place among the tensors that autograd has saved."""
    is_output: bool
    position: int
    """Of the tensor whose memory it shares, among the captured graph's inputs or outputs."""
    copy_bytes: int
    plugin: str
    source: str


def guard_for(position: int, shared_with: Node, copy_bytes: int, plugin: str) -> Guard | None:
    """None where autograd's own check will do, or where eager has none either."""
    graph = shared_with.graph
    output: Any = graph.output_node()
    descs, nodes = output.meta["desc"], output.args[0]
    if not is_saved(graph, position):
        raise ValueError(f"output {position} is not a saved tensor")
    is_output = shared_with.op != "placeholder"
    if is_output:
        results = results_of(graph).items()
        desc = next((desc for index, desc in results if nodes[index] is shared_with), None)
    else:
        desc = shared_with.meta.get("desc")
    is_checked = nodes[position] is shared_with and type(desc).__name__ == "PlainAOTInput"
    is_stashed = "NoVcCheck" in type(descs[position]).__name__
    if (whole := position_of(desc)) is None or is_stashed or (is_checked and not copy_bytes):
        return None
    lines = map(source_of, (nodes[position], *shared_with.users))
    source = next(filter(None, lines), "")
    return Guard(descs[position].idx, is_output, whole, copy_bytes, plugin, source)


def guard_saved(compiled: Callable[..., Any], guards: Collection[Guard]) -> Callable[..., Any]:
    ordered = sorted(guards)

    def run(*args: Any) -> Any:
        first = torch.autograd._get_sequence_nr()
        outputs = compiled(*args)
        # Under the user's own hooks, as in a checkpoint, eager checks no version either.
        is_hooked = torch._C._autograd._top_saved_tensors_default_hooks(True)
        if not is_hooked and (node := backward_node((*args, *outputs), first)):
            _install(node._raw_saved_tensors, ordered, (args, outputs))
        return outputs

    return run


def backward_node(values: Sequence[Any], first: int) -> Any:
    """The compiled backward, among the autograd nodes that were made since number ``first``."""
    for value in reversed(values):
        pending = [value.grad_fn] if isinstance(value, Tensor) else []
        for node in pending:
            if node is not None and node._sequence_nr() >= first:
                if type(node).__name__ == "CompiledFunctionBackward":
                    return node
                pending += [earlier for earlier, _ in node.next_functions]
    return None


class _Watch(NamedTuple):
    guard: Guard
    tensor: Tensor
    version: int
    is_copied: bool


def _install(saved: Sequence[Any], guards: Iterable[Guard], ends: Sequence[Sequence[Any]]) -> None:
    watches = []
    for guard in guards:
        tensor = ends[guard.is_output][guard.position]
        if not tensor.is_inference():
            is_copied = 0 < tensor.numel() * tensor.element_size() <= guard.copy_bytes
            # A tensor with a history may hold the very node that will hold this watch.
            tensor = tensor if tensor.grad_fn is None else tensor.detach()
            watches.append(_Watch(guard, tensor, tensor._version, is_copied))

    def unpack_and_check(tensor: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            for watch in watches:
                if watch.tensor._version != watch.version:
                    _report(watch)
        return tensor

    for index, watch in enumerate(watches):
        if index == 0 or watch.is_copied:
            pack = _copy if watch.is_copied else Tensor.detach
            saved[watch.guard.saved].register_hooks(pack, _same if index else unpack_and_check)


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _copy(tensor: Tensor) -> Tensor:
    """With the strides that the backward was compiled for, gaps and overlaps included."""
    shape, strides = tensor.shape, tensor.stride()
    extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))
    span = tensor.detach().as_strided((extent if tensor.numel() else 0,), (1,))
    return span.clone().as_strided(shape, strides)


def _report(watch: _Watch) -> None:
    guard = watch.guard
    message = (
        f"an {'output' if guard.is_output else 'input'} of the compiled function, "
        f"{summary(watch.tensor)}, was modified by an inplace operation after the forward"
    )
    outcome = "The backward reads a copy" if watch.is_copied else "The backward would read it"
    Remark(guard.plugin, "applied", f"{message}. {outcome}", guard.source, stage="run").publish()
    if not watch.is_copied:
        raise RuntimeError(
            f"{message}, and the backward needs its old value"
            f"{f' ({guard.source})' if guard.source else ''}. "
            "Write it after the backward, or let the function use a clone of it."
        )
