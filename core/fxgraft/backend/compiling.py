"""One compile: Inductor, with the plugins' stages attached."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from torch._dynamo.exc import RestartAnalysis
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, config
from torch.fx import Graph, GraphModule

from fxgraft.backend import backward_marks, descriptions, scopes, seams
from fxgraft.backend.adapter import StagePass, phase_of
from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.cache_folder import cache_folder_advice
from fxgraft.backend.callers import WHEN_SAVING, already_warned, fixed_outputs, is_saving
from fxgraft.backend.config import config_patches
from fxgraft.backend.cuda_graphs import CudaGraphs
from fxgraft.backend.key import cache_key
from fxgraft.backend.ledger import Ledger
from fxgraft.backend.wrapping import wrap
from fxgraft.drivers import autograd_settings
from fxgraft.errors import FxgraftError
from fxgraft.graph import Timeline, is_tangent
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.source import first_source
from fxgraft.graph.subgraphs import is_subgraph, mark_subgraphs
from fxgraft.host.instruments import LOADING, Site
from fxgraft.host.pipeline import Pipeline
from fxgraft.inductor.donation import allow_retaining
from fxgraft.inductor.gradients import guard_readers
from fxgraft.inductor.kernels import compiling_with
from fxgraft.inductor.observers import OBSERVE, assign_to_phases

if TYPE_CHECKING:
    from fxgraft.backend.precompute import Precomputed
    from fxgraft.backend.recording import Recorder


def compile_graph(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None,
    mode: str | None,
    missing: Mapping[str, str],
) -> Callable[..., Any]:
    host = StandardHost(options, source=first_source(gm.graph.nodes), warned=already_warned())
    host.attach_explain()
    if host.verifier:
        host.verifier.capture(example_inputs)
    with _noting_errors(host):
        patches = config_patches(mode, host.options.inductor)
        return Compile(host, gm, missing).run(example_inputs, patches)


@contextlib.contextmanager
def _noting_errors(host: StandardHost) -> Iterator[None]:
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


class Compile:
    """One captured graph on its way through Inductor. It lives until the backward compiles."""

    def __init__(self, host: StandardHost, gm: GraphModule, missing: Mapping[str, str]) -> None:
        """``missing`` is what ``seams.probe`` found."""
        self._host, self._gm, self._missing = host, gm, missing
        host.unavailable |= seams.unavailable(missing)
        if is_saving():
            host.unavailable["precompute"] = WHEN_SAVING
        if host.implementers("replace_outputs") and (why := fixed_outputs(gm)):
            host.unavailable["replace_outputs"] = why
        self.pipeline = Pipeline(host)
        self._ledger = Ledger(host, gm)
        self._phase, self._is_cacheable = "", True
        self._recorder: Recorder | None = None
        self._cuda_graphs = CudaGraphs()
        self._joint_outputs: Sequence[Any] = ()
        self._report(missing)

    def _report(self, missing: Mapping[str, str]) -> None:
        for reason in seams.unexpected(missing):
            self._host.remark("fxgraft", "declined", f"this torch turns off {reason}", LOADING)

    def _run_pre_grad(self, inputs: Sequence[Any]) -> Precomputed | None:
        """Its seam is probed only now, since that imports what most compiles never need."""
        if not self.pipeline.steps["pre_grad"]:
            return None
        if missing := seams.probe(["pre_grad"]):
            seams.warn_once(missing)
            self._report(missing)
            return None
        from fxgraft.backend import precompute, retrace, untouched

        host, precomputed = self._host, precompute.Precomputed(self._host, inputs)
        captured = copy_graph(self._gm) if host.trace and inputs else None
        hoist = partial(precomputed.hoist, fake_mode=detect_fake_mode())
        is_changed = retrace.run_pre_grad(self.pipeline, self._gm, hoist)
        if is_changed and captured and (joint := untouched.joint_graph(captured, inputs)):
            assert host.trace is not None
            host.trace.note_untouched(joint)
        if precomputed.examples and host.verifier:
            host.verifier.capture([*inputs, *precomputed.values()])
        return precomputed

    def run(self, inputs: Sequence[Any], patches: dict[str, Any]) -> Callable[..., Any]:
        gm = self._gm
        if precomputed := self._run_pre_grad(inputs):
            inputs = [*inputs, *precomputed.examples]
        backward_marks.annotate_calls(gm)
        if patches.get("triton.cudagraphs", config.triton.cudagraphs):
            self._host.unavailable["copy_saved"] = "a CUDA graph needs them at fixed addresses"
        host = self._host
        with autograd_settings.applied(host, gm) as is_cacheable:
            self._is_cacheable = is_cacheable and "post_grad" not in self._missing
            if host.goal and self._can_judge():
                from fxgraft.backend.budgeting import Budgeting

                budgeting = Budgeting(host, gm, patches, self._cache_key, self._compile)
                compiled, wrapped = budgeting.run(inputs)
            else:
                wrapped = wrap(compiled := self._compile(gm, inputs, patches), host.state)
        if wrapped is not compiled and is_saving():
            from fxgraft.backend.serializable import Serializable

            return Serializable(compiled, host.state)
        return host.outputs.wrap(precomputed.wrap(wrapped) if precomputed else wrapped)

    def _can_judge(self) -> bool:
        """Whether the generated code can be read. Its seam is probed only if that is wanted."""
        if missing := seams.probe(["allocations"]):
            seams.warn_once(missing)
            self._report(missing)
        return not (missing or self._missing.keys() & {"joint", "schedule"})

    def _cache_key(self) -> str | None:
        if self._is_cacheable and (key := self._key(self._gm)) is None:
            self._is_cacheable = False  # its remark has been made
        return key if self._is_cacheable else None

    def _compile(
        self, gm: GraphModule, inputs: Sequence[Any], patches: dict[str, Any], also: str = ""
    ) -> Any:
        """``also`` is a further part of the cache key."""
        host, trace = self._host, self._host.trace
        key = (key := self._cache_key()) and key + hashlib.sha256(also.encode()).hexdigest()
        self._ledger = Ledger(host, gm)
        if host.is_judged or (trace and self._can_judge()):
            from fxgraft.backend.recording import Recorder

            self._recorder = Recorder(self._note_timeline)
        for stage, seam in seams.STAGE_SETTINGS.items():
            if stage in self._missing:
                continue
            # The post_grad seam is always taken: it carries the key and stores the remarks.
            is_shown = trace and not trace.use_cache and stage != "post_grad"
            is_observed = stage == "joint" and gm.graph.find_nodes(
                op="call_function", target=OBSERVE
            )
            if self.pipeline.steps[stage] or stage == "post_grad" or is_shown or is_observed:
                patches[seam] = StagePass(
                    partial(self._run_stage, stage),
                    lambda: key if trace is None or trace.use_cache else None,
                    users=patches.get(seam, getattr(config, seam)),
                    is_inference=lambda: self._phase == "inference",
                )
        try:
            with scopes.compiling(host), compiling_with(patches):
                return compile_fx.compile_fx(
                    gm, inputs, inner_compile=self._inner_compile, config_patches=patches
                )
        finally:
            self._ledger.replay()

    def _note_timeline(self, phase: str, timeline: Timeline) -> None:
        self._host.state.timelines[phase] = timeline
        if len(timeline.steps) > 1:  # else no cache entry is being made
            self._ledger.store()

    def _key(self, gm: GraphModule) -> str | None:
        return cache_key(self._host, gm)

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
            with _noting_errors(self._host), self._keeping_inputs(gm):
                generated = self._generate(gm, inputs, **kwargs)
            if self._host.is_judged and self._phase == "backward":
                allow_retaining()
            return generated
        finally:
            self._ledger.replay()

    @contextlib.contextmanager
    def _keeping_inputs(self, gm: GraphModule) -> Iterator[None]:
        """``verify`` gets the backward's inputs by running the forward. Then it lets them go."""
        verifier = self._host.verifier
        if verifier and self._phase == "forward":
            verifier.note_forward(gm)
        yield
        if verifier and self._phase != "forward":
            verifier.inputs.release()

    def _run_stage(self, stage: str, graph: Graph) -> None:
        gm = graph.owning_module
        assert gm is not None
        self._host.stages_run += 1
        if stage == "joint":
            self._ledger.joint_ran = True
            backward_marks.mark_nodes(graph)
            is_joint = any(map(is_tangent, graph.find_nodes(op="placeholder")))
            self.pipeline.run(Site(stage, "joint" if is_joint else "inference"), gm)
            if is_joint:
                assign_to_phases(graph)
                self._joint_outputs = graph.output_node().meta.get("desc", ())
        else:
            if self._phase == "forward" and not is_subgraph(gm):
                descriptions.restore(graph, self._joint_outputs)
            self.pipeline.run(Site(stage, self._phase), gm)
            guard_readers(graph, self._host.state.spared_outputs)
            if self._recorder and stage == "schedule" and not is_subgraph(gm):
                if self._host.trace:
                    self._host.state.timelines[self._phase] = self._recorder.estimate(graph)
                self._recorder.mark(graph, self._phase)
            self._ledger.store()
