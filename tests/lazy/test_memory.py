"""With lazy logits, ordinary training code peaks well under the logits, with eager's gradients."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases.lazy_steps import STEPS, make_data, model, trained
from fxgraft.measure import peak_memory
from support.lazy import computed_for
from support.losses import assert_same

BATCH, LENGTH, WIDTH, VOCAB = 4, 512, 32, 16384
LIMIT = 0.4 * BATCH * LENGTH * VOCAB * 4
OPTIONS = {"enable": ["lazy"], "on_error": "raise"}


def observed(run, weights):
    for weight in weights:
        weight.grad = None
    logged = torch.tensor(run())
    gradients = [weight.grad for weight in weights]
    for weight in weights:
        weight.grad = None
    return logged, gradients


def check(run, eager, weights, eager_weights=None, tolerance=2e-5):
    with fxgraft.record() as report:
        ours = observed(run, weights)
        peak = peak_memory(run)
    print(f"{peak / 2**20:.1f} MiB\n{report}")
    assert peak <= LIMIT and not computed_for(report)
    assert_same(ours, observed(eager, eager_weights or weights), tolerance)


SLOW = {
    "squares_read_before_their_backward",
    "loss_read_before_its_backward",
    "hooks_that_read_no_value",
    "checkpointed_loss",
    "mask_after_a_soft_cap_beside_all_rows",
    "temperature_in_place",
    "a_function_that_passes_them_on",
    "writes_to_slices",
}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * (name in SLOW)) for name in STEPS]
)
def test_a_step(name, request):
    data, options = make_data(BATCH, LENGTH, WIDTH, VOCAB), dict(OPTIONS)
    if request.config.getoption("device") != "cpu":
        # A GPU's default chunk has at least 512 rows, which is a quarter of these.
        options["chunking.chunk_bytes"] = 128 * VOCAB * 4
    run = STEPS[name](partial(torch.compile, backend="fxgraft", options=options), data)
    check(run, STEPS[name](lambda function, **unused: function, data), data[:2])


def test_the_turns_of_a_loop_over_the_rows_share_their_scratch():
    """With a vocabulary this small, Inductor stores each turn's exponentials for a whole chunk."""
    data, logits = make_data(4, 256, 32, 2048), 1024 * 2048 * 4
    options = OPTIONS | {"lazy.min_bytes": logits, "chunking.chunk_bytes": logits // 16}
    wrap = partial(torch.compile, backend="fxgraft", options=options)
    run = STEPS["entropy_in_a_loop_whose_variables_stay"](wrap, data)
    run()
    assert peak_memory(run) <= 0.4 * logits


def test_label_smoothing_that_changes_at_each_step():
    x, w, _, y = make_data(BATCH, LENGTH, WIDTH, VOCAB)

    def step(forward, smoothing):
        loss = F.cross_entropy(forward(x, w).flatten(0, 1), y.flatten(), label_smoothing=smoothing)
        return trained(loss)

    forward = torch.compile(model, backend="fxgraft", options=OPTIONS)
    step(forward, 0.01), step(forward, 0.02)
    with torch.compiler.set_stance("fail_on_recompile"):
        for count in range(3, 11):
            step(forward, count / 100)
        check(partial(step, forward, 0.3), partial(step, model, 0.3), [x, w])


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    sizes = {"vocab_size": VOCAB, "n_embd": WIDTH, "n_layer": 1, "n_head": 2, "n_positions": LENGTH}
    return GPT2LMHeadModel(
        GPT2Config(bos_token_id=0, eos_token_id=0, use_cache=False, **sizes, **dropout)
    )


def own_loss(outputs, labels, num_items_in_batch=None):
    rows = outputs.logits[:, :-1].flatten(0, 1)
    return F.cross_entropy(rows, labels[:, 1:].flatten(), reduction="sum") / num_items_in_batch


TRAINERS = {
    "default": ({}, {}),
    "bf16": ({"bf16": True}, {}),
    "label smoothing": ({"label_smoothing_factor": 0.1}, {}),
    "compute_loss_func": ({}, {"compute_loss_func": own_loss}),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_stock_gpt2_under_trainer(name, tmp_path):
    """Its warning about ``loss_type`` breaks the graph between the head and the loss."""
    from transformers import Trainer, TrainingArguments

    settings, extras = TRAINERS[name]
    ids, eager = torch.randint(VOCAB, (BATCH, LENGTH)), gpt2()
    (ours := copy.deepcopy(eager)).compile(backend="fxgraft", options=OPTIONS)

    def step_of(model):
        arguments = TrainingArguments(str(tmp_path), use_cpu=True, report_to=[], **settings)
        trainer = Trainer(model, arguments, **extras)
        trainer.current_gradient_accumulation_steps = 1
        prepared, count = trainer.accelerator.prepare(model), torch.tensor(ids.numel())
        return lambda: trainer.training_step(
            prepared, {"input_ids": ids, "labels": ids}, count
        ).item()

    weights = (
        [model.lm_head.weight, model.transformer.h[0].mlp.c_fc.weight] for model in (ours, eager)
    )
    check(step_of(ours), step_of(eager), *weights, tolerance=3e-2 if name == "bf16" else 1e-4)
