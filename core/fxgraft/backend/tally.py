"""Adds up the calls of one training step, which graph breaks or the user may have cut into graphs.

A step begins with a call when no earlier one still waits for its backward.
"""

from __future__ import annotations

import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fxgraft.graph import Timeline
from fxgraft.graph.lifetimes import Sizes
from fxgraft.inductor.saved_tensors import backward_node
from fxgraft.planner import wording
from fxgraft.planner.judging import Limits

SMALL = 1 << 20
"""A part of a step that takes less than this is not held to a share by itself."""


@dataclass(eq=False)
class Figures:
    """Those of one compiled plan at one call's sizes."""

    step: Timeline
    limits: Limits
    at: Sizes
    say: Callable[[wording.Words], None]
    has_spoken: bool
    """Whether it has been held against the budget by itself."""

    @functools.cached_property
    def ours(self) -> _Bytes:
        return _Bytes(*self.step.peaks(self.at), self.step.held(self.at))

    @functools.cached_property
    def inductors(self) -> _Bytes:
        lean = self.limits.lean
        return _Bytes(*lean.peaks(self.at), lean.held(self.at)) if lean else self.ours


class _Bytes(NamedTuple):
    forward: int
    backward: int
    held: int


@dataclass(eq=False)
class _Call:
    figures: Figures
    gradients: dict[int, int]
    """The bytes of those that its backward gives to leaves that have none, by the leaf's id."""
    is_kept: bool
    """Whether what it saves stays in memory. Under a checkpoint it does not."""
    node: Callable[[], Any] = lambda: None
    """Its backward, until that has run or can no longer run."""


_thread = threading.local()
_judged: dict[tuple[Any, ...], None] = {}
_MOST_JUDGED = 1024


def is_under_way() -> bool:
    return any(call.node() is not None for call in reversed(getattr(_thread, "calls", ())))


def run(compiled: Callable[..., Any], args: Sequence[Any], figures: Callable[[], Figures]) -> Any:
    """Call ``compiled`` as a part of this thread's step. ``figures`` is asked after that."""
    first = torch.autograd._get_sequence_nr()
    outputs = compiled(*args)
    if torch._C._current_graph_task_id() != -1:  # a checkpoint repeats a call that was counted
        return outputs
    if not is_under_way():
        _thread.calls = []
    calls: list[_Call] = _thread.calls
    if (node := backward_node((*args, *outputs), first)) is None:
        _judge([*calls, _Call(figures(), {}, False)], is_complete=not calls)
        return outputs
    leaves = (x for x in args if isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf)
    gradients = {id(x): x.numel() * x.element_size() for x in leaves if x.grad is None}
    is_kept = not torch._C._autograd._top_saved_tensors_default_hooks(True)
    calls.append(call := _Call(figures(), gradients, is_kept, weakref.ref(node)))
    node.register_prehook(functools.partial(_backward_starts, call, calls))
    return outputs


def _backward_starts(call: _Call, calls: list[_Call], tangents: Any) -> None:
    if all(other.node() is not None for other in calls) or call is calls[-1]:
        _judge(calls, is_complete=True)
    call.node = lambda: None


def _judge(calls: Sequence[_Call], *, is_complete: bool) -> None:
    """A share is of the whole step, so it is judged only once that is known."""
    last = calls[-1].figures
    budget, is_alone = last.limits.budget, len(calls) == 1
    if (is_alone and last.has_spoken) or not (budget.bytes or (budget.share and is_complete)):
        return
    key = tuple((call.figures, bool(call.gradients)) for call in calls)
    if key in _judged:
        return
    if len(_judged) >= _MOST_JUDGED:
        del _judged[next(iter(_judged))]
    _judged[key] = None
    worst = max(_moments(calls, lambda figures: figures.ours), key=lambda moment: moment.size)
    allowed, cublas = budget.bytes, sum({call.figures.limits.beside for call in calls})
    if allowed is None:
        inductor = max(m.size for m in _moments(calls, lambda figures: figures.inductors))
        if inductor < SMALL:
            return
        allowed = int((budget.share or 0) * inductor)
    if worst.size + cublas > allowed:
        beside = {"that earlier graphs of the step have saved": worst.saved}
        beside |= {"of gradients from later graphs": worst.gradients, wording.OF_CUBLAS: cublas}
        last.say(wording.exceeded(_half(worst), allowed, worst.figures.at, beside))


class _Moment(NamedTuple):
    """The peak of one call's forward or backward."""

    size: int
    figures: Figures
    is_backward: bool
    saved: int
    gradients: int


def _moments(calls: Sequence[_Call], of: Callable[[Figures], _Bytes]) -> Iterator[_Moment]:
    saved = [0]
    for call in calls:
        yield _Moment(saved[-1] + of(call.figures).forward, call.figures, False, saved[-1], 0)
        saved.append(saved[-1] + of(call.figures).held * call.is_kept)
    gradients: dict[int, int] = {}
    made = 0
    for call, before in reversed([*zip(calls, saved)]):
        yield _Moment(before + made + of(call.figures).backward, call.figures, True, before, made)
        made += sum(size for leaf, size in call.gradients.items() if leaf not in gradients)
        gradients |= call.gradients


def _half(moment: _Moment) -> Timeline:
    """The call's timeline, less what is alive only in its other half."""
    step = moment.figures.step
    start = len(step.steps) if step.backward_starts is None else step.backward_starts
    first, last = (start, len(step.steps)) if moment.is_backward else (0, start - 1)
    inside = [
        dataclasses.replace(found, first=max(first, found.first), last=min(last, found.last))
        for found in step.allocations
        if found.first <= last and found.last >= first
    ]
    return dataclasses.replace(step, allocations=inside)
