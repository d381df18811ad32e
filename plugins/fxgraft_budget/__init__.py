"""The optional ``budget`` built-in: sets the memory budget that the host plans each step for."""

from __future__ import annotations

import logging
import math

import fxgraft
from fxgraft_budget.options import Options

__all__: list[str] = []

_WORTH_SAYING = 1.05
_warned: dict[tuple[str, str], int] = {}
"""The most that a step has needed, by the option and the line that its remark names."""


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def memory_budget(options: Options) -> fxgraft.Budget:
    total = math.inf if isinstance(options.total, str) else options.total
    if isinstance(options.peak, int):
        return fxgraft.Budget(bytes=int(options.peak), total=total)
    is_smallest = options.peak == "min"
    return fxgraft.Budget(share=options.share or None, total=None if is_smallest else total)


@fxgraft.hookimpl
def observe_remark(remark: fxgraft.Remark) -> None:
    """A budget that cannot be met gets a warning, and another only if a step needs clearly more."""
    option = "total" if remark.data.get("total") else "peak"
    if remark.data.get("needed_bytes", 0) > _WORTH_SAYING * _warned.get((option, remark.source), 0):
        _warned[option, remark.source] = remark.data["needed_bytes"]
        logging.getLogger("fxgraft").warning("fxgraft: budget.%s: %s", option, remark.message)
