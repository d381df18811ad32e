"""Compiles a graph with no budget, and again for sizes that its plugins would treat otherwise."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch._functorch import config as functorch_config
from torch.fx import GraphModule

from fxgraft.backend.callers import is_rehearsal, is_saving
from fxgraft.backend.compiling import Compile
from fxgraft.backend.symbols import MOST_VARIANTS, Later, Places, Symbols, with_examples
from fxgraft.backend.wrapping import wrap
from fxgraft.errors import describe
from fxgraft.host.containment import is_fatal
from fxgraft.host.host import Host
from fxgraft.host.state import State
from fxgraft.report import Remark

if TYPE_CHECKING:
    from fxgraft.backend.pieces.cutting import Cutting

_REMEMBERED = 4096


def examples_of(whole: Compile, inputs: Sequence[Any]) -> list[Any]:
    """Dynamo's, which have its symbols. From now on plugins may assume things of those."""
    placeholders = whole.gm.graph.find_nodes(op="placeholder")
    examples = [node.meta.get("example_value", x) for node, x in zip(placeholders, inputs)]
    whole.host.given_sizes = set() if is_saving() else set(Symbols(examples).hints)
    return examples


def compile_later(
    whole: Compile, call: Later, settings: dict[str, Any], work: Callable[[GraphModule], Any]
) -> Any:
    """The result of ``work`` on the captured graph, or None after a remark on why there is none."""
    host = whole.host
    host.given_sizes = set(Symbols(call.examples).hints)

    def run() -> Any:
        with functorch_config.patch(settings):  # type: ignore[attr-defined]
            return work(with_examples(whole.gm, call.examples))

    return contained(host, "cannot compile this graph again", lambda: call.compile(run))


def contained(host: Host, failure: str, work: Callable[[], Any]) -> Any:
    """For a compile that another can stand in for. None after a remark, if it fails."""
    try:
        return work()
    except Exception as error:
        if is_fatal(error):
            raise
        message = f"{failure}: {describe(error).partition(chr(10))[0]}"
        plugin = host.goal.plugin if host.goal else "fxgraft"
        host.journal.publish(Remark(plugin, "declined", message, host.source, stage="run"))
        return None


class _Variant(NamedTuple):
    bare: Any
    run: Callable[..., Any]
    state: State
    symbols: Symbols
    serves: Callable[[Sequence[Any]], bool] = lambda args: True


class Resizing:
    def __init__(self, whole: Compile, patches: dict[str, Any], cutting: Cutting | None) -> None:
        self._whole, self._patches, self._cutting = whole, patches, cutting
        self._before = copy.deepcopy(whole.host.state)
        self._chosen: dict[tuple[int, ...], Callable[..., Any]] = {}
        self._compiles = 1

    def run(self, inputs: Sequence[Any]) -> tuple[Any, Callable[..., Any]]:
        """The compiled graph, bare and with all that it needs at run time."""
        self._examples = examples_of(self._whole, inputs)
        first = self._variant(inputs, Symbols(self._examples), self._whole.gm)
        if not first.state.assumed:
            return first.bare, first.run
        self._variants, self._places = [first], Places(self._examples)
        self._settings = functorch_config.get_config_copy()  # type: ignore[attr-defined]
        return first.bare, self._call

    def _variant(self, inputs: Sequence[Any], symbols: Symbols, gm: GraphModule) -> _Variant:
        whole, host = self._whole, self._whole.host
        if self._cutting:
            from fxgraft.backend.pieces.kinds import compile_pieces

            run = compile_pieces(whole, self._cutting, inputs, self._patches, symbols.hints)
            return _Variant(run, run, host.state, symbols)
        bare = whole.once_at(symbols.hints, gm, inputs, self._patches)
        return _Variant(bare, wrap(bare, host.state), host.state, symbols)

    def _call(self, *args: Any) -> Any:
        if is_rehearsal():
            return self._variants[0].run(*args)
        if (run := self._chosen.get(sizes := self._places.of(args))) is None:
            if len(self._chosen) >= _REMEMBERED:
                self._chosen.clear()
            run = self._chosen[sizes] = self._choose(args).run
        return run(*args)

    def _choose(self, args: Sequence[Any]) -> _Variant:
        """The oldest that suits, so that a checkpoint's recomputation takes its forward's."""
        for variant in self._variants:
            if variant.serves(args) and variant.state.suits(variant.symbols.of(args)):
                return variant
        if self._compiles < MOST_VARIANTS:
            self._compiles, host = self._compiles + 1, self._whole.host
            failed, host.state = host.state.failed, copy.deepcopy(self._before)
            host.state.failed, call = failed, Later(self._examples, args)
            if host.verifier:
                host.verifier.capture(args)
            # A backward that compiled later would find the host at work on another variant.
            self._whole.is_eager = True
            work = functools.partial(self._variant, call.examples, Symbols(call.examples))
            if new := compile_later(self._whole, call, self._settings, work):
                self._variants.append(new._replace(serves=call.guards()))
                return new
            self._compiles = MOST_VARIANTS
        return self._variants[0]
