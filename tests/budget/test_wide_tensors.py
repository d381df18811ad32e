"""A wide tensor is chunked if it ends in a loss. Under a budget, any other runs in parts."""

import pytest
import torch

from cases.wide_programs import LOSSES, WIDE
from fxgraft.measure import peak_memory
from support.losses import assert_same

ROWS, DIM, VOCAB = 2048, 16, 2048
LARGE = 4 * ROWS * VOCAB
_LOSSES = ["symmetric_ranking", "max_pooled_logits", "masked_assignment", "diagonal_positives"]


@pytest.mark.parametrize("name", [*WIDE, *_LOSSES, "project_then_select"])
def test_the_peak_is_a_fraction_of_the_wide_tensor(name):
    fn, inputs = (WIDE | LOSSES)[name](ROWS, DIM, VOCAB)
    options = {"budget.peak": "6MiB"} if name in WIDE else {"chunking.chunk_bytes": "512KiB"}

    def step(fn):
        loss = fn(*inputs)
        return loss, torch.autograd.grad(loss, [x for x in inputs if x.requires_grad])

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(fn, backend="fxgraft", options=options | {"on_error": "raise"})
        assert_same(step(compiled), step(fn), 1e-4)
        assert peak_memory(lambda: step(compiled)) <= 0.4 * LARGE


def test_default_options_chunk_a_softmax_along_both_dimensions():
    fn, inputs = LOSSES["symmetric_ranking"](2 * ROWS, DIM, 2 * VOCAB)
    compiled = torch.compile(fn, backend="fxgraft")
    gradients = [torch.autograd.grad(f(*inputs), inputs) for f in (compiled, fn)]
    assert_same(*gradients, 1e-4)
    assert peak_memory(lambda: torch.autograd.grad(compiled(*inputs), inputs)) <= 0.4 * 4 * LARGE


def test_inference_runs_in_parts_too():
    fn, inputs = WIDE["gated_mlp"](ROWS, DIM, VOCAB)
    compiled = torch.compile(fn, backend="fxgraft", options={"budget.peak": "6MiB"})
    with torch.no_grad():
        assert_same(compiled(*inputs), fn(*inputs), 1e-4)
        assert peak_memory(lambda: compiled(*inputs)) <= 0.4 * LARGE
