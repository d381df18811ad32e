"""Runs a step under a budget, and holds its measured peak against what the remarks say."""

import torch

import fxgraft
from fxgraft.measure import peak_memory


def budgeted(fn, peak, dynamic=None, **options):
    options = {"budget.peak": peak, "on_error": "raise"} | options
    return torch.compile(fn, backend="fxgraft", options=options, dynamic=dynamic)


def figures(remarks, key):
    return [remark.data[key] for remark in remarks if key in remark.data]


def measured(step):
    """The result and the remarks of a first call, and the peak of a second."""
    with fxgraft.record() as report:
        result = step()
    return result, report.remarks, peak_memory(step)


def assert_fits_or_says_what_it_needs(peak, budget, remarks):
    if needed := figures(remarks, "needed_bytes"):
        assert peak <= max(needed) <= 1.25 * peak
    else:
        assert peak <= budget
