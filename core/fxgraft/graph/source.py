"""Maps graph nodes to the line and the module of the user's model that made them."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar

import torch
from torch.fx import Node

REPLACED_MODULES = "fxgraft_modules"
"""In ``meta``, the modules of the match in whose place this node stands."""

# A traceback does not escape a file's name, which may hold a quote or a line break.
_FRAME = re.compile(r'^ *File "(.+?)", line (\d+)(?=,|$)', re.MULTILINE | re.DOTALL)
_VARIABLE = re.compile(r"[LG]\['args'\]\[\d+\]|[LG]\['[^']*'\]")
_PART = re.compile(r"'([^']*)'|(\w+)")
_on_read: ContextVar[Callable[[], None] | None] = ContextVar("on_read", default=None)
_TORCH = os.path.dirname(torch.__file__) + os.sep


def source_of(node: Node) -> str:
    """``file:line`` of the innermost frame outside torch, or an empty string."""
    return _innermost(node.meta.get("stack_trace") or "")


def module_of(node: Node) -> str:
    """The innermost module that made the node, named as in ``named_modules()``.

    A node of the backward has that of its forward. The root's name is empty.
    """
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    paths = [_dotted(path) for path, _ in (stack or {}).values()]
    return paths[-1] if paths else ""


@contextlib.contextmanager
def noting_reads(note: Callable[[], None]) -> Iterator[None]:
    """Call ``note`` whenever a plugin asks for a node's module."""
    token = _on_read.set(note)
    try:
        yield
    finally:
        _on_read.reset(token)


def note_read() -> None:
    if note := _on_read.get():
        note()


def modules_of(nodes: Iterable[Node]) -> list[str]:
    """The modules of these nodes, and of those that they have replaced. Each comes once."""
    paths = (path for node in nodes for path in node.meta.get(REPLACED_MODULES, [module_of(node)]))
    return list(dict.fromkeys(paths))


@functools.lru_cache(maxsize=4096)
def _dotted(path: str) -> str:
    """Dynamo spells a path as code, from a local or a global variable."""
    if not (root := _VARIABLE.search(path)):
        return path
    parts = _PART.findall(path[root.end() :])
    names = (quoted or plain for quoted, plain in parts)
    return ".".join(name for name in names if name not in ("_modules", "_orig_mod"))


def first_source(nodes: Iterable[Node]) -> str:
    return next(filter(None, (source_of(n) for n in nodes if n.op.startswith("call"))), "")


@functools.lru_cache(maxsize=4096)
def _innermost(stack_trace: str) -> str:
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(frames[-1]) if frames else ""
