"""Terms: the values of a graph as the matcher sees them, each with the ways to spell it.

They are built on demand and never written back, so the graph stays as it was written.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fxgraft.graph.aliasing import written
from fxgraft.graph.calls import parameters
from fxgraft.graph.fakes import VERBATIM
from fxgraft.graph.values import leaves, tensors_in
from fxgraft.inductor.internals.ops import OpOverload
from fxgraft.patterns.writes import Writes

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


_TRANSPOSES = "fxgraft_transposes"


def transposed_node(capture: Node) -> Node | None:
    """The node whose transpose ``capture`` stands for, if it is not in the graph itself."""
    return capture.meta.get(_TRANSPOSES)


def in_graph(capture: Node) -> Node:
    return transposed_node(capture) or capture


class Form(NamedTuple):
    """One spelling of a term. Arguments are terms, constants, nodes that hold numbers, or lists."""

    op: str
    args: tuple[Any, ...]
    names: tuple[str, ...] = ()
    unique: bool = False
    """Whether two such calls differ though their arguments agree: random, or writing."""


class Dim(int):
    """A dimension counted from the end, which remembers the rank for messages."""

    rank: int

    @classmethod
    def of(cls, dim: int, rank: int) -> Dim:
        made = cls(dim - rank if dim >= 0 else dim)
        made.rank = rank
        return made

    def __repr__(self) -> str:
        return "the last dim" if self == -1 else f"dim {self + self.rank}"


@dataclass(frozen=True)
class Inverse:
    """The factor that a division by a number amounts to."""

    of: Any

    def __repr__(self) -> str:
        return f"1/{self.of}"


class Term:
    __slots__ = ("_forms", "dtype", "holder", "node", "shape")

    def __init__(
        self,
        forms: Sequence[Form] | Callable[[], Sequence[Form]],
        shape: Sequence[Any] | None = None,
        dtype: torch.dtype | None = None,
        node: Node | None = None,
        holder: Node | None = None,
    ) -> None:
        self._forms, self.shape, self.dtype = forms, shape, dtype
        self.node = node
        """The call that made the value; None for a step inside a composite op."""
        self.holder = holder
        """The node to pass on to get the value. After a write in place it is not ``node``."""

    @property
    def forms(self) -> Sequence[Form]:
        """The normal form comes first. An input has none."""
        if callable(self._forms):
            self._forms = self._forms()
        return self._forms

    def form(self, op: str) -> Form | None:
        return next((form for form in self.forms if form.op == op), None)

    def derive(self, op: str, *args: Any, names: tuple[str, ...] = ()) -> Term:
        """A step inside a composite op, with this term's shape and dtype."""
        return Term([Form(op, args, names)], self.shape, self.dtype)

    def chain(self, floor: torch.dtype | None = None) -> list[Term]:
        """This term, and those that it is a cast or a no-op of, down to the first real op.

        With a ``floor``, a cast that rounds more coarsely than that dtype is a real op.
        """
        found = [term := self]
        while (forms := term.forms) and forms[0].op == "cast":
            source, dtype = forms[0].args
            if floor is not None and not (holds(dtype, floor) or holds(dtype, source.dtype)):
                break
            found.append(term := source)
        return found

    def spine(self) -> list[set[str]]:
        """The ops of this term, of its operand, and so on while there is one way to go on.

        Two terms can fit only if their spines share an op at each step.
        """
        steps: list[set[str]] = []
        term = self
        while len(steps) < 4:
            forms = term.chain()[-1].forms
            steps.append({form.op for form in forms})
            operands = {a for form in forms for a in leaves(form.args) if isinstance(a, Term)}
            if len(operands) != 1 or not steps[-1].isdisjoint(("mul", "reshape")):
                break
            [term] = operands
        return steps


def holds(wide: torch.dtype | None, narrow: torch.dtype | None) -> bool:
    """Whether every number of ``narrow`` is one of ``wide``. None stands for any dtype."""
    if wide is narrow or wide is None or narrow is None:
        return True
    return wide in FLOATS and narrow in FLOATS and wide.itemsize > narrow.itemsize


def changes_first_argument(node: Node) -> bool:
    """Whether this is ATen's in-place spelling of a functional op, such as ``add_``."""
    op = node.target
    return (
        isinstance(op, OpOverload)
        and op.namespace == "aten"
        and parameters(op).written == ("self",)
        and VERBATIM not in node.meta
    )


class Terms:
    """The terms of one graph."""

    def __init__(
        self,
        writes: Writes,
        spell: Callable[[Terms, Term], Sequence[Form]],
        *,
        is_template: bool = False,
    ) -> None:
        """A template is a pattern traced on its example, whose sizes say nothing."""
        self.writes, self._spell, self.is_template = writes, spell, is_template
        self._terms: dict[Any, Term] = {}
        self._transposes: dict[Node, Node] = {}

    def forget(self) -> None:
        """Call after the graph has changed."""
        self._terms.clear()

    def of(self, node: Node) -> Term:
        """The value of ``node`` as it was made."""
        term = self._terms.get(node)
        if term is None:
            term = self._terms[node] = self._new(lambda: self._spell(self, made), node, node)
            made: Term = term
        return term

    def read(self, node: Node, reader: Node) -> Term:
        """The value of ``node`` by the time of ``reader``, after any writes in between."""
        writer = self.writes.last_write(node, reader)
        if writer is None:
            return self.of(node)
        tensor = _tensor_of(node)
        places = [i for i, n in enumerate(written(writer)) if _tensor_of(n) is tensor]
        if places and changes_first_argument(writer):
            return self.of(writer)
        key = (writer, tensor)
        if key not in self._terms:
            is_known = places and VERBATIM not in writer.meta  # not so a write through an alias
            forms = [Form("written", (self.of(writer), places[0]))] if is_known else []
            self._terms[key] = self._new(forms, writer, node)
        return self._terms[key]

    def transpose(self, matrix: Term) -> Node | None:
        """A node outside the graph that a match may capture for the transpose of ``matrix``."""
        source = matrix.holder
        if source is None or self.is_template or matrix is not self.of(source):
            return None
        if source not in self._transposes:
            node = self._transposes[source] = Graph().placeholder(f"{source.name}_t")
            node.meta = source.meta | {"val": source.meta["val"].t(), _TRANSPOSES: source}
        return self._transposes[source]

    def operand(self, value: Any, reader: Node) -> Any:
        if isinstance(value, Node):
            return self.read(value, reader) if is_tensor_like(value) else value
        if isinstance(value, (list, tuple)):
            return tuple(self.operand(item, reader) for item in value)
        return value

    def _new(self, forms: Any, node: Node, holder: Node) -> Term:
        value = holder.meta.get("val")
        if isinstance(value, torch.Tensor):
            return Term(forms, value.shape, value.dtype, node, holder)
        return Term(forms, None, None, node, holder)


def is_tensor_like(node: Node) -> bool:
    return bool(tensors_in(node.meta.get("val")))


def _tensor_of(node: Node) -> Node:
    while changes_first_argument(node) and isinstance(node.args[0], Node):
        node = node.args[0]
    return node
