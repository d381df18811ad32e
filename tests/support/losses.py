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


def assert_matches_eager(name, module, inputs, compiled):
    tolerance = 2e-5
    if "bf16" in name or "upcast" in name or "fp16" in name:
        tolerance = 2e-3 if "fp16" in name else 3e-2
    for upstream in (65536.0,) if "fp16" in name else (0.25, -2.5):
        expected = run(module, inputs, upstream=upstream)
        assert_same(run(module, inputs, compiled, upstream), expected, tolerance)


def strategies(report):
    applied = [r for r in report.remarks if (r.plugin, r.status) == ("chunking", "applied")]
    return [remark.data["strategy"] for remark in applied]
