"""Patterns that are written as plain PyTorch.

The example gives a template, whose ops alone are fitted to the graph to find the inputs. The
function is then traced again on those, with their dtypes, sizes and numbers, and must fit
exactly. So ``x.dtype`` and ``x.shape[-1]`` in a pattern mean what they say at every site.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxgraft.errors import PluginError
from fxgraft.graph.modes import Mode, mode_of
from fxgraft.graph.sizes import same_size
from fxgraft.graph.values import summary
from fxgraft.inductor.recording import signature
from fxgraft.patterns import tracing
from fxgraft.patterns.coverage import cover
from fxgraft.patterns.match import WRONG_DETAIL, Match, Miss
from fxgraft.patterns.search import Search
from fxgraft.patterns.terms import FLOATS, Term, Terms, in_graph
from fxgraft.patterns.tracing import Trace, parts
from fxgraft.patterns.unify import Fit, Unifier

_MAX_CANDIDATES = 32
"""Assignments of the inputs that are tried at one root. Each may cost a trace."""
_MAX_NEIGHBOURS = 1024
_MAY_VANISH = ("cast", "convert", "reshape", "slice", "permute", "aten.expand", "aten.dropout")
"""Ops of a template that may do nothing at a site."""


@dataclass(eq=False)
class TracedPattern:
    function: Callable[..., Any]
    example: Any
    name: str

    @functools.cached_property
    def _traced(self) -> tuple[dict[str, Any], Trace]:
        try:
            values = tracing.example_values(self.function, self.example)
            template = tracing.template(self.function, values)
        except Exception as error:
            raise PluginError(f"pattern {self.name!r} cannot be traced: {error}") from error
        if problem := _problem(template):
            raise PluginError(f"pattern {self.name!r} can never match: {problem}")
        return values, template

    @property
    def size(self) -> int:
        return self._traced[1].size

    @property
    def root_name(self) -> str:
        return self._traced[1].goals[0].chain()[-1].forms[-1].op.removeprefix("aten.")

    @property
    def keys(self) -> set[str]:
        """The ops of the terms at which a match may be rooted."""
        root = self._traced[1].goals[0].chain()[-1]
        keys = {form.op for form in root.forms}
        while root.forms and root.forms[0].op == "reshape":  # which may be a no-op at the site
            root = root.forms[0].args[0].chain()[-1]
            keys |= {form.op for form in root.forms}
        return keys

    def absent_from(self, ops: Collection[str]) -> str | None:
        """An op of the pattern that has no spelling among ``ops``."""
        terms = (t for goal in self._traced[1].goals for t in parts(goal) if isinstance(t, Term))
        spellings = [[form.op for form in term.forms] for term in terms if term.forms]
        absent = (names[0] for names in spellings if not any(name in ops for name in names))
        return min(
            (op.removeprefix("aten.") for op in absent if op not in _MAY_VANISH), default=None
        )

    @functools.cached_property
    def _spine(self) -> list[set[str]]:
        steps = self._traced[1].goals[0].spine()
        return list(itertools.takewhile(lambda ops: ops and "reshape" not in ops, steps))

    def fails_within(self, depth: int, node: Node, search: Search) -> bool:
        """A cheap test of whether a fit at ``node`` would get no further than ``depth`` ops."""
        pairs = zip(self._spine[: depth + 1], search.spine(node))
        return any(ours.isdisjoint(theirs) for ours, theirs in pairs)

    def matches(self, node: Node, search: Search) -> Iterator[Match | Miss]:
        """Every way in which the pattern fits with its root at ``node``, and the failures."""
        example, template = self._traced
        root = search.terms.of(node)
        loose = Unifier(node, _bases(template))
        fits = _fits(loose, template, root, search.terms, {})
        candidates = (c for fit in fits for c in _candidates(fit, template, example))
        tried = set()
        for captures in itertools.islice(candidates, _MAX_CANDIDATES):
            if (key := tuple(map(id, captures.values()))) not in tried:
                tried.add(key)
                yield self._exactly(root, captures, search)
        if not tried:
            miss = loose.miss
            # If the root alone fits, the op that differs belongs to other code.
            yield Miss(miss._reason, node, 1) if miss._progress == 1 < self.size - 1 else miss

    def _exactly(self, root: Term, captures: dict[str, Any], search: Search) -> Match | Miss:
        node = root.node
        assert node is not None
        # The call below any casts: if a match is rooted there later, this miss is void.
        place = root.chain()[-1].node or node
        given = {name: c.holder if isinstance(c, Term) else c for name, c in captures.items()}
        traced = self._trace_at(node, given, search)
        if isinstance(traced, str):
            # Its ops are there, on values that it cannot take: this is other code.
            return Miss(f"the pattern fails on these inputs: {traced}", place, self.size)
        if not traced.goals:
            return Miss("the pattern does nothing on these inputs", place, WRONG_DETAIL)
        bound = {name: term for name, term in captures.items() if isinstance(term, Term)}
        inputs = {traced.inputs[name]: term for name, term in bound.items()}
        goal = traced.goals[0]
        floor = goal.dtype if goal.dtype in FLOATS else torch.float32
        exact = Unifier(place, _bases(traced, floor), inputs, floor)
        is_alike = goal.dtype is root.dtype and same_size(goal.shape or (), root.shape or ())
        fit = next(_fits(exact, traced, root, search.terms, inputs), None)
        if fit is None and (is_alike or place is node):
            return exact.miss
        if fit is None or not is_alike:
            wanted, found = (summary(t.holder and t.holder.meta["val"]) for t in (goal, root))
            return Miss(f"expected the result to be {wanted}, found {found}", place, WRONG_DETAIL)
        return cover(search.terms, root, traced, fit, floor, bound, given)

    def _trace_at(self, node: Node, given: dict[str, Any], search: Search) -> Trace | str:
        mode = mode_of(node) or Mode(grad=False)
        key = (self, mode, signature(given))
        if key not in search.traces:
            values = {k: v.meta["val"] if isinstance(v, Node) else v for k, v in given.items()}
            try:
                search.traces[key] = tracing.trace(self.function, values, mode)
            except Exception as error:
                search.traces[key] = str(error).partition("\n")[0] or type(error).__name__
        return search.traces[key]


def _problem(template: Trace) -> str | None:
    if not template.goals or not all(goal.chain()[-1].forms for goal in template.goals):
        return "each of its results must come from an op other than a cast."
    reached = [parts(goal) for goal in template.goals]
    for name, node in template.inputs.items():
        is_tensor = "val" in node.meta
        if not any((template.terms.of(node) if is_tensor else node) in found for found in reached):
            if is_tensor:
                return f"no op reads the values of {name!r}, so a match cannot find it."
            return (
                f"{name!r} never reaches an op unchanged, so a match cannot find it. "
                "Make a parameter of the number that the op is given."
            )
    for index in range(1, len(reached)):
        if reached[index].isdisjoint(set().union(*reached[:index])):
            return "its results have nothing in common. Write a pattern for each."
    return None


def _bases(traced: Trace, floor: torch.dtype | None = None) -> set[Term]:
    return {goal.chain(floor)[-1] for goal in traced.goals}


def _candidates(fit: Fit, template: Trace, example: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if any(node not in fit for node in template.inputs.values()):
        return
    choices = []
    for name, value in example.items():
        found = fit[template.inputs[name]] if name in template.inputs else value
        choices.append(_by_dtype(found) if isinstance(value, torch.Tensor) else [found])
    for choice in itertools.product(*choices):
        yield dict(zip(example, choice))


def _by_dtype(chain: list[Term]) -> list[Term]:
    """Of a tensor and its casts, the latest in each dtype. The narrowest saves the most."""
    latest = {term.dtype: term for term in reversed(chain)}
    return sorted(latest.values(), key=lambda term: term.dtype.itemsize if term.dtype else 0)


def _fits(
    unifier: Unifier, traced: Trace, root: Term, terms: Terms, inputs: dict[Node, Term]
) -> Iterator[Fit]:
    """Fit the root, then each goal that the root does not lead to, at a node nearby."""
    assert root.node is not None
    anchor = root.node

    def extend(fit: Fit, goals: list[Term]) -> Iterator[Fit]:
        missing = [goal for goal in goals if goal.chain(unifier.floor)[-1] not in fit]
        if not missing:
            yield fit
            return
        goal = missing[0].chain(unifier.floor)[-1]
        taken = {id(term) for term in fit.values()}
        for node in _nearby(goal, fit | {p: [g] for p, g in inputs.items()}, anchor):
            term = terms.of(node)
            if id(term) not in taken and term.chain(unifier.floor)[-1] is term:
                for longer in unifier.terms(goal, term, fit):
                    yield from extend(longer, missing[1:])

    for fit in unifier.terms(traced.goals[0], root, {}):
        yield from extend(fit, traced.goals[1:])


def _nearby(goal: Term, fit: Fit, anchor: Node) -> list[Node]:
    """The nodes that follow from something which ``goal`` shares with the part that fits."""
    shared = []
    for part in (inside := parts(goal)):
        if isinstance(part, Term) and (found := fit.get(part) or fit.get(part.node)):
            term = found[0] if isinstance(found, list) else found
            shared += [in_graph(node)] if (node := term.chain()[-1].holder) else []
    if not shared:
        return []
    level = [min(sorted(shared), key=lambda node: len(node.users))]
    seen: dict[Node, None] = {}
    for _ in range(2 * len(inside)):
        level = list(dict.fromkeys(u for node in level for u in node.users if u not in seen))
        seen.update(dict.fromkeys(level))
        if len(seen) > _MAX_NEIGHBOURS:
            break
    ordered = sorted(seen)
    return [n for n in reversed(ordered) if n < anchor] + [n for n in ordered if n > anchor]
