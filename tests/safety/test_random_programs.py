"""Random programs with every built-in on, against eager.

FXGRAFT_PROGRAMS sets how many, and FXGRAFT_SEED which. Under --thorough they go through Inductor,
and one that a shield may have acted on also runs under plain Inductor, to count its faults.
"""

import collections
import dataclasses
import itertools
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, example, given, reject, seed, settings
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree

import fxgraft
from cases import slow_link
from support.programs import ARGUMENTS, VOCAB, Program, make_inputs, programs

COUNT = int(os.environ.get("FXGRAFT_PROGRAMS", "30"))
OPTIONS = {"chunking.chunk_bytes": 3 * VOCAB * 4}
PLUGINS = {"budget": {"budget.peak": "min"}, "lazy": {"lazy.min_bytes": 0}}

WITH_EVERY_PLUGIN = Program(
    f"""def program({ARGUMENTS}):
    h = (x @ a + u) @ state.clone()
    state.add_(1)
    return [h.sin().mean(), h @ w.T]""",
    "training",
    dynamic=False,
    late_write="bias",
    plugins=("budget", "lazy"),
)


def outcome(program, fn, *, unseen=False, whole=False):
    """``unseen`` makes the late write through ``.data``, which moves no version.

    ``whole`` also runs the backward of unused results, as a compiled function does.
    """
    inputs = make_inputs()
    if program.kind == "subclass":
        inputs[1] = TwoTensor(inputs[1].detach(), inputs[1].detach() * 2).requires_grad_()
    leaves = [t for t in inputs if t.requires_grad]
    with (
        torch.set_grad_enabled(program.kind != "inference"),
        torch._dynamo.config.patch(trace_autograd_ops=program.kind == "whole step"),
    ):
        outputs = fn(*inputs)
    gradients = ()
    if program.kind in ("training", "subclass"):
        is_used = len(outputs) > 2 or "lazy" in program.plugins
        total = outputs[0] * -2.5 + (outputs[-1].cos().mean() if is_used else 0)
        if whole:
            total = total + sum(0 * t.sum() for t in outputs if t.requires_grad)
        if program.late_write:
            target = inputs[ARGUMENTS.split(", ").index(program.late_write)]
            (target.data if unseen else target.detach()).mul_(-0.5).add_(0.25)
        gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    flat = pytree.tree_leaves((outputs, gradients, inputs))
    return [[t.a, t.b] if isinstance(t, TwoTensor) else t for t in flat]


def sharing(results):
    """The pairs of results whose memory is one."""
    plain = [(i, t) for i, t in enumerate(results) if type(t) is torch.Tensor]
    pairs = itertools.combinations(plain, 2)
    return {(i, j) for (i, a), (j, b) in pairs if a.untyped_storage() is b.untyped_storage()}


def assert_as_eager(program, found, expected):
    assert sharing(found) <= sharing(expected)
    tolerance = 3e-2 if "bfloat16" in program.source else 2e-4
    for actual, wanted in zip(found, expected, strict=True):
        if isinstance(actual, list) != isinstance(wanted, list):  # a gradient of zeros may be plain
            actual, wanted = (t if isinstance(t, list) else [t, t] for t in (actual, wanted))
        scale = max(
            (t.abs().max().item() for t in pytree.tree_leaves(wanted) if t is not None), default=0
        )
        torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance * max(scale, 0.1))


def check(program, compile_, **kwargs):
    """Where eager refuses the late write, so may we. Else the gradients are the forward's."""
    torch.compiler.reset()
    compiled = compile_(program.function(), dynamic=program.dynamic, **kwargs)
    try:
        outcome(program, program.function(), whole=bool(program.late_write))
    except RuntimeError:
        try:
            found = outcome(program, compiled)
        except RuntimeError as error:
            assert "modified by an inplace operation" in str(error)
            return
        unwritten = outcome(dataclasses.replace(program, late_write=None), program.function())
        gradients = slice(-len(make_inputs()) - 6, -len(make_inputs()))
        assert_as_eager(program, found[gradients], unwritten[gradients])
        return
    expected = outcome(program, program.function())
    assert_as_eager(program, outcome(program, compiled), expected)
    if program.late_write:
        assert_as_eager(program, outcome(program, compiled, unseen=True), expected)


def options_of(program):
    return OPTIONS | {k: v for name in program.plugins for k, v in PLUGINS[name].items()}


def is_valid(program):
    """Not if it writes to something that autograd has saved, for one."""
    try:
        outcome(dataclasses.replace(program, late_write=None), program.function())
    except RuntimeError:
        return False
    return True


@pytest.mark.gpu
@pytest.mark.timeout(0)
def test_a_random_program_matches_eager(compile_all, request, monkeypatch):
    monkeypatch.setattr(slow_link.SlowLink, "strict", True)
    slow_link.register()
    seen = collections.Counter()

    @seed(int(os.environ.get("FXGRAFT_SEED", "0")))
    @settings(
        max_examples=COUNT,
        database=None,
        deadline=None,
        phases=(Phase.explicit, Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    @example(WITH_EVERY_PLUGIN)
    def run(program):
        if not is_valid(program):
            reject()
        with fxgraft.record() as report:
            check(program, compile_all, options=options_of(program))
        acted = {r.plugin for r in report.remarks if r.status == "applied"}
        seen.update(["programs", *acted])
        if request.config.getoption("thorough") and ("shields" in acted or program.late_write):
            try:
                check(program, torch.compile)
            except Exception:
                seen["wrong under Inductor"] += 1

    run()
    print(dict(seen))
    assert {"budget", "chunking", "lazy", "patterns", "shields", "subclass"} <= set(seen)
