"""Stacks of layers, compiled with ``layers`` on and held against eager."""

import copy

import torch
from torch import nn

from fxgraft.testing import Host

WIDTH = 8


class Layer(nn.Module):
    """``body(self, x, *rest)`` is its forward."""

    def __init__(self, body=lambda self, x: x + self.linear(x).tanh(), **attributes):
        super().__init__()
        self.linear, self.body = nn.Linear(WIDTH, WIDTH), body
        for name, attribute in attributes.items():
            is_buffer = torch.is_tensor(attribute)
            self.register_buffer(name, attribute) if is_buffer else setattr(self, name, attribute)

    def forward(self, x, *rest):
        return self.body(self, x, *rest)


def in_order(model, x):
    for layer in model.layers:
        x = layer(x)
    return x


class Stack(nn.Module):
    def __init__(self, layers, body=in_order):
        super().__init__()
        self.layers, self.body = nn.ModuleList(layers), body

    def forward(self, x):
        return self.body(self, x)


def outcome(model, call, batches):
    """Results, gradients and buffers after each batch."""
    torch.manual_seed(1)
    found = []
    for batch in batches:
        x = batch.clone().requires_grad_(torch.is_grad_enabled())
        result = call(x)
        first = result[0] if isinstance(result, tuple) else result
        if first.requires_grad:
            (-2.5 * first.float().sin().sum()).backward()
        gradients = [None if p.grad is None else p.grad.clone() for p in (x, *model.parameters())]
        found.append((result, gradients, [buffer.clone() for buffer in model.buffers()]))
    return found


def check(model, *plugins, rows=(4, 4), dynamic=None, tolerance=1e-5, options=None):
    """Returns the remarks, once the model has given eager's results with its graphs interpreted."""
    batches = [torch.randn(count, WIDTH) for count in rows]
    model.zero_grad()
    options = {"inductor.fallback_random": True} | (options or {})
    host, twin = Host(*plugins, "layers", "shields", "remat", options=options), copy.deepcopy(model)
    actual = outcome(twin, host.compile(twin, dynamic=dynamic, fullgraph=True), batches)
    expected = outcome(model, model, batches)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    return host.remarks


def counts(remarks):
    """The pieces and the distinct ones of each graph that was cut."""
    return [(r.data["pieces"], r.data["distinct"]) for r in remarks if "pieces" in r.data]


def declined(remarks):
    return " ".join(r.message for r in remarks if r.status == "declined")
