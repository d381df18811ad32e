import inspect

import pytest
import torch

import fxgraft
from fxgraft import Arg, CallFunction
from fxgraft.cli.main import main
from fxgraft.testing import Host
from support.boxed import step
from support.graphs import trace
from support.patterns import fused_norm, norm_example, norm_rules, rms_norm, serving

aten = torch.ops.aten
RULES = fxgraft.PatternSet()


@RULES.replace(lambda x: x.sin(), example=lambda: (torch.empty(3),))
def sine_by_cosine(x):
    return torch.cos(x - torch.pi / 2)


@RULES.replace(rms_norm, example=norm_example)
def weightless(x, weight, eps):
    return fused_norm(x, weight * 0 + 1, eps)


@fxgraft.hookimpl
def match_pattern(node, ctx):
    return RULES.match(node, ctx)


def model(x, weight):
    x = x.sin().sin()
    return rms_norm(x, weight, 1e-6).sin() * 3


def inputs():
    return torch.randn(4, 8, requires_grad=True), torch.ones(8, requires_grad=True)


@pytest.mark.usefixtures("no_codegen")
def test_the_wrong_rule_among_right_ones_is_named_and_replays(capsys):
    with pytest.warns(fxgraft.PluginWarning, match="'rms_norm' .rule 'weightless'. was rolled"):
        _, [remark] = step(model, *inputs(), only=[], plugins=[__name__], verify=True)
    lines, first = inspect.getsourcelines(rms_norm)
    assert remark.source == f"{inspect.getfile(rms_norm)}:{first + len(lines) - 1}"
    assert remark.data["mismatch"]["absolute_error"] > 0.1
    assert main(["replay", remark.data["reproducer"], "--plugin", __name__]) == 1
    assert "recurs: plugin" in (printed := capsys.readouterr().out)
    assert printed.count("rule 'weightless'") == 2


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("autocast", [False, True])
def test_a_right_rule_stands(autocast):
    with torch.autocast("cpu", enabled=autocast):
        _, remarks = step(model, *inputs(), only=[], plugins=[serving(norm_rules())], verify=True)
    assert [remark.status for remark in remarks] == ["applied"]


@pytest.mark.usefixtures("no_codegen")
def test_a_kernel_with_a_wrong_backward_is_caught():
    op = torch.library.custom_op(
        "verify_tests::sine", torch.sin, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    op.register_fake(torch.empty_like)
    op.register_autograd(lambda ctx, gradient: gradient)
    rules = fxgraft.PatternSet()
    rules.replace(lambda x: x.sin(), example=lambda: (torch.empty(3),))(lambda x: op(x))
    with pytest.warns(fxgraft.PluginWarning, match="the gradient of"):
        step(lambda x: x.sin(), inputs()[0], only=[], plugins=[serving(rules)], verify=True)


def test_a_wrong_lowering_is_named_and_the_built_ins_stand():
    rules = fxgraft.PatternSet()

    @rules.lower(CallFunction(aten.sin.default, Arg()))
    def cosine(x):
        return torch._inductor.lowering.lowerings[aten.cos.default](x)

    gm = trace(lambda a, b: (a @ b + b @ a).sin(), torch.ones(4, 4), torch.ones(4, 4))
    with pytest.warns(fxgraft.PluginWarning, match="the pattern 'cosine' was rolled back"):
        remarks = Host(
            serving(rules), "patterns", options={"verify": True, "on_error": "warn"}
        ).run(gm)
    assert [(r.plugin, r.status) for r in remarks] == [("acme", "failed"), ("patterns", "applied")]


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("real_inputs", [True, False])
def test_a_dynamic_number_keeps_the_value_that_the_rule_saw(real_inputs, monkeypatch):
    if not real_inputs:
        monkeypatch.setattr("fxgraft.verify.inputs.Inputs.capture", lambda *_: None)
    options = {"only": [], "plugins": [serving(norm_rules())], "verify": True}
    _, remarks = step(rms_norm, *inputs(), 0.5, dynamic=True, **options)
    assert [remark.status for remark in remarks] == ["applied"]
