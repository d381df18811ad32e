"""What a plugin puts in a graph either compiles, or fails in that plugin's name."""

import operator
import uuid

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from fxgraft import Pass
from fxgraft.testing import Host, check_rewrite, plugin
from support.boxed import step
from support.graphs import retarget
from support.patterns import one_rule, serving

aten = torch.ops.aten


def sines(gm):
    return gm.graph.find_nodes(op="call_function", target=aten.sin.default)


def scaling(attach):
    """A pre_grad pass that multiplies each sine by a tensor, which ``attach`` puts on the graph."""

    def run(gm, ctx):
        for node in sines(gm):
            attach(gm)
            with gm.graph.inserting_before(node):
                sine = gm.graph.node_copy(node)
                factor = gm.graph.create_node("get_attr", "factor")
            node.target, node.args = aten.mul.Tensor, (sine, factor)

    return plugin("scaling", Pass("scale", run, "pre_grad"))


ATTACH = {
    "buffer": lambda gm: gm.register_buffer("factor", torch.arange(4.0)),
    "attribute": lambda gm: setattr(gm, "factor", torch.arange(4.0)),
    "parameter": lambda gm: setattr(gm, "factor", torch.nn.Parameter(torch.arange(4.0))),
}
MODELS = {
    "root": lambda x: x.sin(),
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (x,)),
    "checkpoint": lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False),
}


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("kind", ATTACH)
@pytest.mark.parametrize("model", MODELS)
def test_a_pre_grad_pass_may_add_a_tensor(kind, model):
    x, options = torch.rand(3, 4, requires_grad=True), {"only": [], "on_error": "raise"}
    dynamic = model == "root"
    result, _ = step(MODELS[model], x, dynamic=dynamic, plugins=[scaling(ATTACH[kind])], **options)
    torch.testing.assert_close(result, x.sin() * torch.arange(4.0))
    torch.testing.assert_close(x.grad, x.detach().cos() * torch.arange(4.0))


FACTORS = []


@pytest.mark.usefixtures("graph_caches")
def test_the_values_of_such_a_tensor_are_never_stale():
    mine, x = scaling(lambda gm: setattr(gm, "factor", FACTORS[-1])), torch.rand(4)
    for _ in range(2):
        torch.compiler.reset()
        FACTORS.append(torch.rand(4))
        result, _ = step(lambda x: x.sin(), x, only=[], plugins=[mine])
        torch.testing.assert_close(result, x.sin() * FACTORS[-1])


def replacing_sines(insert, stage):
    def run(gm, ctx):
        for node in sines(gm):
            with gm.graph.inserting_before(node):
                node.replace_all_uses_with(insert(gm.graph, node.args[0]))
            gm.graph.erase_node(node)

    return plugin("mine", Pass("insert", run, stage))


def many_spellings(graph, x):
    x = graph.call_function(F.silu, (graph.call_function(aten.silu.default, (x,)),))
    x = graph.call_method("softmax", (graph.call_function(aten.hardswish, (x,)), -1))
    normed = graph.call_function(aten.native_layer_norm.default, (x, [4], None, None, 0.5))
    x = graph.call_function(operator.add, (x, graph.call_function(operator.getitem, (normed, 0))))
    return graph.call_function(aten.linear.default, (x, x))


@pytest.mark.parametrize("stage", ["joint", "post_grad", "schedule"])
def test_calls_that_inductor_cannot_lower_are_decomposed(stage):
    x = torch.randn(4, 4)
    result, [remark] = step(torch.sin, x, only=[], plugins=[replacing_sines(many_spellings, stage)])
    y = F.hardswish(F.silu(F.silu(x))).softmax(-1)
    y = y + F.layer_norm(y, [4], eps=0.5)
    torch.testing.assert_close(result, y @ y.T)
    assert remark.status == "applied"


def test_a_random_op_that_comes_after_inductor_has_seeded_the_others_gets_a_seed():
    mine = replacing_sines(lambda graph, x: graph.call_function(F.dropout, (x, 0.5)), "post_grad")
    result, _ = step(torch.sin, torch.ones(1000), only=[], plugins=[mine])
    assert set(result.tolist()) == {0.0, 2.0}


def sine_op(fake=torch.empty_like, backward=None):
    schema = "(Tensor x) -> Tensor"
    name = f"inserted::sine_{uuid.uuid4().hex}"
    op = torch.library.custom_op(name, lambda x: x.sin(), mutates_args=(), schema=schema)
    op.register_fake(fake)
    if backward is not None:
        keep = lambda ctx, inputs, output: ctx.save_for_backward(*inputs)  # noqa: E731
        op.register_autograd(backward, setup_context=keep)
    return op._opoverload


def by_rule(op):
    return serving(one_rule(lambda x: x.sin(), lambda x: op(x), example=[torch.empty(3)]), "mine")


def by_pass(op, stage="pre_grad"):
    return plugin("mine", Pass("swap", retarget(aten.sin.default, op), stage))


def misspelt_backward(ctx, gradient):
    return gradient * ctx.saved_tensor[0].cos()


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("inserting", [by_rule, by_pass])
def test_a_bug_in_an_ops_backward_is_a_failure_with_its_traceback(inserting):
    x = torch.rand(3, requires_grad=True)
    options = {"only": [], "plugins": [inserting(sine_op(backward=misspelt_backward))]}
    with pytest.warns(fxgraft.PluginWarning, match=f"backward raised AttributeError.*{__file__}"):
        remark = step(lambda x: x.sin(), x, **options)[1][0]
    assert remark.status == "failed" and "ctx.saved_tensor[0]" in remark.data["traceback"]
    torch.testing.assert_close(x.grad, x.detach().cos())
    torch.compiler.reset()
    with pytest.raises(Exception, match="plugin mine failed"):
        step(lambda x: x.sin(), x, on_error="raise", **options)


@pytest.mark.usefixtures("no_codegen")
def test_a_pass_that_inserts_an_op_with_no_backward_fails_in_training():
    x = torch.rand(3, requires_grad=True)
    with pytest.warns(fxgraft.PluginWarning, match="has no backward"):
        step(lambda x: x.sin(), x, only=[], plugins=[by_pass(sine_op())])
    torch.testing.assert_close(x.grad, x.detach().cos())


def transposed(x):
    return x.new_empty(x.shape[::-1]).T


def wrong_only_in_the_backward():
    cosine = sine_op(transposed)
    return sine_op(backward=lambda ctx, g: g * cosine(ctx.saved_tensors[0] + torch.pi / 2))


WRONG_STRIDES = {
    "rule": lambda: by_rule(sine_op(transposed, lambda ctx, g: g * ctx.saved_tensors[0].cos())),
    "post_grad": lambda: by_pass(sine_op(transposed), "post_grad"),
    "backward": lambda: by_rule(wrong_only_in_the_backward()),
}


@pytest.mark.usefixtures("no_codegen")
@pytest.mark.parametrize("where", WRONG_STRIDES)
def test_verify_and_the_kit_catch_a_fake_kernel_with_wrong_strides(where):
    mine, x = WRONG_STRIDES[where](), torch.rand(3, 5, requires_grad=True)
    message = r"fake kernel.*strides \[1, 3\].*strides \[5, 1\]"
    with pytest.warns(fxgraft.PluginWarning, match=message):
        step(lambda x: x.sin(), x, only=[], plugins=[mine], verify=True)
    with pytest.raises(AssertionError, match=message):
        check_rewrite(Host(mine), lambda x: x.sin(), x)
