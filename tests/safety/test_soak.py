"""A long run with new sizes at every step, and every plugin on, keeps nothing for those sizes."""

import gc
import random
import sys
from importlib.metadata import entry_points

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from support.losses import assert_same

STEPS, WARM_UP = 1000, 100
WIDTH, VOCAB = 16, 512
OPTIONS = {
    "enable": [point.name for point in entry_points(group="fxgraft.optional")],
    "budget.peak": "60%",
    "chunking.chunk_bytes": 64 * VOCAB * 4,
    "lazy.min_bytes": 64 * VOCAB * 4,
    "on_error": "raise",
}


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = torch.nn.Embedding(VOCAB, WIDTH), torch.nn.Linear(WIDTH, VOCAB)
        self.up, self.down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)

    def hidden(self, ids):
        embedded = self.embedding(ids)
        return embedded + self.down(F.gelu(self.up(embedded)))

    def forward(self, ids):
        return self.head(self.hidden(ids))


def shifted(logits, ids):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0)


def loss_inside(model, compile_):
    return compile_(lambda ids: shifted(model(ids), ids))


def loss_outside(model, compile_):
    logits = compile_(lambda ids: model(ids))
    return lambda ids: shifted(logits(ids), ids)


def contrastive(model, compile_):
    """Its logits are as wide as the batch, so that each step needs a kernel of its own."""

    def loss(ids):
        queries, keys = (model.hidden(part.flatten()) for part in (ids, ids.flip(1)))
        return F.cross_entropy(queries @ keys.T / WIDTH, torch.arange(len(queries)))

    return compile_(loss)


def holdings():
    """Python's objects, its blocks of memory, which count numbers and strings too, and tensors."""
    sys._clear_type_cache()  # it holds the names of the last few thousand attribute lookups
    gc.collect()
    objects = gc.get_objects()
    tensors = sum(type(item) is torch.Tensor for item in objects)
    return len(objects), sys.getallocatedblocks(), tensors


@pytest.mark.thorough
@pytest.mark.parametrize("workload", [loss_inside, loss_outside, contrastive])
def test_nothing_grows_after_the_first_steps(workload):
    def compile_(fn):
        return torch.compile(fn, backend="fxgraft", options=OPTIONS, dynamic=True)

    model = Model()
    loss, optimizer = workload(model, compile_), torch.optim.SGD(model.parameters(), lr=1e-3)
    shapes = [(batch, length) for batch in (2, 3, 4) for length in range(130, 470)]
    random.Random(0).shuffle(shapes)

    def train(shapes):
        for shape in shapes:
            optimizer.zero_grad()
            loss(torch.randint(VOCAB, shape)).backward()
            optimizer.step()

    with fxgraft.record() as report:
        train(shapes[:WARM_UP])
    assert ("chunking", "applied") in {(r.plugin, r.status) for r in report.remarks}
    before = holdings()
    train(shapes[WARM_UP:STEPS])
    objects, blocks, tensors = (now - then for now, then in zip(holdings(), before))
    # A cache that is full still varies a little. A leak takes at least one object for each step.
    assert max(objects, blocks) < (STEPS - WARM_UP) / 2 and tensors <= 0, (objects, blocks, tensors)

    ids, eager = torch.randint(VOCAB, shapes[STEPS]), workload(model, lambda fn: fn)
    assert_same(*(torch.autograd.grad(f(ids), model.up.weight) for f in (loss, eager)), 1e-4)
