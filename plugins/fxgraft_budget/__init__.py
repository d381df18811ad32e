"""The optional ``budget`` built-in: fits a step into a given peak of memory.

It collects offers by the hook ``memory_offers``, takes the fastest set that fits, and holds
Inductor to the order in which it planned.
"""

from __future__ import annotations

import fxgraft
from fxgraft_budget import remarks
from fxgraft_budget.options import Options
from fxgraft_budget.passes import choose_edits, choose_recomputation
from fxgraft_budget.pins import pin, put_in_order

__all__: list[str] = []


@fxgraft.hookimpl
def plugin_options() -> type:
    return Options


@fxgraft.hookimpl
def graph_passes() -> list[fxgraft.Pass]:
    return [
        # A loss may have to be tiled in another way than chunking would by itself.
        fxgraft.Pass("budget_edits", choose_edits, stage="joint", before=("chunking",)),
        fxgraft.Pass(
            "budget_plan",
            choose_recomputation,
            stage="joint",
            before=("rematerialize",),
            after=("budget_edits", "chunking"),
        ),
        fxgraft.Pass("budget_order", put_in_order, after=("match_pattern", "remat_order")),
        fxgraft.Pass("budget_pins", pin, stage="schedule", after=("overlap", "remat_pins")),
    ]


@fxgraft.hookimpl
def observe_remark(remark: fxgraft.Remark) -> None:
    remarks.log_once(remark)
