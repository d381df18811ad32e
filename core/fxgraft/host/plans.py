"""What is asked of the memory planner, and what it has decided. Both are plain data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxgraft.answers import Budget


@dataclass(frozen=True)
class Goal:
    """That of one compile of a graph. It is part of the cache key."""

    plugin: str
    """The one that has set the budget."""
    budget: Budget
    inductor: int | None = None
    """The peak of Inductor's own code. None where it cannot be read, and the model must do."""
    allowed: int | None = None
    """The budget in bytes, at this compile's sizes. 0 asks for the smallest plan."""
    aim: int | None = None
    """The peak that the search stops at."""
    plans: bool = True
    """False if the graph may fit as it is."""
    unseen: Mapping[str, int] = field(default_factory=dict)
    """What generated code has shown of each kernel's memory, beyond the model's figure."""
    repeats: int = 0
    """How often what the forward holds counts again, for the other calls of this piece."""
    surveys: bool = False
    """Whether to stop at the ladder of plans, which ``Surveyed`` then carries out."""


class Rung(NamedTuple):
    """One of a graph's plans, by the model."""

    aim: int | None
    """The aim that leads to it. None leaves the graph as it is."""
    forward: int
    held: int
    backward: int
    seconds: float


class Surveyed(BaseException):
    def __init__(self, ladder: Sequence[Rung]) -> None:
        self.ladder = ladder


class Taken(NamedTuple):
    """The offers of one plugin and one kind that a plan has taken."""

    plugin: str
    kind: str
    values: Sequence[str]
    """The name of the first value of each."""


class Plan(NamedTuple):
    offers: Sequence[Taken]
    recomputed: int
    """The number of kernels that run again."""
    seconds: float
    """What it adds to a step, by the model of time."""
    peak: int
    inductor: int
    """Both by the model of memory, unless the goal had Inductor's."""
    is_smallest: bool
