"""The ``ctx`` that a pass or a hook receives: its options, and its way to talk to the host."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, get_args

from fxgraft.errors import PluginError, suggest
from fxgraft.graph.source import source_of
from fxgraft.inductor.gradients import output_of
from fxgraft.report import Status

if TYPE_CHECKING:
    from torch.fx import Node

    from fxgraft.answers import Answer
    from fxgraft.host.discovery import Plugin
    from fxgraft.host.host import Host


@dataclass(frozen=True)
class Site:
    """Where in a compile the host is."""

    stage: str = ""
    phase: str = ""


class Context:
    """One plugin's view of one stage of a compile. The host makes these."""

    def __init__(self, host: Host, plugin: Plugin, site: Site) -> None:
        self._host, self._plugin, self._site = host, plugin, site
        self._answered: set[str] = set()

    @property
    def options(self) -> Any:
        """An instance of this plugin's ``plugin_options`` dataclass, or None."""
        return self._plugin.options

    @property
    def stage(self) -> str:
        return self._site.stage

    @property
    def phase(self) -> str:
        """What the graph holds: "forward", "backward", "joint" (both) or "inference".

        An "inference" graph is one that autograd does not partition, so a whole training step
        traced as one graph is one too. At the pre_grad stage the phase is "forward".
        """
        return self._site.phase

    def remark(
        self,
        status: Status,
        message: str,
        node: Node | None = None,
        *,
        on_behalf_of: str | None = None,
        **data: Any,
    ) -> None:
        """Add to the report. ``node`` gives the source line; ``data`` must be JSON values.

        ``on_behalf_of`` names the plugin whose quiet refusal turned out to matter. A "failed"
        remark is a failure like any other, of this plugin or of one that has answered it.
        """
        if status not in get_args(Status):
            raise PluginError(f"unknown status {status!r}. {suggest(status, get_args(Status))}")
        plugin = on_behalf_of or self._plugin.name
        if status == "failed" and plugin not in (self._plugin.name, *self._answered):
            raise PluginError(f"it reported a failure of {plugin!r}, which has given it no answer")
        source, data = source_of(node) if node is not None else "", json.loads(json.dumps(data))
        if status == "failed":
            self._host.fail(plugin, str(message), self._site, source=source, data=data)
        else:
            self._host.remark(plugin, status, str(message), self._site, source=source, data=data)

    def ask(self, hook: str, *, quiet: bool = False, **arguments: Any) -> Answer | None:
        """Ask the plugins in order and return the first answer, or None if there is none.

        A ``Refuse`` is returned as the answer's value. It also becomes a "declined" remark,
        unless ``quiet``: use that to probe, where a refusal costs the user nothing.
        """
        if answer := self._host.ask(hook, self._site, arguments, quiet=quiet):
            self._answered.add(answer.plugin)
        return answer

    def expect_zero_gradient(self, tangent: Node) -> None:
        """Say that this tangent of a joint graph is large, and that callers rarely supply it.

        The host then spares the memory of autograd's zeros where it can, and
        ``fxgraft.inductor.gradients.is_zero_gradient`` recognises them without reading them.
        """
        if (position := output_of(tangent)) is not None:
            self._host.journal.spared_outputs.add(position)

    def reject(self, answer: Answer, reason: str, node: Node | None = None) -> None:
        """Report that ``answer`` is invalid. Its plugin fails, and is not asked again."""
        source = source_of(node) if node is not None else ""
        self._host.fail(answer.plugin, reason, self._site, source=source)
