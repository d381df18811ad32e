"""Compares a chunked loss with eager, and finds the largest tensor that it makes."""

import torch
from torch.utils import _pytree as pytree

from cases.loss_heads import run

ROWS, DIM, VOCAB = 64, 8, 136
OPTIONS = {"only": ["chunking"], "on_error": "raise", "chunking.chunk_bytes": 7 * VOCAB * 4}


def relative_error(actual, expected):
    actual, expected = actual.double(), expected.double()
    assert torch.equal(actual.isnan(), expected.isnan())
    return ((actual - expected).nan_to_num().norm() / (expected.nan_to_num().norm() + 1e-30)).item()


def assert_same(actual, expected, tolerance=1e-5):
    for a, e in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert (a is None) == (e is None)
        if e is not None:
            assert (a.dtype, a.shape) == (e.dtype, e.shape)
            assert relative_error(a, e) <= tolerance


def assert_same_where_finite(actual, expected, ordinary, noise=0.0):
    """Compares gradients for an upstream inf or NaN. ``ordinary`` are those for a finite one.

    What is finite in eager must be equal. What is not must not be finite here either, unless it is
    zero, give or take ``noise``, for every finite upstream gradient.
    """
    for a, e, o in zip(*map(pytree.tree_leaves, (actual, expected, ordinary)), strict=True):
        if e is not None:
            assert torch.equal(a[e.isfinite()], e[e.isfinite()])
            assert not (a.isfinite() & ~e.isfinite() & (o.abs() > noise)).any()


def assert_matches_eager(name, module, inputs, compiled):
    tolerance = 2e-5
    if "bf16" in name or "upcast" in name or "fp16" in name:
        tolerance = 2e-3 if "fp16" in name else 3e-2
    for upstream in (65536.0,) if "fp16" in name else (0.25, -2.5):
        expected = run(module, inputs, upstream=upstream)
        assert_same(run(module, inputs, compiled, upstream), expected, tolerance)


def matmul_flops(step):
    """The floating-point operations of the matmuls that ``step`` runs, inside a loop too."""
    with torch.profiler.profile(record_shapes=True) as profiled:
        step()
    names = {"aten::mm": 0, "aten::addmm": 1, "aten::addmm_": 1, "mkldnn::_linear_pointwise": 0}
    total = 0
    for event in profiled.events():
        if event.name in names and getattr(event.cpu_parent, "name", "") not in names:
            (rows, depth), right = event.input_shapes[names[event.name] :][:2]
            total += 2 * rows * right[0] * right[1]
            assert depth in right
    return total


def strategies(report):
    applied = [r for r in report.remarks if (r.plugin, r.status) == ("chunking", "applied")]
    return [remark.data["strategy"] for remark in applied]
