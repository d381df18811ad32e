"""The one loop that calls hooks, and the ``ctx`` that it hands to each.

pluggy's own loop is not used: it gives every plugin the same ``ctx``, stops at the first
exception, and does not say who answered.
"""

from __future__ import annotations

import json
import time
from collections.abc import Callable, Iterable, Mapping, Set
from typing import Any, get_args

import torch
from torch.fx import Node

from fxgraft.answers import Refuse
from fxgraft.context import Answer, Context
from fxgraft.errors import PluginError, describe, suggest
from fxgraft.graph import source_of
from fxgraft.graph.facts import SPARED
from fxgraft.graph.snapshot import metadata_kept
from fxgraft.graph.source import module_of, note_read
from fxgraft.host.containment import PLUGIN_FAULTS, Containment
from fxgraft.host.discovery import Plugin
from fxgraft.host.instruments import Site
from fxgraft.host.plans import Goal
from fxgraft.host.registration import Specs
from fxgraft.host.validation import CHECKS
from fxgraft.inductor.gradients import output_of
from fxgraft.inductor.internals.formulas import as_python
from fxgraft.inductor.saved_tensors import guard_for
from fxgraft.report import Status

Arguments = Mapping[str, Any]


class Asker(Containment):
    """The part of a host that puts questions to its plugins."""

    plugins: list[Plugin]
    specs: Specs
    unavailable: dict[str, str]
    """The hooks and the kinds of answer that this torch cannot serve, each with the reason."""
    advice: dict[tuple[str, str, Any], None]
    """The answers of third parties during the present pass: whose, to which hook, for which op."""

    bills: dict[str, float] | None = None
    """The seconds that each plugin has taken, while an instrument wants to know."""

    given_sizes: Set[str] = frozenset()
    """The symbols that the backend will read off each call's arguments."""
    is_judged = False
    """Whether the backend will hold the generated code against the goal, and report on it."""
    _goal: Goal | None = None

    @property
    def goal(self) -> Goal | None:
        """What the memory budget asks of this compile, unless its plugin has failed."""
        return None if self._goal is None or self._goal.plugin in self.state.failed else self._goal

    @goal.setter
    def goal(self, goal: Goal) -> None:
        self._goal = goal

    def compile_options(self) -> dict[str, Any]:
        raise NotImplementedError

    def billed(self, plugin: str, call: Callable[..., Any]) -> Callable[..., Any]:
        """``call``, with its time added to the plugin's bill."""
        if (bills := self.bills) is None:
            return call

        def timed(*args: Any) -> Any:
            start = time.perf_counter()
            try:
                return call(*args)
            finally:
                bills[plugin] = bills.get(plugin, 0.0) + time.perf_counter() - start

        return timed

    def implementers(self, hook: str) -> list[Plugin]:
        """In the order of asking, less those that have failed."""
        plugins = [] if hook in self.unavailable else self.plugins
        return [p for p in plugins if hook in p.hooks and p.name not in self.state.failed]

    def ask(
        self,
        hook: str,
        site: Site,
        arguments: Arguments,
        *,
        quiet: bool = False,
        every: bool = False,
    ) -> list[Answer]:
        """The first answer to ``hook`` if there is one, or ``every`` one."""
        if hook not in self.specs:
            raise PluginError(f"unknown hook {hook!r}. {suggest(hook, self.specs)}")
        if set(arguments) != set(self.specs[hook]) - {"ctx"}:
            raise PluginError(f"hook {hook!r} takes {self.specs[hook]}, not {tuple(arguments)}")
        third_parties = {p.name for p in self.implementers(hook) if not p.builtin}
        answers, node = [], _node_of(arguments)

        def accept(answer: Answer) -> bool:
            answers.append(answer)
            if isinstance(answer.value, Refuse) and not quiet:
                reason = answer.value.reason
                self.remark(answer.plugin, "declined", reason, site, source=_source(node))
            elif answer.plugin in third_parties and not isinstance(answer.value, Refuse):
                self.advice[answer.plugin, hook, node and node.target] = None
            return not every

        with metadata_kept(_nodes_at_hand(arguments) if third_parties else ()):
            Question(self, hook, site).put(arguments, accept)
        return answers


class Question:
    """One hook at one site, ready to be asked any number of times."""

    def __init__(
        self,
        host: Asker,
        hook: str,
        site: Site,
        *,
        among: Iterable[Plugin] | None = None,
        context: Callable[[Asker, Plugin, Site], Context] | None = None,
        on_failure: Callable[[str, BaseException], None] | None = None,
    ) -> None:
        """``on_failure`` is for a caller that must undo something before the plugin fails."""
        self._host, self._hook, self._site, self._on_failure = host, hook, site, on_failure
        self._check = CHECKS.get(hook, lambda value, arguments: value)
        make = context or HostContext
        bill = (lambda plugin, call: call) if hook == "observe_remark" else host.billed
        self._calls = [
            (plugin.name, bill(plugin.name, implementation.bind(make(host, plugin, site))))
            for plugin in (host.implementers(hook) if among is None else among)
            for implementation in plugin.hooks.get(hook, ())
        ]

    def put(self, arguments: Arguments, accept: Callable[[Answer], object]) -> Answer | None:
        """Ask in order until ``accept`` is true of an answer. What it raises fails the plugin."""
        for plugin, call in self._calls:
            try:
                if plugin not in self._host.state.failed and (value := call(arguments)) is not None:
                    answer = Answer(self._check(value, arguments), plugin)
                    if accept(answer):
                        return answer
            except PLUGIN_FAULTS as error:
                if self._on_failure is not None:
                    self._on_failure(plugin, error)
                message, source = f"{self._hook}: {describe(error)}", _source(_node_of(arguments))
                self._host.fail(plugin, message, self._site, source=source, cause=error)
        return None

    def collect(self, arguments: Arguments) -> list[Any]:
        """The value of every answer."""
        values: list[Any] = []
        self.put(arguments, lambda answer: values.append(answer.value))
        return values


class HostContext(Context):
    def __init__(self, host: Asker, plugin: Plugin, site: Site) -> None:
        self._host, self._name, self._site = host, plugin.name, site
        self.options, self.stage, self.phase = plugin.options, site.stage, site.phase
        self._may_fail = {plugin.name}

    @property
    def compile_options(self) -> dict[str, Any]:
        return self._host.compile_options()

    @property
    def is_planned(self) -> bool:
        return (goal := self._host.goal) is not None and goal.plans

    def memory_room(self) -> int | None:
        if (goal := self._host.goal) is None:
            return None
        state = self._host.state
        room = max(0, (goal.allowed or 0) - (state.plan.peak if state.plan else goal.inductor or 0))
        room //= 1 + goal.repeats
        state.lends_room |= room > 0
        return room

    def assume(self, condition: Any) -> None:
        if not isinstance(condition, torch.SymBool):
            return
        names = {symbol.name for symbol in condition.node.expr.free_symbols}
        if names <= self._host.given_sizes:
            self._host.state.assumed.add(as_python(condition.node.expr))
        else:
            bool(condition)  # only Dynamo can compile again, so it gets a guard

    def is_answered(self, hook: str) -> bool:
        return bool(self._host.implementers(hook))

    def module_path(self, node: Node) -> str:
        note_read()
        return module_of(node)

    def remark(
        self,
        status: Status,
        message: str,
        node: Node | None = None,
        *,
        on_behalf_of: str | None = None,
        **data: Any,
    ) -> None:
        if status not in get_args(Status):
            raise PluginError(f"unknown status {status!r}. {suggest(status, get_args(Status))}")
        plugin = on_behalf_of or self._name
        details: dict[str, Any] = {"source": _source(node), "data": json.loads(json.dumps(data))}
        if status != "failed":
            self._host.remark(plugin, status, str(message), self._site, **details)
        elif plugin in self._may_fail:
            self._host.fail(plugin, str(message), self._site, **details)
        else:
            raise PluginError(f"it reported a failure of {plugin!r}, which has given it no answer")

    def ask(self, hook: str, *, quiet: bool = False, **arguments: Any) -> Answer | None:
        return next(iter(self._ask(hook, arguments, quiet=quiet)), None)

    def ask_all(self, hook: str, *, quiet: bool = False, **arguments: Any) -> list[Answer]:
        return self._ask(hook, arguments, quiet=quiet, every=True)

    def _ask(self, hook: str, arguments: Arguments, **how: bool) -> list[Answer]:
        answers = self._host.ask(hook, self._site, arguments, **how)
        self._may_fail.update(answer.plugin for answer in answers)
        return answers

    def reject(self, answer: Answer, reason: str, node: Node | None = None) -> None:
        self._host.fail(answer.plugin, reason, self._site, source=_source(node))

    def expect_zero_gradient(self, tangent: Node) -> None:
        position = output_of(tangent)
        if position is not None and "expect_zero_gradient" not in self._host.unavailable:
            self._host.state.spared_outputs.add(position)
            tangent.meta[SPARED] = True

    def guard_saved(self, position: int, shared_with: Node, copy_bytes: int = 0) -> None:
        copy_bytes = 0 if "copy_saved" in self._host.unavailable else copy_bytes
        if guard := guard_for(position, shared_with, copy_bytes, self._name):
            self._host.state.guards.add(guard)


def _node_of(arguments: Arguments) -> Node | None:
    return node if isinstance(node := arguments.get("node"), Node) else None


def _source(node: Node | None) -> str:
    return "" if node is None else source_of(node)


def _nodes_at_hand(arguments: Arguments) -> Iterable[Node]:
    if node := _node_of(arguments):
        return [node, *node.all_input_nodes]
    return getattr(getattr(arguments.get("gm"), "graph", None), "nodes", ())
