"""Fits the terms of a pattern to those of a graph, trying operands in every order.

A loose fit looks at ops alone, and finds what the pattern's inputs might be. An exact fit is
given the inputs, and also compares constants and precision.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxgraft.patterns.constants import NUMBERS, equal, number
from fxgraft.patterns.match import WRONG_DETAIL, Miss
from fxgraft.patterns.terms import FLOATS, Dim, Form, Inverse, Term, holds
from fxgraft.patterns.wording import describe

Fit = dict[Any, Any]
"""From the pattern's terms to the graph's. In a loose fit, also from each of the pattern's
placeholders to its number, or to the terms that it may be: a tensor and its casts."""

_MAX_STEPS = 20_000
"""A product of n factors can be taken in n! orders."""


class Unifier:
    def __init__(
        self,
        root: Node,
        outputs: Collection[Term],
        inputs: Mapping[Node, Term] | None = None,
        floor: torch.dtype | None = None,
    ) -> None:
        """For an exact fit, give the ``inputs``, and as ``floor`` the dtype of the result.

        Roundings that are no coarser than the result's own may differ between the two sides.
        """
        self._outputs, self._inputs, self.floor = outputs, inputs, floor
        self._steps = 0
        self._level = 0 if inputs is None else WRONG_DETAIL
        self._root = root
        self.miss = Miss("the pattern does not fit", root, -1)

    def _fail(self, reason: Callable[[], str], at: Node | None, fit: Fit) -> None:
        if (progress := self._level + len(fit)) > self.miss._progress:
            self.miss = Miss(reason, at or self._root, progress)

    def terms(self, p: Term, g: Term, fit: Fit, at: Node | None = None) -> Iterator[Fit]:
        """Every way to extend ``fit`` so that ``p`` is ``g``. ``at`` is the call that reads it."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            return
        ps, gs = p.chain(self.floor), g.chain(self.floor)
        p, g = ps[-1], gs[-1]
        if not p.forms:
            yield from self._input(ps, gs, fit, at)
            return
        if g.node is not None and g.node.op != "placeholder":
            at = g.node
        if fit.get(p) is g:
            if self._as_precise(ps, gs, fit, at):
                yield fit
            return
        if p.forms[-1].unique and (p in fit or any(g is other for other in fit.values())):
            self._fail(lambda: f"the calls to {_name(p)} are not shared as expected", at, fit)
            return
        ops = {form.op for form in g.forms}
        op = next((form.op for form in p.forms if form.op in ops), None)
        if op is None:
            self._fail(lambda: f"expected {_name(p)}, found {_name(g)}", at, fit)
        # Where the graph computes one thing twice, both calls are covered.
        extended = fit | {(p, g) if p in fit else p: g}
        for ours in (form for form in p.forms if form.op == op):
            for theirs in (form for form in g.forms if form.op == op):
                for done in self._forms(ours, theirs, extended, at):
                    if self._as_precise(ps, gs, done, at):
                        yield done
        if self._inputs is None and p.forms[0].op == "reshape":  # at these sizes it may be a no-op
            yield from self.terms(p.forms[0].args[0], gs[0], fit, at)

    def _input(self, ps: list[Term], gs: list[Term], fit: Fit, at: Node | None) -> Iterator[Fit]:
        key = ps[-1].node
        assert key is not None
        if self._inputs is None:
            options = [t for t in fit.get(key, gs) if t.holder is not None and t in gs]
            if options:
                yield fit | {key: options}
                return
        elif (bound := self._inputs.get(key)) in gs:
            if self._as_precise(ps, gs[: gs.index(bound) + 1], fit, at):
                yield fit
            return
        again = self._inputs is not None or key in fit
        wanted = f"the same {key.target} as before" if again else f"a tensor for {key.target}"
        self._fail(lambda: f"expected {wanted}, found {_name(gs[-1])}", at, fit)

    def _as_precise(self, ps: list[Term], gs: list[Term], fit: Fit, at: Node | None) -> bool:
        if self._inputs is None or ps[-1].dtype is None or gs[-1].dtype is None:
            return True
        ours, theirs = _coarsest(ps), _coarsest(gs)
        if holds(ours, theirs):
            return True
        self._fail(
            lambda: f"the model keeps {_name(gs[-1])} in {theirs}, the pattern in {ours}", at, fit
        )
        return False

    def _forms(self, p: Form, g: Form, fit: Fit, at: Node | None) -> Iterator[Fit]:
        if p.op == "mul":
            yield from self._product(p, g, fit, at)
        elif p.names != g.names or len(p.args) != len(g.args):
            self._fail(lambda: f"found {_short(p.op)} with other arguments", at, fit)
        else:
            names = p.names or ("operand",) * len(p.args)
            yield from self._all(p.op, list(zip(names, p.args, g.args)), fit, at)
            if p.op == "add" and type(g.args[2]) in (int, float) and g.args[2] == 1:
                swapped = (g.args[1], g.args[0], g.args[2])
                yield from self._all(p.op, list(zip(names, p.args, swapped)), fit, at)

    def _all(self, op: str, pairs: Sequence[Any], fit: Fit, at: Node | None) -> Iterator[Fit]:
        if not pairs:
            yield fit
            return
        name, p, g = pairs[0]
        for extended in self._argument(op, name, p, g, fit, at):
            yield from self._all(op, pairs[1:], extended, at)

    def _argument(
        self, op: str, name: str, p: Any, g: Any, fit: Fit, at: Node | None
    ) -> Iterator[Fit]:
        if isinstance(p, Term) and isinstance(g, Term):
            yield from self.terms(p, g, fit, at)
        elif isinstance(p, tuple) and isinstance(g, tuple) and len(p) == len(g) and _is_open(p):
            yield from self._all(op, [(name, a, b) for a, b in zip(p, g)], fit, at)
        elif _has_terms(p) or _has_terms(g):
            self._fail(lambda: f"expected {_word(p)}, found {_word(g)}, in {_short(op)}", at, fit)
        elif self._inputs is None:
            yield _capture(p, g, fit)
        elif _same_constant(p, g):
            yield fit
        else:
            self._fail(lambda: _difference(op, name, p, g), at, fit)

    def _product(self, p: Form, g: Form, fit: Fit, at: Node | None) -> Iterator[Fit]:
        """Fits factors in any order and grouping. An input may stand for several of them."""
        factors = self._factors(p)
        # Ops first: they fail early, and an input would fit anything.
        order = sorted(range(len(factors)), key=lambda i: not _is_op(factors[i]))
        is_short = True
        for cut in self._cuts(g.args, len(factors)):
            is_short = False
            yield from self._assign(factors, order, dict(enumerate(cut)), fit, at)
        if is_short and self._inputs is None:
            self._explain_short(factors, self._factors(g), fit, at)

    def _inner(self, factor: Any) -> Form | None:
        if not isinstance(factor, Term):
            return None
        term = factor.chain(self.floor)[-1]
        is_exact = term.dtype is not None and term.dtype not in FLOATS
        return None if is_exact or term in self._outputs else term.form("mul")

    def _factors(self, product: Form) -> list[Any]:
        found, pending = [], list(reversed(product.args))
        while pending:
            factor = pending.pop()
            # A sum times 1/n is one thing: a mean.
            if (inner := self._inner(factor)) and factor.chain()[-1].forms[0].op != "mean":
                pending += reversed(inner.args)
            else:
                found.append(factor)
        return found

    def _cuts(self, pending: Sequence[Any], count: int) -> Iterator[tuple[Any, ...]]:
        """The ways to see a tree of products as ``count`` factors."""
        if len(pending) == count:
            yield tuple(pending)
        elif 0 < len(pending) < count:
            if inner := self._inner(pending[0]):
                yield from self._cuts((*inner.args, *pending[1:]), count)
            yield from ((pending[0], *tail) for tail in self._cuts(pending[1:], count - 1))

    def _assign(
        self, factors: list[Any], order: list[int], free: dict[int, Any], fit: Fit, at: Node | None
    ) -> Iterator[Fit]:
        if not order:
            yield fit
            return
        index = order[0]
        for place in sorted(free, key=lambda place: place != index):  # as written comes first
            rest = {key: factor for key, factor in free.items() if key != place}
            for extended in self._argument("mul", "factor", factors[index], free[place], fit, at):
                yield from self._assign(factors, order[1:], rest, extended, at)

    def _explain_short(self, ours: list[Any], theirs: list[Any], fit: Fit, at: Node | None) -> None:
        def reason() -> str:
            wanted = " * ".join(map(_word, ours))
            return f"expected {len(ours)} factors ({wanted}), found {len(theirs)}"

        self._fail(reason, at, fit)
        for p in filter(_is_op, ours):
            for g in (factor for factor in theirs if isinstance(factor, Term)):
                if nearer := next(self.terms(p, g, fit, at), None):
                    self._fail(reason, at, nearer)


def _coarsest(chain: list[Term]) -> torch.dtype | None:
    return min((t.dtype for t in chain if t.dtype), key=lambda dtype: dtype.itemsize, default=None)


def _is_op(value: Any) -> bool:
    return isinstance(value, Term) and bool(value.chain()[-1].forms)


def _has_terms(value: Any) -> bool:
    return isinstance(value, Term) or (isinstance(value, tuple) and any(map(_has_terms, value)))


def _is_open(values: tuple[Any, ...]) -> bool:
    """Whether a list holds something to fit or to capture."""
    return any(isinstance(v, Term) or _is_variable(v) or _has_terms(v) for v in values)


def _is_variable(value: Any) -> bool:
    return isinstance(value, Node) and "val" not in value.meta


def _capture(p: Any, g: Any, fit: Fit) -> Fit:
    if isinstance(p, Inverse) and isinstance(g, Inverse):
        p, g = p.of, g.of
    elif isinstance(p, Inverse):
        p, g = p.of, _divided(Inverse(g))
    g = _divided(g)
    if not _is_variable(p) or p in fit or not isinstance(number(g), NUMBERS):
        return fit
    return fit | {p: int(g) if isinstance(g, Dim) else g}


def _divided(value: Any) -> Any:
    if isinstance(value, Inverse) and isinstance(value.of, (int, float)) and value.of:
        return 1 / value.of
    return value


def _same_constant(p: Any, g: Any) -> bool:
    if isinstance(p, Inverse) and isinstance(g, Inverse):
        return equal(p.of, g.of)
    return equal(_divided(p), _divided(g))


def _short(op: str) -> str:
    return op.removeprefix("aten.")


def _name(term: Term) -> str:
    if not term.forms:
        assert term.node is not None
        return describe(term.node)
    form = term.forms[0]
    if form.op == "pow":
        return f"pow with exponent {_word(form.args[1])}"
    if form.op in ("cast", "convert"):
        return f"a cast to {form.args[1]}"
    return _short(term.forms[-1].op if term.node else form.op)


def _word(value: Any) -> str:
    if isinstance(value, Term):
        base = value.chain()[-1]
        is_input = not base.forms and base.node is not None and base.node.op == "placeholder"
        return str(base.node.target) if is_input and base.node else _name(base)
    if isinstance(value, tuple):
        words = list(map(_word, value))
        is_dims = all(isinstance(item, Dim) for item in value)
        return " and ".join(words) if value and is_dims else f"[{', '.join(words)}]"
    return f"a number for {value.target}" if _is_variable(value) else repr(number(value))


def _difference(op: str, name: str, p: Any, g: Any) -> str:
    if isinstance(p[0] if isinstance(p, tuple) and p else p, Dim):
        return f"expected {_short(op)} over {_word(p)}, found {_word(g)}"
    return f"expected {_short(op)} with {name} {_word(p)}, found {_word(g)}"
