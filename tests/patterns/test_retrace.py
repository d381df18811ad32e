"""The pre_grad stage keeps the meaning of everything around a rewrite."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from fxgraft import Pass
from fxgraft.testing import Host, check_rewrite, plugin
from support.patterns import PreGrad, check_against_eager, matches, norm_rules, rms_norm, serving


def norm(x, w):
    return rms_norm(x, w, 1e-5)


def norm_host():
    return Host(serving(norm_rules()))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


@torch.compiler.allow_in_graph
def allowed(x):
    return Reversed.apply(x)


def with_autocast(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        y = F.linear(norm(x, w), x[0])
        with torch.autocast("cpu", enabled=False):
            z = norm(x, w) @ w
        return F.linear(norm(y, w[:5]), x[0].T), z


def with_no_grad(x, w):
    with torch.no_grad():
        frozen = norm(x, w)
    return norm(x * frozen, w), frozen


def with_checkpoint(x, w):
    def block(h):
        return F.dropout(norm(h, w), 0.5).sin()

    return checkpoint(block, norm(x, w), use_reentrant=False)


def with_cond(x, w):
    return torch.cond(x.sum() > 0, lambda x, w: norm(x, w), lambda x, w: -norm(x, w), (x, w))


def with_functions(x, w):
    return allowed(norm(Reversed.apply(norm(x, w)), w)) + x


def with_new_shape(x, w):
    y = x * 2
    total = y.sum(-1)
    y.unsqueeze_(0)
    return norm(y + 1, w), total


def with_vmap(x, w):
    return norm(torch.vmap(lambda row: row.cumsum(0) * w)(x), w)


def with_oddities(x, w):
    y = norm(x, w)
    values, indices = y.max(-1)
    y = y * torch.tensor([1.0] * 8) + y[..., :1] + y.sort(-1).values
    return y.mT.contiguous().view(-1), values + indices, x.new_ones(x.shape[0])


def with_data_dependent_size(x, w):
    return norm(x[x.sum(-1) > 0], w)


@pytest.mark.parametrize(
    ("model", "sites", "dynamic"),
    [
        (with_autocast, 3, False),
        (with_no_grad, 2, False),
        (with_checkpoint, 2, False),
        (with_checkpoint, 2, True),
        (with_cond, 2, False),
        (with_functions, 2, False),
        (with_new_shape, 1, False),
        (with_vmap, 1, False),
        (with_oddities, 1, True),
        (with_data_dependent_size, 1, False),
    ],
)
def test_values_and_gradients_are_eagers(model, sites, dynamic):
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 5, 8), 8)]
    tolerance = None if model is with_autocast else 1e-5
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        remarks = check_rewrite(norm_host(), model, *inputs, dynamic=dynamic, tolerance=tolerance)
    assert matches(remarks) == sites
    assert {remark.status for remark in remarks} == {"applied"}, remarks


def test_autocast_around_the_compiled_call_holds():
    with torch.autocast("cpu", torch.bfloat16):
        inputs = torch.randn(3, 8), torch.randn(8)
        host = check_against_eager(lambda x, w: F.linear(norm(x, w), x), norm_host(), *inputs)
    assert matches(host.remarks) == 1


def test_a_match_never_spans_a_switch_of_grad_mode():
    def model(x, w):
        with torch.no_grad():
            scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
        return w * (x * scale)

    inputs = [torch.randn(shape, requires_grad=True) for shape in ((3, 8), 8)]
    assert "grad mode" in check_against_eager(model, PreGrad(norm_rules()), *inputs).why_not


def test_inference_mode_matches():
    with torch.inference_mode():
        inputs = torch.randn(3, 8), torch.randn(8)
        assert matches(check_rewrite(norm_host(), norm, *inputs, tolerance=1e-5)) == 1


def test_subclasses_are_left_alone_beside_plain_tensors_that_match():
    def model(pair, x, w):
        return norm(pair, norm(x, w))

    host, (a, b, x, w) = norm_host(), (torch.randn(8) for _ in range(4))
    result = host.compile(model, fullgraph=True)(TwoTensor(a, b), x, w)
    torch.testing.assert_close((result.a, result.b), (model(a, x, w), model(b, x, w)))
    assert matches(host.remarks) == 1


def test_code_that_does_not_match_keeps_its_spelling():
    def model(x, w):
        return F.silu(norm(x.square() / x.sum(1).unsqueeze(1).abs().sqrt(), w))[:, None, 1:]

    backend = check_against_eager(model, PreGrad(norm_rules()), torch.randn(3, 8), torch.randn(8))
    calls = [node.target for node in backend.gm.graph.nodes if node.op.startswith("call")]
    assert [getattr(target, "__name__", target) for target in calls] == [
        *("square", "sum", "unsqueeze", "abs", "sqrt", "truediv"),
        *("to", "rms_norm.default", "silu", "getitem"),
    ]


def test_a_pass_sees_aten_ops_with_values_and_composite_ops_whole():
    seen = []

    def look(gm, ctx):
        calls = (node for node in gm.graph.nodes if node.op == "call_function")
        seen.extend((str(node.target), node.meta["val"].shape) for node in calls)

    backend = PreGrad(plugin("spy", Pass("look", look, "pre_grad")))
    check_against_eager(lambda x: F.linear(x, x).float()[0], backend, torch.randn(3, 8))
    assert seen == [
        ("aten.linear.default", (3, 3)),
        ("aten.to.dtype", (3, 3)),
        ("aten.select.int", (3,)),
    ]
    assert backend.gm.code == backend.captured
