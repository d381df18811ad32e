"""Finds the cuts across which a graph would no longer do what it did."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch._C._functorch import is_functorch_wrapped_tensor
from torch.fx import Node

from fxgraft.backend.expansion import CHANGE_METADATA
from fxgraft.backend.pieces.facts import Facts, example, is_number, symbols_in
from fxgraft.graph import is_call
from fxgraft.graph.modes import Mode, ModeTracker
from fxgraft.inductor.internals.modes import enters_autocast

Ban = tuple[int, int, str]
"""No cut may lie after the first of these places and up to the second, for this reason."""


def sound_cuts(facts: Facts, proposed: Sequence[int]) -> tuple[list[int], dict[int, str]]:
    """A cut is the place of the first node after it. Also returns why each other one is not."""
    calls = [place for place, node in enumerate(facts.nodes) if is_call(node)]
    cuts = sorted({cut for cut in proposed if calls and calls[0] < cut <= calls[-1]})
    refused: dict[int, str] = {}
    for first, last, reason in (*_of_graph(facts), *_of_values(facts), *_of_state(facts, cuts)):
        for cut in cuts[bisect.bisect_right(cuts, first) : bisect.bisect_right(cuts, last)]:
            refused.setdefault(cut, reason)
    written = [node for node in filter(is_call, facts.nodes) if facts.last_write(node)]
    kept = [len(facts.nodes)]
    for cut in reversed(cuts):
        if cut not in refused and (why := _shared_write(facts, written, cut, kept[-1])):
            refused[cut] = why
        kept += [cut] * (cut not in refused)
    return kept[:0:-1], refused


def _of_graph(facts: Facts) -> Iterator[Ban]:
    end = len(facts.nodes)
    values = [example(node) for node in facts.inputs]
    if not all(torch.is_tensor(value) or is_number(value) for value in values):
        yield 0, end, "the graph takes an object that is neither a tensor nor a number"
    if any(node.target is torch.autograd.grad for node in facts.nodes):
        yield 0, end, "the graph holds its own backward"
    shared = Counter(key for node in facts.inputs for key in facts.memory[node])
    if any(count > 1 and key in facts.writers for key, count in shared.items()):
        yield 0, end, "the graph writes to an input that shares its memory with another"


def _of_values(facts: Facts) -> Iterator[Ban]:
    portable = {node for node in facts.nodes if not is_call(node)}
    for node in filter(is_call, facts.nodes):
        value, reason = example(node), ""
        is_known = all(symbol in facts.symbols for symbol in symbols_in(value))
        if not is_known:
            reason = "a size that depends on data would cross it"
        elif isinstance(value, torch.Tensor):
            if is_functorch_wrapped_tensor(value) or value.layout != torch.strided:
                reason = "a sparse tensor, or one inside a torch.func transform, would cross it"
        elif isinstance(value, (int, torch.SymInt, torch.Size)) or enters_autocast(node.target):
            portable.add(node)
        elif is_number(value) and portable.issuperset(node.all_input_nodes):
            portable.add(node)  # each piece computes it for itself
        else:
            reason = "a value that is neither a tensor nor a size would cross it"
        if reason:
            yield facts.place[node], facts.last_use(node), reason


def _of_state(facts: Facts, cuts: Sequence[int]) -> Iterator[Ban]:
    """A piece sets grad mode and autocast for itself. It cannot do so with other global state."""
    tracker = ModeTracker(start := Mode.current())
    switches = []
    for node in facts.nodes:
        epoch = tracker.mode.epoch
        is_transform = "functorch" in (getattr(node.target, "__module__", None) or "")
        if tracker.step(node).epoch != epoch or (is_transform and example(node) is None):
            switches.append(node)
    if tracker.mode[:2] != start[:2]:
        yield 0, len(facts.nodes), "the graph leaves grad mode or autocast changed"
    # A module's forward undoes what it has switched before it returns.
    across = set().union(
        *(_modules_around(facts.nodes[cut].prev, facts.nodes[cut]) for cut in cuts)
    )
    open_ = [facts.place[node] for node in switches if _modules_around(node, node) <= across]
    if open_:
        yield open_[0], open_[-1], "a context other than grad mode or autocast may span it"


def _modules_around(first: Node, last: Node) -> set[str]:
    """The calls of modules that the nearest values on both sides were computed in."""
    while first.op != "root" and example(first) is None:
        first = first.prev
    while last.op != "root" and example(last) is None:
        last = last.next
    before, after = (node.meta.get("nn_module_stack") or () for node in (first, last))
    return set(before) & set(after)


def _shared_write(facts: Facts, written: Sequence[Node], cut: int, following: int) -> str | None:
    """A piece may write to what it is handed only if nothing else needs that: it takes a copy."""
    seen = {key for node in facts.inputs for key in facts.memory[node]}
    for node in written:
        is_needed = node in facts.results or facts.last_use(node) >= cut
        if facts.place[node] < cut <= facts.last_write(node) and is_needed:
            writers = (
                writer for key in facts.memory[node] for writer in facts.writers.get(key, ())
            )
            is_reshaped = any(str(writer.target) in CHANGE_METADATA for writer in writers)
            is_spent = node not in facts.results and facts.last_use(node) < following
            if is_reshaped or not (is_spent and seen.isdisjoint(facts.memory[node])):
                return "a tensor that is needed elsewhere is written in place after it"
            seen |= facts.memory[node]
    return None
