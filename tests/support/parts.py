"""Runs a model under a budget beside its eager twin, for the tests of parts."""

import copy

import torch
from torch import nn

import fxgraft
from fxgraft.backend.assembly import StandardHost
from fxgraft.backend.parts.unrolling import Unroller
from fxgraft.measure import peak_memory
from support.budgets import budgeted, figures
from support.losses import assert_same

ROWS, WIDTH = 6001, 128


def mlp(*more):
    """Its input is narrow, so nearly all of the peak is in values that have the rows."""
    hidden = (nn.Linear(WIDTH, WIDTH), *more, nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return nn.Sequential(nn.Linear(3, WIDTH), nn.Tanh(), *hidden, nn.Linear(WIDTH, 2))


def squares(model, x):
    return model(x).square().mean()


class Run:
    def __init__(self, model, peak, loss=squares, dynamic=None, **options):
        self.eager, self.model, self.loss, self.remarks = model, copy.deepcopy(model), loss, []
        own = lambda *inputs: loss(self.model, *inputs)  # noqa: E731
        own.__code__ = own.__code__.replace()
        self.call = budgeted(own, peak, dynamic, **options)

    def step(self, model, call, inputs):
        torch.manual_seed(1)
        loss, trained = (
            call(*inputs),
            [x for x in (*model.parameters(), *inputs) if x.requires_grad],
        )
        gradients = torch.autograd.grad(-2.5 * loss, trained) if loss.requires_grad else ()
        return loss, gradients, [buffer.clone() for buffer in model.buffers()]

    def check(self, *inputs, tolerance=1e-4):
        """Returns the measured peak, once the values are eager's."""
        with fxgraft.record() as report:
            actual = self.step(self.model, self.call, inputs)
        self.remarks += report.remarks
        expected = self.step(self.eager, lambda *x: self.loss(self.eager, *x), inputs)
        assert_same(actual, expected, tolerance)
        return peak_memory(lambda: self.step(self.model, self.call, inputs))

    @property
    def parts(self):
        return figures(self.remarks, "parts")


class Unrolled(Run):
    """Runs the graph in parts with no plan and no generated code, which is far quicker."""

    def __init__(self, model, loss=squares, dynamic=None):
        super().__init__(model, "min", loss)
        self.ops, self.obstacles = [], []
        """The names of the calls in the parts, and the ops that are said to join the rows."""
        own = self.call._torchdynamo_orig_callable
        self.call = torch.compile(own, backend=self._compile, dynamic=dynamic, fullgraph=True)

    def _compile(self, gm, inputs):
        unroller = Unroller(StandardHost({"budget.peak": "min"}), gm, {})
        if unrolled := unroller.unrolled((), lambda _: 4, is_cut=False):
            self.ops += (str(node.target) for part in unrolled.parts for node in part)
        self.obstacles += [unroller.obstacle.message] if unroller.obstacle else []
        return torch._dynamo.lookup_backend("aot_eager")(unrolled.gm if unrolled else gm, inputs)
