"""Lets a plugin edit a graph, then keeps the edit or rolls it back."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import GraphModule, Node

from fxgraft.answers import Refuse
from fxgraft.errors import describe
from fxgraft.graph.checks import check
from fxgraft.graph.fakes import BadGraph
from fxgraft.graph.snapshot import Snapshot
from fxgraft.graph.source import first_source, source_of
from fxgraft.host.audit import Audit
from fxgraft.host.context import Site
from fxgraft.host.host import PLUGIN_FAULTS, Host
from fxgraft.inductor.backward_trial import require_backward
from fxgraft.inductor.decomposing import decompose
from fxgraft.verify.verifier import Mismatch


def admit(stage: str, nodes: list[Node]) -> bool:
    if stage == "pre_grad":
        require_backward(nodes)
        return False
    return decompose(nodes, stage)


def attempt(
    host: Host, plugin: str, label: str, site: Site, gm: GraphModule, edit: Callable[[], Any]
) -> bool | Refuse:
    """Run ``edit`` on behalf of ``plugin``, and return whether the graph changed.

    ``edit`` returns True if it changed the graph, though a change is noticed anyway. If it
    raises, refuses, leaves a bad graph or fails ``verify``, the graph is restored and its
    "applied" remarks are dropped.
    """
    before, audit = Snapshot(gm), Audit(host, site, gm)
    host.advice.clear()
    if host.running:
        host.running.before = before
    with host.journal.held() as remarks:
        try:
            result = edit()
            is_void = isinstance(result, Refuse) or plugin in host.journal.failed
            changed = not is_void and (result is True or before.changed())
            if changed:
                source = _source_of_edit(before)
                check(before, partial(admit, site.stage))
                before.adopt()
                gm.recompile()
                audit.note(plugin, label, source)
                audit.check()
        except PLUGIN_FAULTS as error:
            node = error.node if isinstance(error, BadGraph) else None
            source = (node and source_of(node)) or _source_of_edit(before)
            if isinstance(error, Mismatch):
                source = error.change.source
            before.restore()
            remarks[:] = [held for held in remarks if held[0].status != "applied"]
            message = f"{label} was rolled back: {describe(error)}"
            culprit = plugin
            if isinstance(error, Mismatch):
                culprit, message = _with_advisers(host, plugin, message)
            host.fail(culprit, message, site, source=source, cause=error)
            return culprit != plugin and attempt(host, plugin, label, site, gm, edit)
        if is_void:
            if before.changed():
                before.restore()
            remarks[:] = [held for held in remarks if held[0].status != "applied"]
        if isinstance(result, Refuse):
            host.remark(plugin, "declined", result.reason, site)
            return result
        if changed and not any(remark.status == "applied" for remark, _ in remarks):
            host.remark(plugin, "applied", f"{label} changed the graph", site, source=source)
    return changed


def _with_advisers(host: Host, plugin: str, message: str) -> tuple[str, str]:
    """A built-in pass that went wrong on the word of one third party was misled by it."""
    advice: dict[str, dict[str, None]] = {}
    for adviser, subject in host.advice:
        if not adviser.builtin and adviser.name not in (plugin, *host.journal.failed):
            advice.setdefault(adviser.name, {})[subject] = None
    for name, subjects in advice.items():
        message += f". It relied on the answer of plugin {name!r} to {', '.join(subjects)}"
    is_builtin = any(known.builtin for known in host.plugins if known.name == plugin)
    return next(iter(advice)) if is_builtin and len(advice) == 1 else plugin, message


def _source_of_edit(before: Snapshot) -> str:
    edited = before.edited()
    neighbours = (n for node in edited for n in node.all_input_nodes)
    return first_source(before.removed()) or first_source(edited) or first_source(neighbours)
