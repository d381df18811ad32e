"""Lets a plugin edit a graph, then keeps the edit or rolls it back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule, Node

from fxgraft.answers import Refuse
from fxgraft.collector import collector_paused
from fxgraft.errors import describe
from fxgraft.graph import BadGraph, source_of
from fxgraft.graph.checks import check
from fxgraft.graph.snapshot import Snapshot
from fxgraft.graph.source import first_source
from fxgraft.host.containment import PLUGIN_FAULTS, is_fatal
from fxgraft.host.discovery import Plugin
from fxgraft.host.host import Host
from fxgraft.host.instruments import Edit, Rejected, Site
from fxgraft.inductor.backward_trial import require_backward
from fxgraft.inductor.decomposing import decompose
from fxgraft.inductor.observers import keep_observers


class Transaction:
    """Begins before the first edit. ``before.restore()`` rolls it back."""

    def __init__(self, host: Host, site: Site, gm: GraphModule) -> None:
        self._instruments, self._site = host.instruments, site
        with collector_paused():
            self.before = Snapshot(gm)
        for instrument in self._instruments:
            instrument.before_edits(site, self.before)

    def note(self, edit: Edit) -> None:
        for instrument in self._instruments:
            instrument.after_edit(self._site, edit)

    def commit(self, last: Edit | None = None) -> None:
        """Raises ``BadGraph`` or ``Rejected``. ``last`` is an edit that has not been noted yet."""
        check(self.before, self._admit)
        self.before.adopt()
        self.before.gm.recompile()
        if last is not None:
            self.note(last)
        for instrument in self._instruments:
            instrument.before_commit(self._site)

    def _admit(self, new: list[Node], foreign: list[Node]) -> bool:
        """See to it that the rest of the compile takes the new calls, and drops none."""
        has_observers = keep_observers(new)
        if self._site.stage != "pre_grad":
            return (bool(foreign) and decompose(foreign, self._site.stage)) or has_observers
        require_backward(foreign)
        return has_observers


def attempt(
    host: Host,
    plugin: Plugin,
    label: str,
    site: Site,
    gm: GraphModule,
    edit: Callable[[], Any],
    is_routine: Any = False,
    **traits: Any,
) -> bool:
    """Run ``edit`` on behalf of ``plugin``, and return whether the graph changed.

    ``edit`` returns True if it changed the graph, though a change is noticed anyway. If it raises,
    refuses, fails or leaves a bad graph, the graph is restored and its "applied" remarks dropped.
    One that ``is_routine`` gets no remark. ``traits`` are further fields of the ``Edit``.
    """
    if plugin.name in host.state.failed:
        return False
    transaction = Transaction(host, site, gm)
    before, error = transaction.before, None
    host.advice.clear()
    failed_before = set(host.state.failed)
    with host.journal.held() as remarks:
        try:
            # Another plugin's garbage might hold real tensors.
            with collector_paused() if plugin.builtin else contextlib.nullcontext():
                result = edit()
            if not isinstance(result, Refuse) and plugin.name not in host.state.failed:
                if result is not True and not before.changed():
                    return False
                source = _source_of_edit(before)
                transaction.commit(Edit(plugin.name, label, source, **traits))
                if not (is_routine or any(remark.status == "applied" for remark, _ in remarks)):
                    host.remark(
                        plugin.name, "applied", f"{label} changed the graph", site, source=source
                    )
                return True
        except PLUGIN_FAULTS as raised:
            error = raised
            node = error.node if isinstance(error, BadGraph) else None
            source = (node and source_of(node)) or _source_of_edit(before)
        if error is not None or before.changed():
            before.restore()
        remarks[:] = [held for held in remarks if held[0].status != "applied"]
        if error is None:
            if isinstance(result, Refuse):
                host.remark(plugin.name, "declined", result.reason, site)
            return False
        culprit, message = plugin.name, f"{label} was rolled back: {describe(error)}"
        if isinstance(error, Rejected):
            source = error.edit.source
        if isinstance(error, (Rejected, BadGraph)):
            culprit, message = _with_advisers(host, plugin, message)
        has_named_another = host.state.failed - failed_before - {plugin.name}
        if not has_named_another or is_fatal(error):
            host.fail(culprit, message, site, source=source, cause=error)
    # Again without the adviser, if it was to blame.
    return attempt(host, plugin, label, site, gm, edit, **traits)


def _with_advisers(host: Host, plugin: Plugin, message: str) -> tuple[str, str]:
    """If a built-in failed after using exactly one third party's answers, blame that plugin."""
    advice: dict[str, list[str]] = {}
    for adviser, hook, op in host.advice:
        if adviser != plugin.name and adviser not in host.state.failed:
            advice.setdefault(adviser, []).append(f"{hook} for {op}" if op else hook)
    for name, subjects in advice.items():
        message += f". It relied on the answer of plugin {name!r} to {', '.join(subjects)}"
    return next(iter(advice)) if plugin.builtin and len(advice) == 1 else plugin.name, message


def _source_of_edit(before: Snapshot) -> str:
    edited = before.edited()
    neighbours = (n for node in edited for n in node.all_input_nodes)
    return first_source(before.removed()) or first_source(edited) or first_source(neighbours)
