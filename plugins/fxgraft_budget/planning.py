"""One round of planning: collects the offers, picks a plan from the ladder, and carries it out."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.graph import (
    closure,
    guess_size,
    is_backward,
    is_call,
    is_tangent,
    is_view,
    restore_order,
    tensors,
    unpacked,
)
from fxgraft_budget.search import Search
from fxgraft_budget.sizing import Bounds
from fxgraft_budget.step import Choice, Run, Step


class Round:
    def __init__(self, gm: GraphModule, bounds: Bounds, ctx: fxgraft.Context) -> None:
        self._graph, self._ctx = gm.graph, ctx
        self.step = step = Step(gm.graph, partial(guess_size, assume=bounds))
        self.untouched = step.run(Choice(step.given))
        waiting = (b for b in self.untouched.wanted if b in self.untouched.last_forward)
        holders = (step.buffers[buffer].node for buffer in sorted(waiting))
        saved = [node for node in holders if node is not None and is_call(node)]
        answers = ctx.ask_all("memory_offers", gm=gm, saved=saved)
        answers = [answer for answer in answers if not isinstance(answer.value, fxgraft.Refuse)]
        self._answers = {id(offer): answer for answer in answers for offer in answer.value}
        self.offers: list[fxgraft.Offer] = [offer for answer in answers for offer in answer.value]
        self.search = Search(step, self.offers)

    def inductors_peak(self) -> int:
        """It counts on all the fusion and sharing of memory that Inductor might find."""
        step = self.step
        return step.run(Choice(step.given | step.fusible()), is_optimistic=True).peak

    def best(self, limit: int, *, may_edit: bool = True) -> Run:
        """The first plan of the ladder that stays within ``limit``, or else the last."""
        if not may_edit:
            self.search = Search(self.step, [o for o in self.offers if o.kind == "recompute"])
        for run in self.search.ladder():
            if run.peak <= limit:
                break
        return run

    def plugin_of(self, offer: fxgraft.Offer) -> str:
        return self._answers[id(offer)].plugin

    def apply(self, offers: Iterable[fxgraft.Offer]) -> None:
        """An edit may leave a node before its input. The next offer gets a graph in order."""
        for offer in offers:
            try:
                offer.apply()
                if offer.kind != "recompute":
                    restore_order(self._graph)
            except Exception as error:
                reason = f"its offer to {offer.kind} raised {type(error).__name__}: {error}"
                self._ctx.reject(self._answers[id(offer)], reason, offer.values[0])
                raise  # the host undoes this pass, and runs it again without that plugin

    def tag(self, run: Run) -> None:
        """Leave the partitioner no choice: what the backward needs is saved or recomputed."""
        step, offered = self.step, self.search.recomputations
        inlined = {node for kernel in step.kernels for node in kernel.inlined}
        for node in {kernel.node for kernel in step.kernels} - inlined:
            node.meta["is_stored"] = True  # for the halves, which are modelled apart
        stored = {
            node
            for index, kernel in enumerate(step.kernels)
            if not kernel.is_backward and index not in run.choice.recomputed
            for node in (kernel.node, *(buffer.node for buffer in kernel.makes))
            if node is not None
        }
        tangents = filter(is_tangent, self._graph.find_nodes(op="placeholder"))
        late = closure(tangents, lambda node: node.users)
        backward = dict.fromkeys(n for n in self._graph.nodes if n in late or is_backward(n))
        backward.pop(self._graph.output_node(), None)

        # The forward may store a slow op's result, and the backward yet inline that op.
        stored -= {n for k in step.kernels if k.is_backward for n in (k.node, *k.inlined)}
        stored |= {user for node in stored for user in node.users if unpacked(user)}
        backward = {node: None for node in backward if node not in stored}

        def is_repeated(node: Node) -> bool:
            return node in backward or (node not in stored and (node in offered or is_view(node)))

        needed = closure(backward, lambda node: node.all_input_nodes if is_repeated(node) else ())
        offers = {}
        for node in (node for node in needed if is_call(node) and tensors(node)):
            if node in backward:
                if late and node not in late:  # else it may move into the forward
                    node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
            elif node in offered and node not in stored:
                offers[id(offered[node])] = offered[node]
            elif offered and not is_view(node) and node.meta.get("recompute") is None:
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
        self.apply(offers.values())
