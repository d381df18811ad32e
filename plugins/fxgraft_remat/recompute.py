"""Copies recomputed values to just before the backward nodes that first need them."""

from __future__ import annotations

from collections.abc import Sequence

from torch.fx import Graph, Node, map_arg

import fxgraft
from fxgraft.graph import closure, is_call, is_view, unpacked
from fxgraft.inductor.draws import will_be_seeded
from fxgraft_remat import places, regions, replay, rng
from fxgraft_remat.regions import Region


class Recomputation:
    def __init__(self, graph: Graph, recomputed: set[Node]) -> None:
        self._graph = graph
        self._index = {node: index for index, node in enumerate(graph.nodes)}
        self._seeded = set(filter(will_be_seeded, recomputed))
        self._recomputed: set[Node] = set()
        for node in filter(recomputed.__contains__, graph.nodes):
            source = unpacked(node)
            if not rng.is_shared(node) and (source is None or source in self._recomputed):
                self._recomputed.add(node)
        self.copies: dict[Node, list[Node]] = {}
        """Each original's copies, one for each backward pass that needs it."""

    def serve(self, backward_pass: Region) -> None:
        """Make these nodes read copies, which they share with no other pass."""
        made: dict[Node, Node] = {}
        turn = self._turns(backward_pass)
        for index, node in enumerate(backward_pass):
            needed = [
                source
                for source in node.all_input_nodes
                if index >= turn.get(source.meta.get("ac_graph_id"), 0)
            ]
            with self._graph.inserting_before(node):
                for original in self._missing(needed, made):
                    made[original] = self._copy(original, made, node)
            if any(source in made for source in node.all_input_nodes):
                node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda n: made.get(n, n))

    def _turns(self, backward_pass: Region) -> dict[int | None, int]:
        """For each checkpoint, the index from which at most one later checkpoint is unfinished.

        Autograd finishes the checkpoints from last to first. So a read before that index is by an
        op outside, such as an auxiliary loss on each block's second output. It keeps the original,
        as in eager: serving it would hold the copies of all blocks at once.
        """
        last_read = {
            source.meta["ac_graph_id"]: index
            for index, node in enumerate(backward_pass)
            if regions.is_from_autograd(node)
            for source in node.all_input_nodes
            if source in self._recomputed and "ac_graph_id" in source.meta
        }
        turn: dict[int | None, int] = {}
        two_latest = [0, 0]
        for checkpoint in sorted(last_read, reverse=True):
            turn[checkpoint] = two_latest[0]
            two_latest = sorted([*two_latest, last_read[checkpoint]])[1:]
        return turn

    def _missing(self, needed: list[Node], made: dict[Node, Node]) -> list[Node]:
        """These nodes and their ancestors, where recomputed and not yet copied, in order."""

        def to_copy(nodes: list[Node]) -> list[Node]:
            return [node for node in nodes if node in self._recomputed and node not in made]

        found = closure(to_copy(needed), lambda node: to_copy(node.all_input_nodes))
        return sorted(found, key=self._index.__getitem__)

    def _copy(self, original: Node, made: dict[Node, Node], reader: Node) -> Node:
        args, kwargs = map_arg((original.args, original.kwargs), lambda n: made.get(n, n))
        name = f"{original.name}_recomputed"
        copy = self._graph.create_node(original.op, original.target, args, kwargs, name)
        copy.meta = original.meta | {"autograd_backward": True}
        if regions.is_annotated(reader):
            copy.meta["custom"] = {**(original.meta.get("custom") or {}), "phase": "backward"}
        self.copies.setdefault(original, []).append(copy)
        return copy

    def record_places(self, backward: Sequence[Region]) -> None:
        """Cut the graph into segments, each of which will run only after the one before."""
        roles: dict[Node, places.Role] = dict.fromkeys(self._seeded, "draw")
        roles |= {node: "backward" for region in backward for node in region}
        roles |= {copy: "copy" for copies in self.copies.values() for copy in copies}
        calls = list(filter(is_call, self._graph.nodes))
        roles |= {node: "copy" for node in calls if node.target is replay.REPLAY}
        starts = self._segment_starts(calls, roles)
        segment = 0
        for position, node in enumerate(calls):
            segment += node in starts
            places.put(node, places.Place(segment, position, roles.get(node, "forward")))

    def _segment_starts(self, calls: Sequence[Node], roles: dict[Node, places.Role]) -> set[Node]:
        starts: set[Node] = set()
        computed: set[Node] = set()  # what the current segment has recomputed, and views of that
        group: list[Node] = []  # the copies made for the next backward node
        in_backward = False
        for node in calls:
            role = roles.get(node, "forward")
            if role == "copy":
                group.append(node)
            elif role == "backward":
                sources = {s for member in (*group, node) for s in member.all_input_nodes}
                work = [copy for copy in group if not is_view(unpacked(copy) or copy)]
                work += sources & self._seeded
                # Copies that build on earlier ones are late already, and may fuse with them.
                if work and computed.isdisjoint(sources):
                    starts.add(group[0] if group else node)
                    computed = set()
                computed.update(work)
                computed.update(c for c in group if not computed.isdisjoint(c.all_input_nodes))
                group, in_backward = [], True
            elif in_backward and "recompute" in node.meta:
                starts.add(node)  # the next microbatch
                computed, in_backward = set(), False
        return starts

    def report(self, ctx: fxgraft.Context, region_count: int) -> None:
        count = sum(map(len, self.copies.values()))
        ctx.remark(
            "applied",
            f"recomputed {count} nodes in {region_count} backward "
            + ("region" if region_count == 1 else "regions"),
            next(iter(self.copies), None),
            recomputed=count,
            regions=region_count,
        )
