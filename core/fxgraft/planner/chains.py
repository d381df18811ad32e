"""The memory of pieces that are called in order: their joint timeline, and its moments."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fxgraft.graph import Allocation, Timeline
from fxgraft.graph.lifetimes import RESULT, Sizes, position_label
from fxgraft.host.plans import Goal, Rung
from fxgraft.planner.allotting import Calls

Timelines = Mapping[str, Timeline]
"""By phase."""


class Link(NamedTuple):
    """One call of a piece. Its inputs and outputs go by the names of the whole graph's values."""

    kind: int
    inputs: Sequence[str]
    outputs: Sequence[str]


class Chain(NamedTuple):
    links: Sequence[Link]
    results: set[str]


def joined(
    chain: Chain, kinds: Sequence[Timelines], *, as_one: bool = False
) -> dict[str, Timeline]:
    """The timelines of the whole graph. There are none unless each kind has all of its own.

    ``as_one`` frees a value at its last read, as one graph would. A call holds it until it returns.
    """
    if not all("inference" in kind or kind.keys() >= {"forward", "backward"} for kind in kinds):
        return {}
    forward = _forward(chain, kinds, as_one)
    if all("inference" in kind for kind in kinds):
        return {"inference": forward}
    return {"forward": forward, "backward": _backward(chain, kinds)}


def _append(whole: Timeline, part: Timeline, call: int) -> list[Allocation]:
    """Add the steps of ``part``, and return its allocations with their places in ``whole``."""
    start = len(whole.steps)
    whole.steps += [name and f"{call} {name}" for name in part.steps]
    whole.sizes |= part.sizes
    whole.is_recorded &= part.is_recorded
    return [replace(a, first=a.first + start, last=a.last + start) for a in part.allocations]


def _forward(chain: Chain, kinds: Sequence[Timelines], as_one: bool) -> Timeline:
    whole, memory = Timeline([], [], is_recorded=True), dict[str, list[Allocation]]()
    for call, (kind, inputs, outputs) in enumerate(chain.links):
        part = kinds[kind].get("forward") or kinds[kind]["inference"]
        saved = {
            a.name for a in kinds[kind].get("backward", Timeline([], [])).allocations if a.is_input
        }
        values = {position_label(position): name for position, name in enumerate(outputs)}
        for found in _append(whole, part, call):
            labels, found.outputs, holders = found.outputs, [], [found]
            if not found.is_input:
                whole.allocations.append(found)
            elif found.position is not None:
                holders = memory.get(inputs[found.position], [])
            for holder in holders:
                is_held = found.is_input and not as_one
                holder.last = max(holder.last, len(whole.steps) - 1 if is_held else found.last)
                holder.outputs += [f"{call} {label}" for label in labels if label in saved]
            for name in (values[label] for label in labels if label in values):
                memory.setdefault(name, []).extend(holders)
    for name in chain.results:
        for holder in memory.get(name, ()):
            holder.outputs.append(RESULT)
    for found in whole.allocations:
        found.last = len(whole.steps) - 1 if found.outputs else found.last
    return whole


def _backward(chain: Chain, kinds: Sequence[Timelines]) -> Timeline:
    """Autograd keeps the first gradient that a value gets, and adds the others to that one."""
    whole, waiting = Timeline([], [], is_recorded=True), dict[str, list[Allocation]]()
    complete: dict[str, int] = {}
    for call, (kind, inputs, outputs) in reversed([*enumerate(chain.links)]):
        if "backward" not in kinds[kind]:
            continue
        for found in (found for name in outputs for found in waiting.pop(name, ())):
            found.last = len(whole.steps) - 1  # from here on it is this call's tangent
        values = {position_label(position): name for position, name in enumerate(inputs)}
        earlier = set(waiting)
        for found in _append(whole, kinds[kind]["backward"], call):
            if found.is_input and found.role != "gradient":
                found.name = f"{call} {found.name}"
            elif found.is_input:
                is_given = found.position is not None and outputs[found.position] in chain.results
                found.is_input, found.first = is_given, 0 if is_given else found.first
            for name in {values[label] for label in found.outputs if label in values} - earlier:
                waiting.setdefault(name, []).append(found)
            whole.allocations.append(found)
        complete |= dict.fromkeys(inputs, len(whole.steps) - 1)
    for name, held in waiting.items():
        for found in held:
            found.last, found.added_at = len(whole.steps) - 1, complete[name]
    return whole


def gradient_bytes(chain: Chain, kinds: Sequence[Timelines]) -> list[int]:
    """For each call, those of the gradients that it is the first to give the graph's inputs."""
    seen, sizes = {name for link in chain.links for name in link.outputs}, []
    for kind, inputs, _ in reversed(chain.links):
        labels = {position_label(i) for i, name in enumerate(inputs) if name not in seen}
        made = kinds[kind].get("backward", Timeline([], [])).allocations
        sizes.append(sum(found.size for found in made if not labels.isdisjoint(found.outputs)))
        seen.update(inputs)
    return sizes[::-1]


def calls_of(
    chain: Chain, ladders: Sequence[Sequence[Rung]], gradients: Sequence[int], goal: Goal
) -> tuple[list[Calls], list[int]]:
    """Each kind's calls, and the gradients beside them. Between the halves lies eager code."""
    groups, count = [Calls(ladder) for ladder in ladders], len(chain.links)
    beside, later = [0] * (2 * count + 1), sum(gradients)
    for call, (link, own) in enumerate(zip(chain.links, gradients)):
        group, backward, later = groups[link.kind], 2 * count - call, later - own
        group.count += 1
        group.forwards.add(call)
        group.backwards.add(backward)
        group.hold(call + 1, backward)
        group.hold(0, len(beside), goal.repeats)
        beside[backward] = later
    beside[count] = goal.beside
    return groups, beside


def peaks_by_call(step: Timeline, parts: Sequence[Timelines], at: Sizes) -> list[tuple[int, int]]:
    """Those of a joined step during each call's forward and backward. ``parts`` are the calls'."""
    live, start, end, found = step.live(at), 0, len(step.steps), []
    for part in parts:
        middle = start + len((part.get("forward") or part["inference"]).steps)
        back = end - (len(part["backward"].steps) if "backward" in part else 0)
        found.append((max(live[start:middle]), max(live[back:end], default=0)))
        start, end = middle, back
    return found
