"""What ``test_simulated_gpu`` runs on the simulated device. Each returns facts as JSON values."""

import contextlib
import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import config

import fxgraft
from cases.loss_heads import HEADS, run
from fxgraft.inductor import kernels as row_kernels
from fxgraft.testing import plugin
from support.losses import relative_error, strategies
from support.simulated_gpu import device, kernels

warnings.filterwarnings("error", "fxgraft runs")
ODD_VOCABULARY = 301


def against_eager(names):
    """80 rows in chunks of 32 or fewer, interpreted."""
    facts = {}
    for name in names:
        torch.compiler.reset()
        device.clear_logs()
        module, inputs = HEADS[name](80, 8, ODD_VOCABULARY)
        options = {"chunking.chunk_bytes": 35 * ODD_VOCABULARY * 4, "on_error": "raise"}
        with fxgraft.record() as report:
            call = torch.compile(module, backend="fxgraft", options=options)
            outputs, gradients = run(module, inputs, call, -2.5)
        expected, exact = run(module, inputs, upstream=-2.5)
        pairs = zip([*outputs, *gradients.values()], [*expected, *exact.values()], strict=True)
        facts[name] = {
            "strategies": strategies(report),
            "error": max(relative_error(*pair) for pair in pairs),
            "realigned": [*device.realigned],
            "kernels": len(kernels.launched),
        }
    return facts


def odd_head():
    """GPT-2's head, with a bias and with the user's own Inductor option. No kernel runs."""

    def loss(x, weight, bias, labels):
        return F.cross_entropy(F.linear(x, weight, bias).float(), labels)

    seen = []

    @device.around(row_kernels, "_trace_and_compile")
    def compile_kernel(compile_, *arguments):
        seen.append(config.triton.max_tiles)
        return compile_(*arguments)

    shapes = (8190, 768), (50257, 768), (50257,)
    leaves = [torch.empty(s, dtype=torch.bfloat16, requires_grad=True) for s in shapes]
    options = {"inductor": {"triton.max_tiles": 1}, "chunking.skip_rows": False}
    call = torch.compile(loss, backend="fxgraft", options=options)
    torch.autograd.grad(call(*leaves, torch.zeros(8190).long()), leaves)
    return {
        "addresses": sorted({address % 16 for p in device.products for address, _, _ in p}),
        "strides": sorted({max(strides) % 8 for p in device.products for _, _, strides in p}),
        "realigned": device.realigned,
        "kernel_is_padded": any("50304" in kernel.source for kernel in kernels.launched),
        "built": [len(kernel.accesses_on_sm90()) for kernel in set(kernels.launched)],
        "max_tiles": seen[0],
    }


def stray_reader_of_spared_zeros():
    """A pass expects a zero gradient, and leaves Inductor's kernels to read it."""

    def spare(gm, ctx):
        ctx.expect_zero_gradient(gm.graph.find_nodes(op="placeholder")[-1])
        ctx.remark("applied", "spared")

    def fn(x):
        return x.sum(), x * 3

    x, sparing = torch.ones(64, requires_grad=True), plugin("p", fxgraft.Pass("p", spare, "joint"))
    call = torch.compile(fn, backend="fxgraft", options={"plugins": [sparing]})
    uses = (lambda total, _: total, lambda total, tripled: total + tripled.sum())
    return [torch.autograd.grad(use(*call(x)), x)[0].unique().tolist() for use in uses]


def gpu_tests(file):
    """Runs the file's tests that ``make gpu`` runs. Returns pytest's exit code and its output."""
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu", "--device", "simulated"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        return int(pytest.main([*options, file])), output.getvalue()
