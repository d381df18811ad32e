"""What only a GPU can show: synchronisations, CUDA graphs and the device's own matmuls."""

import warnings

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases.loss_heads import HEADS, run
from fxgraft.measure import peak_memory
from support.losses import assert_same

pytestmark = pytest.mark.gpu
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
OPTIONS = {"chunking.chunk_bytes": "1MiB", "on_error": "raise"}


def synchronisations(step):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@needs_cuda
@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("ignore_index", {}, 1),
        ("dpo", {}, 1),
        ("ignore_index", {"chunking.skip_rows": False}, 0),
        ("logits_returned", {}, 0),
    ],
)
def test_a_step_waits_for_the_device_at_most_once(name, options, expected):
    with torch.device("cuda"):
        module, inputs = HEADS[name](1024, 16, 4104)
    call = torch.compile(module, backend="fxgraft", options=OPTIONS | options)
    assert_same(run(module, inputs, call), run(module, inputs), 1e-4)
    assert synchronisations(lambda: run(module, inputs, call)) == expected


@needs_cuda
@pytest.mark.parametrize("returns_logits", [False, True])
def test_cuda_graphs_are_recorded_once(returns_logits, monkeypatch):
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager

    def loss(x, inner, weight, labels):
        logits = (x @ inner).tanh() @ weight.T
        return F.cross_entropy(logits, labels), logits if returns_logits else None

    recordings, record = [], CUDAGraphTreeManager.record_function
    monkeypatch.setattr(
        CUDAGraphTreeManager, "record_function", lambda *a: (recordings.append(1), record(*a))[1]
    )
    monkeypatch.setenv("FXGRAFT_OPTIONS", "chunking.chunk_bytes=1MiB, on_error=raise")
    call, counts, clutter = torch.compile(loss, backend="fxgraft", mode="reduce-overhead"), [], []
    weights = [torch.nn.Parameter(torch.randn(n, 16, device="cuda") / 4) for n in (16, 4104)]
    for _ in range(8):
        x, labels = torch.randn(1024, 16, device="cuda"), torch.arange(1024, device="cuda")
        torch.compiler.cudagraph_mark_step_begin()
        found = torch.autograd.grad(call(x, *weights, labels)[0], weights)
        assert_same(found, torch.autograd.grad(loss(x, *weights, labels)[0], weights), 1e-4)
        clutter += [torch.empty_like(x), torch.empty_like(weights[1])]  # moves the loop's results
        counts.append(len(recordings))
    assert 0 < counts[2] == counts[-1]


@pytest.mark.skipif("config.getoption('device') == 'cpu'", reason="no GPU, real or simulated")
def test_the_claimed_saving_is_the_measured_one():
    def loss(x, weight, labels):
        return F.cross_entropy((x @ weight.T).float(), labels)

    x, weight = (torch.randn(n, 256).bfloat16() / 4 for n in (2048, 32001))
    inputs = x.requires_grad_(), weight.requires_grad_(), torch.arange(2048)
    peaks, results = [], []
    with fxgraft.record() as report:
        # Whether Inductor pads an odd vocabulary, in copies of the weight, depends on a timing.
        for backend, options in {"inductor": {"shape_padding": False}, "fxgraft": {}}.items():
            call = torch.compile(loss, backend=backend, options=options)

            def step(call=call):
                return torch.autograd.grad(call(*inputs), inputs[:2])

            results.append(step())
            peaks.append(peak_memory(step))
    assert_same(*results, 1e-2)
    [remark] = report.remarks
    assert peaks[1] <= 0.85 * peaks[0]
    assert remark.data["saved_bytes"] == pytest.approx(peaks[0] - peaks[1], abs=0.1 * peaks[0])
