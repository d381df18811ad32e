"""What plugins hand to the host: passes, refusals, and the answers of the two rule hooks."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, get_args

from torch.fx import GraphModule, Node

from fxgraft.context import Context
from fxgraft.errors import PluginError, suggest

Stage = Literal["pre_grad", "joint", "post_grad", "schedule"]
STAGES: tuple[Stage, ...] = get_args(Stage)
Join = Literal["sum", "amax", "amin"]
OfferKind = Literal["recompute", "compress", "tile"]


@dataclass(frozen=True)
class Pass:
    """A graph pass. ``run(gm, ctx)`` edits ``gm`` and returns True if it changed it.

    ``before`` and ``after`` name passes of the same stage, or plugins. A name that is not
    installed constrains nothing. A pass with a ``tolerance`` is lossy, and ``verify`` allows it
    that mean relative error. With ``precompute``, what it computes from weights alone runs once.
    One that ``corrects`` mends a graph whose results are wrong, so ``verify`` lets it pass.
    At the stage "pre_grad", ``wants(gm)`` sees the graph as Dynamo captured it. A graph that no
    pass wants is spared the retrace, and the stage.
    """

    name: str
    run: Callable[[GraphModule, Context], bool | Refuse | None]
    stage: Stage = "post_grad"
    before: Sequence[str] = ()
    after: Sequence[str] = ()
    tolerance: float | None = None
    precompute: bool = False
    corrects: bool = False
    wants: Callable[[GraphModule], bool] | None = None

    def __post_init__(self) -> None:
        if self.stage not in STAGES:
            raise PluginError(
                f"pass {self.name!r} has the unknown stage {self.stage!r}. "
                + suggest(self.stage, STAGES)
            )
        if not isinstance(self.name, str) or not callable(self.run):
            raise PluginError("a pass is Pass(name, run), where run(gm, ctx) is a function")
        if self.wants is not None and not (callable(self.wants) and self.stage == "pre_grad"):
            raise PluginError("wants is a function of the graph, for the stage 'pre_grad'")
        check_traits(self.stage, self.tolerance, self.precompute)
        object.__setattr__(self, "before", as_names(self.before))
        object.__setattr__(self, "after", as_names(self.after))


def check_traits(stage: str, tolerance: Any, precompute: bool) -> None:
    """What a pass or a rule may say of itself."""
    if tolerance is not None and not (type(tolerance) in (int, float) and 0 < tolerance < 1):
        raise PluginError(f"tolerance is a relative error between 0 and 1, not {tolerance!r}")
    if precompute and stage != "pre_grad":
        raise PluginError("precompute=True needs the stage 'pre_grad', where the weights are known")


def as_names(names: str | Sequence[str]) -> tuple[str, ...]:
    """Accept ``("a")``, which is a string, where ``("a",)`` was meant."""
    return (names,) if isinstance(names, str) else tuple(names)


@dataclass(frozen=True)
class Refuse:
    """A final "no": later plugins are not asked, and the reason becomes a "declined" remark."""

    reason: str


@dataclass(frozen=True)
class Outputs:
    """Takes the outputs at ``positions`` out of a graph, which returns ``parts`` instead.

    After each run, ``build(*parts)`` is given their values and returns one value for each position.
    """

    positions: Sequence[int]
    parts: Sequence[Node]
    build: Callable[..., Sequence[Any]]


@dataclass(frozen=True)
class Offer:
    """A way to free memory, at a cost in time. ``apply()`` carries it out, if it is taken.

    - "recompute": the backward computes ``values`` again instead of keeping them.
    - "compress": ``values`` take ``frees`` bytes less while they wait for the backward.
    - "tile": ``values`` never exist whole, and the backward computes their parts again. What makes
      and reads them then takes ``scratch`` bytes.

    A value is in one "compress" or "tile" offer of a plan at most. An offer with a ``tolerance`` is
    lossy, and ``verify`` allows it that mean relative error.
    """

    kind: OfferKind
    values: Sequence[Node]
    frees: int
    seconds: float
    apply: Callable[[], object]
    scratch: int = 0
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(OfferKind):
            raise PluginError(
                f"unknown kind of offer {self.kind!r}. {suggest(self.kind, get_args(OfferKind))}"
            )
        if not (isinstance(self.values, Sequence) and self.values and callable(self.apply)):
            raise PluginError("an Offer takes a list of nodes, and a function that applies it")
        figures = (self.frees, self.seconds, self.scratch)
        if not all(
            isinstance(figure, Real) and 0 <= float(figure) < math.inf for figure in figures
        ):
            raise PluginError("an Offer's bytes and seconds must be numbers, and not negative")
        check_traits("joint", self.tolerance, False)
        object.__setattr__(self, "frees", int(self.frees))
        object.__setattr__(self, "scratch", int(self.scratch))


@dataclass(frozen=True)
class Budget:
    """The most that a step may allocate: some ``bytes``, or a ``share`` of Inductor's peak.

    ``total`` bounds all tensors on the device, and ``math.inf`` there is the device's own size.
    With none of them, it asks for the smallest plan.
    """

    bytes: int | None = None
    share: float | None = None
    total: float | None = None

    def __post_init__(self) -> None:
        given = [figure for figure in (self.bytes, self.share) if figure is not None]
        if len(given) > 1 or not all(isinstance(f, Real) and 0 < f < math.inf for f in given):
            raise PluginError("a Budget takes either bytes or a share, above zero")
        if self.total is not None and not (isinstance(self.total, Real) and self.total > 0):
            raise PluginError("a Budget's total must be above zero")


@dataclass(frozen=True)
class Scale:
    """A scalar factor that a value carries. It may be negative or zero, unless marked."""

    name: str
    nonnegative: bool = False


@dataclass(frozen=True)
class Split:
    """How an op runs on a slice of rows.

    ``output`` is the dimension of the result that holds the rows or, if the op reduces over
    them, how partial results join. An op with several results gives a tuple, one entry each.
    ``inputs`` names further inputs that must be sliced alike, each with its dimension.
    """

    output: int | Join | tuple[int | Join, ...]
    inputs: Mapping[Node, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for part in self.output if isinstance(self.output, tuple) else (self.output,):
            if type(part) is not int and part not in get_args(Join):
                raise PluginError(
                    f"Split takes a dimension or a join, not {part!r}. "
                    + suggest(part, get_args(Join))
                )
