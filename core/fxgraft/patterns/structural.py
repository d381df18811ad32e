"""Structural patterns: trees of ops, which match a graph exactly as it is spelled."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.fx import Node

from fxgraft.errors import PluginError
from fxgraft.graph.aliasing import reads_only_sizes
from fxgraft.graph.calls import REQUIRED, bind, op_name, parameters
from fxgraft.graph.values import leaves
from fxgraft.inductor.internals.ops import OpOverload, OpOverloadPacket, schema_of
from fxgraft.patterns.constants import DIM_NAMES, equal, rank_for_dims
from fxgraft.patterns.match import REFUSED, Match, Miss
from fxgraft.patterns.wording import describe

aten = torch.ops.aten
# Tracing turns reshape into view, and Inductor turns it back, so a pattern for one takes all.
_RESHAPES = (aten.view.default, aten.reshape.default, aten._unsafe_view.default)


class Pattern:
    """A part of a structural pattern. An object that is used twice must match the same value."""

    def _match(self, value: Any, attempt: _Attempt) -> bool:
        raise NotImplementedError

    def _parts(self) -> Iterator[Pattern]:
        return iter(())


@dataclass(eq=False)
class Arg(Pattern):
    """Matches anything, and captures it in ``match.args``, depth first in the schema's order."""

    def _match(self, value: Any, attempt: _Attempt) -> bool:
        if self in attempt.bound:
            return attempt.same(attempt.bound[self], value, "an Arg that is used twice")
        attempt.bound[self] = value
        attempt.args.append(value)
        return True


@dataclass(eq=False)
class KeywordArg(Pattern):
    """Matches anything, and captures it in ``match.kwargs``. One name means one value."""

    name: str

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise PluginError(f"KeywordArg takes a name, not {self.name!r}")

    def _match(self, value: Any, attempt: _Attempt) -> bool:
        first = attempt.kwargs.setdefault(self.name, value)
        return first is value or attempt.same(first, value, repr(self.name))


@dataclass(eq=False)
class ListOf(Pattern):
    """Matches a list, not empty, in which every item fits ``item``.

    If ``item`` has ``Arg``s, it captures one list in ``match.args``, with an entry for each item:
    that item's one capture, or a tuple of its several.
    """

    item: Any

    def _parts(self) -> Iterator[Pattern]:
        return (leaf for leaf in leaves(self.item) if isinstance(leaf, Pattern))

    def _match(self, value: Any, attempt: _Attempt) -> bool:
        if self in attempt.bound:
            return attempt.same(attempt.bound[self], value, "a ListOf that is used twice")
        if not isinstance(value, (list, tuple)) or not value:
            return attempt.fail(lambda: f"expected a list, found {describe(value)}")
        outer, rows = attempt.args, []
        for item in value:
            for part in attempt.root._per_item[self]:
                attempt.bound.pop(part, None)
            attempt.args = []
            if not attempt.value(self.item, item):
                return False
            rows.append(attempt.args[0] if len(attempt.args) == 1 else tuple(attempt.args))
        attempt.args = [*outer, rows] if rows[-1] != () else outer
        attempt.bound[self] = value
        return True


@dataclass(eq=False, init=False)
class CallFunction(Pattern):
    """Matches a call to one of ``ops`` whose arguments fit the given ones.

    A packet stands for its functional overloads. An argument that is left out must have its
    default. Inside a match a call may have no user outside it, unless ``users`` gives the number
    that it must have in all, or is "any"; it then stays for them.
    """

    ops: tuple[Any, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    users: int | Literal["any"] | None

    def __init__(
        self, ops: Any, /, *args: Any, users: int | Literal["any"] | None = None, **kwargs: Any
    ) -> None:
        self.ops = tuple(ops) if isinstance(ops, (list, tuple)) else (ops,)
        self.args, self.kwargs, self.users = args, kwargs, users
        if not self.ops or not all(map(callable, self.ops)):
            raise PluginError(f"CallFunction takes an op or a list of ops, not {ops!r}")
        if users not in (None, "any") and not (type(users) is int and users >= 0):
            raise PluginError(f"users must be a number or 'any', not {users!r}")
        for leaf in leaves((args, kwargs)):
            if isinstance(leaf, type) and issubclass(leaf, Pattern):
                raise PluginError(f"a pattern holds the class {leaf.__name__}. Call it.")
        self._expected: dict[Any, tuple[Any, ...] | None] = {}
        for op in self.ops:
            self._expect(op)

    def _expect(self, op: Any) -> None:
        if not isinstance(op, (OpOverload, OpOverloadPacket)):
            if str(getattr(op, "__module__", "")) in (
                "torch",
                "torch.nn.functional",
                "torch._C._nn",
            ):
                raise PluginError(
                    f"graphs hold ATen ops, so torch.{op.__name__} would never match. "
                    f"Use torch.ops.aten.{op.__name__}, or write the pattern as a function."
                )
            self._expected[op] = None
            return
        overloads: list[Any] = [op]
        if isinstance(op, OpOverloadPacket):
            overloads = [getattr(op, name) for name in op.overloads()]
            overloads = [o for o in overloads if not parameters(o).has_out]
            # A packet with none, such as add_, can only mean its mutating overloads.
            overloads = [o for o in overloads if not parameters(o).written] or overloads
        fitting = [overload for overload in overloads if self._fits(overload)]
        if not fitting:
            schema = schema_of(overloads[0]) if overloads else op
            raise PluginError(f"the pattern's arguments fit no overload of {op}, such as {schema}")
        for overload in fitting:
            for target in _RESHAPES if overload in _RESHAPES else (overload,):
                self._expected.setdefault(target, bind(overload, self.args, self.kwargs))

    def _fits(self, op: OpOverload) -> bool:
        names = parameters(op).names
        return (
            len(self.args) <= len(names)
            and set(self.kwargs) <= set(names[len(self.args) :])
            and not any(value is REQUIRED for value in bind(op, self.args, self.kwargs))
        )

    def match(self, node: Node) -> Match | Miss:
        """Try the pattern with its root at ``node``."""
        attempt = _Attempt(self, node)
        return attempt.finish() if self._match(node, attempt) else attempt.miss

    def _parts(self) -> Iterator[Pattern]:
        return (leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Pattern))

    @functools.cached_property
    def _per_item(self) -> dict[Pattern, set[Pattern]]:
        """For each ListOf, the parts that occur only in it, and so start afresh for each item."""
        everything = _reach(self)
        lists = [part for part in everything if isinstance(part, ListOf)]
        return {part: everything - _reach(self, without=part) - {part} for part in lists}

    @functools.cached_property
    def _size(self) -> int:
        """The number of ops, where a list is taken to hold two."""
        return sum(isinstance(part, (CallFunction, ListOf)) for part in _reach(self))

    @functools.cached_property
    def _name(self) -> str:
        return " or ".join(dict.fromkeys(op_name(op) for op in self._expected))

    def _match(self, value: Any, attempt: _Attempt) -> bool:
        if not isinstance(value, Node) or value.target not in self._expected:
            return attempt.fail(lambda: self._wrong_op(value), value)
        if self in attempt.bound:
            return attempt.same(attempt.bound[self], value, f"the {self._name} that is used twice")
        attempt.bound[self] = value
        attempt.calls.append((value, self))
        expected = self._expected[value.target]
        op: Any = value.target
        if expected is None:
            if len(value.args) != len(self.args) or value.kwargs.keys() != self.kwargs.keys():
                return attempt.fail(lambda: f"found {self._name} with other arguments", value)
            names: Sequence[str] = ["an argument"] * len(self.args) + list(self.kwargs)
            expected = (*self.args, *self.kwargs.values())
            found = (*value.args, *(value.kwargs[name] for name in self.kwargs))
        else:
            names, found = parameters(op).names, bind(op, value.args, value.kwargs)
        for name, wanted, given in zip(names, expected, found):
            attempt.at = value
            if isinstance(wanted, Pattern):
                if not wanted._match(given, attempt):
                    return False
            elif wanted is not given and not attempt.argument(value, name, wanted, given):
                return False
        return True

    def _wrong_op(self, value: Any) -> str:
        if isinstance(value, Node) and describe(value) in self._name.split(" or "):
            return f"expected {next(iter(self._expected))}, found {value.target}"
        return f"expected {self._name}, found {describe(value)}"


def _reach(root: Pattern, without: Pattern | None = None) -> set[Pattern]:
    found, pending = {root}, [root]
    while pending:
        fresh = [part for part in pending.pop()._parts() if part not in found]
        found.update(fresh)
        pending += [part for part in fresh if part is not without]
    return found


class _Attempt:
    """The state of one try of one pattern."""

    __slots__ = ("args", "at", "bound", "calls", "kwargs", "miss", "node", "root")

    def __init__(self, root: CallFunction, node: Node) -> None:
        self.root, self.node, self.at = root, node, node
        self.bound: dict[Pattern, Any] = {}
        self.calls: list[tuple[Node, CallFunction]] = []
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.miss: Miss

    def fail(self, reason: Callable[[], str], at: Any = None) -> bool:
        is_call = isinstance(at, Node) and at.op != "placeholder"
        self.miss = Miss(reason, at if is_call else self.at, len(self.calls))
        return False

    def same(self, first: Any, second: Any, what: str) -> bool:
        return equal(first, second) or self.fail(
            lambda: f"expected {what} to be one value, found {first} and {second}"
        )

    def value(self, wanted: Any, given: Any) -> bool:
        if isinstance(wanted, Pattern):
            return wanted._match(given, self)
        if not _holds_patterns(wanted):
            return equal(wanted, given) or self.fail(lambda: f"expected {wanted}, found {given}")
        if isinstance(wanted, dict) and isinstance(given, dict) and wanted.keys() == given.keys():
            return all(self.value(wanted[key], given[key]) for key in wanted)
        if not isinstance(given, (list, tuple)) or len(given) != len(wanted):
            return self.fail(lambda: f"expected a list of {len(wanted)}, found {describe(given)}")
        return all(self.value(a, b) for a, b in zip(wanted, given))

    def argument(self, node: Node, name: str, wanted: Any, given: Any) -> bool:
        if _holds_patterns(wanted):
            return self.value(wanted, given)
        if equal(wanted, given) or (name in DIM_NAMES and _same_dims(node, wanted, given)):
            return True
        return self.fail(
            lambda: f"expected {describe(node)} with {name}={wanted!r}, found {describe(given)}"
        )

    def finish(self) -> Match | Miss:
        """The ops fit. What is left is who else uses them."""
        covered: dict[Node, CallFunction] = {}
        for node, part in self.calls:
            if node in covered and part.users is None:
                return self._refuse(
                    f"expected separate calls, found one {describe(node)} twice", node
                )
            covered[node] = part
        captured = leaves((self.args, self.kwargs)) if len(covered) > 1 else ()
        for node, part in covered.items():
            if part.users is None and node is not self.node:
                outside = (u for u in node.users if u not in covered and not reads_only_sizes(u))
                if (user := next(outside, None)) is not None:
                    return self._refuse(outside_user(node, user), node)
                if any(node is capture for capture in captured):
                    reason = f"the {describe(node)} is also an input of the match"
                    return self._refuse(f"{reason}, so it would run twice", node)
            elif type(part.users) is int and len(node.users) != part.users:
                reason = f"expected {describe(node)} to have {part.users} users"
                return self._refuse(f"{reason}, found {len(node.users)}", node)
        kept = frozenset(n for n, p in covered.items() if p.users is not None) - {self.node}
        return Match(self.node, sorted(covered), self.args, self.kwargs, None, kept)

    def _refuse(self, reason: str, node: Node) -> Miss:
        return Miss(reason, node, REFUSED)


def outside_user(node: Node, user: Node) -> str:
    who = "the graph's output" if user.op == "output" else describe(user)
    return f"the {describe(node)} has a user outside the match: {who}"


def _holds_patterns(value: Any) -> bool:
    is_nested = isinstance(value, (list, tuple, dict))
    return is_nested and any(isinstance(leaf, Pattern) for leaf in leaves(value))


def _same_dims(node: Node, wanted: Any, given: Any) -> bool:
    rank, a, b = rank_for_dims(node), leaves(wanted), leaves(given)
    if not rank or not all(type(dim) is int and -rank <= dim < rank for dim in a + b):
        return False
    return [dim % rank for dim in a] == [dim % rank for dim in b]
