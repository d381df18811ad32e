"""The optional ``budget`` built-in: sets the memory budget that the host plans each graph for."""

from __future__ import annotations

import logging

import fxgraft
from fxgraft_budget.options import Options

__all__: list[str] = []

_warned: dict[str, int] = {}
"""The most that a plan has needed, by the line that holds the most at its peak."""


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def memory_budget(options: Options) -> fxgraft.Budget:
    if isinstance(options.peak, str):
        return fxgraft.Budget(share=options.share or None)
    return fxgraft.Budget(bytes=int(options.peak))


@fxgraft.hookimpl
def observe_remark(remark: fxgraft.Remark) -> None:
    """A budget that cannot be met gets a warning, and another only if a call needs more."""
    if remark.data.get("needed_bytes", 0) > _warned.get(remark.source, 0):
        _warned[remark.source] = remark.data["needed_bytes"]
        logging.getLogger("fxgraft").warning("fxgraft: budget.peak: %s", remark.message)
