"""Finds values for a graph's placeholders, from the call that started the compile if it can."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxgraft.graph.frozen import Frozen, FrozenNode, Ref
from fxgraft.graph.sizes import SYMBOLIC, known_symbols, size_hint
from fxgraft.host.instruments import Site
from fxgraft.inductor.eager import captured_value, inner_tensors
from fxgraft.inductor.internals.fakes import FakeTensor
from fxgraft.verify import samples
from fxgraft.verify.standins import Uncheckable

TRIALS = (0, 1)
"""The first has the user's numbers. The second varies what might hide a fault in the first."""

_UPSTREAM = (-2.5, 0.25)  # many a wrong backward is right at 1
_POSITIVE = {"mean": 1.0, "std": 0.25, "min": 0.5, "max": 1.5}  # for a root or a logarithm
_UNKNOWN_SIZE = 4


class Inputs:
    def __init__(self, run: Callable[[Frozen, list[Any]], Any]) -> None:
        """``run`` gives the outputs of a graph from after autograd."""
        self._run = run
        self._captured: list[Any] = []
        self.forward: Frozen | None = None
        """Its outputs are the inputs of the backward."""
        self.profiles: Mapping[str, Mapping[str, float]] = {}
        """What a reproducer knows of the inputs, by name."""

    def capture(self, inputs: Sequence[Any]) -> None:
        # The backward may compile after the caller has reused a buffer of indices or labels.
        self._captured = [
            x.clone() if _is_real(x) and not x.is_floating_point() else x for x in inputs
        ]

    def release(self) -> None:
        self._captured, self.forward = [], None

    def sample(self, graph: Frozen, site: Site, trial: int, *, real: bool = True) -> list[Any]:
        """One value for each placeholder. They may be the user's own, so run on copies."""
        calls = graph.placeholders
        generator = torch.Generator().manual_seed(trial)
        found = self._found(calls, site, trial) if real else {}
        sizes = _Sizes()
        found = {c.name: found[c.name] for c in calls if sizes.fit(c.value, found.get(c.name))}
        limits, scalars = samples.index_limits(graph), samples.known_scalars(graph)
        has_loss = any(_is_tangent(call) and call.value.dim() == 0 for call in calls)
        values = []
        for call in calls:
            like, value = call.value, found.get(call.name)
            if not torch.is_tensor(like):
                values.append(sizes.of(like) if value is None else value)
                continue
            if value is None and call.name in scalars:
                number = scalars[call.name]
                value = torch.full(like.shape, number, dtype=like.dtype, device=like.device)
            if value is None:
                if not samples.is_plain(like) or like.is_meta:
                    raise Uncheckable(f"no numbers can be generated for the input {call.name}")
                profile = self._profile(call, trial, sizes.of(limits.get(call.name, [])), has_loss)
                value = samples.generate(sizes.of(like.shape), like, generator, profile)
            if trial and not _is_tangent(call) and site.phase != "backward":
                value = samples.varied(value, generator) if samples.is_uniform(value) else value
            if samples.is_plain(value):
                value = samples.laid_out(value, sizes.of(like.stride()))
            if site.stage == "pre_grad" and value is not (given := found.get(call.name, like)):
                value = value.detach().requires_grad_(given.requires_grad)
            values.append(value)
        return values

    def _found(self, calls: list[FrozenNode], site: Site, trial: int) -> dict[str, Any]:
        if site.stage == "pre_grad":
            is_whole = len(calls) == len(self._captured)
            return {call.name: x for call, x in zip(calls, self._captured) if is_whole}
        if site.phase != "backward":
            return {c.name: captured_value(c.meta.get("desc"), self._captured) for c in calls}
        if self.forward is None:
            return {}
        given = self.sample(self.forward, Site(site.stage, "forward"), trial)
        try:
            outputs = self._run(self.forward, given)
        except Exception:
            return {}
        names = self.forward.calls[-1].args[0]
        return {ref.name: value for ref, value in zip(names, outputs) if isinstance(ref, Ref)}

    def _profile(
        self, call: FrozenNode, trial: int, limits: list[int], has_loss: bool
    ) -> Mapping[str, float]:
        if _is_tangent(call):
            if call.value.dim() == 0:
                return {"mean": _UPSTREAM[trial], "std": 0.0}
            # An output beside the loss usually gets zeros, for which a pass may have a shortcut.
            return {"std": 0.0} if trial and has_loss else {}
        if call.name in self.profiles:
            return self.profiles[call.name]
        if call.value.is_floating_point() or call.value.is_complex():
            return _POSITIVE if trial else {}
        if limits:
            return {"min": 0, "max": max(0, min(limits) - 1)}
        # It may yet be an index. One that is out of range would end a GPU's context.
        return {"min": 1, "max": 3} if trial and call.value.is_cpu else {}


def _is_tangent(call: FrozenNode) -> bool:
    is_named = str(call.target).startswith("tangents") and "token" not in str(call.target)
    return is_named and torch.is_tensor(call.value)


def _is_real(value: Any) -> bool:
    """Not fake, and not a parameter whose memory a sharding wrapper has freed."""
    return torch.is_tensor(value) and all(
        not isinstance(t, FakeTensor) and not t.is_meta and (t.untyped_storage() or not t.numel())
        for t in inner_tensors(value)
    )


class _Sizes:
    """The values of a graph's symbols: as in the real inputs, or else as in their hints."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def fit(self, like: Any, value: Any) -> bool:
        """Whether ``value`` can be the input that ``like`` describes. If so, learn from it."""
        if isinstance(like, Tensor):
            if not _is_real(value) or samples.is_plain(like) != samples.is_plain(value):
                return False
            kinds = [(t.dtype, t.device, t.dim()) for t in (like, value)]
            return kinds[0] == kinds[1] and all(map(self.fit, like.shape, value.shape))
        if value is None or isinstance(value, SYMBOLIC):
            return False
        if isinstance(like, SYMBOLIC):
            if not isinstance(value, (int, float)):
                return False
            if like.node.expr.is_Symbol and size_hint(like) is None:
                self._known.setdefault(like.node.expr, value)
            return size_hint(like) in (None, value)
        return like == value if isinstance(like, int) else like is None or type(like) is type(value)

    def of(self, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [self.of(item) for item in value]
        if not isinstance(value, SYMBOLIC):
            return value
        if (hint := size_hint(value)) is not None:
            return hint
        expression = value.node.expr.xreplace(known_symbols(value.node.shape_env))
        symbols = {s: self._known.get(s, _UNKNOWN_SIZE) for s in expression.free_symbols}
        return value.node.pytype(expression.subs(symbols))
