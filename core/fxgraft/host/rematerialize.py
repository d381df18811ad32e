"""Asks ``rematerialize`` about graphs that no partitioner will see."""

from __future__ import annotations

from typing import Any

import pluggy
from torch.fx import GraphModule

from fxgraft.answers import Refuse
from fxgraft.errors import PluginError
from fxgraft.host.context import Context, Site
from fxgraft.host.discovery import Plugin
from fxgraft.host.host import Host, call, check_answer
from fxgraft.host.transaction import attempt


def drive_rematerialize(host: Host, site: Site, gm: GraphModule) -> bool:
    if site.phase != "inference":
        return False
    for plugin, impl in host.implementations("rematerialize"):
        answered, changed = _ask(host, plugin, impl, site, gm)
        if answered or changed:
            return changed
    return False


def _ask(
    host: Host, plugin: Plugin, impl: pluggy.HookImpl, site: Site, gm: GraphModule
) -> tuple[bool, bool]:
    answer = None

    def edit() -> Any:
        nonlocal answer
        answer = call(impl, {"gm": gm, "ctx": Context(host, plugin, site)})
        check_answer("rematerialize", answer)
        if not isinstance(answer, GraphModule | Refuse | None):
            raise PluginError(f"returned {answer!r}, not the graph module, a Refuse or None.")
        if isinstance(answer, GraphModule) and answer is not gm:
            gm.graph = answer.graph
        return answer

    changed = attempt(host, plugin.name, "rematerialize", site, gm, edit) is True
    return answer is not None and plugin.name not in host.journal.failed, changed
