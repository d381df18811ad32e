"""A fused reduction over transposed rows, which Inductor's C++ backend gets wrong."""

import pytest
import torch

import fxgraft
from fxgraft.inductor.kernels import RowKernel


def centred(a, b):
    y = (a * b.T).exp()
    return y - b.T * y.sum(1, keepdim=True)


def as_a_row_kernel(a, b):
    kernel, zeros = RowKernel(lambda zeros, a, b: [centred(a, b) + zeros[0]]), torch.zeros(2, 1)
    return kernel.prepare([zeros], [a, b])(zeros, a, b)[0]


COMPILERS = {
    "backend": lambda: torch.compile(centred, backend="fxgraft"),
    "inductor_config": lambda: torch.compile(centred, options=fxgraft.inductor_config()),
    "kernel": lambda: as_a_row_kernel,
}


@pytest.mark.seam
@pytest.mark.parametrize("how", COMPILERS)
def test_each_row_has_its_own_scratch(how):
    a, b = torch.rand(32, 64), torch.rand(64, 32)
    torch.testing.assert_close(COMPILERS[how]()(a, b), centred(a, b), rtol=1e-4, atol=1e-4)
