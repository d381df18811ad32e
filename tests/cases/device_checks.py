"""One compile for each built-in that has no loss in it, on the default device, against eager.

Each check returns the plugins that applied.
"""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.testing._internal.two_tensor import TwoTensor

import fxgraft


def _compiled_and_eager(fn, *inputs):
    with fxgraft.record() as report:
        results = []
        for call in (torch.compile(fn, backend="fxgraft", options={"on_error": "raise"}), fn):
            output = call(*inputs)
            leaves = [t for t in inputs if t.requires_grad]
            gradients = torch.autograd.grad(output.sum(), leaves) if leaves else ()
            results.append([output, *gradients])
    return results, sorted({r.plugin for r in report.remarks if r.status == "applied"})


def patterns():
    def fn(a, b, c, d):
        return torch.cat([a @ b, c @ d], 1)[:, ::2] * (a @ d + c @ b)

    inputs = [torch.randn(32, 32, requires_grad=True) for _ in range(4)]
    results, applied = _compiled_and_eager(fn, *inputs)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)
    return applied


def subclass():
    def fn(x, weight):
        return (x @ weight).sin()

    x = TwoTensor(torch.randn(8, 16), torch.randn(8, 16))
    ([ours], [eagers]), applied = _compiled_and_eager(fn, x, torch.randn(16, 16))
    torch.testing.assert_close((ours.a, ours.b), (eagers.a, eagers.b), rtol=1e-4, atol=1e-4)
    return applied


def overlap(backend="fake", ranks=2, store=None):
    """By default its process group is faked, and opens no connection."""

    def fn(h, *weights):
        for weight in weights:
            h = (h @ collectives.all_reduce(weight, "sum", dist.group.WORLD)).relu()
        return h

    dist.init_process_group(backend, rank=0, world_size=ranks, store=store or FakeStore())
    try:
        results, applied = _compiled_and_eager(fn, *(torch.randn(64, 64) / 8 for _ in range(4)))
    finally:
        torch.compiler.reset()
        dist.destroy_process_group()
    torch.testing.assert_close(*results)
    return applied


CHECKS = {check.__name__: check for check in (patterns, subclass, overlap)}


def check_all():
    return {name: check() for name, check in CHECKS.items()}
