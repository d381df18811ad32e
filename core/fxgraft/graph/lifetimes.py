"""The one account of a graph's memory: each allocation, with its size, its role and its life.

``memory`` estimates a timeline from a graph, and ``inductor.allocations`` reads one off the
generated code. Both give this plain data, which a cache entry can hold.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch
from torch.fx import Node

from fxgraft.graph.facts import is_backward, is_tangent
from fxgraft.graph.sizes import guess_symbol
from fxgraft.graph.source import module_of, source_of
from fxgraft.graph.values import is_tensor, shape, tensors
from fxgraft.inductor.internals.formulas import as_python

Role = Literal["saved", "temporary", "recomputed", "gradient", "scratch", "tiled", "eager"]
Sizes = Mapping[str, int]
"""A value for some symbols, by name."""
RESULT = "result"
"""Among an allocation's outputs, says that the caller gets it."""
_ARITHMETIC = re.compile(r"\[([-+*/(), \d]|[su](?=\d))*\]")
# From torch 2.13 on, a compiled backward may free a tangent. Autograd used to hold it to the end.
FREES_TANGENTS = hasattr(torch.autograd.Function, "boxed_grads_call")


@dataclass(eq=False)
class Allocation:
    """One piece of memory. It is alive from the timeline's step ``first`` to its step ``last``."""

    size: int
    """In bytes, at the timeline's own sizes."""
    first: int = 0
    last: int = 0
    role: Role = "temporary"
    formula: str = ""
    """The bytes as Python source over the symbols, if they depend on any."""
    device: str = "cpu"
    name: str = ""
    """That of the node whose value it holds, whose shape, line and module follow."""
    shape: str = ""
    source: str = ""
    module: str = ""
    is_input: bool = False
    """Whether the graph is handed it, as a backward is a saved tensor. Then it is not counted."""
    position: int | None = None
    """For an input, its place among the captured graph's inputs; for a tangent, its output's."""
    outputs: list[str] = field(default_factory=list)
    """The names under which it leaves the graph."""
    added_at: int | None = None
    """For a weight's gradient, the step after which it is freed if the weight has one already."""
    users: list[Node] = field(default_factory=list)
    """In an estimate, the node of each kernel that makes or reads it."""

    def describe(self, node: Node, *, is_late: bool) -> Allocation:
        """Take what ``node`` tells. ``is_late`` says whether it is computed in a backward."""
        self.name, self.source, self.module = node.name, source_of(node), module_of(node)
        self.shape = str(list(shape(node))) if is_tensor(node) else ""
        self.device = next((tensor.device.type for tensor in tensors(node)), self.device)
        if is_late or is_tangent(node):
            # The partitioner marks all of a backward graph, and only its own tag tells a copy.
            is_copy = node.meta.get("partitioner_tag") == "is_forward" or not is_backward(node)
            self.role = "recomputed" if is_copy and not is_tangent(node) else "gradient"
        return self


@dataclass
class Timeline:
    allocations: list[Allocation]
    steps: list[str]
    """For each kernel, the name of the node that it computes."""
    backward_starts: int | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    """The value that each symbol had when the timeline was made."""
    is_recorded: bool = False
    """Whether it was read off generated code. Any other is an estimate."""

    def bytes_of(self, allocation: Allocation, at: Sizes | None = None) -> int:
        return self._measure(at)(allocation)

    def shape_of(self, allocation: Allocation, at: Sizes | None = None) -> str:
        """With a number for each symbolic size, where that is plain arithmetic."""
        if not (allocation.formula and _ARITHMETIC.fullmatch(allocation.shape)):
            return allocation.shape
        with contextlib.suppress(NameError, SyntaxError, ArithmeticError):
            return str(eval(compiled_formula(allocation.shape), {}, self.sizes | dict(at or {})))
        return allocation.shape

    def _measure(self, at: Sizes | None) -> Callable[[Allocation], int]:
        value = functools.cache(functools.partial(evaluate, sizes=self.sizes | dict(at or {})))
        return lambda found: value(found.formula) if at and found.formula else found.size

    def live(self, at: Sizes | None = None) -> list[int]:
        """The bytes held during each step. With an accelerator, the host's are left out."""
        size = self._measure(at)
        return add_up(((size(a), a.first, a.last) for a in self.counted()), len(self.steps))

    def peak(self, at: Sizes | None = None) -> int:
        return max(self.live(at), default=0)

    def alive_at_peak(self, at: Sizes | None = None) -> list[Allocation]:
        """Largest first."""
        live = self.live(at) or [0]
        top = live.index(max(live))
        alive = (a for a in self.counted() if a.first <= top <= a.last and a.size)
        return sorted(alive, key=self._measure(at), reverse=True)

    def peaks(self, at: Sizes | None = None) -> tuple[int, int]:
        """That of the forward, and that of the backward."""
        live, start = self.live(at), self.backward_starts
        return max(live[:start], default=0), 0 if start is None else max(live[start:])

    def held(self, at: Sizes | None = None) -> int:
        """The bytes that the forward leaves allocated: its results, and what it saves."""
        end = len(self.steps) - 1 if self.backward_starts is None else self.backward_starts
        kept = (a for a in self.counted() if a.first < end and (end <= a.last or a.outputs))
        return sum(map(self._measure(at), kept))

    def counted(self) -> list[Allocation]:
        """Less the inputs, and less the host's if there is an accelerator."""
        own = [allocation for allocation in self.allocations if not allocation.is_input]
        return [allocation for allocation in own if allocation.device != "cpu"] or own

    def then(
        self, backward: Timeline, *, holds_results: bool = True, accumulates: bool = False
    ) -> Timeline:
        """The step of this forward and its backward, during which the caller ``holds_results``.

        One that ``accumulates`` adds its gradients to those of an earlier step.
        """
        start, end = len(self.steps), len(self.steps) + len(backward.steps) - 1
        inputs = {a.name: a for a in backward.allocations if a.is_input and a.role != "gradient"}
        joined = []
        for allocation in self.allocations:
            reads = [inputs[name].last + start for name in allocation.outputs if name in inputs]
            is_returned = holds_results and RESULT in allocation.outputs
            last = end if is_returned else max(reads, default=allocation.last)
            joined.append(
                replace(allocation, last=last, role="saved" if reads else allocation.role)
            )
        for allocation in backward.allocations:
            if not allocation.is_input or allocation.role == "gradient":
                is_held = allocation.is_input and not FREES_TANGENTS
                first, last = allocation.first + start, end if is_held else allocation.last + start
                if accumulates and allocation.added_at is not None and not is_held:
                    last = allocation.added_at + start
                joined.append(replace(allocation, first=first, last=last, is_input=False))
        if holds_results:  # the loss, and the gradient of 1 that starts the backward
            device = next((a.device for a in self.counted()), "cpu")
            size = 16 if device == "cpu" else 1024
            joined.append(Allocation(size, start, end, "gradient", device=device, name="the loss"))
        steps = [*self.steps, *backward.steps]
        is_recorded = self.is_recorded and backward.is_recorded
        return Timeline(joined, steps, start, self.sizes | backward.sizes, is_recorded)

    def as_json(self, line: Callable[[str], Any] = str) -> dict[str, Any]:
        """``line`` gives what to store in place of a source line."""
        rows: list[Any] = [
            vars(a) | {"users": [], "source": line(a.source)} for a in self.allocations
        ]
        return vars(self) | {"allocations": rows}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], line: Callable[[Any], str] = str) -> Timeline:
        rows = [Allocation(**row | {"source": line(row["source"])}) for row in saved["allocations"]]
        return replace(cls(**saved), allocations=rows)


def position_label(position: int) -> str:
    """Among an allocation's outputs: it is that output of a forward, or that input's gradient."""
    return f"#{position}"


def add_up(spans: Iterable[tuple[int, int, int]], length: int) -> list[int]:
    """For each step, the sum of the sizes whose first and last steps lie around it."""
    changes = [0] * (length + 1)
    for size, first, last in spans:
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes))[:-1]


def live_bytes(steps: Iterable[Iterable[Allocation]]) -> list[int]:
    """The bytes held during each step of another order, given the allocations that each uses."""
    first: dict[Allocation, int] = {}
    last: dict[Allocation, int] = {}
    position = -1
    for position, allocations in enumerate(steps):
        for allocation in allocations:
            first.setdefault(allocation, 0 if allocation.is_input else position)
            last[allocation] = position
    return add_up(((a.size, first[a], last[a]) for a in first), position + 1)


class Sizer:
    """Gives symbolic sizes their values and formulas, and notes the symbols that it has met."""

    def __init__(self, at: Sizes | None = None) -> None:
        """``at`` gives some symbols other values than those of the call being compiled."""
        self.sizes = dict(at or {})

    def __call__(self, size: Any, env: Any = None) -> tuple[int, str]:
        """``size`` is a number, a ``SymInt``, or an expression of the ``ShapeEnv`` ``env``."""
        if isinstance(size, torch.SymInt):
            size, env = size.node.expr, size.node.shape_env
        if isinstance(size, int) or size.is_number:
            return int(size), ""
        for symbol in size.free_symbols:
            self.sizes.setdefault(symbol.name, guess_symbol(symbol, env))
        return evaluate(formula := as_python(size), self.sizes), formula


def evaluate(formula: str, sizes: Sizes) -> int:
    return max(0, math.ceil(eval(compiled_formula(formula), {"math": math}, sizes)))


@functools.lru_cache(maxsize=4096)
def compiled_formula(formula: str) -> Any:
    return compile(formula, "<size>", "eval")
