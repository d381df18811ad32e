"""Random programs with every built-in on, against eager.

FXGRAFT_PROGRAMS sets how many, and FXGRAFT_SEED which. Under --thorough they go through Inductor.
"""

import collections
import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, reject, seed, settings
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import _pytree as pytree

import fxgraft
from support.programs import VOCAB, make_inputs, programs

COUNT = int(os.environ.get("FXGRAFT_PROGRAMS", "20"))
OPTIONS = {"chunking.chunk_bytes": 3 * VOCAB * 4}


def outcome(program, fn):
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
        total = outputs[0] * -2.5 + (outputs[-1].cos().mean() if len(outputs) > 2 else 0)
        gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    flat = pytree.tree_leaves((outputs, gradients, inputs))
    return [[t.a, t.b] if isinstance(t, TwoTensor) else t for t in flat]


def assert_as_eager(program, found, expected):
    tolerance = 3e-2 if "bfloat16" in program.source else 2e-4
    for actual, wanted in zip(found, expected, strict=True):
        if isinstance(actual, list) != isinstance(wanted, list):  # a gradient of zeros may be plain
            actual, wanted = (t if isinstance(t, list) else [t, t] for t in (actual, wanted))
        scale = max(
            (t.abs().max().item() for t in pytree.tree_leaves(wanted) if t is not None), default=0
        )
        torch.testing.assert_close(actual, wanted, rtol=0, atol=tolerance * max(scale, 0.1))


@pytest.mark.gpu
@pytest.mark.timeout(0)
def test_a_random_program_matches_eager(compile_all):
    seen = collections.Counter()

    def check(program, expected, compile_, **kwargs):
        torch.compiler.reset()
        compiled = compile_(program.function(), dynamic=program.dynamic, **kwargs)
        assert_as_eager(program, outcome(program, compiled), expected)

    @seed(int(os.environ.get("FXGRAFT_SEED", "0")))
    @settings(
        max_examples=COUNT,
        database=None,
        deadline=None,
        phases=(Phase.generate, Phase.shrink),
        suppress_health_check=list(HealthCheck),
    )
    @given(programs())
    def run(program):
        try:
            expected = outcome(program, program.function())
        except RuntimeError:  # such as a write to something that autograd has saved
            reject()
        try:
            with fxgraft.record() as report:
                check(program, expected, compile_all, options=OPTIONS)
        except Exception:
            try:
                check(program, expected, torch.compile)
            except Exception as error:
                print(f"Inductor fails too: {str(error)[:200]}{program}")
                seen["wrong under Inductor too"] += 1
                reject()
            raise
        seen["programs"] += 1
        seen.update({r.plugin for r in report.remarks if r.status == "applied"})

    run()
    print(dict(seen))
    assert seen["wrong under Inductor too"] <= COUNT / 5
    assert {"chunking", "patterns", "subclass"} <= set(seen)
