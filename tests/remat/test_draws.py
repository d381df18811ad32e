"""The backward sees the forward's random draw, and later draws are undisturbed."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

import fxgraft
from fxgraft.testing import plugin
from support.graphs import trace
from support.tagged import aten, backward, copies, remat, tagged

X = torch.rand(96, 64)
STRICT = {"remat.strict": True}


@torch.library.custom_op("remat_test::jitter", mutates_args=())
def jitter(x: torch.Tensor, scale: float) -> torch.Tensor:
    return x + scale * torch.rand_like(x)


jitter.register_fake(lambda x, scale: torch.empty_like(x))
jitter.register_autograd(lambda ctx, gradient: (gradient, None))


def dropout(x):
    return aten.native_dropout(x, 0.5, True)[0]


def dropout_in_cond(x):
    return torch.ops.higher_order.cond(x.sum() > 0, lambda x: (dropout(x),), lambda x: (-x,), (x,))[
        0
    ]


def seeded(fn, *inputs):
    torch.manual_seed(7)
    return fn(*inputs), torch.rand(3)


def step_with(draw):
    def step(x):
        with tagged():
            y = draw(x.sin()).exp()
            torch.rand_like(x)
        between = torch.rand(3)
        with backward():
            first = y + 0
        after = torch.rand(3)
        with backward():
            return y, between, first, after, y + 0

    return step


REPLAYED = {
    "dropout": dropout,
    "transposed dropout": lambda x: dropout(x.t()),
    "bernoulli": lambda x: torch.bernoulli(x.abs()),
    "factory": lambda x: torch.randn(96, 64, dtype=torch.float64) * x,
    "untagged custom op": lambda x: jitter(x, 0.5),
}
SAVED = {"cond": dropout_in_cond, "small": lambda x: x * torch.rand(96, 1)}


@pytest.mark.parametrize("name", [*REPLAYED, *SAVED])
@torch._inductor.config.patch(fallback_random=True)
def test_every_region_sees_the_forwards_draw(name):
    step = step_with((REPLAYED | SAVED)[name])
    gm = trace(step, X)
    remat(gm)
    torch.testing.assert_close(seeded(gm, X), seeded(step, X))
    assert "exp_recomputed_1" in copies(gm)
    assert gm.code.count("fxgraft_remat.replay") == (2 if name in REPLAYED else 0)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch cannot trace a Generator before")
def test_a_draw_from_a_generator_of_its_own_is_saved():
    generator = torch.Generator()
    step = step_with(lambda x: x * torch.rand(96, 64, generator=generator))
    gm = trace(step, X)
    assert any("cannot be replayed" in remark.message for remark in remat(gm))
    y, _, first, _, second = gm(X)
    torch.testing.assert_close((first, second), (y, y))


@pytest.mark.parametrize("draw", [dropout, dropout_in_cond, torch.rand_like])
def test_strict_raises_on_a_recomputed_random_op(draw):
    def step(x):
        with tagged():
            y = draw(x).exp()
        with backward():
            return y + 0

    with pytest.raises(fxgraft.CompileError, match=r"random op aten.*recomputed region"):
        remat(trace(step, X), on_error="warn", **STRICT)
    save = plugin("save", checkpoint_policy=lambda: CheckpointPolicy.MUST_SAVE)
    assert remat(trace(step, X), save, **STRICT)[0].data["recomputed"] == 0


@pytest.mark.parametrize("strict", [False, True])
def test_attention_with_no_dropout_is_recomputed_as_it_stands(strict):
    def step(q):
        with tagged():
            y = F.scaled_dot_product_attention(q, q, q)
        with backward():
            return y + 0

    q = torch.rand(1, 2, 8, 8)
    gm = trace(step, q)
    remat(gm, **{"remat.strict": strict})
    assert "scaled_dot_product" in copies(gm)[0]
    assert "replay" not in gm.code
    torch.testing.assert_close(gm(q), step(q))


def noisy_step(weight):
    def block(x):
        x = F.dropout((x @ weight).t().sin(), 0.3).t()
        return F.dropout(jitter(x, 0.1).cos(), 0.2) * torch.randn_like(x)

    def step(x):
        for _ in range(2):
            x = F.dropout(checkpoint(block, x, use_reentrant=False), 0.1)
        loss = x.square().mean()
        return loss.detach(), torch.autograd.grad(loss, weight), torch.rand(5)

    return step


@pytest.mark.thorough
def test_with_fallback_random_a_compiled_step_draws_as_eager_does_at_any_size():
    step = noisy_step(torch.randn(64, 64, requires_grad=True))
    options = {"inductor": {"fallback_random": True}}
    compiled = torch.compile(step, backend="fxgraft", fullgraph=True, dynamic=True, options=options)
    for x in (X, torch.rand(72, 64)):
        torch.testing.assert_close(seeded(compiled, x), seeded(step, x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_inductors_own_draws_are_those_of_the_step_with_no_checkpoint(dtype):
    weight = torch.randn(96, 64, dtype=dtype, requires_grad=True)

    def block(x):
        return F.dropout(x * weight, 0.5) * torch.rand_like(x)

    def step(x, wrap):
        y = wrap(block, x)
        return y.detach(), torch.autograd.grad(y.sum(), weight)[0], torch.rand(5)

    def run(wrap):
        return seeded(torch.compile(step, backend="fxgraft", fullgraph=True), X.to(dtype), wrap)

    (y, gradient, _), _ = result = run(lambda f, x: checkpoint(f, x, use_reentrant=False))
    torch.testing.assert_close(gradient * weight, y)
    torch.testing.assert_close(result, run(lambda f, x: f(x)))
