"""A stack of residual blocks, compiled in each of the ways that cut a step."""

import copy
from functools import partial

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxgraft
from fxgraft.measure import peak_memory
from support.losses import assert_same

WIDTH, ROWS = 32, 2048


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Stack(nn.Module):
    """``call`` runs one block, and ``depth`` says how many run."""

    def __init__(self, depth=8, width=WIDTH, call=lambda block, x: block(x)):
        super().__init__()
        self.first, self.depth, self.call = nn.Linear(width, width), depth, call
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))

    def forward(self, x):
        x = self.first(x).tanh()
        for block in self.blocks[: self.depth]:
            x = self.call(block, x)
        return x


def checkpointed(reentrant):
    return partial(checkpoint, use_reentrant=reentrant)


def how(options):
    return {"backend": "fxgraft", "options": {"on_error": "raise"} | options} if options else {}


def by_block(model, options):
    for block in model.blocks:
        block.compile(**how(options))
    return model


def whole(model, options):
    return torch.compile(model, **how(options))


class Trainer:
    """Steps of a compiled model, each held against those of its eager twin."""

    def __init__(self, model, compile_, options, loss=lambda y: y.square().mean()):
        self.eager, self.model, self.loss = model, copy.deepcopy(model), loss
        self.call, self.remarks = compile_(self.model, options), []

    def peak(self, rows=ROWS, *, accumulate=False):
        x = torch.randn(rows, self.model.first.in_features)
        if not accumulate:
            self.model.zero_grad()
            self.eager.zero_grad()
        with fxgraft.record() as report:
            peak = peak_memory(lambda: self.loss(self.call(x)).backward())
        self.remarks += report.remarks
        self.loss(self.eager(x)).backward()
        assert_same(
            *([p.grad for p in m.parameters() if p.grad is not None] for m in self.twins), 1e-4
        )
        return peak

    @property
    def twins(self):
        return self.model, self.eager
