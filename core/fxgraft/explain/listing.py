"""A graph as lines of text, and the difference between two such listings."""

from __future__ import annotations

import difflib
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch.fx import Node

from fxgraft.graph.frozen import Frozen, Ref
from fxgraft.graph.source import source_of
from fxgraft.graph.values import summary
from fxgraft.inductor.internals.ops import OpOverload, OpOverloadPacket

_CALL = ("name", "op", "target", "args", "kwargs")
_CONTEXT = 2
_LONGEST_TEXT = 100


class Line(NamedTuple):
    text: str
    source: str

    @property
    def name(self) -> str:
        return self.text.partition(" ")[0].removesuffix(":")


def lines(graph: Frozen, prefix: str = "") -> list[Line]:
    found = [line for name, b in graph.bodies().items() for line in lines(b, f"{prefix}{name}: ")]
    for call in graph.calls:
        source = source_of(call)  # type: ignore[arg-type]
        found += [Line(prefix + text, source) for text in _texts(call)]
    return found


def line_of(node: Node) -> Line:
    call = SimpleNamespace(value=node.meta.get("val"), **{key: getattr(node, key) for key in _CALL})
    return Line(_texts(call)[0], source_of(node))


def _texts(call: Any) -> list[str]:
    if call.op == "output":
        outputs = call.args[0] if isinstance(call.args[0], (list, tuple)) else call.args
        return [f"output {i} = {_show(x)}" for i, x in enumerate(outputs) if x is not None]
    kind = "" if call.value is None else f": {_show(call.value)}"
    if call.op == "placeholder":
        return [f"{call.name}{kind} = input"]
    if call.op == "get_attr":
        return [f"{call.name}{kind} = self.{call.target}"]
    arguments = [*map(_show, call.args), *(f"{k}={_show(v)}" for k, v in call.kwargs.items())]
    target = f".{call.target}" if isinstance(call.target, str) else _show(call.target)
    return [f"{call.name}{kind} = {target}({', '.join(arguments)})"]


def _show(value: Any) -> str:
    if isinstance(value, (Ref, Node)):
        return value.name
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_show, value))}]"
    if isinstance(value, str) and len(value) > _LONGEST_TEXT:
        return f"{value[:_LONGEST_TEXT]!r}... ({len(value)} characters)"
    if isinstance(value, (OpOverload, OpOverloadPacket)):
        return str(value)
    if callable(value):
        return str(getattr(value, "__name__", type(value).__name__))
    return summary(value)


def diff(before: list[Line], after: list[Line]) -> list[list[str]]:
    """Rows of a mark ("-", "+", " ", or "@" for a gap), a line and its source."""
    old, new = ([line.text for line in listing] for listing in (before, after))
    matcher = difflib.SequenceMatcher(None, old, new)
    rows, shown = [], 0
    for group in matcher.get_grouped_opcodes(_CONTEXT):
        if skipped := group[0][1] - shown:
            rows.append(["@", f"{skipped} unchanged", ""])
        for kind, start, end, new_start, new_end in group:
            rows += [[" " if kind == "equal" else "-", *line] for line in before[start:end]]
            if kind != "equal":
                rows += [["+", *line] for line in after[new_start:new_end]]
        shown = group[-1][2]
    if rows and shown < len(before):
        rows.append(["@", f"{len(before) - shown} unchanged", ""])
    return rows
