"""A custom op with a ``propagate_chunk`` rule keeps lazy logits lazy, and any other does not."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases import lazy_custom_ops as stranger
from cases.lazy_custom_ops import cap, centre, noise, normalise, row_loss, scale, tagged_noise
from fxgraft import testing
from fxgraft.measure import peak_memory
from support.lazy import OPTIONS, V, computed_for, is_lazy, loss_of, operands, plain
from support.losses import assert_same

BATCH, LENGTH, WIDTH, VOCAB = 4, 512, 16, 8192
LOGITS = BATCH * LENGTH * VOCAB * 4
ours = partial(torch.compile, backend="fxgraft", options=OPTIONS | {"plugins": [stranger]})


def both_results(z, y):
    logs, totals = normalise(z)
    return F.nll_loss(logs.flatten(0, 1), y.flatten()) + totals.square().mean()


def masked(z, y):
    return F.cross_entropy(z[y % 3 > 0], y[y % 3 > 0])


def as_it_is(z, weights):
    return z


# What the compiled model does after its matmul, and the loss that eager code makes of the result.
STEPS = {
    "a cap in the head": (lambda z, _: cap(z, 1.5), loss_of),
    "a cap outside": (as_it_is, lambda z, y: loss_of(cap(z)[:, :-1], y[:, 1:])),
    "a loss outside": (as_it_is, lambda z, y: row_loss(z, y).mean()),
    "a cap in the head and a loss": (lambda z, _: cap(z), lambda z, y: row_loss(z, y).mean()),
    "weights in the head": (scale, loss_of),
    "one of two results in the head": (lambda z, _: normalise(z)[0], loss_of),
    "two results outside": (as_it_is, both_results),
    "an unused large result": (as_it_is, lambda z, y: normalise(z)[1].square().mean()),
    "a mask after a cap": (lambda z, _: cap(z), masked),
}


def outcome(model, loss, leaves, y, upstream):
    result = loss(model(*leaves), y)
    gradients = torch.autograd.grad(result, leaves, torch.tensor(upstream), materialize_grads=True)
    return torch.tensor(result.item()), gradients


def check_large_step(name, **options):
    tail, loss = STEPS[name]
    leaves = torch.randn(BATCH, LENGTH, WIDTH), torch.randn(VOCAB, WIDTH) / 4, torch.rand(VOCAB)
    leaves, y = [leaf.requires_grad_() for leaf in leaves], torch.randint(VOCAB, (BATCH, LENGTH))

    def model(x, w, weights):
        return tail(F.linear(x, w), weights)

    options |= {"enable": ["lazy"], "on_error": "raise", "chunking.chunk_bytes": LOGITS // 64}
    compiled = torch.compile(model, backend="fxgraft", fullgraph=True, options=options)
    with fxgraft.record() as report:
        for upstream in (1.0, 0.25, -2.5):
            found, expected = (outcome(f, loss, leaves, y, upstream) for f in (compiled, model))
            assert_same(found, expected, 2e-5)
        peak = peak_memory(lambda: outcome(compiled, loss, leaves, y, 0.25))
    print(f"{peak / 2**20:.1f} MiB of {LOGITS / 2**20:.0f}\n{report}")
    assert peak < 0.2 * LOGITS and not computed_for(report)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_has_eagers_numbers_in_a_small_share_of_the_logits(name):
    check_large_step(name, plugins=[stranger])


def test_the_plugin_may_be_installed(site):
    site.install("stranger", "from cases.lazy_custom_ops import propagate_chunk, propagate_scale")
    check_large_step("a cap in the head and a loss")


def compare(model, loss, compile_it=ours):
    """Checks a small step against eager mode, and returns the report."""
    outcomes = []
    with fxgraft.record() as report:
        for head in (compile_it(model), model):
            x, w, y = operands()
            torch.manual_seed(1)
            (result := loss(head(x, w), y)).backward(torch.tensor(-2.5))
            outcomes.append(plain((result, x.grad, w.grad, torch.rand(1))))
    torch.testing.assert_close(*outcomes, rtol=1e-4, atol=1e-5)
    return report


def said(report):
    return [r.message for r in report.remarks if (r.plugin, r.status) == ("lazy", "declined")]


USES = {
    "keywords": lambda z, y: loss_of(cap(limit=3.0, z=z), y),
    "a packet": lambda z, y: loss_of(torch.ops.stranger.cap(z, 3.0), y),
    "flat rows": lambda z, y: row_loss(z.flatten(0, 1), y.flatten()).sum(),
    "columns first": lambda z, y: F.cross_entropy(cap(z.transpose(1, 2)), y),
    "a summary": lambda z, y: cap(z.logsumexp(-1)).mean(),
    "a write afterwards": lambda z, y: loss_of(cap(z).mul_(2), y),
    "a mask before": lambda z, y: row_loss(z[y % 3 > 0], y[y % 3 > 0]).mean(),
    "a mask after": lambda z, y: masked(cap(z), y),
    "a row picked twice": lambda z, y: cap(z)[torch.tensor([0, 2, 0])].square().mean(),
    "a mask and all rows": lambda z, y: masked(capped := cap(z), y) + loss_of(capped, y),
    "a mask of no rows": lambda z, y: cap(z)[y < 0].sum(),
    "a mask after weights": lambda z, y: masked(scale(z, torch.arange(V) / V), y),
    "a list of results": lambda z, y: z.gather(-1, stranger.best(z.detach(), count=2)[1]).mean(),
    "a mask after two results": lambda z, y: masked(normalise(z)[0], y),
    "a later graph": lambda z, y: ours(lambda z, y: row_loss(cap(z), y).mean(), fullgraph=True)(
        z, y
    ),
    "a checkpoint": lambda z, y: torch.utils.checkpoint.checkpoint(
        lambda z: row_loss(cap(z), y).mean(), z, use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", USES)
def test_a_use_in_eager_code_waits(name, no_codegen):
    assert said(compare(F.linear, USES[name])) == []


def test_a_head_returns_both_results(no_codegen):
    def loss(results, y):
        seen.append(is_lazy(results[0]))
        return loss_of(results[0], y) + results[1].square().mean()

    seen = []
    assert said(compare(lambda x, w: normalise(F.linear(x, w)), loss)) == []
    assert seen == [True, False]


def test_a_head_with_dynamic_sizes(no_codegen):
    report = compare(lambda x, w: cap(F.linear(x, w)), loss_of, partial(ours, dynamic=True))
    assert said(report) == [] and "as a lazy tensor" in str(report)


def test_a_real_operand_gets_its_gradient_in_the_same_pass(no_codegen):
    x, w, y = operands()
    weights = torch.rand(V, requires_grad=True)
    with fxgraft.record() as report:
        found, expected = (
            torch.autograd.grad(loss_of(scale(head(x, w), step=weights), y), (x, w, weights))
            for head in (ours(F.linear), F.linear)
        )
    torch.testing.assert_close(found, expected)
    assert str(report).count("chunked logits") == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_evaluation_holds_no_logits(mode):
    x, w = torch.randn(BATCH, LENGTH, WIDTH), torch.randn(VOCAB, WIDTH)
    y = torch.randint(VOCAB, (BATCH, LENGTH))

    def model(x, w):
        return cap(F.linear(x, w))

    @mode()
    def evaluate(head):
        return row_loss(head(x, w), y).mean().item()

    options = {"enable": ["lazy"], "plugins": [stranger], "chunking.chunk_bytes": LOGITS // 64}
    head = ours(model, options=options)
    assert evaluate(head) == pytest.approx(evaluate(model), rel=1e-5)
    assert peak_memory(partial(evaluate, head)) < 0.2 * LOGITS


@pytest.mark.parametrize("is_tensor", [False, True])
def test_a_number_that_changes_at_each_step_must_be_a_tensor_to_stay_lazy(is_tensor, no_codegen):
    head, (x, w, y) = ours(F.linear), operands()
    with fxgraft.record() as report:
        for step in range(12):
            number = 1 + step / 4
            op, operand = (scale, torch.full((V,), number)) if is_tensor else (cap, number)
            losses = [loss_of(op(f(x, w), operand), y) for f in (head, F.linear)]
            torch.testing.assert_close(*(torch.autograd.grad(loss, (x, w)) for loss in losses))
    assert bool(computed_for(report)) != is_tensor


def test_a_second_derivative(no_codegen):
    def loss(z, y):
        [gradient] = torch.autograd.grad(both_results(z, y), z, create_graph=True)
        return gradient.square().sum()

    compare(F.linear, loss)


def test_an_op_that_writes_gets_the_logits_whole(no_codegen):
    def loss(z, y):
        stranger.halve(z.detach())
        return loss_of(z, y)

    [message] = said(compare(F.linear, loss))
    assert "writes to an operand" in message


STORED = {
    "no rule": (noise, "no plugin answers propagate_chunk for it"),
    "a refusal": (centre, "refuses to split it by rows (centre needs all the rows)"),
    "random": (tagged_noise, "it is random"),
}


@pytest.mark.parametrize("name", STORED)
def test_any_other_op_outside_gets_the_logits_whole(name, no_codegen):
    op, reason = STORED[name]
    [message] = said(compare(F.linear, lambda z, y: loss_of(op(z), y)))
    assert "whole" in message and reason in message


@pytest.mark.parametrize("name", STORED)
def test_any_other_op_in_the_head_has_the_logits_stored(name, no_codegen):
    op, reason = STORED[name]
    [message] = said(compare(lambda x, w: op(F.linear(x, w)), loss_of))
    assert "are stored" in message and reason in message


def test_a_rule_counts_only_in_a_compile_that_has_its_plugin(no_codegen):
    use = USES["keywords"]
    assert said(compare(F.linear, use)) == []
    [message] = said(compare(F.linear, use, partial(ours, options=OPTIONS)))
    assert "no plugin answers" in message


def test_a_backward_with_no_rule_gets_the_logits_whole(no_codegen, monkeypatch):
    monkeypatch.delitem(stranger.ALONG_ROWS, torch.ops.stranger.cap_backward.default)
    [message] = said(compare(F.linear, USES["keywords"]))
    assert "stranger.cap_backward.default cannot wait" in message


def test_a_rule_that_raises_is_contained(no_codegen):
    broken = testing.plugin("broken", propagate_chunk=lambda node: 1 / 0)
    options = OPTIONS | {"plugins": [broken], "on_error": "warn"}
    with pytest.warns(fxgraft.PluginWarning, match="ZeroDivisionError"):
        report = compare(F.linear, USES["keywords"], partial(ours, options=options))
    assert len(computed_for(report)) == 1


@pytest.mark.parametrize("verify", [False, True])
def test_the_rules_keep_no_operand_alive(verify, no_codegen):
    head = ours(F.linear, options=OPTIONS | {"plugins": [stranger], "verify": verify})
    x, w, y = operands()
    row_loss(head(x, w), y).mean().backward()
    torch.utils.swap_tensors(w, torch.zeros_like(w, requires_grad=True))
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
