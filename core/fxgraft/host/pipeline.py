"""Orders the steps of each stage, the plugins' passes and the host's drivers, and runs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch.fx import GraphModule

from fxgraft.answers import STAGES, Pass
from fxgraft.host.context import Context, Site
from fxgraft.host.discovery import Plugin
from fxgraft.host.drivers import drivers
from fxgraft.host.host import Host, Running
from fxgraft.host.ordering import Ordered, in_order
from fxgraft.host.transaction import attempt


@dataclass(kw_only=True, eq=False)
class Step(Ordered):
    run: Callable[[Host, Site, GraphModule], bool]


class Pipeline:
    def __init__(self, host: Host) -> None:
        self.host = host
        steps: dict[str, list[Step]] = {stage: [] for stage in STAGES}
        for plugin in host.plugins:
            for item in host.passes[plugin.name]:
                step = Step(
                    name=item.name,
                    origin=f"plugin {plugin.name!r} from {plugin.origin}",
                    builtin=plugin.builtin,
                    before=tuple(item.before),
                    after=tuple(item.after),
                    group=plugin.name,
                    run=partial(_run_pass, plugin, item),
                )
                steps[item.stage].append(step)
        for driver in drivers(host):
            steps[driver.stage].append(
                Step(
                    name=driver.name,
                    origin="fxgraft",
                    builtin=True,
                    after=driver.after,
                    group=driver.builtin,
                    run=driver.run,
                )
            )
        self.steps = {stage: in_order(found, "pass") for stage, found in steps.items()}

    def run(self, site: Site, gm: GraphModule) -> bool:
        """Run one stage on ``gm``, and return whether it changed."""
        runs = [(step, partial(self._run, step, site, gm)) for step in self.steps[site.stage]]
        if self.host.trace is None:
            return any([run() for _, run in runs])  # noqa: C419  (every step must run)
        with self.host.trace.stage(site, gm) as stage:
            return any([stage.run(step, run) for step, run in runs])  # noqa: C419

    def _run(self, step: Step, site: Site, gm: GraphModule) -> bool:
        outer, self.host.running = self.host.running, Running(step.name, site, gm)
        try:
            return step.run(self.host, site, gm)
        finally:
            self.host.running = outer


def _run_pass(plugin: Plugin, item: Pass, host: Host, site: Site, gm: GraphModule) -> bool:
    if plugin.name in host.journal.failed:
        return False
    edit = partial(item.run, gm, Context(host, plugin, site))
    return attempt(host, plugin.name, f"pass {item.name!r}", site, gm, edit) is True
