"""The planner's three steps of the pipeline."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from torch.fx import GraphModule

from fxgraft.errors import describe
from fxgraft.host.containment import is_fatal
from fxgraft.host.host import Host, Step
from fxgraft.host.instruments import Site
from fxgraft.host.transaction import attempt
from fxgraft.inductor.partitioner import activation_budget, set_activation_budget
from fxgraft.planner import wording
from fxgraft.planner.ordering import put_in_order
from fxgraft.planner.planning import Planning, computes_only_scalars
from fxgraft.planner.storing import pin


def steps(host: Host) -> Iterator[Step]:
    """They also go by the name of the plugin that has set the budget."""
    if host.goal is not None:
        step = partial(Step, origin="fxgraft", builtin=True, group=host.goal.plugin)
        yield step(name="memory_offers", stage="joint", run=_plan)
        yield step(name="order_plan", stage="post_grad", run=partial(_hold, put_in_order))
        yield step(name="pin_plan", stage="schedule", run=partial(_hold, pin))


def _plan(host: Host, site: Site, gm: GraphModule) -> bool:
    if (goal := host.goal) is None or computes_only_scalars(gm):
        return False
    if site.phase == "joint" and activation_budget(gm.graph) < 1:
        set_activation_budget(gm, 1.0)
        message = "activation_memory_budget is ignored, because a memory budget is set"
        host.remark(goal.plugin, "declined", message, site)
    if not goal.plans:
        return False
    try:
        work = Planning(host, site, gm, goal)
        plan = work.run()
    except Exception as error:
        if is_fatal(error):
            raise
        host.fail(goal.plugin, f"planning failed: {describe(error)}", site, cause=error)
        return True
    if work.is_whole or host.state.plan is None:
        host.state.plan = plan
    if not host.is_judged and work.is_whole:
        allowed = goal.budget.bytes or int(plan.inductor * (goal.budget.share or 0))
        planned = host.state.timelines["planned"]
        for status, message, source, data in wording.of_plan(plan, planned, plan.inductor, allowed):
            host.remark(goal.plugin, status, message, site, source=source, data=data)
    return True


def _hold(
    edit: Callable[[GraphModule, str], None], host: Host, site: Site, gm: GraphModule
) -> bool:
    if (goal := host.goal) is None or not goal.plans or computes_only_scalars(gm):
        return False

    def run() -> bool:
        edit(gm, site.phase)
        return True

    [plugin] = (plugin for plugin in host.plugins if plugin.name == goal.plugin)
    return attempt(host, plugin, "holding Inductor to the plan", site, gm, run, is_routine=True)
