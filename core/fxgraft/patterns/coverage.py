"""Turns a fit of terms back into nodes: which it covers, and who reads its results."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Node

from fxgraft.graph.aliasing import reads_only_sizes, storages, written
from fxgraft.graph.calls import op_name
from fxgraft.graph.sizes import same_size
from fxgraft.graph.values import summary
from fxgraft.patterns.match import REFUSED, Match, Miss, Output
from fxgraft.patterns.normal_form import SHAPE_FROM_OTHER
from fxgraft.patterns.structural import outside_user
from fxgraft.patterns.terms import Term, Terms, is_tensor_like, transposed_node
from fxgraft.patterns.tracing import Trace
from fxgraft.patterns.unify import Fit
from fxgraft.patterns.wording import describe


def cover(
    terms: Terms,
    root: Term,
    traced: Trace,
    fit: Fit,
    floor: torch.dtype,
    bound: dict[str, Term],
    captures: dict[str, Any],
) -> Match | Miss:
    assert root.node is not None
    inputs = set(bound.values())
    inputs |= {terms.of(n) for t in bound.values() if t.holder and (n := transposed_node(t.holder))}
    if twice := next((term for term in fit.values() if term in inputs), None):
        reason = f"the {describe(twice.node)} is also an input of the match, so it would run twice"
        return Miss(reason, twice.node, REFUSED)
    goals = {traced.goals[0]: root}
    for goal in traced.goals[1:]:
        found = _in_dtype_of(goal, fit.get(goal.chain(floor)[-1]), terms)
        if found is None:
            wanted = summary(goal.holder and goal.holder.meta["val"])
            return Miss(f"the model never makes the result {wanted}", root.node, REFUSED)
        goals[goal] = found
    covered = _walk(terms, goals.values(), inputs)
    end = max(covered).next

    memory = set().union(*(storages(n) for node in covered for n in written(node)))
    for name, term in bound.items():
        if name not in traced.written and not memory.isdisjoint(storages(term.holder)):
            writer = next(node for node in covered if written(node))
            return Miss(f"the model changes {name} in place; the pattern does not", writer, REFUSED)
        if name in traced.written and memory.isdisjoint(storages(term.holder)):
            return Miss(
                f"the pattern changes {name} in place; the model does not", root.node, REFUSED
            )

    results = [goals.get(term) or _written(term, goals, terms) for term in traced.outputs]
    outputs = [Output(term.holder.meta["val"], []) for term in results if term.holder]
    kept: set[Node] = set()
    for node in reversed(covered):
        for user in node.users:
            if user in covered and user not in kept:
                continue
            value = terms.read(node, min(user, end))
            if value in results:
                outputs[results.index(value)].uses.append((user, node))
            elif _may_stay(node, user, value, kept, [*inputs, *results]):
                kept.add(node)
            else:
                return Miss(outside_user(node, user), node, REFUSED)
    return Match(
        root.node, list(covered), list(captures.values()), captures, outputs, frozenset(kept)
    )


def _in_dtype_of(goal: Term, term: Term | None, terms: Terms) -> Term | None:
    """``term``, or the first cast of it that has the dtype in which the pattern returns it."""
    if term is None or term.node is None or not same_size(goal.shape or (), term.shape or ()):
        return None
    if term.dtype is goal.dtype:
        return term
    pending = [term]
    for source in pending:
        for cast in map(terms.of, source.holder.users if source.holder else ()):
            if (form := cast.form("cast")) and form.args[0] is source:
                if cast.dtype is goal.dtype:
                    return cast
                pending += [cast] if cast.dtype is term.dtype else []
    return None


def _written(term: Term, goals: dict[Term, Term], terms: Terms) -> Term:
    """The graph's counterpart of a result that is an argument after a write to it."""
    call, index = term.forms[0].args
    writer = goals[call].node
    assert writer is not None
    return terms.read(written(writer)[index], writer.next)


def _walk(terms: Terms, goals: Iterable[Term], inputs: Collection[Term]) -> dict[Node, None]:
    """The calls between the inputs and the goals, in the graph's order."""
    found, pending = set(), list(goals)
    while pending:
        node = pending.pop().node
        if node is not None and node not in found:
            found.add(node)
            reads = (terms.read(source, node) for source in _operands(node))
            pending += [term for term in reads if term not in inputs]
    return dict.fromkeys(sorted(found))


def _operands(node: Node) -> Iterator[Node]:
    sources = node.all_input_nodes
    return filter(
        is_tensor_like, sources[:1] if op_name(node.target) in SHAPE_FROM_OTHER else sources
    )


def _may_stay(node: Node, user: Node, value: Term, kept: set[Node], ends: list[Term]) -> bool:
    """Whether to keep a covered node for ``user`` would cost no real work."""
    if written(node):
        return False
    if user in kept or any(term in ends for term in value.chain()):
        return True
    is_template = op_name(user.target) in SHAPE_FROM_OTHER and node not in _operands(user)
    return is_template or reads_only_sizes(user)
