"""The Triton kernels, and the functions that launch them. All arithmetic is in fp32."""

import contextlib

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS_PER_PROGRAM = 16


@triton.jit
def forward_kernel(x_ptr, weight_ptr, out_ptr, width, eps, BLOCK: tl.constexpr):
    """One program for each row."""
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    offsets = tl.program_id(0).to(tl.int64) * width + columns  # a tensor may pass 2**31 elements
    x = tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, inside, other=0.0).to(tl.float32)
    normed = x * tl.rsqrt(tl.sum(x * x, 0) / width + eps)
    # The pattern rounds to the input's dtype before it applies the weight.
    normed = normed.to(x_ptr.dtype.element_ty).to(tl.float32)
    tl.store(out_ptr + offsets, normed * weight, inside)


@triton.jit
def backward_kernel(
    grad_ptr,
    x_ptr,
    weight_ptr,
    dx_ptr,
    partial_ptr,
    rows,
    width,
    eps,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
):
    """One program for each ROWS rows. Each writes its own part of the weight's gradient.

    With n = x * rstd and g = grad * weight: dx = rstd * (g - n * mean(g * n)), dw = sum(grad * n).
    """
    program = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    weight = tl.load(weight_ptr + columns, columns < width, other=0.0).to(tl.float32)
    dweight = tl.zeros([BLOCK], tl.float32)
    for step in range(ROWS):
        row = program * ROWS + step
        if row < rows:
            inside, offsets = columns < width, row * width + columns
            x = tl.load(x_ptr + offsets, inside, other=0.0).to(tl.float32)
            grad = tl.load(grad_ptr + offsets, inside, other=0.0).to(tl.float32)
            rstd = tl.rsqrt(tl.sum(x * x, 0) / width + eps)
            normed, inner = x * rstd, grad * weight
            dx = rstd * (inner - normed * (tl.sum(inner * normed, 0) / width))
            tl.store(dx_ptr + offsets, dx, inside)
            dweight += grad * normed
    tl.store(partial_ptr + program * width + columns, dweight, columns < width)


def forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, weight, width = x.contiguous(), weight.contiguous(), x.shape[-1]
    out = x.new_empty(x.shape, dtype=torch.promote_types(x.dtype, weight.dtype))
    with _device_of(x):
        forward_kernel[(x.numel() // width,)](x, weight, out, width, eps, **_launch(width))
    return out


def backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    grad, x, weight, width = grad.contiguous(), x.contiguous(), weight.contiguous(), x.shape[-1]
    rows = x.numel() // width
    programs = triton.cdiv(rows, ROWS_PER_PROGRAM)
    # Summed afterwards, because atomic adds would make the result vary from run to run.
    dx, partial = x.new_empty(x.shape), x.new_empty(programs, width, dtype=torch.float32)
    with _device_of(x):
        backward_kernel[(programs,)](
            grad, x, weight, dx, partial, rows, width, eps, ROWS=ROWS_PER_PROGRAM, **_launch(width)
        )
    return dx, partial.sum(0)


def _launch(width: int) -> dict[str, int]:
    block = triton.next_power_of_2(width)
    return {"BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


def _device_of(x: Tensor) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current device, wherever its arguments are."""
    return torch.cuda.device(x.device) if x.is_cuda else contextlib.nullcontext()
