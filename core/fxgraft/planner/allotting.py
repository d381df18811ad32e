"""Shares memory out among calls: each takes one of its plans, and together they stay in a limit.

Time is a row of moments, such as the peak of one call's forward. At each of them the memory is that
call's own, what the others hold, and whatever else is beside them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

_FREE = 1e-12


class Option(Protocol):
    @property
    def forward(self) -> int: ...
    @property
    def held(self) -> int: ...
    @property
    def backward(self) -> int: ...
    @property
    def seconds(self) -> float: ...


@dataclass(eq=False)
class Calls:
    """Some calls that take one option together."""

    options: Sequence[Option]
    """From the fastest to the smallest."""
    count: int = 0
    forwards: set[int] = field(default_factory=set)
    backwards: set[int] = field(default_factory=set)
    holds: dict[int, int] = field(default_factory=dict)
    """For each moment, how many of them wait for their backward."""

    def hold(self, first: int, end: int, count: int = 1) -> None:
        for moment in range(first, end):
            self.holds[moment] = self.holds.get(moment, 0) + count

    def bytes_at(self, moment: int, choice: int) -> int:
        option = self.options[choice]
        own = option.forward if moment in self.forwards else 0
        own = option.backward if moment in self.backwards else own
        return own + self.holds.get(moment, 0) * option.held

    def added(self, levels: Sequence[int], choice: int, instead_of: int | None) -> list[int]:
        new, found = self.options[choice], list(levels)
        forward, held, backward = new.forward, new.held, new.backward
        if instead_of is not None:
            old = self.options[instead_of]
            forward, held, backward = (
                forward - old.forward,
                held - old.held,
                backward - old.backward,
            )
        for moment, count in self.holds.items():
            found[moment] += count * held
        for moments, size in ((self.forwards, forward), (self.backwards, backward)):
            for moment in moments:
                found[moment] += size
        return found


def levels_of(groups: Sequence[Calls], choices: Sequence[int], beside: Sequence[int]) -> list[int]:
    levels = list(beside)
    for group, choice in zip(groups, choices):
        levels = group.added(levels, choice, None)
    return levels


def allot(groups: Sequence[Calls], beside: Sequence[int], allowed: int) -> tuple[list[int], int]:
    """An option of each group, and their peak: within ``allowed``, or else the lowest found."""
    chosen, last = [0] * len(groups), [len(group.options) - 1 for group in groups]
    levels = levels_of(groups, chosen, beside)
    tried = [(max(levels), chosen)]
    while max(levels) > allowed and (move := _best_move(groups, chosen, levels, allowed)):
        index, choice = move
        levels = groups[index].added(levels, choice, chosen[index])
        chosen = [*chosen[:index], choice, *chosen[index + 1 :]]
        tried.append((max(levels), chosen))
    if max(levels) > allowed:
        tried.append((max(levels_of(groups, last, beside)), last))
        allowed, chosen = min(tried, key=lambda item: item[0])
        levels = levels_of(groups, chosen, beside)
    # A later move may have made an earlier one needless. Late calls let go of their memory first.
    for index in reversed(range(len(groups))):
        for choice in range(chosen[index]):
            if max(faster := groups[index].added(levels, choice, chosen[index])) <= allowed:
                levels, chosen[index] = faster, choice
                break
    return chosen, max(levels)


def _best_move(
    groups: Sequence[Calls], chosen: Sequence[int], levels: Sequence[int], allowed: int
) -> tuple[int, int] | None:
    """The one that frees the most at the peak for its time. Of equals, the earliest call's."""
    moment, best, found = levels.index(peak := max(levels)), 0.0, None
    for index, (group, now) in enumerate(zip(groups, chosen)):
        size = group.bytes_at(moment, now)
        for choice in range(now + 1, len(group.options)) if size else ():
            frees = min(size - group.bytes_at(moment, choice), peak - allowed)
            seconds = group.count * (group.options[choice].seconds - group.options[now].seconds)
            if (worth := frees / max(seconds, _FREE)) > best:
                best, found = worth, (index, choice)
    return found
