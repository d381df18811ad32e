"""The ops against autograd: through the kernels, and through the PyTorch path."""

import os
import subprocess
import sys

import pytest
import torch

from fxgraft_acme import ops
from fxgraft_acme.patterns import rms_norm

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
TOLERANCE = {F32: 1e-5, F16: 4e-3, BF16: 4e-2}


@pytest.fixture(params=["triton", "pytorch"])
def path(request, monkeypatch, device):
    if request.param == "pytorch":
        monkeypatch.setattr(ops, "_HAS_TRITON", False)
        return
    pytest.importorskip("triton")
    if not ops.can_use_triton(torch.ones(1, device=device)):
        pytest.skip("the kernels cannot run on this device")
    monkeypatch.delattr(ops, "_normalize")  # so that the other path cannot stand in


def assert_matches_autograd(x, weight, eps=1e-3):
    x, weight = x.requires_grad_(), weight.requires_grad_()
    actual, expected = ops.rms_norm(x, weight, eps), rms_norm(x, weight, eps)
    grad = torch.randn_like(expected)
    outcomes = [(out, *torch.autograd.grad(out, (x, weight), grad)) for out in (actual, expected)]
    tolerance = max(TOLERANCE[x.dtype], TOLERANCE[weight.dtype])
    for ours, theirs in zip(*outcomes, strict=True):
        size = max(theirs.abs().max().item(), 1) if theirs.numel() else 0
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * size)


@pytest.mark.usefixtures("path")
@pytest.mark.parametrize("shape", [(8,), (5, 1), (37, 100), (2, 3, 64), (3, 4097)])
@pytest.mark.parametrize("dtypes", [(F32, F32), (F16, F16), (BF16, BF16), (BF16, F32)])
def test_values_and_gradients_match_autograd(shape, dtypes, device):
    torch.manual_seed(0)
    x = torch.randn(shape, dtype=dtypes[0], device=device)
    assert_matches_autograd(x, torch.randn(shape[-1], dtype=dtypes[1], device=device))


@pytest.mark.usefixtures("path")
def test_strided_inputs(device):
    x, weight = torch.randn(24, 6, device=device), torch.randn(48, device=device)
    assert_matches_autograd(x.T, weight[::2])


@pytest.mark.usefixtures("path")
def test_large_fp16_values_do_not_overflow(device):
    x = torch.full((2, 16), 6e4, dtype=F16, device=device)
    assert_matches_autograd(x, torch.ones(16, dtype=F16, device=device))


def test_no_rows(device):
    assert_matches_autograd(torch.ones(0, 8, device=device), torch.ones(8, device=device))


def test_a_weight_of_another_length_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        ops.rms_norm(torch.ones(2, 8), torch.ones(4), 1e-6)


@pytest.mark.usefixtures("path")
def test_the_ops_are_registered_correctly(device):
    x, weight = torch.randn(4, 8, device=device), torch.randn(8, device=device)
    torch.library.opcheck(ops.rms_norm_backward, (torch.randn_like(x), x, weight, 1e-6))
    torch.library.opcheck(ops.rms_norm, (x.requires_grad_(), weight.requires_grad_(), 1e-6))


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fxgraft_acme import kernels

scalars = {"partial_ptr": "*fp32", "rows": "i32", "width": "i32", "eps": "fp32"}
for kernel in (kernels.forward_kernel, kernels.backward_kernel):
    sizes = {"BLOCK": 4096, "ROWS": kernels.ROWS_PER_PROGRAM}
    constants = {name: size for name, size in sizes.items() if name in kernel.arg_names}
    for pointer in ("*fp32", "*fp16", "*bf16"):
        types = scalars | dict.fromkeys(constants, "constexpr")
        signature = {name: types.get(name, pointer) for name in kernel.arg_names}
        source = ASTSource(kernel, signature, constants)
        binary = triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": 8})
        print(".target sm_90" in binary.asm["ptx"] and len(binary.asm["cubin"]) > 0)
"""


def test_the_kernels_compile_for_sm_90(tmp_path):
    """This needs no GPU, but a process of its own, in which the interpreter is off."""
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True
    )
    assert done.stdout.split() == ["True"] * 6, done.stderr
