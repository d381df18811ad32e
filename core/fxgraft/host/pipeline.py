"""Orders the steps of each stage, the plugins' passes and the host's drivers, and runs them."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence

from torch.fx import GraphModule

from fxgraft.answers import STAGES, Pass
from fxgraft.errors import describe
from fxgraft.graph.facts import PRECOMPUTE
from fxgraft.host.asking import HostContext
from fxgraft.host.containment import PLUGIN_FAULTS
from fxgraft.host.discovery import Plugin
from fxgraft.host.host import Host, Step
from fxgraft.host.instruments import Site
from fxgraft.host.ordering import Ordered, in_order
from fxgraft.host.transaction import attempt

PLACES = {
    "joint": ("checkpoint_policy", "memory_offers", "rematerialize"),
    "post_grad": ("match_pattern", "order_plan"),
    "schedule": ("pin_plan",),
}
"""Names that keep their places in a stage's order, whether or not a step of that name runs."""


class Pipeline:
    def __init__(self, host: Host) -> None:
        self.host = host
        steps = [_step(plugin, item) for plugin in host.plugins for item in plugin.passes]
        steps += host.drivers()
        self.steps: dict[str, list[Step]] = {
            stage: _in_order([step for step in steps if step.stage == stage], PLACES.get(stage, ()))
            for stage in STAGES
        }

    def wants(self, site: Site, gm: GraphModule) -> bool:
        """Whether any step of the stage may have work in this graph."""
        for step in self.steps[site.stage]:
            try:
                if step.wants is None or step.wants(gm):
                    return True
            except PLUGIN_FAULTS as error:
                message = f"'wants' of pass {step.name!r} raised {describe(error)}"
                self.host.fail(step.group, message, site, cause=error)
        return False

    def run(self, site: Site, gm: GraphModule) -> bool:
        """Run one stage on ``gm``, and return whether it changed."""
        changed = False
        with contextlib.ExitStack() as stage:
            for instrument in self.host.instruments:
                stage.enter_context(instrument.around_stage(site, gm))
            for step in self.steps[site.stage]:
                with contextlib.ExitStack() as running:
                    for instrument in self.host.instruments:
                        running.enter_context(instrument.around_step(step, site, gm))
                    changed |= step.run(self.host, site, gm)
        return changed


def _in_order(steps: list[Step], places: Sequence[str]) -> list[Step]:
    named: dict[str, Ordered] = {step.name: step for step in steps}
    vacant = [
        Ordered(name=name, origin="fxgraft", builtin=True) for name in places if name not in named
    ]
    named |= {place.name: place for place in vacant}
    for earlier, later in itertools.pairwise(places):
        named[later].after += (earlier,)
    return [step for step in in_order([*steps, *vacant], "pass") if isinstance(step, Step)]


def _step(plugin: Plugin, item: Pass) -> Step:
    def run(host: Host, site: Site, gm: GraphModule) -> bool:
        def edit() -> object:
            old = {node.name for node in gm.graph.nodes} if item.precompute else set()
            result = item.run(gm, HostContext(host, plugin, site))
            for node in gm.graph.nodes if item.precompute else ():
                if node.name not in old:
                    node.meta[PRECOMPUTE] = plugin.name
            return result

        traits = {"tolerance": item.tolerance, "corrects": item.corrects}
        return attempt(host, plugin, f"pass {item.name!r}", site, gm, edit, **traits)

    return Step(
        name=item.name,
        origin=f"plugin {plugin.name!r} from {plugin.origin}",
        builtin=plugin.builtin,
        before=tuple(item.before),
        after=tuple(item.after),
        group=plugin.name,
        stage=item.stage,
        run=run,
        wants=item.wants,
    )
