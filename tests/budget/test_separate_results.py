"""Results that eager keeps apart share no memory, whichever built-ins rewrite the graph."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from support.losses import assert_same

ROWS, WIDTH, VOCAB = 64, 8, 136
LABELS = torch.arange(ROWS)


def two_biases(x, w, v, b, c):
    return [(F.linear(x, w, b) + F.linear(x.sin(), v, c)).tanh()]


def views_of_equal_values(x, w, v, b, c):
    return [(x @ w.T).view(-1), (x @ w.T).T, (x * 2)[1:], (x * 2)[1:]]


def equal_weight_gradients(x, w, v, b, c):
    return [(x @ w.T + x @ v.T).tanh()]


def equal_gradients_of_a_loss(x, w, v, b, c):
    return [F.cross_entropy(F.linear(x, w, b) + F.linear(x, v, c), LABELS)]


def equal_losses(x, w, v, b, c):
    logits = F.linear(x, w, b) + c
    rows = [logits.logsumexp(1), logits.logsumexp(1)]
    return [F.cross_entropy(logits, LABELS), F.cross_entropy(logits, LABELS), *rows]


def copies_of_logits(x, w, v, b, c):
    logits = x @ w.T
    return [F.cross_entropy(logits, LABELS), logits, logits.clone(), x @ w.T]


def copies_of_equal_values(x, w, v, b, c):
    return [(x @ w.T).clone(), (x @ w.T).clone(), torch.cat([x @ v.T]), torch.cat([x @ v.T])]


def checkpointed_biases(x, w, v, b, c):
    return checkpoint(two_biases, x, w, v, b, c, use_reentrant=False)


PROGRAMS = [
    two_biases,
    views_of_equal_values,
    equal_weight_gradients,
    equal_gradients_of_a_loss,
    equal_losses,
    copies_of_logits,
    copies_of_equal_values,
    checkpointed_biases,
]
CHUNKED = {"chunking.chunk_bytes": 7 * VOCAB * 4}
OPTIONS = {
    "budget": {"budget.peak": "min"},
    "chunking": CHUNKED,
    "recompute": CHUNKED | {"chunking.strategy": "recompute"},
}


def leaves():
    shapes = [(ROWS, WIDTH), (VOCAB, WIDTH), (VOCAB, WIDTH), (VOCAB,), (VOCAB,)]
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def results(program, inputs):
    outputs = program(*inputs)
    total = sum(output.sin().sum() for output in outputs)
    return [*outputs, *torch.autograd.grad(total, inputs, allow_unused=True)]


def sharing(tensors):
    places = {i: t.untyped_storage().data_ptr() for i, t in enumerate(tensors) if t is not None}
    return {(i, j) for i, j in itertools.combinations(places, 2) if places[i] == places[j]}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("program", PROGRAMS)
def test_outputs_and_gradients_share_no_more_than_in_eager(no_codegen, program, options):
    inputs, options = leaves(), OPTIONS[options] | {"on_error": "raise"}
    actual = results(torch.compile(program, backend="fxgraft", options=options), inputs)
    expected = results(program, inputs)
    assert_same(actual, expected, 1e-4)
    assert sharing([*actual, *inputs]) <= sharing([*expected, *inputs])


def test_equal_gradients_accumulate_apart_under_a_budget():
    def accumulated(program):
        torch.manual_seed(0)
        inputs = leaves()
        for _ in range(2):
            program(*inputs)[0].sum().backward()
        return [leaf.grad for leaf in inputs]

    compiled = torch.compile(two_biases, backend="fxgraft", options={"budget.peak": "min"})
    assert_same(accumulated(compiled), accumulated(two_biases))
