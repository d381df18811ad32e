"""Work on weights alone runs once in inference, and again when they change."""

import copy
import gc
import io

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from fxgraft.backend import weight_cache
from support.patterns import one_rule, serving

packed = []


@torch.library.custom_op("precompute_tests::pack", mutates_args=())
def pack(weight: torch.Tensor) -> torch.Tensor:
    packed.append(weight.shape)
    return 2 * weight


pack.register_fake(torch.empty_like)
pack.register_autograd(lambda ctx, grad: 2 * grad)


def compiled(model, **options):
    rules = one_rule(
        lambda x, w: F.linear(x, w),
        lambda x, w: F.linear(x, pack(w)) / 2,
        example=lambda: (torch.empty(2, 4), torch.empty(3, 4)),
        precompute=True,
    )
    packed.clear()
    options |= {"plugins": [serving(rules)], "on_error": "raise"}
    return torch.compile(model, backend="fxgraft", options=options)


def fused_step(weight):
    weight.grad = torch.ones_like(weight)
    torch.optim.AdamW([weight], lr=1, fused=True).step()


def free_and_refill(weight):
    """As FSDP2 does between two uses."""
    storage, size = weight.untyped_storage(), weight.untyped_storage().nbytes()
    storage.resize_(0)
    storage.resize_(size)
    weight.data.normal_()


@pytest.mark.seam
@torch.no_grad()
def test_packing_runs_once_for_all_shapes_and_again_after_any_change():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False), torch.nn.Tanh())
    run, layer = compiled(model), model[0]
    changes = [
        lambda: None,
        lambda: layer.weight.mul_(2),
        lambda: layer.weight.data.add_(1),
        lambda: setattr(layer.weight, "data", torch.randn(8, 8)),
        lambda: setattr(layer, "weight", torch.nn.Parameter(torch.randn(8, 8))),
        lambda: model.load_state_dict({"0.weight": torch.randn(8, 8)}),
        lambda: fused_step(layer.weight),
        lambda: free_and_refill(layer.weight),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for rows in (2, 5, 2):
            x = torch.randn(rows, 8)
            torch.testing.assert_close(run(x), (x @ layer.weight.clone().T).tanh())
        assert len(packed) == count


def transpose(layer):
    layer.weight.data = layer.weight.data.T


def swap(layer):
    torch.utils.swap_tensors(layer.weight, torch.nn.Parameter(torch.randn(8, 8)))


def swap_with_its_transpose(layer):
    torch.utils.swap_tensors(layer.weight, torch.nn.Parameter(layer.weight.data.T))


def save_and_load(layer):
    torch.save(layer.weight, file := io.BytesIO())
    file.seek(0)
    layer.weight = torch.nn.Parameter(-copy.deepcopy(torch.load(file)))


@pytest.mark.parametrize("change", [transpose, swap, swap_with_its_transpose, save_and_load])
@torch.no_grad()
def test_a_weight_may_be_swapped_or_viewed_anew(no_codegen, change):
    model, x = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)), torch.randn(2, 8)
    run = compiled(lambda x: model(x))
    for count in range(1, 4):
        for _ in range(2):
            torch.testing.assert_close(run(x), x @ model[0].weight.clone().T)
        assert len(packed) == count
        change(model[0])


def test_in_training_it_runs_every_time_and_says_so(no_codegen):
    model, x = torch.nn.Linear(8, 8, bias=False), torch.randn(2, 8)
    run = compiled(lambda x: model(x))
    with fxgraft.record() as report:
        gradients = [torch.autograd.grad(f(x).sum(), model.weight) for f in (run, run, model)]
    torch.testing.assert_close(gradients[1], gradients[2])
    assert len(packed) == 2 and "runs on every call" in str(report)


@torch.no_grad()
def test_a_weight_that_the_graph_changes_is_not_precomputed(no_codegen):
    model, x = torch.nn.Linear(8, 8, bias=False), torch.randn(2, 8)

    def decay(x):
        model.weight.mul_(0.5)
        return model(x)

    run = compiled(decay)
    for _ in range(2):
        torch.testing.assert_close(run(x), model(x))


@torch.no_grad()
def test_results_go_with_their_weights_and_verify_accepts_them(no_codegen):
    gc.collect()
    model, before = torch.nn.Sequential(torch.nn.Linear(8, 8, bias=False)), {*weight_cache._results}
    torch.testing.assert_close(compiled(model, verify=True)(x := torch.randn(2, 8)), model(x))
    [key] = weight_cache._results.keys() - before
    del model
    torch.compiler.reset()
    gc.collect()
    assert key not in weight_cache._results
