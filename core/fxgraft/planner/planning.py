"""Plans one joint graph: collects the offers, searches them, and applies those that it takes.

Recomputation is simulated exactly, but an offer only estimates what its edit will do. So after
edits, the graph that they left is asked about again, and the search goes on from there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule, Node

from fxgraft.answers import Offer, Refuse
from fxgraft.collector import collector_paused
from fxgraft.graph import is_backward, is_call, is_view, restore_order, source_of, tensors, timeline
from fxgraft.graph.boundary import PRIVATE, is_read_by_backward
from fxgraft.graph.lifetimes import Sizer
from fxgraft.graph.memory import Choice, Model, Run
from fxgraft.graph.saving import PACKED
from fxgraft.host.host import Host
from fxgraft.host.instruments import Edit, Site
from fxgraft.host.plans import Goal, Plan, Rung, Surveyed, Taken
from fxgraft.host.transaction import attempt
from fxgraft.inductor.internals.nodes import is_erased
from fxgraft.planner.duplicates import merge_duplicates
from fxgraft.planner.search import Search
from fxgraft.planner.tags import tags_for

_MOST_EDITS = 3
"""The rounds in which offers may edit the graph."""


def computes_only_scalars(gm: GraphModule) -> bool:
    """Then it has no memory to plan. FlexAttention's ``score_mod`` and ``mask_mod`` are such."""
    calls = (node for node in gm.graph.nodes if is_call(node) and not is_view(node))
    return all(tensor.dim() == 0 for node in calls for tensor in tensors(node))


def _rung(search: Search, run: Run) -> Rung:
    start = len(run.live) if run.backward_starts is None else run.backward_starts
    forward, backward = (max(half, default=0) for half in (run.live[:start], run.live[start:]))
    return Rung(run.peak, forward, run.held, backward, search.seconds(run))


class Planning:
    def __init__(self, host: Host, site: Site, gm: GraphModule, goal: Goal) -> None:
        self._host, self._site, self._gm, self._goal = host, site, gm, goal
        self._plugins = {plugin.name: plugin for plugin in host.plugins}
        self.offers: list[Offer] = []
        self._offered_by: dict[int, str] = {}
        self._taken: list[Taken] = []
        self._seconds = 0.0
        self.is_whole = bool(gm.graph.output_node().meta.get("desc"))
        """False for the body of a higher-order op."""

    def run(self) -> Plan:
        aim, inductor = self._aim()
        # Merging may take an input's reader out of the backward, where eager's reads it still.
        for node in filter(is_read_by_backward, self._gm.graph.find_nodes(op="placeholder")):
            node.meta[PRIVATE] = True
        # The gradients of two losses may share a value, which a tile needs apart for each.
        self._merge(node for node in self._gm.graph.nodes if not is_backward(node))
        rounds, is_merged, before = 0, False, 0.0
        while True:
            with collector_paused():
                search = self.search(may_edit=rounds < _MOST_EDITS)
                run, before = self.choose(search, aim), before or search.model.seconds()
            if run.choice.edits:
                rounds, is_merged = rounds + self._apply(run.choice.edits), True
                self._merge(self._gm.graph.nodes)
            elif not is_merged and self._merge(self._gm.graph.nodes):
                is_merged = True
            elif self._tag(search, run):
                break
        if self.is_whole or "planned" not in self._host.state.timelines:
            self._host.state.timelines["planned"] = search.model.timeline(run)
        recomputed = len(run.choice.recomputed - search.model.given)
        seconds = self._seconds + search.seconds(run)
        return Plan(self._taken, recomputed, seconds, run.peak, inductor, run.peak > aim, before)

    def _aim(self) -> tuple[int, int]:
        """With Inductor's peak. A body aims at the share that the whole graph must reach."""
        goal = self._goal
        if goal.aim is not None and goal.inductor is not None and self.is_whole:
            return goal.aim, goal.inductor
        own = (estimate := timeline(self._gm.graph)).peak()
        if goal.aim is not None and goal.inductor:
            return own * goal.aim // goal.inductor, own
        if goal.budget.bytes and estimate.sizes:  # nothing will plan again for a larger call
            return 0, own
        return goal.budget.bytes or int(own * (goal.budget.share or 0)), own

    def search(self, *, may_edit: bool) -> Search:
        goal = self._goal if self.is_whole else Goal(self._goal.plugin, self._goal.budget)
        model = Model(
            self._gm.graph,
            "planned",
            Sizer(),
            unseen=goal.unseen,
            repeats=goal.repeats,
            beside=goal.beside,
        )
        plain = model.run(Choice(model.given))
        waiting = (buffer for buffer in plain.wanted if buffer in plain.last_forward)
        holders = (model.buffers[buffer].node for buffer in sorted(waiting))
        saved = [node for node in holders if is_call(node) and not node.meta.get(PACKED)]
        asked = {"gm": self._gm, "saved": saved}
        answers = self._host.ask("memory_offers", self._site, asked, every=True)
        answers = [answer for answer in answers if not isinstance(answer.value, Refuse)]
        self._offered_by = {id(o): answer.plugin for answer in answers for o in answer.value}
        self.offers = offers = [offer for answer in answers for offer in answer.value]
        return Search(model, [offer for offer in offers if may_edit or offer.kind == "recompute"])

    def plugin_of(self, offer: Offer) -> str:
        return self._offered_by[id(offer)]

    def choose(self, search: Search, aim: int) -> Run:
        if self._goal.surveys and self.is_whole:
            raise Surveyed([_rung(search, run) for run in search.ladder()])
        return search.best(aim)

    def _merge(self, nodes: Iterable[Node]) -> bool:
        merge = lambda: bool(merge_duplicates(self._gm.graph, nodes))  # noqa: E731
        is_joint = self._site.phase == "joint"
        return is_joint and self._edit(self._goal.plugin, "merging nodes", merge, is_routine=True)

    def _tag(self, search: Search, run: Run) -> bool:
        tags = tags_for(self._gm.graph, search.model, run.choice, search.recomputations)
        if not self._apply(tags.offers):
            return False
        self._edit(self._goal.plugin, "tagging the plan", tags.put, is_routine=True)
        return True

    def _apply(self, offers: Sequence[Offer]) -> bool:
        """Each plugin's offers are an edit of its own. False if one was rolled back.

        A rollback gives the graph new nodes, so the other offers are void then.
        """
        groups: dict[tuple[str, str, float | None], list[Offer]] = {}
        for offer in offers:
            key = (self.plugin_of(offer), offer.kind, offer.tolerance)
            groups.setdefault(key, []).append(offer)
        for (plugin, kind, tolerance), group in groups.items():
            if any(is_erased(node) for offer in group for node in offer.values):
                continue  # an earlier edit has taken them out, so they will be asked about again
            names = [offer.values[0].name for offer in group]
            apply = partial(self._carry_out, plugin, group)
            if not self._edit(
                plugin, f"its offer to {kind}", apply, is_routine=True, tolerance=tolerance
            ):
                return False
            self._taken.append(Taken(plugin, kind, names))
            self._seconds += sum(offer.seconds for offer in group if kind != "recompute")
        return True

    def _carry_out(self, plugin: str, offers: Sequence[Offer]) -> bool:
        graph, kind = self._gm.graph, offers[0].kind
        for offer in offers:
            source = source_of(offer.values[0])
            offer.apply()
            if kind != "recompute":  # an edit may leave a node before its input
                restore_order(graph)
            if offer.tolerance and offer is not offers[-1]:  # each may be off by that much
                edit = Edit(plugin, f"its offer to {kind}", source, offer.tolerance)
                for instrument in self._host.instruments:
                    instrument.after_edit(self._site, edit)
        if kind != "recompute":
            graph.eliminate_dead_code()
        if not self._plugins[plugin].builtin:  # a built-in's share is in the plan's own remark
            message = f"the memory plan takes {len(offers)} of its offers to {kind}"
            self._host.remark(plugin, "applied", message, self._site)
        return True

    def _edit(self, plugin: str, label: str, edit: Callable[[], object], **traits: Any) -> bool:
        tries = iter([edit])  # the host tries again after a rollback, when the nodes are others
        once = lambda: next(tries, lambda: None)()  # noqa: E731
        return attempt(
            self._host, self._plugins[plugin], label, self._site, self._gm, once, **traits
        )
