"""How a pass or a driver has its edits verified. With ``verify`` off, none of it does anything."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch.fx import GraphModule

from fxgraft.graph.frozen import Freezer
from fxgraft.host.context import Site
from fxgraft.verify.standins import Uncheckable
from fxgraft.verify.verifier import Change

if TYPE_CHECKING:
    from fxgraft.host.host import Host


class Audit:
    """Made before the first edit. ``note`` follows each edit, and ``check`` the last."""

    def __init__(self, host: Host, site: Site, gm: GraphModule) -> None:
        self._host, self._site, self._gm = host, site, gm
        self._freeze = Freezer()
        self._changes: list[Change] = []
        self._before = host.verifier.look_at(self._freeze(gm)) if host.verifier else None

    def note(self, plugin: str, label: str, source: str) -> None:
        if self._before is not None:
            self._changes.append(Change(plugin, label, source, self._freeze(self._gm)))

    def check(self) -> None:
        """Raise Mismatch if the numbers changed. It names the first edit that changed them."""
        if self._host.verifier is None or self._before is None or not self._changes:
            return
        # The host has given the new nodes their metadata since they were noted.
        fresh = {node.name: node.meta for node in self._gm.graph.nodes}
        for call in self._changes[-1].graph.calls:
            if call.value is None:
                call.meta = fresh[call.name]
        try:
            self._host.verifier.check(self._site, self._before, self._changes)
        except Uncheckable as reason:
            unchecked = {(c.plugin, c.label): c.source for c in reversed(self._changes)}
            for (plugin, label), source in reversed(unchecked.items()):
                self._host.unchecked(plugin, label, str(reason), self._site, source=source)
