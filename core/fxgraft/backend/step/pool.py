"""The compiled plans of one captured graph. Each call takes one, or a mix of their pieces."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from fxgraft.answers import Budget
from fxgraft.backend.step.variants import Footprint, Halves, Variant
from fxgraft.backend.symbols import MOST_VARIANTS, Later, Numbers, Places
from fxgraft.graph import Timeline, size_key
from fxgraft.graph.lifetimes import Sizes
from fxgraft.graph.values import plain_parts
from fxgraft.host.plans import Plan, Room, together
from fxgraft.inductor import learned_sizes
from fxgraft.planner.wording import Words

Choice = tuple[Variant, ...]
"""One variant, or one for each piece."""
_REMEMBERED = 4096


class Compiler(Protocol):
    budget: Budget
    source: str
    obstacle: Words | None
    """What keeps the graph's rows from running in parts, once that has been tried."""

    def later(self, call: Later, room: Room, args: Sequence[Any] | None) -> Variant | None: ...
    def draft(self, variant: Variant, at: Sizes | None = None) -> None: ...
    def settle_drafts(self, *, keep: bool) -> None: ...
    def say(self, words: Words, of: Sequence[Variant] = ()) -> object: ...


class Form(NamedTuple):
    """A call as a row of pieces, each with its options from the fastest to the smallest."""

    options: Sequence[Sequence[tuple[Variant, Footprint]]]
    beside: Sequence[tuple[int, int]] = ((0, 0),)
    """For each piece, what the call has beside all its pieces' own, in each half."""
    held_beside: int = 0


class Pool:
    def __init__(
        self, first: Variant, compiler: Compiler, examples: Sequence[Any], *, is_whole: bool
    ) -> None:
        """A graph that ``is_whole`` is taken for a step by itself, until one has been seen."""
        assert first.trial.step is not None
        self.variants, self.compiler, self.is_whole = [first], compiler, is_whole
        self.budget, self.trains = compiler.budget, first.trial.step.backward_starts is not None
        self._examples, self._places = examples, Places(examples)
        tensors = {i: x for i, x in enumerate(examples) if isinstance(x, torch.Tensor)}
        self._weights = [i for i, x in tensors.items() if x.requires_grad and x.is_leaf]
        self.device = device_of(examples)
        self._inductors = Halves(first.limits.timelines) if first.limits.step else first.halves
        self.version = 0
        """It changes with each figure that a plan for the step may have relied on."""
        self.records: dict[bool, list[Any]] = {}
        """Of the steps that this graph has begun, by whether they accumulate."""
        self.older_bytes: int | None = None
        """What such a step has allocated before this call, at any sizes."""
        self.needs: dict[Numbers, int] = {}
        """The most that a remark has said such a step to need, by this call's sizes."""
        self.as_eager: Timeline | None = None
        """If the graph stands for code that the user runs eagerly, as Inductor would let it."""
        self.tried: set[Any] = set()
        self.drafts = 1
        """The compiles since the last remark on a step."""
        self.prepared: Later | None = None
        self.wants_plain = False
        """Whether to compile it as it is too, for the smaller sizes that another graph has had."""
        self.is_trifling = False
        """Whether it is too small to need the smallest plan, whatever follows it."""
        self.most_parts: dict[tuple[bool, bool], int] = {}
        """The latest limit on the parts, by ``Room.way``. 0 if that way leads nowhere."""
        self._learned: dict[str, int] = {}
        self._serving: dict[Numbers, list[Variant]] = {}
        self._pins: dict[Numbers, tuple[Choice, weakref.WeakSet[Any]]] = {}
        self._compiles, self._lock = 1, threading.RLock()
        for name in ("form", "footprint", "inductors", "scale", "suited", "function"):
            setattr(self, name, functools.lru_cache(_REMEMBERED)(getattr(self, name)))
        self._made_at = {first: self.scale(self._places.hints)}
        self.seen = (self._made_at[first],) * 2
        """The least and the most work of a call so far."""

    def admit(self, args: Sequence[Any]) -> Numbers:
        """The call's sizes. Only its arguments tell which variants are right for it."""
        if (sizes := self._places.of(args)) not in self._serving:
            if len(self._serving) >= _REMEMBERED:
                self._serving.clear()
            self._serving[sizes] = serving = [v for v in self.variants if v.serves(args)]
            self.seen = min(self.seen[0], self.scale(sizes)), max(self.seen[1], self.scale(sizes))
            if len(serving) < len(self.variants):
                self._forget()
        return sizes

    def accumulates(self, args: Sequence[Any]) -> bool:
        weights = (args[position] for position in self._weights)
        return bool(self._weights) and all(x.is_leaf and x.grad is not None for x in weights)

    def gradient_bytes(self) -> int:
        return gradient_bytes(self._examples)

    def at(self, variant: Variant, sizes: Numbers) -> Sizes:
        return variant.symbols.among(self._places, sizes) | self._learned

    def scale(self, sizes: Numbers) -> int:
        """A measure of the work at these sizes: the part of Inductor's peak that they decide."""
        forward = self.inductors(sizes).forward
        return max(1, forward - (self.inductors((1,) * len(sizes)).forward if sizes else 0))

    def inductors(self, sizes: Numbers) -> Footprint:
        return self._inductors.footprint(self.at(self.variants[0], sizes), False)

    def peers(self, sizes: Numbers) -> Footprint:
        """What the same work takes in a step with no fxgraft."""
        if self.as_eager is None:
            return self.inductors(sizes)
        return Footprint(self.as_eager.peak(self.at(self.variants[0], sizes)), 0, 0)

    def lean_peak(self, sizes: Numbers) -> int:
        first = self.variants[0]
        return first.limits.inductor(self.at(first, sizes)) or self.inductors(sizes).peak

    def suited(self, sizes: Numbers) -> list[Variant]:
        serving = self._serving.get(sizes, self.variants)
        return [variant for variant in serving if variant.suits(self.at(variant, sizes))]

    def usable(self, sizes: Numbers) -> list[Variant]:
        return self.suited(sizes) or self._serving.get(sizes, self.variants)

    def form(self, sizes: Numbers, accumulates: bool, is_mixed: bool) -> Form:
        """What the pieces of a mix take together is bounded by what each variant's own do."""
        usable = self.usable(sizes)
        if not is_mixed or len(cut := [v for v in usable if v.trial.parts and not v.is_apart]) < 2:
            return Form(
                [_in_order([(v, self.footprint((v,), sizes, accumulates)) for v in usable])]
            )
        found = [v.by_piece(self.at(v, sizes), accumulates, self.growth(v, sizes)) for v in cut]
        options = [_in_order([*zip(cut, each)]) for each in zip(*(prints for prints, _ in found))]
        beside = [tuple(map(max, zip(*each))) for each in zip(*(beside for _, beside in found))]
        held = (
            self.footprint((v,), sizes, accumulates).held - sum(p.held for p in prints)
            for v, (prints, _) in zip(cut, found)
        )
        return Form(options, beside, max(held))  # type: ignore[arg-type]

    def footprint(self, choice: Choice, sizes: Numbers, accumulates: bool) -> Footprint:
        if len(choice) == 1:
            at, growth = self.at(choice[0], sizes), self.growth(choice[0], sizes)
            return choice[0].footprint(at, accumulates, growth)
        form = self.form(sizes, accumulates, True)
        forward, held, backward, seconds = 0, 0, 0, 0.0
        for variant, options, beside in zip(choice, form.options, form.beside):
            own = dict(options)[variant]
            forward = max(forward, held + own.forward + beside[0])
            backward = max(backward, held + own.backward + beside[1])
            held, seconds = held + own.held, seconds + own.seconds
        tangents = self.footprint(choice[:1], sizes, accumulates).tangents
        return Footprint(
            forward, held + form.held_beside, backward * self.trains, seconds, tangents
        )

    def growth(self, variant: Variant, sizes: Numbers) -> float:
        return self.scale(sizes) / self._made_at[variant]

    def function(self, choice: Choice) -> Callable[..., Any]:
        if len(choice) == 1:
            return choice[0].run
        functions = [v.trial.kept.compiled.args[0][piece] for piece, v in enumerate(choice)]
        return functools.partial(choice[0].trial.kept.compiled.func, functions)

    def plan(self, choice: Choice, sizes: Numbers) -> Plan | None:
        trials = [v.trial.parts[i] if len(choice) > 1 else v.trial for i, v in enumerate(choice)]
        plan = together([trial.state.plan for trial in trials])
        return plan and plan._replace(seconds=self.footprint(choice, sizes, False).seconds)

    @property
    def may_grow(self) -> bool:
        return self._compiles < MOST_VARIANTS and not self.variants[0].learns_sizes

    def prepare(self, args: Sequence[Any]) -> None:
        """So that ``grow`` can compile for this call when its arguments are gone."""
        if self.may_grow and self.prepared is None:
            self.prepared = Later(self._examples, args)

    def grow(self, room: Room, args: Sequence[Any] | None) -> None:
        """The last plan that it may compile is the smallest."""
        with self._lock:
            call = self.prepared if args is None else Later(self._examples, args)
            assert call is not None
            self._compiles += 1
            if room.parts:
                rivals = (v for v in self.usable(call.sizes) if not v.is_of(room))
                owns = (self.footprint((v,), call.sizes, False) for v in rivals)
                room = room._replace(below=min(room.figure(own.peak, own.held) for own in owns))
                self.most_parts[room.way] = room.parts
            room = room if self.may_grow else room._replace(allowed=0)
            if (variant := self.compiler.later(call, room, args)) is None:
                self._compiles = self._compiles - 1 if room.parts else MOST_VARIANTS
                self.most_parts |= {room.way: 0} if room.parts else {}
                return
            self._made_at[variant] = self.scale(call.sizes)
            self.variants.append(variant)
            self._serving = {
                call.sizes: [*self._serving.get(call.sizes, self.variants[:1]), variant]
            }
            self.drafts += 1
            self.compiler.draft(variant)
            self._forget()

    def learn(self, sizes: Numbers) -> bool:
        """After a call: whether it has read larger sizes out of data than any before."""
        learned, first = learned_sizes.take(), self.variants[0]
        larger = {
            name: size for name, size in learned.items() if size > self._learned.get(name, -1)
        }
        if not (larger and first.learns_sizes):
            return False
        is_first, self._learned = not self._learned, self._learned | larger
        self._forget()
        if is_first:
            self.compiler.draft(first, self.at(first, sizes))
        return True

    def pinned(self, sizes: Numbers) -> Choice | None:
        """A checkpoint's recomputation must save what its forward did, so it takes that plan."""
        choice, nodes = self._pins.get(sizes, (None, ()))
        return choice if len(nodes) else None

    def last_pinned(self, sizes: Numbers) -> Choice | None:
        """A call whose result went unused has no backward left, and is recomputed all the same."""
        return self._pins.get(sizes, (None,))[0]

    def pin(self, sizes: Numbers, choice: Choice, node: Any) -> None:
        self._pins = {key: pin for key, pin in self._pins.items() if len(pin[1])}
        self._pins.setdefault(sizes, (choice, weakref.WeakSet()))[1].add(node)

    def unpin(self, node: Any) -> None:
        for _, nodes in self._pins.values():
            nodes.discard(node)

    def _forget(self) -> None:
        self.version += 1
        for cached in (self.form, self.footprint, self.inductors, self.suited):
            cached.cache_clear()  # type: ignore[union-attr]


def gradient_bytes(examples: Sequence[Any]) -> int:
    weights = (x for x in examples if torch.is_tensor(x) and x.requires_grad and x.is_leaf)
    sizes = (size_key(x.numel() * x.element_size()) for each in weights for x in plain_parts(each))
    return sum(size for size in sizes if isinstance(size, int))


def device_of(examples: Sequence[Any]) -> torch.device:
    devices = (x.device for x in examples if isinstance(x, torch.Tensor))
    return next((device for device in devices if device.type != "cpu"), torch.device("cpu"))


def _in_order(options: list[tuple[Variant, Footprint]]) -> list[tuple[Variant, Footprint]]:
    return sorted(options, key=lambda option: (option[1].seconds, -option[1].held))
