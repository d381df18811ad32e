"""Tells the user, once, of logits that are stored whole and that ``lazy`` would save.

The advice travels in a remark's data, so a compile that comes from the cache gives it too.
"""

from __future__ import annotations

import logging
from typing import Any

import fxgraft

_has_spoken = False


def _is_wanted(ctx: fxgraft.Context) -> bool:
    """Not if a plugin is there to keep logits out of a graph's outputs."""
    return ctx.options.advice and not ctx.is_answered("replace_outputs")


def is_due(ctx: fxgraft.Context) -> bool:
    return _is_wanted(ctx) and not _has_spoken


def as_data(ctx: fxgraft.Context, crossing: str, size: int) -> dict[str, Any]:
    """For logits of ``size`` bytes that "leave" or "enter" the graph."""
    if not (size and _is_wanted(ctx)):
        return {}
    return {
        "advice": f"logits of {size / 2**20:.1f} MiB ({size} bytes) {crossing} a compiled graph, "
        'so they are stored whole. Compile the model with options={"enable": ["lazy"]} to save '
        "them. Set chunking.advice=False to silence this."
    }


def log_once(remark: fxgraft.Remark) -> None:
    global _has_spoken
    if not _has_spoken and remark.plugin == "chunking" and "advice" in remark.data:
        _has_spoken = True
        logging.getLogger("fxgraft").warning("fxgraft: %s", remark.data["advice"])
