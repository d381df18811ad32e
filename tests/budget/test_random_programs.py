"""Random programs fit their budget or say truly what they need, and never exceed Inductor."""

import os
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, reject, seed, settings
from hypothesis import strategies as st

from cases import slow_link
from support.budgets import assert_fits_or_says_what_it_needs, budgeted, measured
from support.programs import make_inputs, programs


def step_of(program, fn):
    inputs = make_inputs()
    leaves = [tensor for tensor in inputs if tensor.requires_grad]

    def step():
        with (
            torch.set_grad_enabled(program.kind != "inference"),
            torch._dynamo.config.patch(trace_autograd_ops=program.kind == "whole step"),
        ):
            outputs = fn(*inputs)
        if program.kind == "training":
            torch.autograd.grad(outputs[0], leaves, allow_unused=True)

    return step


def peak_and_remarks(program, compile_):
    torch.compiler.reset()
    _, remarks, peak = measured(step_of(program, compile_(program.function())))
    return peak, remarks


def check(program, share):
    inductor, _ = peak_and_remarks(program, lambda f: torch.compile(f, dynamic=program.dynamic))
    compile_ = partial(budgeted, peak=f"{share}%", dynamic=program.dynamic)
    peak, remarks = peak_and_remarks(program, compile_)
    assert_fits_or_says_what_it_needs(peak, share / 100 * inductor, remarks)
    if peak > inductor:  # the copies that give eager's values, or a rewrite that saves time
        options = {"disable": ["shields", "patterns"]}
        assert peak_and_remarks(program, partial(compile_, **options))[0] <= inductor


def is_suited(program):
    """A write that autograd refuses makes a program invalid."""
    try:
        step_of(program, program.function())()
    except RuntimeError:
        return False
    return program.kind != "subclass"


@pytest.mark.thorough
@pytest.mark.timeout(0)
def test_a_random_program_fits_or_says_what_it_needs():
    slow_link.register()

    @seed(int(os.environ.get("FXGRAFT_SEED", "0")))
    @settings(
        max_examples=int(os.environ.get("FXGRAFT_PROGRAMS", "30")),
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(programs(), st.sampled_from([40, 60]))
    def run(program, share):
        if not is_suited(program):
            reject()
        check(program, share)

    run()
