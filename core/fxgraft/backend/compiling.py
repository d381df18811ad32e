"""One compile: Inductor, with the plugins' stages attached."""

from __future__ import annotations

import contextlib
import copy
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config
from torch.fx import Graph, GraphModule

from fxgraft.backend import backward_marks, descriptions, scopes, seams
from fxgraft.backend.adapter import StagePass, phase_of
from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.cache_folder import cache_folder_advice
from fxgraft.backend.callers import WHEN_SAVING, fixed_outputs, is_saving
from fxgraft.backend.cuda_graphs import CudaGraphs
from fxgraft.backend.handover import Handover
from fxgraft.backend.key import cache_key
from fxgraft.backend.ledger import Ledger
from fxgraft.errors import FxgraftError
from fxgraft.graph import Timeline, is_tangent
from fxgraft.graph.boundary import WEIGHT, position_of
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.source import first_source
from fxgraft.graph.subgraphs import is_subgraph, mark_subgraphs
from fxgraft.host.instruments import LOADING, Site
from fxgraft.host.pipeline import Pipeline
from fxgraft.inductor.donation import allow_retaining, can_decide_at_each_call
from fxgraft.inductor.gradients import guard_readers
from fxgraft.inductor.kernels import compiling_with
from fxgraft.inductor.observers import OBSERVE, assign_to_phases
from fxgraft.inductor.row_buffers import keep_rows_apart

if TYPE_CHECKING:
    from fxgraft.backend.precompute import Precomputed
    from fxgraft.backend.recording import Recorder


@contextlib.contextmanager
def noting_errors(host: StandardHost) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if host.trace:
            # After a restart Dynamo captures the same code again, and that compile is the one.
            host.trace.abandoned = isinstance(error, RestartAnalysis)
            host.trace.error = f"{type(error).__name__}: {error}".partition("\n")[0]
        if isinstance(error, RestartAnalysis):
            # Dynamo will capture again with a float made constant, and we shall report again.
            host.journal.withdraw(host.journal.remarks)
        if advice := cache_folder_advice(error):
            raise FxgraftError(advice) from error
        raise


class Kept:
    """A trial's compiled graph, and what it has told the reports until it is known to be chosen."""

    compiled: Any

    def __init__(self, host: StandardHost) -> None:
        self._host, self._said = host, len(host.journal.remarks)
        self._shown = len(host.trace.stages) if host.trace else 0
        self._stages_run = host.stages_run

    def withdraw(self) -> None:
        """A failure stands, since its plugin stays out of the other trials."""
        host = self._host
        self.is_cached = host.stages_run == self._stages_run
        self._remarks = [r for r in host.journal.remarks[self._said :] if r.status != "failed"]
        host.journal.withdraw(self._remarks)
        if host.trace:
            self._stages = host.trace.stages[self._shown :]
            del host.trace.stages[self._shown :]

    def reinstate(self) -> None:
        self._host.journal.reinstate(self._remarks)
        if self._host.trace:
            self._host.trace.stages += self._stages


class Compile:
    """One captured graph on its way through Inductor. It lives until the backward compiles."""

    is_dry = False
    """Whether the code is generated only to be read."""

    def __init__(self, host: StandardHost, gm: GraphModule, missing: Mapping[str, str]) -> None:
        """``missing`` is what ``seams.probe`` found."""
        self._missing, self.is_cacheable = missing, "post_grad" not in missing
        host.unavailable |= seams.unavailable(missing)
        if is_saving():
            host.unavailable["precompute"] = WHEN_SAVING
        if host.implementers("replace_outputs") and (why := fixed_outputs(gm)):
            host.unavailable["replace_outputs"] = why
        self._begin(host, gm)
        self._report(missing)

    def _begin(self, host: StandardHost, gm: GraphModule) -> None:
        self.host, self.gm, self.pipeline = host, gm, Pipeline(host)
        self.is_eager = False
        """Whether the backward is compiled with the forward, and not on its first use."""
        self._ledger, self._phase = Ledger(host, gm), ""
        self._recorder: Recorder | None = None
        self._cuda_graphs = CudaGraphs()
        self._joint_outputs: Sequence[Any] = ()
        self.handover = Handover()

    def for_piece(self, gm: GraphModule, handover: Handover) -> Compile:
        """That of a piece of this graph."""
        piece = copy.copy(self)
        piece._begin(self.host.fork(first_source(gm.graph.nodes)), gm)
        piece.handover, piece.is_eager = handover, self.is_eager
        return piece

    def _report(self, missing: Mapping[str, str]) -> None:
        for reason in seams.unexpected(missing):
            self.host.remark("fxgraft", "declined", f"this torch turns off {reason}", LOADING)

    def run_pre_grad(self, inputs: Sequence[Any]) -> Precomputed | None:
        """Its seam is probed only now, since that imports what most compiles never need."""
        if not self.pipeline.wants(Site("pre_grad", "forward"), self.gm):
            return None
        if missing := seams.probe(["pre_grad"]):
            seams.warn_once(missing)
            self._report(missing)
            return None
        from fxgraft.backend import precompute, retrace, untouched

        host, precomputed = self.host, precompute.Precomputed(self.host, inputs)
        captured = copy_graph(self.gm) if host.trace and inputs else None
        hoist = partial(precomputed.hoist, fake_mode=detect_fake_mode())
        is_changed = retrace.run_pre_grad(self.pipeline, self.gm, hoist)
        if is_changed and captured and (joint := untouched.joint_graph(captured, inputs)):
            assert host.trace is not None
            host.trace.note_untouched(joint)
        if precomputed.examples and host.verifier:
            host.verifier.capture([*inputs, *precomputed.values()])
        return precomputed

    def can_judge(self) -> bool:
        """Whether the generated code can be read. Its seam is probed only if that is wanted."""
        if missing := seams.probe(["allocations"]):
            seams.warn_once(missing)
            self._report(missing)
        return not (missing or self._missing.keys() & {"joint", "schedule"})

    def cache_key(self) -> str | None:
        if self.is_cacheable and (key := self._key(self.gm)) is None:
            self.is_cacheable = False  # its remark has been made
        return key if self.is_cacheable else None

    def once(
        self, gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any], also: str = ""
    ) -> Any:
        """``also`` is a further part of the cache key."""
        host, trace = self.host, self.host.trace
        also += repr(self.handover)
        key = (key := self.cache_key()) and key + hashlib.sha256(also.encode()).hexdigest()
        self._ledger = Ledger(host, gm)
        if (self.is_eager or trace) and self.can_judge():
            from fxgraft.backend.recording import Recorder

            self._recorder = Recorder(self._note_timeline, is_dry=self.is_dry)
        for stage, seam in seams.STAGE_SETTINGS.items():
            if stage in self._missing:
                continue
            # The post_grad seam is always taken: it carries the key and stores the remarks.
            is_shown = trace and not trace.use_cache
            is_ours = self._recorder if stage == "schedule" else self.handover.inputs
            is_observed = stage == "joint" and gm.graph.find_nodes(
                op="call_function", target=OBSERVE
            )
            if (
                self.pipeline.steps[stage]
                or stage == "post_grad"
                or is_shown
                or is_ours
                or is_observed
            ):
                patches[seam] = StagePass(
                    partial(self._run_stage, stage),
                    lambda: key if trace is None or trace.use_cache else None,
                    users=patches.get(seam, getattr(config, seam)),
                    is_inference=lambda: self._phase == "inference",
                )
        settings = {"force_non_lazy_backward_lowering": True} if self.is_eager else {}
        if self.is_eager and not (self._recorder and can_decide_at_each_call(gm, patches)):
            settings["donated_buffer"] = False
        try:
            with scopes.compiling(host, settings), compiling_with(patches):
                return compile_fx.compile_fx(
                    gm, inputs, inner_compile=self._inner_compile, config_patches=patches
                )
        finally:
            self._ledger.replay()
            self.handover.drop_guards(host.state)

    def once_at(
        self,
        sizes: dict[str, int],
        gm: GraphModule,
        inputs: Sequence[Any],
        patches: Mapping[str, Any],
    ) -> Any:
        """torch's caches know nothing of ``ctx.assume``, so an entry may be for other sizes."""
        if not sizes:
            return self.once(gm, inputs, dict(patches))
        before, kept = copy.deepcopy(self.host.state), Kept(self.host)
        compiled = self.once(copy_graph(gm), inputs, dict(patches))
        if self.host.state.suits(sizes):
            return compiled
        kept.withdraw()
        self.host.state = before
        return self.once(copy_graph(gm), inputs, dict(patches), repr(sizes))

    def _note_timeline(self, phase: str, timeline: Timeline) -> None:
        self.host.state.timelines[phase] = timeline
        if len(timeline.steps) > 1:  # else no cache entry is being made
            self._ledger.store()

    def _key(self, gm: GraphModule) -> str | None:
        return cache_key(self.host, gm)

    def _generate(self, gm: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        return compile_fx.compile_fx_inner(gm, inputs, **kwargs)

    def _inner_compile(self, gm: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Any:
        """Compiles one graph after partitioning; for the backward, on its first use."""
        self._phase = phase_of(kwargs)
        mark_subgraphs(gm)
        if self._recorder:
            self._recorder.begin(gm, self._phase)
        if self._phase != "inference":
            self._cuda_graphs.mend_static_inputs(gm, kwargs)
        try:
            with noting_errors(self.host), self._keeping_inputs(gm):
                generated = self._generate(gm, inputs, **kwargs)
            if self.is_eager and self._phase == "backward":
                allow_retaining()
            return generated
        finally:
            self._ledger.replay()

    @contextlib.contextmanager
    def _keeping_inputs(self, gm: GraphModule) -> Iterator[None]:
        """``verify`` gets the backward's inputs by running the forward. Then it lets them go."""
        verifier = self.host.verifier
        if verifier and self._phase == "forward":
            verifier.note_forward(gm)
        yield
        if verifier and self._phase != "forward":
            verifier.inputs.release()

    def _mark_weights(self, joint: Graph) -> None:
        given = [n.meta.get("example_value") for n in self.gm.graph.find_nodes(op="placeholder")]
        weights = {i for i, x in enumerate(given) if isinstance(x, torch.nn.Parameter)}
        for node in joint.find_nodes(op="placeholder"):
            if not is_tangent(node) and position_of(node.meta.get("desc")) in weights:
                node.meta[WEIGHT] = True

    def _run_stage(self, stage: str, graph: Graph) -> None:
        gm = graph.owning_module
        assert gm is not None
        self.host.stages_run += 1
        if stage == "joint":
            self._ledger.joint_ran = True
            backward_marks.mark_nodes(graph)
            self.handover.mark(graph)
            self._mark_weights(graph)
            is_joint = any(map(is_tangent, graph.find_nodes(op="placeholder")))
            self.pipeline.run(Site(stage, "joint" if is_joint else "inference"), gm)
            if is_joint:
                assign_to_phases(graph)
                self._joint_outputs = graph.output_node().meta.get("desc", ())
        else:
            if self._phase == "forward" and not is_subgraph(gm):
                descriptions.restore(graph, self._joint_outputs)
            self.pipeline.run(Site(stage, self._phase), gm)
            keep_rows_apart(gm)
            guard_readers(graph, self.host.state.spared_outputs)
            if self._recorder and stage == "schedule" and not is_subgraph(gm):
                if self.host.trace:
                    self.host.state.timelines[self._phase] = self._recorder.estimate(graph)
                self._recorder.mark(graph, self._phase)
            self._ledger.store()
