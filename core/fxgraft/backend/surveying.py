"""For ``fxgraft explain``: finds what a graph could be brought down to, and follows its calls."""

from __future__ import annotations

import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import RestartAnalysis
from torch.fx import GraphModule

from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.baseline import inductors_timelines
from fxgraft.backend.callers import is_rehearsal
from fxgraft.backend.compiling import Compile
from fxgraft.backend.handover import Handover
from fxgraft.backend.step.pool import device_of
from fxgraft.backend.symbols import Symbols
from fxgraft.explain.step import Call, StepLog, Survey
from fxgraft.explain.trace import Session, not_explaining
from fxgraft.graph import Timeline, guess_size
from fxgraft.graph.editor import copy_graph
from fxgraft.graph.source import first_source
from fxgraft.graph.values import tensors_in
from fxgraft.host.discovery import advised
from fxgraft.inductor.meters import Watch, meter_of, unseen
from fxgraft.inductor.saved_tensors import backward_node

Run = Callable[[Compile, Sequence[Any], dict[str, Any]], Any]
_SMALLEST = {"budget.peak": "min", "reproducers": False, "verify": False}
_WORTH_IT = 1 << 18
"""A graph whose values are smaller than this, all together, is not planned."""


class Surveyor:
    def __init__(self, session: Session, gm: GraphModule, inputs: Sequence[Any]) -> None:
        """Before any pass has changed the graph."""
        self._session, self._gm, self._inputs = session, copy_graph(gm), inputs
        placeholders = gm.graph.find_nodes(op="placeholder")
        examples = [node.meta.get("example_value", x) for node, x in zip(placeholders, inputs)]
        self._symbols, self._device = Symbols(examples), device_of(examples)

    def inductors(self) -> Mapping[str, Timeline]:
        return inductors_timelines(self._gm, self._inputs, {}, None, Handover())

    def follow(
        self, compiled: Callable[..., Any], present: Callable[[], Mapping[str, Timeline]], run: Run
    ) -> Callable[..., Any]:
        """``run`` takes a graph through the plugins. ``present`` gives this one's timelines."""
        survey = Survey(first_source(self._gm.graph.nodes), present)
        values = tensors_in([node.meta.get("example_value") for node in self._gm.graph.nodes])
        if sum(guess_size(x.numel()) * x.element_size() for x in values) >= _WORTH_IT:
            try:
                self._plan(survey, run)
            except RestartAnalysis:
                raise
            except Exception:  # the script must run as it would
                logging.getLogger("fxgraft").debug("cannot plan this graph", exc_info=True)
        self._gm, self._inputs = None, ()  # type: ignore[assignment]
        return lambda *args: self._call(compiled, survey, args)

    def _plan(self, survey: Survey, run: Run) -> None:
        outputs = self._gm.graph.output_node().all_input_nodes
        results = tensors_in([node.meta.get("example_value") for node in outputs])
        with not_explaining(), unseen():
            host = StandardHost(_SMALLEST | {"enable": advised()}, source=survey.source)
            whole = Compile(host, self._gm, {})
            whole.is_dry, whole.is_cacheable = True, False
            run(whole, self._inputs, {})
        applied = {remark.plugin for remark in host.journal.remarks if remark.status == "applied"}
        survey.enabled = applied.intersection(advised())
        host.journal.withdraw(host.journal.remarks)
        survey.least = host.state.timelines
        if plan := host.state.plan:
            survey.seconds, survey.added_seconds = plan.step_seconds, plan.seconds
        if host.outputs.has_replaced:
            largest = max((x for x in results if x.dim()), key=lambda x: guess_size(x.numel()))
            width = largest.shape[-1]
            weights = (x for x in self._inputs if isinstance(x, torch.Tensor) and x.dim() == 2)
            survey.head_bytes = max((x.nbytes for x in weights if width in x.shape), default=0)

    def _call(self, compiled: Callable[..., Any], survey: Survey, args: Sequence[Any]) -> Any:
        if is_rehearsal() or torch._C._current_graph_task_id() != -1:
            return compiled(*args)
        session, trains = self._session, "backward" in survey.present()
        follower = session.follower
        if not (follower and follower.is_open()):
            if not trains and follower and follower.first_node:
                return compiled(*args)  # an evaluation does not take the place of a training step
            session.follower = follower = _Follower(self._device)
            session.step = follower.log
        return follower.call(compiled, survey, self._symbols.of(args), args)


class _Follower:
    """Fills in the log of one step."""

    def __init__(self, device: torch.device) -> None:
        meter = meter_of(device)
        room, before = meter.room(math.inf) if meter else (None, None)
        self.log, self._watch = StepLog(before, room), meter and Watch(meter)
        self._base, self._peak = self._watch.lap().level if self._watch else 0, 0
        self.first_node: Callable[[], Any] | None = None
        self._is_in_backward = False

    def is_open(self) -> bool:
        return bool(self.first_node and self.first_node() is not None and not self._is_in_backward)

    def call(
        self,
        compiled: Callable[..., Any],
        survey: Survey,
        sizes: Mapping[str, int],
        args: Sequence[Any],
    ) -> Any:
        self._end_eager_code()
        weights = [x for x in args if isinstance(x, torch.nn.Parameter)]
        fresh = (x for x in weights if x.grad is None and id(x) not in self.log.weights)
        self.log.calls.append(Call(survey, sizes, {str(list(x.shape)) for x in fresh}))
        self.log.weights |= {id(x): x.nbytes for x in weights}
        first = torch.autograd._get_sequence_nr()
        outputs = compiled(*args)
        self._lap()
        if (node := backward_node((*args, *outputs), first)) is not None:
            self.first_node = self.first_node or weakref.ref(node)
            node.register_prehook(self._backward_begins)
        return outputs

    def _lap(self) -> int:
        peak = self._watch.lap().least - self._base if self._watch else 0
        self._peak = max(self._peak, peak)
        return peak

    def _end_eager_code(self) -> None:
        if self.log.calls and not self._is_in_backward:
            self.log.calls[-1].after = self._lap()

    def _backward_begins(self, tangents: Any) -> None:
        if not (self._is_in_backward or torch.compiler.is_compiling()):
            self._end_eager_code()
            self._is_in_backward = True
            torch.autograd.Variable._execution_engine.queue_callback(self._backward_ends)

    def _backward_ends(self) -> None:
        self._lap()
        self.log.measured, self._watch = self._peak if self._watch else None, None

    def close(self) -> None:
        """The script has ended, perhaps in the eager code after a call."""
        self._end_eager_code()
        self._watch = None
