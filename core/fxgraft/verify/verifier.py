"""Decides whether a change kept the numbers and, if not, which of its steps is to blame."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import math
import operator
import time
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.fx import GraphModule

from fxgraft.graph.frozen import Freezer, Frozen, FrozenNode
from fxgraft.host.instruments import Edit, Rejected, Site
from fxgraft.inductor.eager import real_tensors
from fxgraft.inductor.fake_kernels import PromiseWatch
from fxgraft.verify.distance import Distance, distance, floor, has_numbers
from fxgraft.verify.divergence import first_divergence
from fxgraft.verify.execution import Results, Runner
from fxgraft.verify.inputs import TRIALS, Inputs
from fxgraft.verify.rounding import replaced_calls, uses_tf32
from fxgraft.verify.samples import profile_of
from fxgraft.verify.standins import Uncheckable, collectives, opaque_code

_TORCH_OPS = ("aten", "prims")
_PERTURBED_RUNS = 3
_MARGIN = 4
"""How many times the effect of rounding an error must be, to count."""


class Change(NamedTuple):
    edit: Edit
    graph: Frozen
    """The graph that it left."""


class Mismatch(Rejected):
    """A change altered the numbers."""

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.details = details
        self.profiles: dict[str, Any] = {}
        """Of the inputs that showed it, for a reproducer."""


class Verifier:
    """Checks the changes of one compile."""

    def __init__(self) -> None:
        self._runner = Runner()
        self.inputs = Inputs(self._runner.outputs)
        self.seconds = 0.0
        self.passed = 0
        self._opaque: str | None = None

    def capture(self, inputs: Sequence[Any]) -> None:
        with real_tensors():
            self.inputs.capture(inputs)

    def note_forward(self, gm: GraphModule) -> None:
        self.inputs.forward = self.look_at(Freezer()(gm))

    def look_at(self, graph: Frozen) -> Frozen:
        """Note a custom op while it can be seen: a pass may yet wrap it in an op of its own."""
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._opaque = self._opaque or opaque_code(graph)
        return graph

    def check(self, site: Site, before: Frozen, changes: Sequence[Change]) -> None:
        """Raise Mismatch for the first change that went wrong, or Uncheckable."""
        self.look_at(changes[-1].graph)
        if self._opaque:
            raise Uncheckable(
                f"{self._opaque} might start a collective on this rank alone. Verify in a "
                "single process"
            )
        start = time.perf_counter()
        try:
            with real_tensors(), warnings.catch_warnings(action="ignore"):
                self._check(site, before, changes)
            self.passed += 1
        except (Mismatch, Uncheckable):
            raise
        except Exception as error:  # no fault of the plugin's
            raise Uncheckable(f"the check itself failed with {_brief(error)}") from error
        finally:
            self.seconds += time.perf_counter() - start

    def _check(self, site: Site, before: Frozen, changes: Sequence[Change]) -> None:
        after = changes[-1].graph
        # Ranks hold different numbers, yet must agree on whether the collectives change.
        real = collectives(before) == collectives(after)
        obstacles: list[Uncheckable] = []
        previous, passed = None, False
        for number in TRIALS:
            inputs = self.inputs.sample(before, site, number, real=real)
            if previous is not None and all(map(operator.is_, inputs, previous)):
                break  # there was nothing to vary
            previous = inputs
            try:
                self._check_in_runs(site, before, changes, inputs)
                passed = True
            except Uncheckable as obstacle:
                obstacles.append(obstacle)
        if not passed:
            raise obstacles[0]

    def _check_in_runs(
        self, site: Site, before: Frozen, changes: Sequence[Change], inputs: list[Any]
    ) -> None:
        """A change is compared with the graph after the last lossy one, whose error is not its."""
        for tolerance, group in itertools.groupby(changes, lambda change: change.edit.tolerance):
            run, trial = list(group), _Trial(self._runner, site, before, inputs, tolerance)
            mismatch = trial.compare(run[-1].graph)
            if mismatch and (tolerance is None or len(run) == 1):
                raise trial.blame(run, mismatch)
            for change in run:
                if mismatch:  # errors add up, and the tolerance is for each site
                    self._check_in_runs(site, before, [change], inputs)
                before = change.graph


class _Trial:
    """The old graph's results on one set of inputs."""

    def __init__(
        self, runner: Runner, site: Site, before: Frozen, inputs: list[Any], tolerance: float | None
    ) -> None:
        self._tolerance = tolerance
        self._runner, self._site, self._before, self._inputs = runner, site, before, inputs
        self._expected = self._run_old()

    def _run(self, graph: Frozen, **how: Any) -> Results:
        differentiate = self._site.stage == "pre_grad"
        return self._runner.results(graph, self._inputs, differentiate=differentiate, **how)

    def _run_old(self, **perturbation: Any) -> Results:
        try:
            return self._run(self._before, **perturbation)
        except Uncheckable:
            raise
        except Exception as error:
            raise Uncheckable(f"the graph before it raised {_brief(error)}") from error

    def _values(self, graph: Frozen, calls: Collection[FrozenNode]) -> dict[FrozenNode, Any]:
        kept = dict.fromkeys(calls)
        self._run(graph, kept=kept)
        return {call: value for call, value in kept.items() if value is not None}

    def _distances(self, results: Results, names: Any) -> dict[str, Distance]:
        return {name: distance(self._expected[name], results.get(name)) for name in names}

    def compare(self, after: Frozen) -> Mismatch | None:
        try:
            errors = self._distances(self._run(after), self._expected)
        except Uncheckable:
            raise
        except Exception as error:
            if isinstance(error, (NotImplementedError, MemoryError)) or _is_out_of_memory(error):
                raise Uncheckable(f"the new graph cannot run here: {_brief(error)}") from error
            raised = Mismatch(f"verify found that the new graph raises {_brief(error)}")
            raised.__cause__ = error
            return raised
        errors = {n: e for n, e in errors.items() if e.worst > floor(self._expected[n])}
        if allowed := self._tolerance:
            errors = {n: e for n, e in errors.items() if e.mean > allowed or e.worst == math.inf}
        if errors and (mismatch := self._beyond_rounding(after, errors)):
            return mismatch
        outputs = [value for name, value in self._expected.items() if name.startswith("output")]
        if outputs and not any(map(has_numbers, outputs)):
            raise Uncheckable("every output is NaN, before the change too")
        return self._wrong_fake_kernel(after)

    def _wrong_fake_kernel(self, after: Frozen) -> Mismatch | None:
        """The numbers may be right here, and the generated code still crash on the layout."""
        new_calls = replaced_calls(after, self._before)
        if not any(getattr(call.target, "namespace", "") not in _TORCH_OPS for call in new_calls):
            return None
        if broken := self._broken_promises(after):
            already = self._broken_promises(self._before)
            for op in broken.keys() - already.keys():
                return Mismatch(f"verify found that {broken[op]}")
        return None

    def _broken_promises(self, graph: Frozen) -> dict[Any, str]:
        # Some higher-order ops refuse to run under a dispatch mode. What ran until then counts.
        with contextlib.suppress(Exception), (watch := PromiseWatch()):
            self._run(graph)
        return watch.broken

    def _beyond_rounding(self, after: Frozen, errors: dict[str, Distance]) -> Mismatch | None:
        perturbed = replaced_calls(self._before, after)
        as_tf32 = uses_tf32(perturbed | replaced_calls(after, self._before))
        worst, mean = dict.fromkeys(errors, 0.0), dict.fromkeys(errors, 0.0)
        for seed in range(_PERTURBED_RUNS):
            results = self._run_old(perturbed=perturbed, as_tf32=as_tf32, seed=seed)
            for name, noise in self._distances(results, errors).items():
                worst[name], mean[name] = max(worst[name], noise.worst), max(mean[name], noise.mean)
            del results
            limits = {n: floor(self._expected[n]) + _MARGIN * worst[n] for n in errors}
            # One mask bit that rounding flips excuses a few elements, but not all of them.
            wrong = [
                name
                for name, error in errors.items()
                if error.worst > limits[name]
                or error.mean > floor(self._expected[name]) + _MARGIN * mean[name]
            ]
            if not wrong:
                break
        swamped = [name for name in errors if _MARGIN * mean[name] >= 1]
        noisy = [name for name in errors if mean[name] > floor(self._expected[name])]
        if wrong or noisy:
            again = self._distances(self._run_old(), dict.fromkeys([*wrong, *noisy]))
            unsteady = [n for n, error in again.items() if error.worst > floor(self._expected[n])]
            if steady := [name for name in wrong if name not in unsteady]:
                return self._mismatch(steady, errors, limits)
            if unsteady:
                raise Uncheckable(f"{unsteady[0]} differs between two runs of the graph before it")
            if all(name in swamped for name in self._expected if name.startswith("output")):
                raise Uncheckable("rounding alone changes every output beyond recognition")
        return None

    def _mismatch(
        self, wrong: list[str], errors: dict[str, Distance], limits: dict[str, float]
    ) -> Mismatch:
        name, error = wrong[0], errors[wrong[0]]
        others = f"; {len(wrong)} results differ in all" if len(wrong) > 1 else ""
        if self._tolerance:
            others += f"; its mean error is {error.mean:.3g}, against a tolerance of "
            others += f"{self._tolerance:g}"
        return Mismatch(
            f"verify found that {name} {error}{others}",
            result=name,
            absolute_error=min(error.absolute, 1e308),
            relative_error=min(error.worst, 1e308),
            tolerance=min(limits[name], 1e308),
        )

    def blame(self, changes: Sequence[Change], last: Mismatch) -> Mismatch:
        found = {len(changes) - 1: last}

        def is_wrong(index: int) -> bool:
            try:
                if mismatch := self.compare(changes[index].graph):
                    found[index] = mismatch
            except Uncheckable:
                pass
            return index in found

        first = bisect.bisect_left(range(len(changes) - 1), True, key=is_wrong)
        mismatch = found[first]
        mismatch.edit = changes[first].edit
        if len(changes) == 1 and mismatch.details:
            source = first_divergence(self._before, changes[0].graph, self._values)
            mismatch.edit = mismatch.edit._replace(source=source or mismatch.edit.source)
        pairs = zip(self._before.placeholders, map(profile_of, self._inputs))
        mismatch.profiles = {call.name: profile for call, profile in pairs if profile}
        return mismatch


def _brief(error: BaseException) -> str:
    return f"{type(error).__name__}: " + str(error).strip().partition("\n")[0]


def _is_out_of_memory(error: BaseException) -> bool:
    return "out of memory" in str(error) or "can't allocate memory" in str(error)
