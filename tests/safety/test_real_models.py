"""Published architectures with every plugin on, against eager and against Dynamo's own count."""

import copy
import itertools
import re

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor.exc import InductorError

import fxgraft
from cases.real_models import MODELS, VOCAB, WITHOUT_VOCABULARY
from support.losses import strategies

OPTIONS = {"chunking.chunk_bytes": 8 * VOCAB * 4}
SHAPES = {"static": [(3, 14), (3, 14)], "dynamic": [(5, 14), (7, 19), (6, 11)]}
# A quick run takes each model in one way. Dynamic shapes take ten times as long to trace.
QUICK = dict.fromkeys(MODELS, ("training", "static")) | {"gpt2": ("training", "dynamic")}
QUICK |= dict.fromkeys(("gemma", "mixtral", "vit"), ("inference", "static"))
CASES = [
    pytest.param(name, *way, marks=() if way == QUICK[name] else pytest.mark.thorough)
    for name in MODELS
    for way in itertools.product(("training", "inference"), SHAPES)
]


def steps(model, call, batches):
    """What each batch gives: the loss, the logits, the gradients and the buffers."""
    results = []
    for batch in batches:
        model.zero_grad()
        with torch.set_grad_enabled(model.training):
            output = call(**batch)
        if model.training:
            (output.loss * -2.5).backward()
        gradients = {name: p.grad for name, p in model.named_parameters()}
        buffers = {name: b.clone() for name, b in model.named_buffers()}
        results.append((output.loss.detach(), output.logits.detach(), gradients, buffers))
    return results


def captured(model, compile_, batches, **kwargs):
    """The results, and how many graphs and graph breaks it took to get them."""
    model = copy.deepcopy(model)
    torch.compiler.reset()
    counters.clear()
    results = steps(model, compile_(model, **kwargs), batches)
    return results, (counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()))


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "task", "shapes"), CASES)
def test_a_model_matches_eager_with_no_extra_graph(compile_all, name, task, shapes, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # it would hide a small error
    build, make_batch = MODELS[name]
    model = build().train(task == "training")
    batches = [make_batch(*shape) for shape in SHAPES[shapes]]
    dynamic = shapes == "dynamic"
    try:
        with fxgraft.record() as report:
            found, counts = captured(model, compile_all, batches, options=OPTIONS, dynamic=dynamic)
    except InductorError as error:  # as torch 2.13 raises for T5 on CUDA
        with pytest.raises(InductorError, match=re.escape(str(error.inner_exception))):
            captured(model, torch.compile, batches, dynamic=dynamic)
        pytest.skip(f"Inductor alone raises the same: {error.inner_exception}")
    if counts != (1, 0):  # else nothing could do better
        _, inductors = captured(model, compile_all, batches, options={"only": []}, dynamic=dynamic)
        assert counts[0] <= inductors[0] and counts[1] <= inductors[1]

    torch.testing.assert_close(found, steps(model, model, batches), rtol=2e-4, atol=2e-4)
    assert "failed" not in {remark.status for remark in report.remarks}
    assert bool(strategies(report)) == (name not in WITHOUT_VOCABULARY), report
