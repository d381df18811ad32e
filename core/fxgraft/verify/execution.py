"""Runs a frozen graph on copies of its inputs, and gathers all that a caller could observe."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from fxgraft.graph.frozen import Frozen, FrozenNode
from fxgraft.inductor import eager
from fxgraft.inductor.internals import pytree
from fxgraft.inductor.internals.modes import without_autocast
from fxgraft.verify.rounding import with_other_rounding
from fxgraft.verify.samples import copy_of, generate
from fxgraft.verify.standins import StandIns

Results = dict[str, Any]
"""By the name that a message gives each: outputs, inputs afterwards, and gradients."""


class Runner:
    def __init__(self) -> None:
        self._stand_ins = StandIns()

    def outputs(self, graph: Frozen, inputs: list[Any]) -> Any:
        with eager.borrowed_random_state(_devices(graph)), eager.after_autograd():
            return self._function(graph, (), 0, {})(*map(copy_of, inputs))

    def results(
        self,
        graph: Frozen,
        inputs: list[Any],
        *,
        differentiate: bool,
        perturbed: Collection[FrozenNode] = (),
        as_tf32: bool = False,
        seed: int = 0,
        kept: dict[FrozenNode, Any] | None = None,
    ) -> Results:
        """The ``perturbed`` calls round otherwise than usual, in a way that ``seed`` picks.

        With ``as_tf32``, their fp32 values are as coarse as TF32.
        ``kept`` gets a copy of the result of each call among its keys.
        """
        function = self._function(graph, perturbed, seed, kept or {}, as_tf32)
        calls = graph.placeholders
        given = list(map(copy_of, inputs))
        leaves: dict[str, Tensor] = {}
        stage = eager.before_autograd() if differentiate else eager.after_autograd()
        with eager.borrowed_random_state(_devices(graph)), stage:
            for index, call in enumerate(calls):
                if differentiate and getattr(inputs[index], "requires_grad", False):
                    leaves[call.name] = given[index].requires_grad_()
                    with torch.enable_grad():
                        given[index] = given[index].clone()  # a leaf cannot be written to
            history = [getattr(value, "grad_fn", None) for value in given]
            outputs = pytree.tree_leaves(function(*given))
            results = {f"output {index}": output for index, output in enumerate(outputs)}
            results |= {
                f"the input {call.name} afterwards": value
                for call, value in zip(calls, given)
                if torch.is_tensor(value)
            }
            written = [x for x, old in zip(given, history) if old and x.grad_fn is not old]
            results |= _gradients([*outputs, *written], leaves)
        return pytree.tree_map_only(Tensor, Tensor.detach, results)

    def _function(
        self,
        graph: Frozen,
        perturbed: Collection[FrozenNode],
        seed: int,
        kept: dict[FrozenNode, Any],
        as_tf32: bool = False,
    ) -> Callable[..., Any]:
        generator = torch.Generator().manual_seed(seed)

        def substitute(call: FrozenNode) -> Any:
            function = self._stand_ins(call)
            if call in perturbed:
                return with_other_rounding(call, function, generator, as_tf32)

            def keeping(*args: Any, **kwargs: Any) -> Any:
                kept[call] = copy_of(result := function(*args, **kwargs))
                return result

            return keeping if call in kept else function

        return _with_own_constants(graph).thaw(substitute).forward


def _with_own_constants(graph: Frozen) -> Frozen:
    members = {
        name: _with_own_constants(member) if isinstance(member, Frozen) else copy_of(member)
        for name, member in graph.members.items()
    }
    return Frozen(graph.calls, members)


def _devices(graph: Frozen) -> set[torch.device]:
    return {call.value.device for call in graph.walk() if torch.is_tensor(call.value)}


def _gradients(outputs: list[Any], leaves: dict[str, Tensor]) -> Results:
    ends, tangents = [], []
    for index, output in enumerate(outputs):
        if leaves and torch.is_tensor(output) and output.requires_grad:
            numbers = generate(output.shape, output, torch.Generator().manual_seed(index), {})
            ends.append(output)
            tangents.append(torch.zeros_like(output) + numbers)  # of the output's own class
    found: Any = [None] * len(leaves)
    if ends:
        # On a GPU autograd would hand the work to a thread of its own. That thread is not known to
        # be inside this compile, so an op that compiles a kernel would wait for our lock for ever.
        with without_autocast(), torch.autograd.set_multithreading_enabled(False):
            found = torch.autograd.grad(ends, list(leaves.values()), tangents, allow_unused=True)
    return {
        f"the gradient of {name}": torch.zeros_like(leaf) if gradient is None else gradient
        for (name, leaf), gradient in zip(leaves.items(), found)
    }
