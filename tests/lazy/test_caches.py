"""Nothing that lazy keeps grows with the number of steps, whatever changes from step to step."""

import gc
import linecache

import pytest
import torch
import torch.nn.functional as F

from fxgraft_lazy import program
from support.lazy import OPTIONS, V, lazy_linear, loss_of, operands

pytestmark = pytest.mark.usefixtures("no_codegen")


def growth(step, warm_up, steps):
    counts = []
    for indices in (range(warm_up), range(warm_up, warm_up + steps)):
        for index in indices:
            step(index)
        gc.collect()
        counts.append(len(gc.get_objects()))
    return counts[1] - counts[0]


def test_a_new_batch_size_and_a_new_temperature_at_each_step():
    head, (_, w, _) = torch.compile(F.linear, backend="fxgraft", options=OPTIONS), operands()

    def step(index):
        x, y = torch.randn(10 + index, 8, 4, requires_grad=True), torch.randint(V, (10 + index, 8))
        loss_of(head(x, w)[:, :-1] / (1 + index / 100), y[:, 1:]).backward()

    assert growth(step, 10, 60) < 60


def test_a_new_record_at_each_step(monkeypatch):
    monkeypatch.setattr(program, "MAX_PROGRAMS", 4)
    monkeypatch.setattr(program, "_programs", type(program._programs)())
    x, w, _ = operands()

    def step(index):
        z = lazy_linear(x, w).detach()
        for bit in f"{index:06b}":
            z = z.sin() if bit == "1" else z.cos()
        z.mean().item()

    files = len(linecache.cache)
    with torch.compiler.set_stance("force_eager"):
        assert growth(step, 10, 50) < 50
    assert len(linecache.cache) <= files + 4
