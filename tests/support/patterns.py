"""Runs rule sets on graphs and on captured functions, with no C++ compiler."""

from functools import partial

import torch
import torch.nn.functional as F

import fxgraft
from fxgraft.backend.assembly import StandardHost as Host
from fxgraft.backend.retrace import run_pre_grad
from fxgraft.host.pipeline import Pipeline
from fxgraft.testing import plugin
from fxgraft.testing.outcomes import outcome


def rms_norm(x, weight, eps):
    h = x.to(torch.float32)
    h = h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps)
    return weight * h.to(x.dtype)


def swiglu(gate, up):
    return F.silu(gate) * up


def fused_op(name, schema, reference):
    """A custom op that computes ``reference``, with a backward. It counts its real calls."""
    calls = []

    def forward(*args):
        calls.append(args)
        result = reference(*args)
        return result.contiguous() if torch.is_tensor(result) else result

    def fake(*args):
        result = reference(*args)
        return result.contiguous() if torch.is_tensor(result) else result

    def setup(ctx, inputs, output):
        ctx.save_for_backward(*filter(torch.is_tensor, inputs))
        ctx.rest = [value for value in inputs if not torch.is_tensor(value)]

    def backward(ctx, *grads):
        with torch.enable_grad():
            tensors = [t.detach().requires_grad_() for t in ctx.saved_tensors]
            found = torch.autograd.grad(reference(*tensors, *ctx.rest), tensors, grads)
        return *found, *(None for _ in ctx.rest)

    op = torch.library.custom_op(f"acme::{name}", forward, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=setup)
    return op, calls


fused_norm, norm_calls = fused_op("rms_norm", "(Tensor x, Tensor w, float eps) -> Tensor", rms_norm)
fused_swiglu, swiglu_calls = fused_op("swiglu", "(Tensor gate, Tensor up) -> Tensor", swiglu)


def norm_example():
    return torch.empty(2, 4, 8), torch.empty(8), 1e-6


def one_rule(pattern, replacement, **kwargs):
    rules = fxgraft.PatternSet()
    rules.replace(pattern, **kwargs)(replacement)
    return rules


def norm_rules(pattern=rms_norm, **kwargs):
    return one_rule(
        pattern, lambda x, w, eps: fused_norm(x, w, eps), example=norm_example, **kwargs
    )


def serving(rules, name="acme"):
    return plugin(name, match_pattern=lambda node, ctx: rules.match(node, ctx))


class PreGrad:
    """A ``torch.compile`` backend that runs the pre_grad stage, then the graph in eager mode.

    Unlike the kit's host it stops before autograd, and keeps Dynamo's graph for a test to read.
    """

    def __init__(self, *plugins, **options):
        plugins = [serving(p) if isinstance(p, fxgraft.PatternSet) else p for p in plugins]
        self.options = {"only": [], "plugins": plugins} | options

    def __call__(self, gm, inputs):
        host = Host(self.options)
        self.captured = gm.code
        run_pre_grad(Pipeline(host), gm)
        self.gm, self.remarks = gm, host.journal.remarks
        return gm.forward

    def compile(self, fn, **kwargs):
        torch.compiler.reset()
        return torch.compile(fn, backend=self, **{"fullgraph": True} | kwargs)

    @property
    def matches(self):
        return matches(self.remarks)

    @property
    def why_not(self):
        return why_not(self.remarks)


def why_not(remarks):
    [remark] = [remark for remark in remarks if remark.status == "declined"]
    return remark.message


def matches(remarks, pattern=None):
    applied = [r.data for r in remarks if r.status == "applied" and "pattern" in r.data]
    return sum(data["matches"] for data in applied if pattern in (None, data["pattern"]))


def check_against_eager(fn, backend, *inputs, dynamic=False, **tolerance):
    """Like ``check_rewrite``, but nothing need match. Returns the ``PreGrad`` or the host."""
    compiled = outcome(fn, inputs, partial(backend.compile, dynamic=dynamic, fullgraph=True))
    torch.testing.assert_close(compiled, outcome(fn, inputs), **tolerance)
    return backend
