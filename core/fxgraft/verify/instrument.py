"""Attaches ``verify`` to a host: each transaction is checked before it is committed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fxgraft.graph.frozen import Freezer
from fxgraft.graph.snapshot import Snapshot
from fxgraft.host.host import Host
from fxgraft.host.instruments import Edit, Failure, Instrument, Site
from fxgraft.verify.standins import Uncheckable
from fxgraft.verify.verifier import Change, Mismatch, Verifier


class Verification(Instrument):
    def __init__(self, host: Host, verifier: Verifier) -> None:
        self._host, self._verifier = host, verifier

    def before_edits(self, site: Site, before: Snapshot) -> None:
        self._gm, self._freeze = before.gm, Freezer()
        self._before = self._verifier.look_at(self._freeze(self._gm))
        self._changes: list[Change] = []

    def after_edit(self, site: Site, edit: Edit) -> None:
        self._changes.append(Change(edit, self._freeze(self._gm)))

    def before_commit(self, site: Site) -> None:
        if self._changes[-1].edit.corrects:
            return
        # The host has given the new nodes their metadata since they were noted.
        fresh = {node.name: node.meta for node in self._gm.graph.nodes}
        for call in self._changes[-1].graph.calls:
            if call.value is None:
                call.meta = fresh.get(call.name, call.meta)
        try:
            self._verifier.check(site, self._before, self._changes)
        except Uncheckable as reason:
            first = {change.edit[:2]: change.edit for change in reversed(self._changes)}
            for edit in reversed(first.values()):
                self.after_unchecked_edit(site, edit, str(reason))

    def on_failure(self, site: Site, failure: Failure) -> Mapping[str, Any]:
        return {"mismatch": failure.cause.details} if isinstance(failure.cause, Mismatch) else {}

    def after_unchecked_edit(self, site: Site, edit: Edit, reason: str) -> None:
        message = f"verify cannot check {edit.label} of plugin {edit.plugin!r}: {reason}"
        data = {"unchecked": edit.plugin}
        self._host.remark("fxgraft", "declined", message, site, source=edit.source, data=data)
