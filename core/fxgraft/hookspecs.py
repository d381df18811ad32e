"""The hooks that a plugin may implement, and what each answer means.

Mark an implementation with ``@fxgraft.hookimpl``. It may leave out arguments that it does not
need. Where a hook says "first answer", plugins are asked in order: ``None`` asks the next one,
``Refuse(reason)`` ends the chain with a "declined" remark, and a bare ``False`` is an error.
"""

# mypy: disable-error-code="empty-body"

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from torch.fx import GraphModule, Node
    from torch.utils.checkpoint import CheckpointPolicy

    from fxgraft.answers import Budget, Offer, Outputs, Pass, Refuse, Scale, Split
    from fxgraft.context import Context
    from fxgraft.patterns import Lowering, PatternSet, Replacement
    from fxgraft.regions import Region
    from fxgraft.report import Remark
    from fxgraft.wrappers import Source, Spec

hookspec = pluggy.HookspecMarker("fxgraft")
hookimpl = pluggy.HookimplMarker("fxgraft")


@hookspec
def plugin_options() -> type:
    """Return a frozen dataclass whose fields, all with defaults, are this plugin's options.

    Users set them as ``"<plugin>.<field>"``, and the plugin reads them from ``ctx.options``.
    """


@hookspec
def plugin_hooks() -> Any:
    """Return a module or a class whose functions, marked ``@fxgraft.hookspec``, are new hooks.

    Any plugin may then implement them, and any pass may put them to ``ctx.ask`` or ``ctx.ask_all``.
    """


@hookspec
def graph_passes(options: Any) -> Sequence[Pass]:
    """Return this plugin's passes. Every plugin is asked, once for each captured graph."""


@hookspec
def autograd_settings(gm: GraphModule, ctx: Context) -> Mapping[str, Any] | None:
    """Which settings of ``torch._functorch.config`` does this graph need? Every plugin is asked.

    ``gm`` is the graph as Dynamo captured it: leave it as it is. The settings hold while autograd
    traces it. Where two plugins name one setting, the first wins. Asked on cache hits too.
    """


@hookspec
def observe_remark(remark: Remark) -> None:
    """See every remark of the compile as it is made, or replayed from the cache."""


@hookspec(firstresult=True)
def propose_cuts(gm: GraphModule, ctx: Context) -> Sequence[Node] | Refuse | None:
    """Before which nodes should this graph be cut? First answer.

    ``gm`` is the graph as Dynamo captured it, after the pre_grad stage: leave it as it is. The host
    leaves out each cut that is unsound, compiles each distinct piece once, and calls the pieces in
    order. Asked on cache hits too.
    """


@hookspec(firstresult=True)
def propagate_scale(
    node: Node, scales: Mapping[Node, Scale], ctx: Context
) -> Scale | Refuse | None:
    """May a scalar factor move from these inputs of ``node`` to its output? First answer.

    ``scales`` holds the inputs that carry a factor ``s``. Answer with that ``Scale`` only if
    ``op(s * scaled, others) == s * op(scaled, others)`` for every ``s``: negative and zero too,
    unless the scale is marked ``nonnegative``.
    """


@hookspec(firstresult=True)
def propagate_chunk(node: Node, splits: Mapping[Node, int], ctx: Context) -> Split | Refuse | None:
    """May ``node`` run on a slice of rows, and how do the results join? First answer.

    ``splits`` holds the inputs that are sliced, each with its dimension (never negative).
    Answer with a ``Split`` only if running the op on each slice, then concatenating or joining
    the results, equals running it on the whole. An argument named ``size`` is taken to be the
    result's shape, and is adjusted to the slice.
    """


@hookspec(firstresult=True)
def rematerialize(gm: GraphModule, ctx: Context) -> GraphModule | Refuse | None:
    """Recompute the values that this whole-step graph has tagged. First answer.

    Asked at the joint stage for a graph that autograd will not partition. Answer with the
    graph, edited in place or not at all.
    """


@hookspec(firstresult=True)
def checkpoint_policy(
    node: Node, policy: CheckpointPolicy, ctx: Context
) -> CheckpointPolicy | Refuse | None:
    """Should the backward save or recompute ``node``? First answer.

    Asked for each op of the forward, in every graph that has a backward. ``policy`` is what holds
    if no plugin answers, or one refuses. An op that cannot soundly run twice is saved whatever the
    answer, with a "declined" remark.
    """


@hookspec(firstresult=True)
def memory_budget(options: Any) -> Budget | None:
    """How much memory may a step take? First answer.

    Asked once for each captured graph, on cache hits too. With an answer, the host collects
    ``memory_offers``, takes the fastest set that fits, and checks the code that it gives.
    """


@hookspec
def memory_offers(gm: GraphModule, saved: Sequence[Node], ctx: Context) -> Sequence[Offer] | None:
    """How could this graph take less memory, and at what cost? Every plugin is asked.

    Asked at the joint stage if a memory budget needs a plan, and again after offers have edited the
    graph. ``saved`` are the values that the backward would keep. Leave the graph as it is: an
    offer's ``apply`` edits it.
    """


@hookspec(firstresult=True)
def detect_regions(gm: GraphModule, ctx: Context) -> Sequence[Region] | Refuse | None:
    """Which nodes will fuse into one kernel, and at what cost? First answer.

    Answer with a list of ``fxgraft.regions.Region``, and leave the graph as it is. A scheduler
    moves each region as a whole, and estimates a cost left as None. The host fails a plugin
    whose regions overlap, hold a collective or a wait, or would form a cycle.
    """


@hookspec
def pattern_sets(options: Any) -> Sequence[PatternSet]:
    """Return the sets of rules that this plugin matches with.

    They are tried in this order, unless the plugin implements ``match_pattern`` to do that itself.
    """


@hookspec(firstresult=True)
def match_pattern(node: Node, ctx: Context) -> Replacement | Lowering | Refuse | None:
    """Is there a rewrite rooted at ``node``? First answer; usually ``rules.match(node, ctx)``.

    Asked for each call, later nodes first, in three sweeps (``ctx.sweep``) at the post_grad
    stage. Asked at pre_grad too, unless the plugin's ``pattern_sets`` hold only post_grad
    rules. The host declines a site where the rewrite is unsound, and fails a plugin
    whose replacement changes a shape, a dtype or aliasing.
    """


@hookspec(firstresult=True)
def replace_outputs(gm: GraphModule, ctx: Context) -> Outputs | Refuse | None:
    """Should some outputs of this graph be built outside it, from other values? First answer.

    Asked at the pre_grad stage, on cache hits too. Leave the graph as it is: the host edits it, and
    removes what only those outputs needed. Callers get what ``build`` returns, so that must stand
    in for the output in its values and its gradients.
    """


@hookspec(firstresult=True)
def codegen_wrapper(spec: Spec, ctx: Context) -> Source | Refuse | None:
    """Source that unwraps or rewraps tensor subclasses. First answer.

    Answer with a ``fxgraft.wrappers.Source`` that defines one function, named ``spec.kind``.
    The host asks "flatten" and "rebuild" for each subclass, so a plugin can take over its own
    type alone, then "forward", "unwrap" and "wrap" for whole wrappers. ``Spec`` gives each
    signature. With no whole wrapper, torch's own runs. Asked on cache hits too.
    """
