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
    beside: int = 0
    """The most that other code allocates between this graph's forward and its backward."""
    surveys: bool = False
    """Whether to stop at the ladder of plans, which ``Surveyed`` then carries out."""

    def figure(self, peak: int, held: int) -> int:
        """What must stay within ``allowed``, for a plan with this peak that holds this much."""
        return Room(0, self.repeats, self.beside).figure(peak, held)


class Room(NamedTuple):
    """What a step leaves to one graph. The fields are those of a ``Goal``."""

    allowed: int | None
    repeats: int = 0
    beside: int = 0
    is_exact: bool = False
    """Whether to leave nothing spare for larger sizes."""
    parts: int = 0
    """If not 0, independent rows are to run in up to this many parts."""
    is_within: bool = False
    """Whether they are to be written out within each layer."""
    below: int = 0
    """What a plan in parts must get below to be kept."""

    @property
    def way(self) -> tuple[bool, bool]:
        """Parts that are of no use to one of many calls may still serve a single call."""
        return self.is_within, self.repeats > 1

    def figure(self, peak: int, held: int) -> int:
        return max(peak, held + self.beside) + self.repeats * held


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
    step_seconds: float = 0.0
    """Those of the graph before the plan, by the same model."""


def together(plans: Sequence[Plan | None]) -> Plan | None:
    """What several calls do, with no figure of memory."""
    if not (made := [plan for plan in plans if plan]):
        return None
    offers = [taken for plan in made for taken in plan.offers]
    recomputed, seconds = sum(p.recomputed for p in made), sum(p.seconds for p in made)
    is_smallest = all(plan and plan.is_smallest for plan in plans)
    return Plan(offers, recomputed, seconds, 0, 0, is_smallest, sum(p.step_seconds for p in made))
