"""Patterns in plain PyTorch: captures, several outputs, mutation, and bad registrations."""

import pytest
import torch

import fxgraft
from fxgraft.testing import Host, check_rewrite
from support.patterns import (
    PreGrad,
    check_against_eager,
    fused_norm,
    fused_op,
    matches,
    norm_calls,
    norm_example,
    norm_rules,
    one_rule,
    rms_norm,
    serving,
    why_not,
)

TIGHT = {"tolerance": 1e-5}


def add_norm(x, residual, weight, eps):
    h = x + residual
    return rms_norm(h, weight, eps), h


fused_add_norm, _ = fused_op(
    "add_norm", "(Tensor x, Tensor r, Tensor w, float eps) -> (Tensor, Tensor)", add_norm
)


@torch.library.custom_op("acme::norm_into", mutates_args=["out"])
def norm_into(out: torch.Tensor, x: torch.Tensor, eps: float) -> None:
    out.copy_(rms_norm(x, 1, eps))


@torch.library.custom_op("acme::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, x: torch.Tensor, scale: float) -> None:
    total.add_(x * scale)


@torch.library.custom_op("acme::no_backward", mutates_args=[])
def no_backward(x: torch.Tensor, w: torch.Tensor, eps: float) -> torch.Tensor:
    return rms_norm(x, w, eps)


no_backward.register_fake(lambda x, w, eps: torch.empty_like(x))


def tensors(*shapes, grad=False, dtype=torch.float32):
    return [torch.randn(shape, requires_grad=grad, dtype=dtype) for shape in shapes]


def add_norm_rules(pattern=add_norm):
    example = (*tensors((2, 8), (2, 8), 8), 1e-6)
    return one_rule(pattern, lambda *args: fused_add_norm(*args), example=example)


class Norm(torch.nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.eps = eps

    def forward(self, x, w):
        return rms_norm(x, w, self.eps)


@pytest.mark.parametrize("dynamic", [False, True])
def test_eps_is_captured_and_follows_the_model(dynamic):
    model, (x, w) = Norm(0.5), tensors((3, 8), 8)
    compiled = PreGrad(norm_rules()).compile(model, dynamic=dynamic)
    for model.eps in (0.5, 2.0):
        norm_calls.clear()
        torch.testing.assert_close(compiled(x, w), model(x, w))
        assert [call[2] for call in norm_calls] == [model.eps]


def test_a_fixed_number_matches_a_dynamic_attribute_only_while_they_agree():
    rules = one_rule(
        lambda x, w: rms_norm(x, w, 0.5), lambda x, w: fused_norm(x, w, 0.5), example=tensors(8, 8)
    )
    model, (x, w), backend = Norm(0.5), tensors((3, 8), 8), PreGrad(rules)
    compiled = backend.compile(model, dynamic=True)
    for model.eps, count in ((0.5, 1), (2.0, 0)):
        torch.testing.assert_close(compiled(x, w), model(x, w))
        assert backend.matches == count


def test_a_parameter_is_told_from_a_constant_of_the_same_value():
    seen = []

    def pattern(x, scale, dim):
        return (x.pow(2) / scale).softmax(dim)

    def check(match):
        seen.append((match.kwargs["scale"], match.kwargs["dim"]))
        return True

    rules = one_rule(pattern, pattern, example=(torch.empty(2, 3, 4), 2, 2), check=check)
    check_against_eager(lambda x: pattern(x, 8.0, 0), PreGrad(rules), torch.randn(5, 6))
    assert seen == [(8.0, -2)]


def test_a_residual_does_not_hide_the_match_and_the_ops_own_backward_runs():
    class Tripled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.sin().cos()

        @staticmethod
        def backward(ctx, grad):
            return grad * 3

    rules = one_rule(lambda x: x.sin().cos(), Tripled.apply, example=tensors(4))
    [x] = tensors((2, 3), grad=True)
    result = Host(serving(rules)).compile(lambda x: x + x.sin().cos(), fullgraph=True)(x)
    result.sum().backward()
    torch.testing.assert_close(result, x + x.sin().cos())
    torch.testing.assert_close(x.grad, torch.full_like(x, 4))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_residual_add_and_norm_match_as_one(dtype):
    def model(x, r, w):
        h = r + x
        early = h.sin()
        y = rms_norm(h, w, 1e-5)
        y2, h2 = add_norm(y, h, w, 1e-3)
        return y2 + early, h2

    inputs = tensors((3, 8), (3, 8), 8, grad=True, dtype=dtype)
    loose = {"atol": 0.1, "rtol": 0.1} if dtype is torch.bfloat16 else {}
    host = check_against_eager(model, Host(serving(add_norm_rules())), *inputs, **loose)
    assert matches(host.remarks) == 2, host.remarks


def test_a_result_may_be_a_cast_off_the_main_path():
    def pattern(x, residual, weight, eps):
        h = x.float() + residual.float()
        return rms_norm(h, 1, eps).to(x.dtype) * weight, h.to(x.dtype)

    rules = one_rule(pattern, pattern, example=(*tensors((2, 8), (2, 8), 8), 1e-6))
    for dtype in (torch.float32, torch.bfloat16):
        inputs = tensors((3, 8), (3, 8), 8, dtype=dtype)
        backend = check_against_eager(lambda *a: pattern(*a, 1e-5), PreGrad(rules), *inputs)
        assert backend.matches == 1, backend.remarks


def test_results_that_only_share_inputs_match_in_either_order():
    def rotate(q, k, cos):
        return q * cos + q.flip(-1), k * cos + k.flip(-1)

    def model(q, k, cos):
        k1, q1 = rotate(k, q, cos)
        return rotate(q1.sin(), k1.cos(), cos)

    backend = PreGrad(one_rule(rotate, rotate, example=tensors(4, 4, 4)))
    assert check_against_eager(model, backend, *tensors((2, 6), (2, 6), 6)).matches == 2


def test_a_result_that_is_needed_before_an_input_exists_is_no_match():
    def model(x, r, w):
        h = x + r
        return rms_norm(h, w * h.sum(), 1e-5)

    backend = check_against_eager(model, PreGrad(add_norm_rules()), *tensors((3, 8), (3, 8), 8))
    assert "used before an input" in backend.why_not


def test_an_interior_node_with_a_user_outside_is_no_match():
    def model(x, w):
        scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
        return w * (x * scale), scale.log()

    backend = check_against_eager(model, PreGrad(norm_rules()), *tensors((3, 8), 8))
    assert backend.why_not.endswith("the rsqrt has a user outside the match: log")


def test_a_site_that_is_left_out_is_reported_though_others_matched():
    def model(x, w):
        y = rms_norm(x, w, 1e-5)
        return w * (y * torch.rsqrt(y.pow(2).mean(0, keepdim=True) + 1e-5))

    backend = check_against_eager(model, PreGrad(norm_rules()), *tensors((3, 8), 8))
    assert backend.matches == 1
    assert "left out at another site: expected mean over the last dim" in backend.why_not


def test_a_pattern_over_a_custom_op_that_fills_a_buffer():
    def pattern(x, w, eps):
        out = torch.empty_like(x)
        norm_into(out, x, eps)
        return out * w

    rules = one_rule(pattern, lambda *args: fused_norm(*args), example=norm_example)

    def model(x, w):
        return pattern(pattern(x, w, 1e-5), w, 0.1)

    backend = check_against_eager(model, PreGrad(rules), *tensors((3, 8), 8))
    assert backend.matches == 2 and "norm_into" not in backend.gm.code
    assert matches(check_rewrite(Host(serving(rules)), model, *tensors((3, 8), 8), **TIGHT)) == 2


def twice(total, x, scale):
    accumulate(total, x, scale)
    accumulate(total, x, scale)


def once(total, x, scale):
    accumulate(total, x, 2 * scale)


def test_a_pattern_over_a_custom_op_that_changes_an_input():
    def model(total, x):
        before = total + 1
        twice(total, x, 0.25)
        return before, total * 2

    rules = one_rule(twice, once, example=(*tensors(4, 4), 1.5))
    backend = check_against_eager(model, PreGrad(rules), *tensors(5, 5))
    assert backend.matches == 1 and backend.gm.code.count("accumulate.default") == 1
    assert matches(check_rewrite(Host(serving(rules)), model, *tensors(5, 5), **TIGHT)) == 1


def test_a_pattern_may_return_the_input_that_it_changes():
    def pattern(total, x, scale):
        accumulate(total, x, scale)
        return total.sin(), total

    def replacement(total, x, scale):
        return total.add_(x, alpha=scale).sin(), total

    backend = PreGrad(one_rule(pattern, replacement, example=(*tensors(4, 4), 1.5)))
    check_against_eager(lambda t, x: torch.mul(*pattern(t, x, 0.25)), backend, *tensors(5, 5))
    assert backend.matches == 1 and "accumulate" not in backend.gm.code


def test_a_read_between_two_matched_writes_is_no_match():
    def model(total, x):
        accumulate(total, x, 0.25)
        between = total[1:].sin()
        accumulate(total, x, 0.25)
        return between

    rules = one_rule(twice, once, example=(*tensors(4, 4), 1.5))
    assert "reads a tensor" in check_against_eager(model, PreGrad(rules), *tensors(5, 5)).why_not


def changes_view(x, w):
    view = x[0]
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
    h = x * scale
    view.add_(1)
    return w * h


def changes_item(x, w):
    scale = torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)
    x[0, 0] = 9
    return w * (x * scale)


def changes_interior(x, w):
    mean = x.pow(2).mean(-1, keepdim=True)
    mean[0].zero_()
    return w * (x * torch.rsqrt(mean + 1e-5))


def norms_in_place(x, w):
    return x.mul_(torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5)) * w


@pytest.mark.parametrize("model", [changes_view, changes_item, changes_interior, norms_in_place])
def test_a_write_inside_the_match_prevents_it(model):
    assert check_against_eager(model, PreGrad(norm_rules()), *tensors((3, 8), 8)).matches == 0


def test_writes_around_the_match_do_not_prevent_it():
    def model(x, w):
        x.add_(1)
        copy = x.clone()
        x.mul_(2)
        y = rms_norm(copy, w, 1e-5)
        y[0].zero_()
        y += rms_norm(x, w, 1e-5)
        x.sub_(3)
        return y

    assert check_against_eager(model, PreGrad(norm_rules()), *tensors((3, 8), 8)).matches == 2


def test_a_result_keeps_the_strides_that_a_later_view_needs():
    def model(x, w):
        return rms_norm(x.t(), w, 1e-5).t().view(-1)

    assert check_against_eager(model, PreGrad(norm_rules()), *tensors((8, 3), 8)).matches == 1


def test_an_op_with_no_backward_serves_inference_and_is_declined_in_training():
    rules = one_rule(rms_norm, lambda *args: no_backward(*args), example=norm_example)
    for grad in (False, True):
        host = Host(serving(rules))
        check_against_eager(Norm(1e-5), host, *tensors((3, 8), 8, grad=grad))
        assert matches(host.remarks) == (not grad)
    assert "has no backward" in why_not(host.remarks)


def test_an_op_whose_backward_needs_what_is_later_overwritten_is_declined():
    def model(x, r, w):
        x = x * 2
        y, h = add_norm(x, r, w, 1e-5)
        return y, h, x.add_(1)

    inputs = tensors((3, 8), (3, 8), 8, grad=True)
    host = check_against_eager(model, Host(serving(add_norm_rules())), *inputs)
    assert "later changes in place" in why_not(host.remarks)


def test_a_replacement_that_returns_its_input_does_not_make_the_result_an_alias():
    rules = one_rule(lambda x: x.neg().neg(), lambda x: x, example=tensors(4))
    backend = check_against_eager(lambda x: x.neg().neg().add_(1), PreGrad(rules), *tensors(3))
    assert backend.matches == 1


def test_a_replacement_may_compute_with_dynamic_sizes():
    def replacement(x, w, eps):
        rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
        return fused_norm(rows, w, eps).view(x.shape)

    host = Host(serving(one_rule(rms_norm, replacement, example=norm_example)))
    compiled = host.compile(lambda x, w: rms_norm(x, w, 1e-5), dynamic=True, fullgraph=True)
    norm_calls.clear()
    for shape in ((3, 5, 8), (4, 7, 8)):
        x, w = tensors(shape, 8)
        with torch.compiler.set_stance("default" if shape[0] == 3 else "fail_on_recompile"):
            torch.testing.assert_close(compiled(x, w), rms_norm(x, w, 1e-5))
    assert [call[0].shape for call in norm_calls] == [(15, 8), (28, 8)]


@pytest.mark.parametrize(
    ("pattern", "example", "expected"),
    [
        (lambda x, y: x.sin(), (*tensors(2, 2),), "no op reads the values of 'y'"),
        (lambda x, p: x * (1 - p), (*tensors(2), 0.1), "'p' never reaches an op unchanged"),
        (lambda x: x.float(), tensors(2), "must come from an op other than a cast"),
        (lambda x, y: (x.sin(), y.cos()), tensors(2, 2), "nothing in common"),
        (lambda x, y: x @ y, tensors(2, 3), "cannot be traced"),
        (lambda x, y: x + y, tensors(2), "example does not fit its parameters"),
    ],
)
def test_a_pattern_that_can_never_match_fails_its_plugin(pattern, example, expected):
    backend = PreGrad(one_rule(pattern, pattern, example=example, name="bad"))
    with pytest.warns(fxgraft.PluginWarning, match=f"acme.*'bad'.*{expected}"):
        check_against_eager(lambda x: x.sin(), backend, *tensors(3))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "needs example="),
        ({"example": norm_example, "sweep": 3}, "sweep must be 0, 1 or 2"),
        ({"example": norm_example, "stage": "post_grad"}, "its stage is 'pre_grad'"),
        ({"example": norm_example, "check": True}, "check must be a function"),
    ],
)
def test_a_bad_registration_raises_at_once(arguments, expected):
    with pytest.raises(fxgraft.PluginError, match=expected):
        fxgraft.PatternSet().replace(rms_norm, **arguments)
