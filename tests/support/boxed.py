"""The real backend, with every stage and the partitioner, and no code generation."""

import pytest
import torch
from torch._inductor import compile_fx
from torch._inductor.virtualized import V

import fxgraft
from fxgraft.inductor import kernels


@pytest.fixture
def no_codegen(monkeypatch):
    def inner(gm, inputs, is_inference=False, **unused):
        with V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            compile_fx._recursive_post_grad_passes(gm, is_inference=is_inference)
        gm.recompile()

        def run(args):
            return gm(*args)

        run._boxed_call = True
        return run

    monkeypatch.setattr(compile_fx, "compile_fx_inner", inner)
    monkeypatch.setattr(kernels.RowKernel, "prepare", lambda self, *_: self._fn)


def step(fn, *inputs, dynamic=None, **options):
    """Compile and run ``fn``, and its backward if it has one. Returns the result and remarks."""
    with fxgraft.record() as report:
        result = torch.compile(fn, backend="fxgraft", dynamic=dynamic, options=options)(*inputs)
        loss = result[0] if isinstance(result, tuple) else result
        if loss.requires_grad:
            loss.sum().backward()
    return result, report.remarks
