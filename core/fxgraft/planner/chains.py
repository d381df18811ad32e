"""The memory of pieces that are called in order: their joint timeline, and a plan for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fxgraft.graph import Allocation, Timeline
from fxgraft.graph.lifetimes import RESULT, position_label
from fxgraft.host.plans import Rung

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
    for found in (found for held in waiting.values() for found in held):
        found.last = len(whole.steps) - 1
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


def peak_of(chain: Chain, rungs: Sequence[Rung], gradients: Sequence[int]) -> int:
    """An estimate, with this rung for each kind. A call's peak lies on what earlier ones hold."""
    peak, held, later = 0, 0, sum(gradients)
    for link, own in zip(chain.links, gradients):
        rung, later = rungs[link.kind], later - own
        peak = max(peak, held + max(rung.forward, later + rung.backward))
        held += rung.held
    return peak


def cheapest(
    chain: Chain, ladders: Sequence[Sequence[Rung]], gradients: Sequence[int], aim: int
) -> tuple[list[int], int]:
    """A rung of each kind's ladder, and their peak: within ``aim``, or else the lowest."""
    calls = [sum(link.kind == kind for link in chain.links) for kind in range(len(ladders))]
    chosen = [0] * len(ladders)

    def rungs(choice: Sequence[int]) -> list[Rung]:
        return [ladder[rung] for ladder, rung in zip(ladders, choice)]

    def seconds(choice: Sequence[int]) -> float:
        return sum(count * rung.seconds for count, rung in zip(calls, rungs(choice)))

    while (peak := peak_of(chain, rungs(chosen), gradients)) > aim:
        steps = [
            [*chosen[:kind], lower, *chosen[kind + 1 :]]
            for kind, ladder in enumerate(ladders)
            for lower in range(chosen[kind] + 1, len(ladder))
        ]
        # Where two kinds reach the peak, neither helps by itself.
        steps.append([min(rung + 1, len(ladder) - 1) for rung, ladder in zip(chosen, ladders)])
        gains = [(peak - max(aim, peak_of(chain, rungs(step), gradients)), step) for step in steps]
        if not (useful := [(gain, step) for gain, step in gains if gain > 0]):
            if steps[-1] == chosen:
                break
            useful = [(1, steps[-1])]
        now = seconds(chosen)
        chosen = max(useful, key=lambda item: item[0] / max(seconds(item[1]) - now, 1e-9))[1]
    return chosen, peak
