"""Checks changes to a graph against eager PyTorch: passes, patterns and rematerialization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxgraft.answers import Stage
from fxgraft.graph import peak_bytes
from fxgraft.report import Remark
from fxgraft.testing.host import Host, Sighting
from fxgraft.testing.numbers import difference, tolerance_for
from fxgraft.testing.outcomes import outcome

# An answer to any other hook, one that a plugin declares included, has a part in a pass's change.
_NO_ADVICE = {"plugin_options", "plugin_hooks", "graph_passes", "pattern_sets", "observe_remark"}
_NO_ADVICE |= {"match_pattern", "rematerialize", "replace_outputs", "codegen_wrapper"}


def check_rewrite(
    host: Host,
    fn: Callable[..., Any],
    *args: Any,
    dynamic: bool = False,
    tolerance: float | None = None,
) -> list[Remark]:
    """Check ``graph_passes`` or ``match_pattern``, and return the compile's remarks.

    The plugin must change the graph of ``fn(*args)``. The results, the gradients and what becomes
    of the inputs must then be eager's. ``tolerance`` is relative, and follows the dtype by default.
    """
    __tracebackhide__ = True
    remarks, _ = _against_eager(host, fn, args, None, dynamic, tolerance)
    return remarks


def check_remat(
    host: Host,
    step: Callable[..., Any],
    *args: Any,
    dynamic: bool = False,
    tolerance: float | None = None,
) -> tuple[int, int]:
    """Check ``rematerialize`` or ``checkpoint_policy``, and return the live bytes before and after.

    ``step`` runs checkpointed blocks and their backward, and returns the gradients. They must be
    eager's, random draws included, and fewer bytes must be live at the graph's peak.
    """
    __tracebackhide__ = True
    _, seen = _against_eager(host, step, args, "joint", dynamic, tolerance)
    graphs = seen.get("inference")
    if graphs is None or graphs.after is None:
        raise AssertionError("the step must run its own backward, and return detached results")
    before, after = (peak_bytes(gm.graph, fusion=False) for gm in (graphs.before, graphs.after))
    if after >= before:
        raise AssertionError(
            f"{host._subject} frees no memory: {after} bytes are live at the peak, and {before} "
            "were before. The backward must read the copies, each made just before it is needed. "
            "It takes a step with several checkpointed blocks to show a saving."
        )
    return before, after


def compiled_outcome(
    host: Host,
    fn: Callable[..., Any],
    args: Sequence[Any],
    stage: Stage | None = None,
    dynamic: bool = False,
    **overrides: Any,
) -> tuple[dict[str, Any], dict[str, Sighting]]:
    """The outcome of ``fn`` under ``host``, and the graphs of ``stage`` by phase."""
    from fxgraft.backend.dry_run import fresh_capture

    seen: dict[str, Sighting] = {}
    # Inductor then draws the random numbers that eager does.
    overrides["inductor.fallback_random"] = True
    backend = host._backend(stage, seen, **overrides)

    def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
        return torch.compile(fn, backend=backend, fullgraph=True, dynamic=dynamic)

    with fresh_capture():
        return outcome(fn, args, wrap), seen


def _against_eager(
    host: Host,
    fn: Callable[..., Any],
    args: Sequence[Any],
    stage: Stage | None,
    dynamic: bool,
    tolerance: float | None,
) -> tuple[list[Remark], dict[str, Sighting]]:
    __tracebackhide__ = True
    subject, known_remarks, known_calls = host._subject, len(host.remarks), len(host.calls)
    expected = outcome(fn, args)
    actual, seen = compiled_outcome(host, fn, args, stage, dynamic)
    remarks = host.remarks[known_remarks:]
    report = "".join(f"\n  {remark}" for remark in remarks)

    changers = {remark.plugin for remark in remarks if remark.status == "applied"}
    calls = host.calls[known_calls:]
    advisers = {call.plugin for call in calls if call.accepted and call.hook not in _NO_ADVICE}
    if subject not in (changers | advisers if changers else ()):
        raise AssertionError(f"{subject} changed nothing, so there is nothing to check.{report}")
    tolerance = tolerance_for(expected) if tolerance is None else tolerance
    if problem := difference(actual, expected, tolerance):
        raise AssertionError(f"with {subject}, {problem}.{report}")
    return remarks, seen
