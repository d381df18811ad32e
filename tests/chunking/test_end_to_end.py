"""Chunked losses through Inductor: values, measured memory, caching and training."""

import json
import uuid

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters

import fxgraft
from cases.loss_heads import HEADS, TRAPS, run
from fxgraft.measure import MIB, peak_memory
from support.losses import assert_matches_eager, assert_same, strategies

ROWS, DIM, VOCAB = 1024, 16, 4104
LOGITS = ROWS * VOCAB * 4
OPTIONS = {"chunking.chunk_bytes": "512KiB", "on_error": "raise"}
QUICK = ("shifted_logits", "kl_distillation", "dpo")

pytestmark = pytest.mark.filterwarnings("error:fxgraft runs a chunked loss unfused")


def compiled(fn, **kwargs):
    return torch.compile(fn, backend="fxgraft", options=OPTIONS, **kwargs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.thorough)
        for name in [*HEADS, "grad_amax"]
    ],
)
def test_a_head_never_holds_its_logits(name):
    module, inputs = (HEADS | TRAPS)[name](ROWS, DIM, VOCAB)
    call = compiled(module)
    assert_matches_eager(name, module, inputs, call)
    returned = LOGITS if name == "hf_llama" or "logits_returned" in name else 0
    assert peak_memory(lambda: run(module, inputs, call)) <= 0.3 * LOGITS + returned


def test_default_options_hold_one_chunk_and_the_gradients():
    module, inputs = HEADS["plain_ce"](4096, 256, 32768)
    call = torch.compile(module, backend="fxgraft")
    assert_same(run(module, inputs, call, -2.5), run(module, inputs, upstream=-2.5))
    assert peak_memory(lambda: run(module, inputs, call)) <= 72 * MIB


@pytest.mark.gpu
def test_new_row_counts_stay_chunked_with_one_recompile_and_flat_memory():
    module, _ = HEADS["plain_ce"](ROWS, DIM, VOCAB)
    call, peaks = compiled(module), {}
    counters.clear()
    with fxgraft.record() as report:
        for rows in (ROWS, 500, 63, 2, 32, 4000):
            inputs = HEADS["plain_ce"](rows, DIM, VOCAB)[1]
            assert_same(run(module, inputs, call, 0.25), run(module, inputs, upstream=0.25))
            peaks[rows] = peak_memory(lambda i=inputs: run(module, i, call)) - inputs[0].nbytes
    assert strategies(report) == ["deferred scale"] * 2 and counters["stats"]["unique_graphs"] == 2
    assert peaks[4000] - peaks[500] <= 3500 * 48  # a label, a weight, a loss: a few numbers a row


@pytest.mark.gpu
@pytest.mark.parametrize(
    "use",
    [
        lambda loss, z: loss + z.square().mean(),
        lambda loss, z: z[0].sum(),
        lambda loss, z: loss + 0 * z.sum(),
        lambda loss, z: loss.div_(4),
    ],
    ids=["both", "logits alone", "explicit zeros", "loss changed in place"],
)
def test_returned_logits_stay_differentiable(use):
    module, inputs = HEADS["logits_returned"](ROWS, DIM, VOCAB)
    leaves = [inputs[0], module.proj.weight]
    grads = [torch.autograd.grad(use(*f(*inputs)), leaves) for f in (compiled(module), module)]
    assert_same(*grads)


@pytest.mark.seam
def test_unused_logits_cost_no_matmul_in_the_backward():
    module, inputs = HEADS["logits_returned"](ROWS, DIM, VOCAB)
    loss, _ = compiled(module)(*inputs)
    with torch.profiler.profile() as profiled:
        loss.backward()
    names = {event.name for event in profiled.events()}
    assert "fxgraft_chunking::redo" in names
    assert not [name for name in names if "mm" in name or "linear" in name]


@pytest.mark.parametrize("name", ["plain_ce", "logits_returned", "dpo"])
def test_a_second_backward_is_right(name):
    module, inputs = HEADS[name](ROWS, DIM, VOCAB)
    outputs = compiled(module)(*inputs)
    loss = outputs[0] if isinstance(outputs, tuple) else outputs
    for upstream in (0.25, -2.5):
        [grad] = torch.autograd.grad(loss, inputs[0], torch.tensor(upstream), retain_graph=True)
        assert_same(grad, run(module, inputs, upstream=upstream)[1]["input0"])


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_never_holds_its_logits(mode):
    module, inputs = HEADS["accuracy_returned"](ROWS, DIM, VOCAB)
    call = compiled(module)
    with mode():
        assert_same(call(*inputs), module(*inputs))
        assert peak_memory(lambda: call(*inputs)) <= 0.1 * LOGITS


@pytest.mark.seam
def test_a_whole_training_step_in_one_graph_is_chunked():
    def step(x, weight, y):
        loss = F.cross_entropy(x @ weight.T, y)
        return loss.detach(), *torch.autograd.grad(loss, (x, weight))

    module, (x, y) = HEADS["plain_ce"](ROWS, DIM, VOCAB)
    inputs = x, module.proj.weight, y
    with torch._dynamo.config.patch(trace_autograd_ops=True), fxgraft.record() as report:
        call = compiled(step, fullgraph=True)
        assert_same(call(*inputs), step(*inputs))
        assert peak_memory(lambda: call(*inputs)) <= 0.1 * LOGITS
    assert strategies(report) == ["single pass"]


@pytest.mark.thorough
def test_a_second_process_is_chunked_from_the_cache(site):
    script = """
        import json, sys, torch, fxgraft
        from torch._dynamo.utils import counters
        from fxgraft.measure import peak_memory

        torch.manual_seed(0)
        x, w = torch.randn(1024, 16), torch.randn(4104, 16, requires_grad=True)

        def model(x, w):
            with torch.fx.traceback.annotate({"unique": UNIQUE}):
                logits = x @ w.T
            return logits.logsumexp(-1).mean(), logits

        def step():
            loss, logits = call(x, w)
            return torch.autograd.grad(loss, w)[0].norm().item()

        call = torch.compile(model, backend="fxgraft")
        with fxgraft.record() as report:
            norm = step()
        remarks = [[r.status, r.cached] for r in report.remarks]
        misses = counters["inductor"]["fxgraph_cache_miss"]
        print(json.dumps([norm, peak_memory(step), remarks, misses]))
    """.replace("UNIQUE", repr(uuid.uuid4().hex))
    cold, warm = (
        json.loads(site.run(script, FXGRAFT_OPTIONS="chunking.chunk_bytes=512KiB")) for _ in "ab"
    )
    assert cold[2] == [["applied", False]]
    assert warm == [*cold[:2], [["applied", True]], 0] and warm[1] <= 1.2 * LOGITS
