import inspect
import math

import pytest
import torch
import torch.nn.functional as F

from support.patterns import (
    PreGrad,
    check_against_eager,
    fused_swiglu,
    norm_rules,
    one_rule,
    rms_norm,
    swiglu,
)

BF16 = {"atol": 6e-2, "rtol": 6e-2}


def plain_norm(x, weight, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def composite_norm(x, weight, eps):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def ms(x):
    return x.pow(2).mean(-1, keepdim=True)


def in_place(x, w):
    h = x * ms(x).add_(1e-5).rsqrt_()
    h *= w
    return h


RESPELLINGS = {
    "as written": lambda x, w: rms_norm(x, w, 1e-5),
    "swapped": lambda x, w: (torch.rsqrt(1e-5 + ms(x)) * x) * w,
    "regrouped": lambda x, w: w * x * torch.rsqrt(ms(x) + 1e-5),
    "x * x": lambda x, w: w * (x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5)),
    "square": lambda x, w: w * (x * (torch.square(x).mean(-1, True) + 1e-5).rsqrt()),
    "** 2.0": lambda x, w: w * (x * (torch.mean(x**2.0, dim=[-1], keepdim=True) + 1e-5) ** -0.5),
    "/ sqrt": lambda x, w: w * (x / torch.sqrt(ms(x) + 1e-5)),
    "/ ** 0.5": lambda x, w: w * x / (ms(x) + 1e-5) ** 0.5,
    "1 / sqrt": lambda x, w: w * (x * (1 / torch.sqrt(ms(x) + 1e-5))),
    "positive dim": lambda x, w: w * (x * (x.pow(2).mean(2, keepdim=True) + 1e-5).rsqrt()),
    "unsqueeze": lambda x, w: w * (x * (x.pow(2).mean(-1).unsqueeze(-1) + 1e-5).rsqrt()),
    "late None": lambda x, w: w * (x * (x.pow(2).mean(-1) + 1e-5).rsqrt()[..., None]),
    "late sqrt": lambda x, w: w * (x / (x.pow(2).mean(-1) + 1e-5).sqrt().view(*x.shape[:2], 1)),
    "sum / n": lambda x, w: w * (x * (x.pow(2).sum(-1, True) / x.shape[-1] + 1e-5).rsqrt()),
    "no-ops": lambda x, w: w * (x.view(x.shape) * (ms(x.float()) + 1e-5).rsqrt()).contiguous(),
    "expand": lambda x, w: w * (x * (ms(x) + 1e-5).rsqrt().expand_as(x)),
    "type_as": lambda x, w: (x.float() * (ms(x.float()) + 1e-5).rsqrt()).type_as(x) * w,
    "functions": lambda x, w: torch.mul(torch.div(x, torch.add(ms(x), 1e-5).sqrt()), w),
    "in place": in_place,
    "F.rms_norm": lambda x, w: F.rms_norm(x, (8,), w, 1e-5),
    "F.rms_norm, default eps": lambda x, w: F.rms_norm(x * 1e-4, (8,), w),
    "F.rms_norm, then weight": lambda x, w: F.rms_norm(x, (8,), None, 1e-5) * w,
    "x is a product": lambda x, w: rms_norm(x * x.cos(), w, 1e-5),
    "result is a factor": lambda x, w: rms_norm(x, w, 1e-5) * x.cos(),
}


def inputs(dtype=torch.float32, shape=(3, 5, 8), grad=False):
    return [torch.randn(s, dtype=dtype, requires_grad=grad) for s in (shape, shape[-1:])]


SOME = ["as written", "/ sqrt", "sum / n", "F.rms_norm"]


@pytest.mark.parametrize(
    ("spelling", "pattern", "dynamic"),
    [(spelling, rms_norm, False) for spelling in RESPELLINGS]
    + [(spelling, rms_norm, True) for spelling in (*SOME, "late sqrt", "no-ops")]
    + [(spelling, other, False) for spelling in SOME for other in (plain_norm, composite_norm)],
)
def test_respellings_match(spelling, pattern, dynamic):
    backend = PreGrad(norm_rules(pattern))
    check_against_eager(RESPELLINGS[spelling], backend, *inputs(), dynamic=dynamic)
    assert backend.matches == 1, backend.remarks
    assert "sqrt" not in backend.gm.code and "mean" not in backend.gm.code


@pytest.mark.parametrize("spelling", ["as written", "type_as", "/ sqrt", "F.rms_norm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_registration_serves_half_precision(spelling, dtype):
    backend = PreGrad(norm_rules())
    check_against_eager(RESPELLINGS[spelling], backend, *inputs(dtype), **BF16)
    assert backend.matches == 1, backend.remarks
    assert "float" not in backend.gm.code


@pytest.mark.parametrize("shape", [(8,), (1, 1), (7, 3), (2, 1, 3, 2, 16)])
def test_one_registration_serves_every_rank_and_size(shape):
    backend = PreGrad(norm_rules())
    check_against_eager(RESPELLINGS["as written"], backend, *inputs(shape=shape, grad=True))
    assert backend.matches == 1, backend.remarks


def norm(x, w, dim=-1, power=2, alpha=1, reduce=torch.mean):
    return w * (x * torch.rsqrt(torch.add(reduce(x.pow(power), dim, True), 1e-5, alpha=alpha)))


LOOK_ALIKES = {
    "expected mean over the last dim, found dim 1": lambda x, w: norm(x, w, dim=1),
    "found dim 1 and the last dim": lambda x, w: norm(x, w, dim=(1, 2)),
    "expected pow with exponent 2, found 4": lambda x, w: norm(x, w, power=4),
    "expected add with alpha 1, found 3": lambda x, w: norm(x, w, alpha=3),
    "expected mean, found sum": lambda x, w: norm(x, w, reduce=torch.sum),
    "exponent -0.5, found -0.25": lambda x, w: w * (x * (ms(x) + 1e-5) ** -0.25),
    "exponent -0.5, found 0.5": lambda x, w: w * (x * (ms(x) + 1e-5).sqrt()),
    "keepdim True, found False": lambda x, w: w * (x * (x.pow(2).mean(-1) + 1e-5).rsqrt()),
    "expected the same x": lambda x, w: w * (x.cos() * (ms(x) + 1e-5).rsqrt()),
    "found detach": lambda x, w: w * (x * (ms(x).detach() + 1e-5).rsqrt()),
    "a cast to torch.bfloat16": lambda x, w: w * (x * (ms(x).bfloat16().float() + 1e-5).rsqrt()),
    "in torch.float64": lambda x, w: w * (x * (ms(x.double()) + 1e-5).rsqrt()).float(),
    "expected 3 factors": lambda x, w: x * (ms(x) + 1e-5).rsqrt(),
    "a number for eps": lambda x, w: w * (x * (ms(x) + w.abs()).rsqrt()),
    "expected mean, found div": lambda x, w: w * (x * (x.pow(2).sum(-1, True) / 7 + 1e-5).rsqrt()),
    "found unsqueeze": lambda x, w: w * (x * (x.pow(2).mean(-1).unsqueeze(1) + 1e-5).rsqrt()),
}


@pytest.mark.parametrize("reason", LOOK_ALIKES)
def test_a_look_alike_stays_as_written_and_is_explained(reason):
    backend = PreGrad(norm_rules())
    check_against_eager(LOOK_ALIKES[reason], backend, *inputs(shape=(8, 8, 8)))
    assert backend.gm.code == backend.captured
    assert backend.why_not.startswith("rms_norm matched nothing: ")
    assert reason in backend.why_not


def test_a_miss_points_at_the_line_that_differs():
    def model(x, w):
        square = x.pow(2)
        mean = square.mean(1, keepdim=True)
        return w * (x * torch.rsqrt(mean + 1e-5))

    [remark] = check_against_eager(model, PreGrad(norm_rules()), *inputs()).remarks
    assert remark.source == f"{__file__}:{inspect.getsourcelines(model)[1] + 2}"


def test_a_pattern_never_lowers_the_precision_that_the_model_asked_for():
    x = torch.full((2, 8), 300.0, dtype=torch.float16)  # whose square overflows
    backend = PreGrad(one_rule(plain_norm, plain_norm, example=lambda: (x, x[0], 1e-6)))
    check_against_eager(RESPELLINGS["as written"], backend, x, x[0] / 300)
    assert backend.matches == 0


def gelu_tanh(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def layer_norm(x, w):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (ms(centred) + 1e-5).sqrt() * w + w


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (lambda x, w: F.gelu(x, approximate="tanh") + w, lambda x, w: w + gelu_tanh(x)),
        (lambda x, w: F.gelu(x) + w, lambda x, w: x * 0.5 * (1 + (x / 2**0.5).erf()) + w),
        (lambda x, w: F.layer_norm(x, x.shape[-1:], w, w), layer_norm),
        (lambda x, w: F.linear(x, x, w).relu(), lambda x, w: F.relu(x @ x.T + w)),
        (lambda x, w: F.silu(x) * w, lambda x, w: w * x * torch.sigmoid(x)),
        (lambda x, w: F.softmax(x / 4, -1) - w, lambda x, w: (x * 0.25).softmax(1).sub(w)),
    ],
)
def test_composite_ops_match_their_definitions_both_ways(one, other):
    for pattern, model in ((one, other), (other, one)):
        backend = PreGrad(one_rule(pattern, pattern, example=inputs(shape=(4, 4))))
        check_against_eager(model, backend, *inputs(shape=(8, 8)))
        assert backend.matches == 1, backend.remarks


def test_swiglu_tells_the_gate_from_the_rest():
    def model(x, w):
        gate, up = x.chunk(2, -1)
        return up * F.silu(gate), F.gelu(gate) * up, gate.sigmoid() * up

    rules = one_rule(swiglu, lambda g, u: fused_swiglu(g, u), example=inputs())
    assert check_against_eager(model, PreGrad(rules), *inputs(grad=True)).matches == 1


@pytest.mark.parametrize("shape", [(2, 4, 8), (3, 5, 6), (5, 6), (2, 3, 2, 4)])
@pytest.mark.parametrize("example", [(2, 4, 8), (4, 8)])
def test_a_pattern_with_a_reshape_matches_itself(shape, example):
    def pattern(x):
        return x.reshape(-1, x.shape[-1]).cumsum(0).view(x.shape)

    backend = PreGrad(one_rule(pattern, pattern, example=lambda: torch.empty(example)))
    check_against_eager(pattern, backend, torch.randn(shape), dynamic=len(shape) == 3)
    assert backend.matches == 1, backend.remarks


def test_a_reshape_to_another_shape_is_no_match():
    def pattern(x):
        return x.sin().reshape(-1, x.shape[-1]).cumsum(0)

    backend = PreGrad(one_rule(pattern, pattern, example=lambda: torch.empty(2, 4, 8)))
    check_against_eager(lambda x: x.sin().reshape(-1, 4).cumsum(0), backend, torch.randn(2, 4, 8))
    assert "shape [8, 8], found [16, 4]" in backend.why_not


def test_chains_of_any_length_need_no_recursion():
    def model(x, w):
        for _ in range(350):
            x = (x * 1.001).float()
        return rms_norm(x, w, 1e-5)

    assert check_against_eager(model, PreGrad(norm_rules()), *inputs()).matches == 1


def test_every_op_has_a_form():
    def zoo(x, w):
        i = x.long()
        return (
            *(x.sum(), x.mean().t(), x.amax((0, 1)), x.view(torch.int32), 2**x, x**w, x // 2),
            *(x.softmax(-1, dtype=torch.float64), x.sum(0, dtype=torch.float64), i / 3, i * 0.5),
            *(x.argmax(-1)[..., None], x.prod(1).unsqueeze(1), x.argmax().view(1), x.any(0)[None]),
            *((x > 0).sum(-1, True), x.sum().sum(0).view(1) / 3, x.squeeze(), w.t()),
            *(x.div(w, rounding_mode="floor"), 1 - x, F.linear(x, w), x.mT, x.norm(dim=1)[:, None]),
            *(x.var(-1).unsqueeze(-1), x.max(-1).values[..., None], torch.stack([x, x], 3)),
            *(F.layer_norm(x, (5, 8)), x.to("cpu", torch.half), x.sum() / 0, x.double().add_(w)),
            *(torch.add(x, w, out=torch.empty_like(x)), x.expand(2, *x.shape) * w, w @ w),
        )

    backend = check_against_eager(zoo, PreGrad(norm_rules()), *inputs(), equal_nan=True)
    assert [remark.status for remark in backend.remarks] == ["declined"]
