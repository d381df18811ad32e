"""Lazy logits of a head whose vocabulary is sharded over the ranks, as ``ColwiseParallel`` does.

They are a ``DTensor`` around this rank's lazy columns. What leaves the columns alone is done to
those, and cross-entropy exchanges a few numbers for each row. Any other use computes them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from fxgraft_lazy import calls, internals
from fxgraft_lazy.handles import Handle, bare, pending, plain
from fxgraft_lazy.record import instances, replaced
from fxgraft_lazy.results import compute

_OF_EACH_ELEMENT = frozenset(
    [
        "float",
        "half",
        "bfloat16",
        "to",
        "contiguous",
        "clone",
        "detach",
        "view_as",
        "tanh",
        "neg",
        "__neg__",
        "mul",
        "div",
        "true_divide",
        "__mul__",
        "__rmul__",
        "__truediv__",
    ]
)
_OF_ROWS = frozenset(
    ["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "__getitem__"]
)
_LOCAL = vars(DTensor)["_local_tensor"]


class ShardedLogits(DTensor):
    _columns: Tensor
    """This rank's, with their history."""

    @classmethod
    @torch.compiler.disable
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, calls.name_of(func)
        first, *others = instances(Tensor, (args, kwargs))
        if calls.is_metadata(func) or name == "grad_fn":
            with internals.without_overrides():
                return func(*args, **kwargs)
        if isinstance(first, cls) and args and args[0] is first and pending(first._columns):
            result: Any = None
            if func is F.cross_entropy:
                result = _cross_entropy(*args, **kwargs)
            elif name == "register_hook":
                result = first._columns.register_hook(_on_shards(first, args[1]))
            elif not others and name in _OF_EACH_ELEMENT:
                result = _like(first, func(*replaced(cls, lambda z: z._columns, args), **kwargs))
            elif not others and name in _OF_ROWS:
                result = _with_other_rows(first, func, name, args[1:], kwargs)
            if result is not None:
                return result
        for logits in instances(cls, (args, kwargs)):
            logits._store(name)
        return func(*args, **kwargs)

    @property
    @torch.compiler.disable
    def _local_tensor(self) -> Tensor:  # type: ignore[override]
        """Whatever goes past ``__torch_function__``, as compiled code does, gets real memory."""
        with internals.outside_the_compile(), internals.without_dispatch_modes():
            compute(pending(self._columns), "a function that takes a DTensor apart")
            _LOCAL.__set__(self, local := bare(_LOCAL.__get__(self)))
        return local

    def _store(self, use: str) -> None:
        """From then on it is a ``DTensor`` like any other."""
        compute(pending(self._columns), use)
        _LOCAL.__set__(self, self._local_tensor)
        del self._columns
        self.__class__ = DTensor  # type: ignore[assignment]

    def to_local(self, *, grad_placements: Any = None) -> Tensor:
        return self._columns

    def redistribute(self, *args: Any, **kwargs: Any) -> DTensor:
        self._store("redistribute")
        return self.redistribute(*args, **kwargs)


def start(linear: Callable[..., Tensor], hidden: DTensor, weight: DTensor, bias: Any) -> Tensor:
    """``linear`` computes this rank's columns, lazily if it can."""
    rows = hidden.to_local(grad_placements=[Partial()])
    columns = linear(rows, weight.to_local(), None if bias is None else bias.to_local())
    return _wrapped(columns, weight.device_mesh, weight.shape[0])


def _wrapped(columns: Tensor, mesh: Any, width: int) -> Any:
    shape = torch.Size([*columns.shape[:-1], width])
    layout = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
    if isinstance(columns, Handle) and not pending(columns):
        columns = plain(columns)
    placements = [Shard(len(shape) - 1)]
    logits: Any = DTensor.from_local(columns, mesh, placements, run_check=False, **layout)  # type: ignore[arg-type]
    if pending(columns):
        logits.__class__, logits._columns = ShardedLogits, columns
    return logits


def _like(logits: ShardedLogits, columns: Tensor) -> Any:
    same = columns is logits._columns
    return logits if same else _wrapped(columns, logits.device_mesh, logits.shape[-1])


def _on_shards(logits: ShardedLogits, hook: Callable[[Any], Any]) -> Callable[[Any], Any]:
    mesh, width = logits.device_mesh, logits.shape[-1]

    def on_columns(gradient: Tensor) -> Tensor | None:
        result = hook(given := _wrapped(gradient, mesh, width))
        return None if result is None or result is given else result.to_local()

    return on_columns


def _with_other_rows(
    logits: ShardedLogits, func: Any, name: str, args: Sequence[Any], kwargs: Any
) -> Any:
    """None unless the last dimension stays as it is."""
    whole, columns = torch.empty(logits.shape, device="meta"), logits._columns
    found = func(whole, *args, **kwargs)
    if found.shape[-1:] != whole.shape[-1:] or found.stride(-1) != 1 or found.dtype != whole.dtype:
        return None
    if name == "__getitem__":
        own = func(torch.empty(columns.shape, device="meta"), *args)
        is_alike = own.shape == (*found.shape[:-1], columns.shape[-1])
        return _like(logits, func(columns, *args)) if is_alike else None
    return _like(logits, columns.reshape(*found.shape[:-1], columns.shape[-1]))


def _cross_entropy(
    logits: ShardedLogits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """None for what it does not cover."""
    mesh, columns, width = logits.device_mesh, logits._columns, logits.shape[-1]
    if isinstance(target, DTensor):
        target = target.full_tensor()
    is_usual = size_average is reduce is None and reduction in ("mean", "sum", "none")
    has_classes = target.dtype == torch.int64 and target.shape == logits.shape[:-1]
    share = -(-width // mesh.size())
    if not (is_usual and has_classes and logits.dim() == 2 and share * (mesh.size() - 1) < width):
        return None
    counts = target != ignore_index
    if label_smoothing or (target.is_cpu and (counts & ((target < 0) | (target >= width))).any()):
        return None
    index = target - share * mesh.get_local_rank()
    is_here = (index >= 0) & (index < columns.shape[-1])
    wide = columns.to(torch.promote_types(columns.dtype, torch.float32))
    picked = wide.gather(1, (index * is_here)[:, None])[:, 0] * is_here
    own = torch.stack([wide.logsumexp(1), picked])
    compute(pending(own), "cross_entropy")
    own = plain(own) if isinstance(own, Handle) else own
    parts = [torch.empty_like(own) for _ in range(mesh.size())]
    dist.all_gather(parts, own.detach(), group=mesh.get_group())
    parts[mesh.get_local_rank()] = own  # each rank differentiates the loss by its own columns
    totals, picks = torch.stack(parts).unbind(1)
    scales = counts.to(own.dtype) if weight is None else _whole(weight)[target * counts] * counts
    losses = torch.where(counts, totals.logsumexp(0) - picks.sum(0), 0) * scales
    loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / scales.sum()}[reduction]
    is_autocast = torch.is_autocast_enabled(loss.device.type)
    loss = loss if is_autocast else loss.to(columns.dtype)
    return DTensor.from_local(loss, mesh, [Replicate()], run_check=False)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
