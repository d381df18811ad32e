"""Runs a program under eager, plain Inductor and fxgraft.

A program is a function of ``compile_``, which stands for ``torch.compile``. It returns its results.
"""

from functools import partial

import pytest
import torch
from torch.utils import _pytree as pytree

import fxgraft
from cases.inductor_faults import shift_into

NEEDS_EVERY_SHIELD = "2.13"
"""Another tested torch may have mended a fault. When none has it any more, delete its shield."""


def results(program, compile_):
    torch.compiler.reset()
    torch.manual_seed(0)
    return pytree.tree_leaves(program(compile_))


def eager(fn, **unused):
    return fn


def shielded(**options):
    return partial(torch.compile, backend="fxgraft", options={"on_error": "raise"} | options)


def assert_right(program, **options):
    """Returns the messages of the shields."""
    with fxgraft.record() as report:
        found = results(program, shielded(**options))
    torch.testing.assert_close(found, results(program, eager), rtol=1e-4, atol=1e-5)
    return [remark.message for remark in report.remarks if remark.plugin == "shields"]


def assert_mended(program, remark):
    """Plain Inductor is wrong, fxgraft is right, and a shield says so."""
    messages = assert_right(program)
    if torch.__version__.startswith(NEEDS_EVERY_SHIELD):
        assert any(remark in message for message in messages)
        found, expected = results(program, torch.compile), results(program, eager)
        with pytest.raises(AssertionError, match=r"not (close|equal)"):
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def on_buffers(code, *, training=False):
    """The program that runs ``code`` on the matrices x, y and w and the permutation i.

    It then writes to each result, which shows the memory that they share.
    """
    scope = {"torch": torch, "shift_into": shift_into}
    exec(f"def fn(x, y, w, i): {code}", scope)

    def program(compile_):
        x, y, w = torch.randn(3, 20, 20).unbind()
        inputs = x.clone(), y.clone(), w.clone().requires_grad_(training), torch.randperm(20)
        returned = compile_(scope["fn"])(*inputs)
        outputs = [t for t in pytree.tree_leaves(returned) if t is not None]
        if training:
            outputs[0].sum().backward()
        for step, output in enumerate(outputs, start=1):
            output.detach().add_(step)
        return inputs, outputs, [inputs[2].grad] * training

    return program


def slow(*cases):
    return [pytest.param(case, marks=pytest.mark.thorough) for case in cases]
