"""Checks ``memory_offers``: each offer is taken alone, and what it frees is measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from fxgraft.answers import Budget, Offer
from fxgraft.graph import nbytes
from fxgraft.graph.memory import Choice, Run
from fxgraft.host.host import Step
from fxgraft.host.instruments import Site
from fxgraft.host.plans import Goal
from fxgraft.measure import peak_memory
from fxgraft.planner.planning import Planning
from fxgraft.planner.search import Search
from fxgraft.testing.host import Host
from fxgraft.testing.numbers import difference, tolerance_for
from fxgraft.testing.outcomes import outcome
from fxgraft.verify.distance import distance

_MOST_OFFERS = 8
_CLOSE_ENOUGH = 0.9


class Measured(NamedTuple):
    outcome: dict[str, Any]
    saved: int
    """The bytes that autograd holds for the backward, the inputs among them."""
    peak: int


def check_offers(host: Host, fn: Callable[..., Any], *args: Any) -> list[tuple[int, int]]:
    """Check ``memory_offers``, and return the bytes that each offer claims and that it frees.

    Of offers that are alike only the first is tried, and at most eight in all. With each one alone,
    the results and gradients of ``fn(*args)`` must be eager's, within its ``tolerance``, and it
    must free nine tenths of what it claims.
    """
    __tracebackhide__ = True
    subject, offers = host._subject, list[Offer]()
    expected, plain = outcome(fn, args), _measure(host, fn, args, None, offers)
    distinct = {_likeness(offer): index for index, offer in reversed([*enumerate(offers)])}
    if not distinct:
        raise AssertionError(f"{subject} made no offer, so there is nothing to check.")
    figures = []
    for index in sorted(distinct.values())[:_MOST_OFFERS]:
        offer, taken = offers[index], _measure(host, fn, args, index, [])
        name = f"{subject}'s offer to {offer.kind} {offer.values[0].name}"
        if problem := _wrong(taken.outcome, expected, offer.tolerance):
            raise AssertionError(f"with {name}, {problem}.")
        freed = plain.saved - taken.saved
        if offer.kind == "tile":
            freed = max(freed, plain.peak - taken.peak)
        if offer.kind == "recompute":  # its operands may be saved instead, which the planner knows
            freed += sum(map(nbytes, _operands(offer))) if freed < offer.frees else 0
        if freed < _CLOSE_ENOUGH * offer.frees:
            raise AssertionError(f"{name} claims to free {offer.frees} bytes, and frees {freed}.")
        figures.append((offer.frees, freed))
    return figures


def _likeness(offer: Offer) -> Any:
    return offer.kind, offer.frees, offer.scratch, *(node.target for node in offer.values)


def _operands(offer: Offer) -> set[Any]:
    return {n for node in offer.values for n in node.all_input_nodes} - set(offer.values)


def _wrong(actual: dict[str, Any], expected: dict[str, Any], tolerance: float | None) -> str | None:
    if tolerance is None:
        return difference(actual, expected, tolerance_for(expected))
    for name, wanted in expected.items():
        if (error := distance(wanted, actual.get(name)).mean) > tolerance:
            return f"{name} has a mean error of {error:.3g}, against a tolerance of {tolerance:g}"
    return None


def _measure(
    host: Host, fn: Callable[..., Any], args: Sequence[Any], index: int | None, found: list[Offer]
) -> Measured:
    """With the subject's offer at ``index``, or none. Those that can be tried join ``found``."""
    from fxgraft.backend.dry_run import fresh_capture

    subject, storages, compiled = host._subject, dict[int, int](), []

    def plan(real: Any, site: Site, gm: GraphModule) -> bool:
        _OneOffer(real, site, gm, Goal(subject, Budget()), index, found).run()
        return True

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
        compiled.append(torch.compile(fn, backend=backend, fullgraph=True, dynamic=False))
        return compiled[-1]

    step = Step(name="check_offers", origin="fxgraft", group=subject, run=plan)
    options: dict[str, Any] = {"inductor.fallback_random": True}  # to draw what eager does
    backend = host._backend(last_joint_step=step, **options)
    with fresh_capture():
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            result = outcome(fn, args, wrap)
        return Measured(
            result, sum(storages.values()), peak_memory(lambda: outcome(fn, args, wrap))
        )


class _OneOffer(Planning):
    def __init__(
        self,
        host: Any,
        site: Site,
        gm: GraphModule,
        goal: Goal,
        index: int | None,
        found: list[Offer],
    ) -> None:
        super().__init__(host, site, gm, goal)
        self._subject, self._index, self._found = goal.plugin, index, found
        self._has_edited = False

    def choose(self, search: Search, aim: int) -> Run:
        model = search.model
        plain = model.run(Choice(model.given))
        if self._has_edited:
            return plain

        def is_saved(offer: Offer) -> bool:
            buffers = model.buffers_of(offer.values)
            return any(b in plain.wanted and b in plain.last_forward for b in buffers)

        own = (offer for offer in self.offers if self.plugin_of(offer) == self._subject)
        self._found[:] = [offer for offer in own if offer.kind == "tile" or is_saved(offer)]
        if self._index is None:
            return plain
        if (offer := self._found[self._index]).kind == "recompute":
            kernels = model.forward_makers(model.buffers_of(offer.values))
            return model.run(Choice(model.given | kernels))
        self._has_edited = True
        return model.run(Choice(model.given, (offer,)))
