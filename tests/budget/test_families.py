"""Models that the planner was not tuned on: each fits its budget."""

import pytest
import torch
from torch.utils._pytree import tree_leaves as leaves

from cases.families import FAMILIES
from fxgraft.measure import peak_memory
from support.budgets import budgeted, figures, measured

_QUICK = [("pinn_func", 60), ("moe_captured", 40), ("detr_break", 40)]
CASES = [
    pytest.param(name, share, marks=[pytest.mark.thorough] * ((name, share) not in _QUICK))
    for name in FAMILIES
    for share in (40, 60)
]


@pytest.fixture(autouse=True)
def dynamos_settings_restored():
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=False, capture_scalar_outputs=False
    ):
        yield


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "share"), CASES)
def test_a_family_fits(name, share):
    module, loss = FAMILIES[name]()
    trained = [parameter for parameter in module.parameters() if parameter.requires_grad]

    def step(loss):
        result = loss()
        return result, torch.autograd.grad(
            result, trained, materialize_grads=True
        ) if trained else ()

    plain = torch.compile(loss)
    step(plain)
    inductor = peak_memory(lambda: step(plain))
    torch.compiler.reset()
    compiled = budgeted(loss, f"{share}%")
    actual, remarks, peak = measured(lambda: step(compiled))
    print(f"{name} at {share}%: {peak / 2**20:.1f} MiB, Inductor {inductor / 2**20:.1f}")
    # Rounding decides which side of a ReLU's kink a value is on, and some gradients are all noise.
    expected = leaves(step(loss))
    noise = 1e-7 * max(x.norm() for x in expected)
    for ours, eagers in zip(leaves(actual), expected, strict=True):
        assert (ours - eagers).norm() <= 5e-3 * eagers.norm() + noise
    assert not figures(remarks, "needed_bytes")
    assert peak <= inductor * share / 100
