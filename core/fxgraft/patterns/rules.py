"""Rules, and the set that indexes them by root op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from torch.fx import Node

from fxgraft.answers import Refuse, check_traits
from fxgraft.context import Context
from fxgraft.errors import CompileError, PluginError
from fxgraft.patterns.lowering import Lowering
from fxgraft.patterns.match import REFUSED, Match, Miss
from fxgraft.patterns.replacement import Replacement
from fxgraft.patterns.rewrites import Rewrite
from fxgraft.patterns.search import SWEEPS, Search
from fxgraft.patterns.structural import CallFunction
from fxgraft.patterns.traced import TracedPattern

F = TypeVar("F", bound=Callable[..., Any])
Check = Callable[[Match], Any]
STAGES = ("pre_grad", "post_grad")


@dataclass(eq=False)
class Rule:
    name: str
    pattern: CallFunction | TracedPattern
    kind: type[Rewrite]
    function: Callable[..., Any]
    check: Check | None
    stage: str
    sweep: int
    quiet: bool
    traits: dict[str, Any]
    """``tolerance`` and ``precompute``."""

    @property
    def size(self) -> int:
        pattern = self.pattern
        return pattern._size if isinstance(pattern, CallFunction) else pattern.size

    @property
    def root_name(self) -> str:
        pattern = self.pattern
        return pattern._name if isinstance(pattern, CallFunction) else pattern.root_name

    def attempt(self, node: Node, search: Search) -> Rewrite | Miss:
        """The first match at ``node`` that is sound and passes the check, or the nearest miss."""
        if isinstance(self.pattern, CallFunction):
            found = self.pattern.match(node)
            return self._accept(found, search) if isinstance(found, Match) else found
        nearest = search.nearest.get(self)
        if nearest is not None and self.pattern.fails_within(nearest._progress, node, search):
            return nearest
        misses = []
        for found in self.pattern.matches(node, search):
            outcome = self._accept(found, search) if isinstance(found, Match) else found
            if not isinstance(outcome, Miss):
                return outcome
            misses.append(outcome)
        return max(misses, key=lambda miss: miss._progress)

    def _accept(self, match: Match, search: Search) -> Rewrite | Miss:
        verdict = True if self.check is None else self._ask(self.check, match)
        if isinstance(verdict, Refuse):
            return Miss(verdict.reason, match.node, REFUSED)
        if not verdict:
            progress = len(match.nodes) if self.quiet else REFUSED
            return Miss("its check returned False", match.node, progress)
        rewrite = self.kind(match, self.function, self.name, **self.traits)
        miss = rewrite._prepare(search)
        return rewrite if miss is None else miss

    def _ask(self, check: Check, match: Match) -> Any:
        try:
            return check(match)
        except CompileError:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
            raise PluginError(f"the check of {self.name!r} raised {problem}") from error


class _Index:
    """The rules of one stage and sweep, by root op."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._by_target: dict[Any, list[Rule]] = {}
        self._by_term: dict[str, list[Rule]] = {}
        self._order: dict[Rule, int] = {}
        for rule in rules:
            self._order[rule] = len(self._order)
            if isinstance(rule.pattern, CallFunction):
                for target in rule.pattern._expected:
                    self._by_target.setdefault(target, []).append(rule)
            else:
                for op in rule.pattern.keys:
                    self._by_term.setdefault(op, []).append(rule)

    def at(self, node: Node, search: Search) -> Sequence[Rule]:
        rules = self._by_target.get(node.target, ())
        if not self._by_term:
            return rules
        found = {rule for op in search.term_ops(node) for rule in self._by_term.get(op, ())}
        return sorted(found.union(rules), key=self._order.__getitem__)


@dataclass(eq=False)
class PatternSet:
    """A plugin's rules. Answer ``match_pattern`` with ``rules.match(node, ctx)``.

    A ``quiet`` set is for rules that most models have no use for. It reports a miss only where
    all of a pattern's ops were there, and not if the check merely returned False.
    """

    quiet: bool = False
    _rules: list[Rule] = field(default_factory=list, init=False, repr=False)

    def replace(
        self,
        pattern: CallFunction | Callable[..., Any],
        *,
        example: Callable[[], Any] | Sequence[Any] | None = None,
        check: Check | None = None,
        sweep: int = 1,
        stage: Literal["pre_grad", "post_grad"] | None = None,
        name: str | None = None,
        tolerance: float | None = None,
        precompute: bool = False,
    ) -> Callable[[F], F]:
        """Decorates a function that is given the captures and computes the same results.

        ``pattern`` is a ``CallFunction``, matched after autograd unless ``stage`` says otherwise,
        or a function in plain PyTorch, matched before it. ``example`` returns arguments for that
        function: tensors of any size, and numbers, which are captured too.
        ``check(match)`` may return False or ``Refuse(reason)`` to leave a site alone.
        ``tolerance`` and ``precompute`` are as in ``Pass``.
        """
        register = functools.partial(self._register, tolerance=tolerance, precompute=precompute)
        if isinstance(pattern, CallFunction):
            if example is not None:
                raise PluginError("a CallFunction pattern takes no example")
            return register(Replacement, pattern, check, stage or "post_grad", sweep, name)
        if not callable(pattern):
            raise PluginError(f"a pattern is a CallFunction or a function, not {pattern!r}")
        name = name or getattr(pattern, "__name__", type(pattern).__name__)
        if example is None:
            raise PluginError(
                f"pattern {name!r} needs example=, a function that returns arguments for it"
            )
        if stage not in (None, "pre_grad"):
            raise PluginError(f"pattern {name!r} is plain PyTorch, so its stage is 'pre_grad'")
        traced = TracedPattern(pattern, example, str(name))
        chosen = None if name == "<lambda>" else name
        return register(Replacement, traced, check, "pre_grad", sweep, chosen)

    def lower(
        self,
        pattern: CallFunction,
        *,
        check: Check | None = None,
        sweep: int = 1,
        name: str | None = None,
        tolerance: float | None = None,
    ) -> Callable[[F], F]:
        """Decorates a handler that is given the captures as Inductor IR, and returns IR."""
        if not isinstance(pattern, CallFunction):
            raise PluginError(f"a lowering needs a CallFunction pattern, not {pattern!r}")
        return self._register(Lowering, pattern, check, "post_grad", sweep, name, tolerance)

    def _register(
        self,
        kind: type[Rewrite],
        pattern: CallFunction | TracedPattern,
        check: Check | None,
        stage: str,
        sweep: int,
        name: str | None,
        tolerance: float | None,
        precompute: bool = False,
    ) -> Callable[[F], F]:
        if type(sweep) is not int or sweep not in SWEEPS:
            raise PluginError(f"sweep must be 0, 1 or 2, not {sweep!r}")
        if stage not in STAGES:
            raise PluginError(f"stage must be 'pre_grad' or 'post_grad', not {stage!r}")
        if not (check is None or callable(check)):
            raise PluginError(f"check must be a function of the match, not {check!r}")
        check_traits(stage, tolerance, precompute)
        traits = {"tolerance": tolerance, "precompute": precompute}

        def register(function: F) -> F:
            label = str(name or getattr(function, "__name__", type(function).__name__))
            if isinstance(pattern, TracedPattern):
                pattern.name = label
            self._rules.append(
                Rule(label, pattern, kind, function, check, stage, sweep, self.quiet, traits)
            )
            self._indexes.clear()
            return function

        return register

    @functools.cached_property
    def _indexes(self) -> dict[tuple[str, int | None], _Index]:
        return {}

    def _at(self, node: Node, search: Search, sweep: int | None) -> Sequence[Rule]:
        index = self._indexes.get((search.stage, sweep))
        if index is None:
            rules = [r for r in self._rules if r.stage == search.stage and sweep in (None, r.sweep)]
            index = _Index(sorted(rules, key=lambda rule: rule.sweep))
            self._indexes[search.stage, sweep] = index
        return index.at(node, search)

    def match(self, node: Node, ctx: Context) -> Replacement | Lowering | None:
        """The rewrite of the first rule that fits with its root at ``node``."""
        search = getattr(ctx, "_search", None)
        if search is None:
            search = Search(node.graph, ctx.stage)
        else:
            ctx._sets[self] = None  # type: ignore[attr-defined]
        for rule in self._at(node, search, search.sweep):
            outcome = rule.attempt(node, search)
            if not isinstance(outcome, Miss):
                return outcome  # type: ignore[return-value]
            search.missed(rule, outcome)
        return None
