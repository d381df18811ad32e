"""The pass: tries each large matmul that ends in a loss, and reports what came of it."""

from __future__ import annotations

from dataclasses import dataclass

from torch.fx import Graph, GraphModule, Node

import fxgraft
from fxgraft.inductor.kernels import has_cpp_wrapper
from fxgraft.inductor.sizes import size_hint
from fxgraft_chunking import sizing
from fxgraft_chunking.deferral import Deferral, plan_deferral
from fxgraft_chunking.editor import Editor
from fxgraft_chunking.emit import Emitter
from fxgraft_chunking.nodes import MATMULS, Declined, aten, hint, is_backward, packet, shape
from fxgraft_chunking.region import Region
from fxgraft_chunking.respell import respell
from fxgraft_chunking.schedule import Loop, schedule
from fxgraft_chunking.seeds import candidates, ends_in_loss, leaves_without_loss, row_dims


def chunk_losses(gm: GraphModule, ctx: fxgraft.Context) -> bool:
    changed = False
    large = [node for node in candidates(gm.graph) if sizing.is_large(node, ctx.options)]
    for node in filter(leaves_without_loss, large if ctx.phase == "joint" else ()):
        advice = "Compute the loss inside the compiled function, with no graph break before it"
        ctx.remark("declined", f"the logits leave this graph before any loss. {advice}", node)
    names = [node.name for node in large if ends_in_loss(node)]
    nodes = {node.name: node for node in gm.graph.nodes} if names else {}
    refusals: dict[str, Declined] = {}
    for name in names:
        # A teacher's matmul has gone by now if it joined the student's loop.
        if name not in nodes or packet(nodes[name]) not in MATMULS:
            continue
        try:
            gm.graph = _chunk(gm, nodes[name], ctx)
        except Declined as declined:
            declined.node = declined.node or nodes[name]
            refusals.setdefault(f"{declined.reason} {declined.node.name}", declined)
            continue
        changed, nodes = True, {node.name: node for node in gm.graph.nodes}
    for refusal in refusals.values():
        _decline(ctx, "the loss is not chunked", refusal)
    return changed


@dataclass
class _Plan:
    editor: Editor
    region: Region
    loops: list[Loop]


def _chunk(gm: GraphModule, seed: Node, ctx: fxgraft.Context) -> Graph:
    """Return a copy of the graph in which the loss on ``seed`` is chunked, or raise Declined."""
    plan = _best_plan(gm, seed, ctx)
    region, loops = plan.region, plan.loops
    size = sizing.choose(region, loops, ctx.options)
    deferral, obstacle = _try_deferral(plan, ctx)
    # Each loop repeats the large matmul. Unasked, pay for that once at most.
    if len(loops) > (2 if ctx.options.chunk_bytes is None else 5):
        raise Declined(f"it takes totals over all rows, and would need {len(loops)} passes")

    emitter = Emitter(plan.editor, region, size.chunk_rows, size.chunk_bytes)
    if deferral is not None:
        strategy = "deferred scale"
        emitter.deferring(loops, deferral)
        for tangent in deferral.zeros:
            ctx.expect_zero_gradient(tangent)
    else:
        strategy = "recompute" if len(loops) > 1 else "single pass"
        emitter.recomputing(loops)

    if obstacle is not None and obstacle.node is not None:
        _decline(ctx, "the scale is not deferred", obstacle)
    chunk_rows = max(1, hint(size.chunk_rows))
    ctx.remark(
        "applied",
        f"chunked logits {list(shape(seed))} of {sizing.as_text(size.whole_bytes)}, strategy "
        f"{strategy}, in chunks of {chunk_rows} rows ({sizing.as_text(size.chunk_bytes)}); "
        f"saves about {sizing.as_text(max(0, size.saved_bytes))}"
        + (f". It recomputes because {obstacle.reason}" if obstacle else ""),
        seed,
        strategy=strategy,
        chunk_rows=chunk_rows,
        chunk_bytes=size.chunk_bytes,
        saved_bytes=max(0, size.saved_bytes),
    )
    return plan.editor.graph


def _best_plan(gm: GraphModule, seed: Node, ctx: fxgraft.Context) -> _Plan:
    if has_cpp_wrapper():
        raise Declined("Inductor's C++ wrapper cannot call the loop. Turn cpp_wrapper off")
    if any(size_hint(size) is None for size in shape(seed)):
        raise Declined("the size of the logits depends on the data")
    plans, refusals = [], []
    for dim in row_dims(seed):
        try:
            plans.append(_plan(gm, seed, dim, ctx))
        except Declined as declined:
            refusals.append(declined)
        if plans and sum(not is_backward(loop.results[0]) for loop in plans[-1].loops) == 1:
            break
    # Splitting the vocabulary can get round a refusal, but only by many more passes.
    if not plans or (refusals and len(plans[0].loops) > 2):
        raise refusals[0]
    return min(plans, key=lambda plan: len(plan.loops))


def _plan(gm: GraphModule, seed: Node, dim: int, ctx: fxgraft.Context) -> _Plan:
    # Planning respells ops, so it works on a copy: a declined graph stays as it was written.
    graph = Graph(owning_module=gm)
    graph._codegen = gm.graph._codegen
    copies: dict[Node, Node] = {}
    for node in gm.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    editor, start = Editor(graph), copies[seed]
    if packet(start) is aten.bmm:
        reshaped = respell(editor, start).get(start)
        if reshaped is None:
            raise Declined("the logits come from a batch of different matrices", seed)
        editor.replace(start, reshaped)
        start = reshaped.all_input_nodes[0]
    if hint(shape(start)[dim]) < 2:
        raise Declined("the logits have only one row", seed)
    region = Region(editor, ctx, start, dim)
    return _Plan(editor, region, schedule(region))


def _try_deferral(plan: _Plan, ctx: fxgraft.Context) -> tuple[Deferral | None, Declined | None]:
    if len(plan.loops) == 1:
        return None, None
    if ctx.options.strategy == "recompute":
        return None, Declined("chunking.strategy asks for it")
    try:
        return plan_deferral(plan.region, plan.loops, ctx), None
    except Declined as obstacle:
        if ctx.options.strategy == "deferred":
            raise
        return None, obstacle


def _decline(ctx: fxgraft.Context, outcome: str, why: Declined) -> None:
    ctx.remark("declined", f"{outcome}: {why.reason}", why.node, on_behalf_of=why.by)
