"""The compile of each kind of piece: its own host, example inputs and tracing context."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext, tracing
from torch.fx import Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

from fxgraft.backend.compiling import Compile
from fxgraft.backend.pieces.cutting import Cutting
from fxgraft.backend.pieces.facts import example
from fxgraft.backend.pieces.likeness import handover_of, requires_grad
from fxgraft.backend.pieces.splitting import Piece
from fxgraft.backend.symbols import has_other_symbols, with_examples
from fxgraft.backend.wrapping import wrap
from fxgraft.graph import is_call, size_key
from fxgraft.graph.lifetimes import compiled_formula
from fxgraft.graph.sizes import known_symbols
from fxgraft.host.state import State
from fxgraft.inductor.internals.formulas import as_python
from fxgraft.planner.chains import Chain, Link, joined


class NotAlike(Exception):
    """A piece's code has come to depend on something that its twins need not share."""


class Kind:
    def __init__(
        self, whole: Compile, cutting: Cutting, pieces: Sequence[Piece], inputs: Sequence[Any]
    ) -> None:
        is_later = has_other_symbols([*map(example, cutting.facts.inputs)], inputs)
        self.pieces, first, facts = pieces, pieces[0], cutting.facts
        self.inputs = _examples(cutting, first, inputs)
        gm = first.module(facts.gm)
        if is_later:
            gm = with_examples(gm, self.inputs)
        self.compile = whole.for_piece(gm, handover_of(pieces, facts))
        host = self.compile.host
        # A stranger's pass may go by a module's name in the backward alone.
        self.compile.is_eager |= len(pieces) > 1 and not all(p.builtin for p in host.plugins)
        cutting.report_kind(host, pieces)
        self._others_floats = cutting.floats - set(first.floats)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """A backward that compiles late reads its forward's metadata from the tracing context."""
        context = copy.copy(TracingContext.get())
        env = context.fake_mode.shape_env  # type: ignore[union-attr]
        known = len(env.guards) if env else 0
        # torch makes a constant of each float that it knows and does not find in the graph.
        values = known_symbols(env) if env else {}
        hidden = {symbol: values.pop(symbol) for symbol in self._others_floats & values.keys()}
        try:
            with tracing(context):
                yield
        finally:
            values.update(hidden)
        if len(self.pieces) > 1 and self.compile.host.state.reads_modules:
            raise NotAlike
        # What the compile has assumed of this piece's floats must hold for its twins' too.
        own, *others = (piece.floats for piece in self.pieces)
        for guard in [g.expr for g in env.guards[known:]] if env and own else ():
            for floats in others if guard.free_symbols & set(own) else ():
                if not env.evaluate_expr(guard.xreplace(dict(zip(own, floats)))):  # type: ignore[union-attr]
                    raise NotAlike

    def abandon(self) -> None:
        host = self.compile.host
        host.journal.withdraw([r for r in host.journal.remarks if r.status != "failed"])
        if host.trace:
            host.trace.abandoned = True


def with_kinds(
    whole: Compile, cutting: Cutting, inputs: Sequence[Any], work: Callable[[list[Kind]], Any]
) -> Any:
    """``work`` compiles the kinds. If it finds that twins must not share code, it is done again."""
    alike = cutting.kinds

    def attempt() -> Any:
        kinds = [Kind(whole, cutting, pieces, inputs) for pieces in cutting.kinds]
        try:
            return work(kinds)
        except (NotAlike, RestartAnalysis):
            for kind in kinds:
                kind.abandon()
            raise

    try:
        with contextlib.suppress(NotAlike):
            return attempt()
        cutting.unshare()
        return attempt()
    except RestartAnalysis:
        # Dynamo will capture again with a float made constant. Else it would for each twin too.
        for floats in (each for kind in alike for each in zip(*(p.floats for p in kind))):
            if any(TensorifyState.should_specialize(symbol.name) for symbol in floats):
                for symbol in floats:
                    TensorifyState.specialize(symbol.name)
        raise


def compile_pieces(
    whole: Compile,
    cutting: Cutting,
    inputs: Sequence[Any],
    patches: Mapping[str, Any],
    sizes: dict[str, int],
) -> Callable[..., Any]:
    def work(kinds: list[Kind]) -> Callable[..., Any]:
        functions = []
        for kind in kinds:
            with kind.compiling():
                own = kind.compile
                compiled = own.once_at(sizes, own.gm, kind.inputs, patches)
            whole.host.state.assumed |= own.host.state.assumed
            functions.append((compiled, kind.compile.host.state))
        if whole.host.trace:
            chain, hosts = chain_of(cutting), [kind.compile.host for kind in kinds]
            whole.host.trace.timelines = lambda: joined(chain, [h.state.timelines for h in hosts])
        return calling(cutting, functions)

    run = with_kinds(whole, cutting, inputs, work)
    cutting.report(whole.host)
    return run


def calling(cutting: Cutting, compiled: Sequence[tuple[Any, State]]) -> partial[Any]:
    """The function that stands for the whole graph, given that of each kind, and its state."""
    functions = {}
    for kind, (function, state) in zip(cutting.kinds, compiled):
        for piece in kind:
            own = dataclasses.replace(state, guards=set(state.guards))
            handover_of([piece], cutting.facts).drop_guards(own)
            functions[piece] = wrap(function, own)
    return partial(cutting.runner, [functions[piece] for piece in cutting.pieces])


def chain_of(cutting: Cutting) -> Chain:
    kinds = {piece: number for number, kind in enumerate(cutting.kinds) for piece in kind}
    links = [
        Link(kinds[piece], [n.name for n in piece.inputs], [n.name for n in piece.outputs])
        for piece in cutting.pieces
    ]
    return Chain(links, {node.name for node in cutting.facts.results})


def _examples(cutting: Cutting, piece: Piece, inputs: Sequence[Any]) -> list[Any]:
    """``inputs`` are the whole graph's, whose symbols are new ones in a later compile."""
    facts, mode = cutting.facts, TracingContext.get().fake_mode
    given = dict(zip(facts.inputs, inputs))
    sizes = {
        symbol.name: given[node] for symbol, node in facts.symbols.items() if _is_symbol(symbol)
    }

    def anew(size: Any) -> Any:
        key = size_key(size)
        return (
            key
            if isinstance(key, int)
            else eval(compiled_formula(as_python(key)), _SYMBOLIC, sizes)
        )

    def blank(value: Any) -> Any:
        if is_traceable_wrapper_subclass(value):
            return transform_subclass(value, lambda _, inner: blank(inner))
        shape, strides = ([*map(anew, each)] for each in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)

    def make(node: Node) -> Any:
        with mode, torch.no_grad():  # type: ignore[union-attr]
            return blank(example(node)).requires_grad_(requires_grad(node, facts))

    return [make(node) if is_call(node) else given[node] for node in piece.inputs]


def _is_symbol(expression: Any) -> bool:
    return getattr(expression, "is_Symbol", False)


_SYMBOLIC = {"max": torch.sym_max, "min": torch.sym_min, "float": torch.sym_float, "math": math}
