"""Calls the compiled pieces in order, and lets go of each value after its last reader."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fxgraft.backend.pieces.facts import Facts, example
from fxgraft.backend.pieces.splitting import Piece
from fxgraft.backend.symbols import Symbols
from fxgraft.graph import is_call, size_key
from fxgraft.graph.lifetimes import evaluate
from fxgraft.inductor.internals.formulas import as_python


class _Call(NamedTuple):
    inputs: list[int]
    copied: list[int]
    outputs: list[int]
    spent: list[int]


class Runner:
    """It holds no node, so that the graphs can be freed."""

    def __init__(self, facts: Facts, pieces: Sequence[Piece]) -> None:
        made = (node for piece in pieces for node in piece.outputs)
        slots = {node: slot for slot, node in enumerate((*facts.inputs, *made))}
        last = {node: piece for piece in pieces for node in piece.inputs}
        self._calls = [
            _Call(
                [slots[node] for node in piece.inputs],
                piece.copied,
                [slots[node] for node in piece.outputs],
                [slots[n] for n in piece.inputs if last[n] is piece and n not in facts.results],
            )
            for piece in pieces
        ]
        self._blanks = [None] * (len(slots) - len(facts.inputs))
        results: Any = facts.gm.graph.output_node().args[0]
        self._results = [(slots[r], None) if isinstance(r, Node) else (-1, r) for r in results]
        self._symbols = Symbols([*map(example, facts.inputs)])
        handed = (n for n in last if is_call(n) and type(example(n)).__name__ == "FakeTensor")
        formulas = {slots[n]: [*map(_formula, example(n).stride())] for n in handed}
        self._strides = functools.lru_cache(256)(functools.partial(_strides_at, formulas))

    def __call__(self, functions: Sequence[Callable[..., Any]], *args: Any) -> list[Any]:
        values: list[Any] = [*args, *self._blanks]
        strides = self._strides(*self._symbols.of(args).items())
        for function, (inputs, copied, outputs, spent) in zip(functions, self._calls):
            given = [values[slot] for slot in inputs]
            for position in copied:
                given[position] = _laid_out(given[position], given[position].stride())
            for slot in spent:
                values[slot] = None
            for slot, value in zip(outputs, function(*given)):
                # Compiled code has the strides of its decomposed ops, which need not be eager's.
                if slot in strides and value.stride() != strides[slot]:
                    steps = zip(value.shape, value.stride(), strides[slot])
                    if any(size > 1 and has != wants for size, has, wants in steps):
                        value = _laid_out(value, strides[slot])
                values[slot] = value
            given = value = None  # type: ignore[assignment]
        return [constant if slot < 0 else values[slot] for slot, constant in self._results]


def _formula(size: Any) -> str:
    return str(key) if isinstance(key := size_key(size), int) else as_python(key)


def _strides_at(formulas: dict[int, list[str]], *sizes: tuple[str, int]) -> dict[int, Any]:
    return {slot: tuple(evaluate(f, dict(sizes)) for f in each) for slot, each in formulas.items()}


def _laid_out(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """A copy with these strides. A stride of 0 repeats the first element along its dimension."""
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)
