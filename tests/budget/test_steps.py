"""``budget.peak`` bounds a whole step, however it is cut into graphs."""

import logging

import pytest
import torch

import fxgraft
from fxgraft.measure import MIB
from fxgraft.testing import plugin
from support.budgets import figures
from support.steps import ROWS, WIDTH, Stack, Trainer, by_block, checkpointed, how, whole

BUDGET = 6 * MIB


def halves(model, options):
    def forward(x):
        x = model.first(x).tanh()
        for block in model.blocks[:4]:
            x = block(x)
        torch._dynamo.graph_break()
        for block in model.blocks[4:]:
            x = block(x)
        return x

    return torch.compile(forward, **how(options))


def counting(options):
    """The options with a plugin that notes each graph which Inductor is given."""
    seen = []
    spy = plugin("spy", fxgraft.Pass("spy", lambda gm, ctx: seen.append(ctx.phase)))
    return options | {"plugins": [spy]}, seen


@pytest.mark.gpu
@pytest.mark.parametrize("cut", [by_block, halves, whole])
def test_each_step_fits_and_a_settled_one_uses_its_budget(cut):
    options, compiles = counting({"budget.peak": BUDGET})
    trainer = Trainer(Stack(), cut, options)
    first, count = trainer.peak(), len(compiles)
    later = [trainer.peak(), trainer.peak()]
    assert first <= BUDGET and 0.65 * BUDGET <= later[0] == later[1] <= BUDGET
    assert len(compiles) == count and not figures(trainer.remarks, "needed_bytes")
    [said] = figures(trainer.remarks, "peak_bytes")
    assert later[1] <= said <= 1.1 * later[1]


def test_a_share_is_of_the_whole_step_under_inductor():
    plain, ours = (Trainer(Stack(), by_block, o) for o in ({}, {"budget.peak": "50%"}))
    plain.peak()
    inductor = plain.peak()
    assert ours.peak() <= inductor / 2 and 0.65 * inductor / 2 <= ours.peak() <= inductor / 2
    assert figures(ours.remarks, "inductor_bytes") == [pytest.approx(inductor, rel=0.01)]


def test_with_room_to_spare_nothing_is_recomputed():
    trainer = Trainer(Stack(), by_block, {"budget.peak": "64MiB"})
    assert trainer.peak() < trainer.peak()
    assert figures(trainer.remarks, "seconds") == [0]


def test_room_is_left_for_a_large_loss_in_eager_code():
    head = torch.randn(WIDTH, 160)
    loss = lambda y: (y @ head).log_softmax(-1)[:, 0].mean()  # noqa: E731
    trainer = Trainer(Stack(), whole, {"budget.peak": 9 * MIB}, loss)
    assert trainer.peak() < trainer.peak() <= 9 * MIB
    assert not figures(trainer.remarks, "needed_bytes")


def test_one_warning_names_eager_code_that_makes_it_impossible(caplog):
    head = torch.randn(WIDTH, 1024)
    loss = lambda y: (y @ head).log_softmax(-1)[:, 0].mean()  # noqa: E731
    trainer = Trainer(Stack(), by_block, {"budget.peak": BUDGET}, loss)
    with caplog.at_level(logging.WARNING, "fxgraft"):
        peak = max(trainer.peak() for _ in range(3))
    [warning] = caplog.messages
    assert "budget.peak" in warning and "in eager code" in warning
    assert peak <= max(figures(trainer.remarks, "needed_bytes")) <= 1.05 * peak


@pytest.mark.parametrize("reentrant", [False, True])
def test_blocks_under_the_users_checkpoints_fit(reentrant):
    trainer = Trainer(Stack(call=checkpointed(reentrant)), by_block, {"budget.peak": 4 * MIB})
    assert max(trainer.peak() for _ in range(3)) <= 4 * MIB
    assert not figures(trainer.remarks, "needed_bytes")


def test_a_checkpoint_recomputes_with_the_plan_of_its_forward():
    """The graph is kept while later steps settle on another plan."""
    trainer = Trainer(Stack(2, call=checkpointed(False)), by_block, {"budget.peak": "64MiB"})
    x = torch.randn(ROWS, WIDTH)
    kept, weights = trainer.call(x).sum(), [*trainer.model.parameters()]
    first = torch.autograd.grad(kept, weights, retain_graph=True)
    trainer.peak(), trainer.peak()
    torch.testing.assert_close(torch.autograd.grad(kept, weights), first)


def test_steps_of_two_depths_in_turn_all_fit_once_both_are_known():
    trainer, peaks = Trainer(Stack(), by_block, {"budget.peak": BUDGET}), []
    for depth in (8, 3, 8, 3, 8):
        trainer.model.depth = trainer.eager.depth = depth
        peaks.append(trainer.peak())
    assert max(peaks) <= BUDGET


def test_the_plan_follows_each_batch_with_the_graphs_that_inductor_has():
    def flops(call, rows):
        with torch.profiler.profile(record_shapes=True, with_flops=True) as profile:
            trainer.loss(call(torch.randn(rows, WIDTH))).backward()
        return sum(event.flops for event in profile.events() if "mm" in event.name)

    def graphs(trainer, lengths):
        before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        peaks = [trainer.peak(rows) for rows in lengths]
        return torch._dynamo.utils.counters["stats"]["unique_graphs"] - before, peaks

    options, compiles = counting({"budget.peak": BUDGET})
    trainer = Trainer(Stack(), whole, options)
    count, peaks = graphs(trainer, (300, 3000))
    compiled, (more, between) = len(compiles), graphs(trainer, (2500, 300, 1500, 700, 2000))
    assert max(peaks + between) <= BUDGET and len(compiles) == compiled and not more
    assert min(between[0], between[2], between[4]) >= 0.65 * BUDGET
    assert flops(trainer.call, 400) <= 1.01 * flops(trainer.eager, 400)
    torch.compiler.reset()
    assert count == graphs(Trainer(Stack(), whole, {}), (300, 3000))[0]
