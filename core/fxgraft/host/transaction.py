"""Lets a plugin edit a graph, then keeps the edit or rolls it back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from fxgraft.answers import Refuse
from fxgraft.host.checks import check
from fxgraft.host.context import Site
from fxgraft.host.host import PLUGIN_FAULTS, Host, describe
from fxgraft.host.snapshot import Snapshot
from fxgraft.host.source import first_source, source_of
from fxgraft.inductor.fakes import BadGraph


def attempt(
    host: Host, plugin: str, label: str, site: Site, gm: GraphModule, edit: Callable[[], Any]
) -> bool | Refuse:
    """Run ``edit`` on behalf of ``plugin``, and return whether the graph changed.

    ``edit`` returns True if it changed the graph, though a change is noticed anyway. If it
    raises, refuses or leaves a bad graph, the graph is restored and its "applied" remarks are
    dropped.
    """
    before = Snapshot(gm)
    with host.journal.held() as remarks:
        try:
            result = edit()
            changed = not isinstance(result, Refuse) and (result is True or before.changed())
            if changed:
                source = _source_of_edit(before)
                check(before)
                before.adopt()
                gm.recompile()
        except PLUGIN_FAULTS as error:
            node = error.node if isinstance(error, BadGraph) else None
            source = (node and source_of(node)) or _source_of_edit(before)
            before.restore()
            remarks[:] = [held for held in remarks if held[0].status != "applied"]
            message = f"{label} was rolled back: {describe(error)}"
            host.fail(plugin, message, site, source=source, cause=error)
            return False
        if isinstance(result, Refuse):
            if before.changed():
                before.restore()
            remarks[:] = [held for held in remarks if held[0].status != "applied"]
            host.remark(plugin, "declined", result.reason, site)
            return result
        if changed and not any(remark.status == "applied" for remark, _ in remarks):
            host.remark(plugin, "applied", f"{label} changed the graph", site, source=source)
    return changed


def _source_of_edit(before: Snapshot) -> str:
    edited = before.edited()
    neighbours = (n for node in edited for n in node.all_input_nodes)
    return first_source(before.removed()) or first_source(edited) or first_source(neighbours)
