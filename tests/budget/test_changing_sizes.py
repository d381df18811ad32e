"""A budget holds as sizes change, with no guard of its own and no false alarm."""

import pytest
import torch
from torch._dynamo.utils import counters

import fxgraft
from fxgraft.measure import MIB, peak_memory
from support.budgets import assert_fits_or_says_what_it_needs, budgeted, figures, measured
from support.losses import assert_same


def training(model, compile_=lambda loss: loss):
    def loss(x):
        for block in model:
            x = x + block(x)
        return x.square().mean()

    loss.__code__ = loss.__code__.replace()  # Dynamo keeps its compiles on the code
    run = compile_(loss)
    return lambda x: (result := run(x), torch.autograd.grad(result, [*model.parameters()]))


def mlps():
    nn = torch.nn
    blocks = [nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32)) for _ in range(4)]
    return nn.Sequential(*blocks)


@pytest.mark.gpu
def test_a_growing_batch_gets_smaller_plans_and_no_new_graph():
    model, budget, plans, alarms = mlps(), 5 * MIB // 2, [], []
    step, data = training(model, lambda f: budgeted(f, budget, True)), torch.randn(5000, 32)
    graphs = counters["stats"]["unique_graphs"]
    for rows in (200, 190, 900, 860, 200, 900, 4000):
        x = data[:rows]
        actual, remarks, peak = measured(lambda: step(x))  # noqa: B023
        assert_same(actual, training(model)(x), 1e-4)
        assert_fits_or_says_what_it_needs(peak, budget, remarks)
        plans.append(figures(remarks, "recomputed"))
        alarms.append(bool(figures(remarks, "needed_bytes")))
    assert list(map(len, plans)) == [1, 0, 1, 0, 0, 0, 1] and plans[0] == [0]
    assert not any(alarms)  # the largest batch fits in parts
    assert counters["stats"]["unique_graphs"] == graphs + 1


@pytest.mark.thorough
def test_images_of_changing_sizes_raise_no_false_alarm():
    nn = torch.nn
    blocks = [(nn.Conv2d(16, 16, 3, padding=1), nn.GELU(), nn.Conv2d(16, 16, 1)) for _ in range(4)]
    model = nn.Sequential(*(nn.Sequential(*block) for block in blocks))
    step, plain = training(model, lambda f: budgeted(f, 12 * MIB)), training(model, torch.compile)
    for size in ((48, 48), (66, 34), (40, 70), (34, 34), (66, 66)):
        x = torch.randn(8, 16, *size)
        actual, remarks, peak = measured(lambda: step(x))  # noqa: B023
        assert_same(actual, training(model)(x), 1e-3)
        assert_fits_or_says_what_it_needs(peak, 12 * MIB, remarks)
        assert bool(figures(remarks, "needed_bytes")) == (peak > 12 * MIB)
        plain(x)
        assert peak <= peak_memory(lambda: plain(x))  # noqa: B023


def test_a_warm_start_has_the_plans_of_a_cold_one(graph_caches, tmp_path, monkeypatch):
    def run():
        torch.compiler.reset()
        step = training(model, lambda f: budgeted(f, budget, True))
        with fxgraft.record() as report:
            for rows in (500, 2400):
                assert_same(step(x := torch.ones(rows, 32)), training(model)(x), 1e-4)
        return [remark for remark in report.remarks if "peak_bytes" in remark.data]

    model, budget = mlps(), 8 * MIB + torch.seed() % 4096
    cold = run()
    monkeypatch.setattr("fxgraft.backend.trials.inductors_timelines", None)
    warm = run()
    assert [remark.data for remark in warm] == [remark.data for remark in cold] and len(cold) == 2
    assert [remark.cached for remark in (*cold, *warm)] == [False, False, True, True]
