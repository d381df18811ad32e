"""torch's own samples of every op, with a lazy tensor as the first operand."""

import itertools
import warnings

import pytest
import torch
from torch.utils import _pytree as pytree

from support.lazy import is_lazy, lazy_linear
from support.op_infos import op_infos

# Their results are not defined, so two runs on a plain tensor differ too.
UNINITIALISED = ("empty", "new_empty", "resize_", "resize_as_")


def as_lazy(tensor):
    rows = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() else 1)
    return lazy_linear(rows, torch.eye(rows.shape[1])).view(tensor.shape)


def outcome(op, sample, convert):
    leaf = sample.input.detach().clone().requires_grad_(op.supports_autograd)
    args, kwargs = pytree.tree_map_only(torch.Tensor, torch.clone, (sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = pytree.tree_leaves(op.op(convert(leaf), *args, **kwargs))
    were_lazy = any(map(is_lazy, results))
    ends = [
        t for t in results if torch.is_tensor(t) and t.requires_grad and t.layout == torch.strided
    ]
    if ends:
        sum(end.abs().sum() for end in ends).backward()
    return were_lazy, [t for t in results if isinstance(t, (torch.Tensor, int, float))], leaf.grad


def is_exact(tensor):
    """A product with the identity gives back finite numbers exactly."""
    is_dense = torch.is_tensor(tensor) and tensor.layout == torch.strided
    return is_dense and tensor.dtype == torch.float32 and tensor.numel() and tensor.isfinite().all()


@pytest.mark.parametrize("samples", [1, pytest.param(1000, marks=pytest.mark.thorough)])
def test_each_op_gives_the_values_and_gradients_of_a_plain_tensor(samples):
    wrong, tried, recorded = {}, 0, 0
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings(action="ignore"):
        for op in op_infos():
            if torch.float32 not in op.supported_dtypes("cpu") or op.name.startswith(UNINITIALISED):
                continue
            given = op.sample_inputs("cpu", torch.float32)
            usable = (s for s in given if is_exact(s.input) and s.input.is_contiguous())
            for sample in itertools.islice(usable, samples):
                try:
                    _, *expected = outcome(op, sample, torch.clone)
                except Exception:
                    continue  # plain tensors cannot do it either
                if expected[1] is not None and not is_exact(expected[1]):
                    continue
                try:
                    was_lazy, *actual = outcome(op, sample, as_lazy)
                    torch.testing.assert_close(actual, expected, equal_nan=True)
                except Exception as error:
                    wrong.setdefault(op.full_name, repr(error)[:200])
                else:
                    tried, recorded = tried + 1, recorded + was_lazy
    print(f"{tried} samples, of which {recorded} were recorded")
    assert not wrong
    assert tried > 500 and recorded > tried / 3
