"""Offers a memory budget the chunking of each loss, in chunks of several sizes.

An offer's bytes are those of a loop that was really written.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial
from typing import Any

from torch.fx import Graph, GraphModule, Node

import fxgraft
from fxgraft.graph import (
    BadGraph,
    aliased,
    closure,
    guess_size,
    is_backward,
    is_tangent,
    is_view,
    nbytes,
    seconds,
    timeline,
)
from fxgraft_chunking import remarks
from fxgraft_chunking.chunk_pass import report
from fxgraft_chunking.declined import Declined
from fxgraft_chunking.emit.loops import Written
from fxgraft_chunking.emit.splice import Splicer
from fxgraft_chunking.fitting import Fit, fit, write
from fxgraft_chunking.plan.excerpt import wide_values
from fxgraft_chunking.plan.planner import Planner
from fxgraft_chunking.plan.seeds import (
    candidates,
    ends_in_loss,
    returned_bytes,
    split_dims,
)
from fxgraft_chunking.plan.sizing import aligned_rows, is_large

_SMALLEST = 1 << 20
"""A smaller tensor is not worth a loop."""
_FEWEST_ROWS = 16
_SECONDS_PER_CHUNK = 2e-4
_REFUSED = "chunking_refused"
"""In ``meta``, says that this loss has had its remark, since offers are asked for again."""
_BY_COLUMNS: dict[str, Any] = {"dim": 1, "must_recompute": "its chunks are columns"}


def chunkings(gm: GraphModule, ctx: fxgraft.Context) -> list[fxgraft.Offer]:
    losses, offers = _Losses(gm, ctx), list[fxgraft.Offer]()
    covered: set[Node] = set()
    for seed in candidates(gm.graph):
        if seed not in covered and nbytes(seed) >= _SMALLEST:
            covered.update(wide := wide_values(seed))
            if ends_in_loss(seed, ctx.phase != "joint"):
                offers += losses.offers(seed, wide)
    return offers


class _Losses:
    def __init__(self, gm: GraphModule, ctx: fxgraft.Context) -> None:
        self._gm, self._ctx = gm, ctx
        self._planner = Planner(gm.graph, ctx, ctx.options)
        self._returned = _returned(gm.graph)

    def offers(self, seed: Node, wide: Collection[Node]) -> Iterator[fxgraft.Offer]:
        """Chunks of rows, and chunks of the vocabulary, which need no fp32 weight gradient."""
        values = [node for node in wide if node not in self._returned]
        tangents = [*filter(is_tangent, self._gm.graph.find_nodes(op="placeholder"))]
        if not values:
            return

        def freed(found: Fit) -> list[Node]:
            spared = {tangent.name for tangent in found.spared}
            return [*values, *(tangent for tangent in tangents if tangent.name in spared)]

        refusals = []
        for how in [{}, _BY_COLUMNS] if split_dims(seed)[-1:] == [1] else [{}]:
            try:
                found = write(seed, self._planner, self._ctx, **how)
            except (Declined, BadGraph) as why:
                refusals.append(why)
                continue
            repeats = len(found.plan.running_loops) - 1
            apply = partial(self._chunk_loss, seed, partial(write, **how))
            rows = guess_size(found.plan.region.rows)
            yield from _ladder(seed, freed(found), found.written, rows, repeats, apply)
        if not is_large(seed, self._ctx.options):
            return
        try:
            found = fit(seed, self._planner, self._ctx)
        except (Declined, BadGraph) as why:
            if refusals and isinstance(why, Declined) and not seed.meta.get(_REFUSED):
                why.node, seed.meta[_REFUSED] = why.node or seed, True
                remarks.not_chunked(self._ctx, [why])
        else:
            # What the plugin's own pass does where there is no plan, so it adds no time.
            scratch = _scratch(found.written, guess_size(found.plan.chunk_rows))
            apply = partial(self._chunk_loss, seed, fit, None)
            yield fxgraft.Offer("tile", freed(found), max(0, found.saving), 0, apply, scratch)

    def _chunk_loss(self, seed: Node, plan: Callable[..., Fit], chunk_rows: int | None) -> None:
        graph = self._gm.graph
        if not seed.users:  # an earlier loop took it in, as a student's takes its teacher's
            return
        before, splicer, leaving = timeline(graph).peak(), Splicer(graph), returned_bytes(seed)
        found = plan(seed, self._planner, self._ctx)
        if chunk_rows is not None:
            found.set_chunk_rows(chunk_rows)
        splicer.splice(found.plan.excerpt, found.written.calls)
        splicer.finish()
        report(self._gm, self._ctx, [found], before, {seed: leaving})


def _ladder(
    seed: Node,
    values: Sequence[Node],
    written: Written,
    rows: int,
    repeats: int,
    apply: Callable[[int], None],
) -> Iterator[fxgraft.Offer]:
    """Ever smaller chunks. Each chunk reads the weights again, and adds to their gradient."""
    again = repeats * seconds([node for node in values if not is_backward(node)])
    weights = nbytes(seed.all_input_nodes[-1])
    per_chunk = _SECONDS_PER_CHUNK + seconds(seed.all_input_nodes[-1:], moved=4 * weights)
    chunks = 4
    while (chunk_rows := aligned_rows(seed, -(-rows // chunks))) >= _FEWEST_ROWS and chunks <= rows:
        scratch, cost = _scratch(written, chunk_rows), again + chunks * per_chunk
        frees = max(0, nbytes(seed) - scratch)
        yield fxgraft.Offer("tile", values, frees, cost, partial(apply, chunk_rows), scratch)
        chunks *= 2


def _scratch(written: Written, chunk_rows: int) -> int:
    """The graph makes a loop's results one after another, and the loop holds them all at once."""
    return max(
        scratch.bytes(chunk_rows) + nbytes(call) - max(map(nbytes, call.users))
        for call, scratch in written.loops.items()
    )


def _returned(graph: Graph) -> Collection[Node]:
    """The outputs, and the values that they are views of."""
    outputs = graph.output_node().all_input_nodes
    return closure(outputs, lambda node: filter(None, [aliased(node)]) if is_view(node) else ())
