"""Maps graph nodes to the line of the user's model that made them."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable

import torch
from torch.fx import Node

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH = os.path.dirname(torch.__file__) + os.sep


def source_of(node: Node) -> str:
    """``file:line`` of the innermost frame outside torch, or an empty string."""
    return _innermost(node.meta.get("stack_trace") or "")


def first_source(nodes: Iterable[Node]) -> str:
    return next(filter(None, (source_of(n) for n in nodes if n.op.startswith("call"))), "")


@functools.lru_cache(maxsize=4096)
def _innermost(stack_trace: str) -> str:
    frames = _FRAME.findall(stack_trace)
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return ":".join(frames[-1]) if frames else ""
