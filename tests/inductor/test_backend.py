import inspect
import subprocess
import sys
import threading
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch._inductor import config

import fxgraft
from fxgraft import Pass
from fxgraft.testing import plugin
from support.graphs import retarget

aten = torch.ops.aten
X = torch.linspace(0, 1, 8)


def model(x):
    y = x * 2
    return y.sin()


SIN_LINE = f"{__file__}:{inspect.getsourcelines(model)[1] + 2}"


def compiled(fn, *plugins, **options):
    return torch.compile(fn, backend="fxgraft", options={"plugins": plugins} | options)


def to_cos(stage="post_grad"):
    return plugin("cosine", Pass("to_cos", retarget(aten.sin.default, aten.cos.default), stage))


@pytest.mark.seam
@pytest.mark.parametrize("stage", ["pre_grad", "joint", "post_grad", "schedule"])
def test_a_pass_changes_the_result_and_is_reported_at_the_users_line(stage):
    with fxgraft.record() as report:
        result = compiled(model, to_cos(stage))(X)
    torch.testing.assert_close(result, (X * 2).cos())
    [remark] = report.remarks
    assert (remark.plugin, remark.status, remark.source) == ("cosine", "applied", SIN_LINE)
    assert (remark.stage, remark.cached) == (stage, False)


@pytest.mark.seam
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_pre_grad_rewrite_gets_its_own_backward(dynamic):
    x = X.clone().requires_grad_()
    options = {"plugins": [to_cos("pre_grad")]}
    torch.compile(model, backend="fxgraft", options=options, dynamic=dynamic)(x).sum().backward()
    torch.testing.assert_close(x.grad, -2 * (X * 2).sin())


def test_stages_see_the_joint_graph_then_the_forward_then_the_backward():
    seen = []

    def run(gm, ctx):
        seen.append((ctx.stage, ctx.phase))

    spy = plugin("spy", Pass("a", run, "joint"), Pass("b", run, "post_grad"))
    compiled(model, spy)(X.clone().requires_grad_()).sum().backward()
    assert seen == [("joint", "joint"), ("post_grad", "forward"), ("post_grad", "backward")]


def test_a_plain_compile_afterwards_is_unaffected():
    before = config.get_config_copy()
    compiled(model, to_cos())(X)
    assert config.get_config_copy() == before
    torch.testing.assert_close(torch.compile(model)(X), model(X))
    torch.testing.assert_close(torch.compile(model, backend="fxgraft")(X), model(X))


@pytest.mark.seam
@pytest.mark.parametrize("through", ["config", "options"])
def test_the_users_own_inductor_passes_still_run(through):
    calls = []
    seams = ["joint_custom_pre_pass", "post_grad_custom_pre_pass", "post_grad_custom_post_pass"]
    own = {seam: lambda graph, seam=seam: calls.append(seam) for seam in seams}
    with config.patch(own if through == "config" else {}):
        result = compiled(model, to_cos(), inductor=own if through == "options" else {})(X)
    assert calls == seams
    torch.testing.assert_close(result, (X * 2).cos())


def test_inductor_options_and_modes_reach_inductor(monkeypatch):
    seen = []
    spy = plugin("spy", Pass("spy", lambda gm, ctx: seen.append(config.max_autotune)))
    compiled(model, spy, inductor={"max_autotune": True})(X)
    monkeypatch.setenv("FXGRAFT_OPTIONS", "inductor.max_autotune=FALSE")
    compiled(model, spy)(X)
    assert seen == [True, False]
    monkeypatch.delenv("FXGRAFT_OPTIONS")
    result = torch.compile(model, backend="fxgraft", mode="reduce-overhead")(X)
    torch.testing.assert_close(result, model(X))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"options": {"inductor": {"max_autotun": True}}}, "'max_autotun'.*'max_autotune'"),
        ({"options": {"inductor": {"max_autotune": "maybe"}}}, "'maybe'.*true or false"),
        ({"mode": "max-autotun"}, "'max-autotun'.*'max-autotune'"),
    ],
)
def test_a_wrong_inductor_option_is_named(arguments, expected):
    with pytest.raises(Exception, match=expected):
        torch.compile(model, backend="fxgraft", **arguments)(X)


@pytest.mark.parametrize("stage", ["pre_grad", "joint", "post_grad"])
def test_a_failing_plugin_warns_once_across_graph_breaks_and_training_goes_on(stage):
    def wreck(gm, ctx):
        for node in gm.graph.nodes:
            if node.op == "call_function":
                node.target = aten.zeros_like.default
        raise RuntimeError("halfway")

    def broken_in_two(x):
        y = model(x)
        torch._dynamo.graph_break()
        return model(y)

    x, expected = X.clone().requires_grad_(), X.clone().requires_grad_()
    with warnings.catch_warnings(record=True) as caught, fxgraft.record() as report:
        warnings.simplefilter("always")
        compiled(broken_in_two, plugin("wrecker", Pass("wreck", wreck, stage)))(x).sum().backward()
    broken_in_two(expected).sum().backward()
    torch.testing.assert_close(x.grad, expected.grad)
    [warning] = [w for w in caught if w.category is fxgraft.PluginWarning]
    assert "wrecker" in str(warning.message) and "halfway" in str(warning.message)
    assert [(r.plugin, r.status) for r in report.remarks] == [("wrecker", "failed")] * 2


def test_passes_run_on_the_branches_of_cond():
    def branchy(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.sin() + 1, (x,))

    torch.testing.assert_close(compiled(branchy, to_cos())(X), X.cos())


def test_a_plugin_that_holds_a_lock_and_a_module_is_never_copied():
    class Holder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lock, self.layer = threading.Lock(), torch.nn.Linear(2, 2)

        def __reduce_ex__(self, protocol):
            raise AssertionError("pickled or copied")

        @fxgraft.hookimpl
        def graph_passes(self):
            return [Pass("to_cos", self.run)]

        def run(self, gm, ctx):
            config.get_config_copy()
            return retarget(aten.sin.default, aten.cos.default)(gm, ctx)

    with config.patch(fx_graph_cache=True), fxgraft.record() as report:
        torch.testing.assert_close(compiled(model, Holder())(X), (X * 2).cos())
    assert [r.status for r in report.remarks] == ["declined", "applied"]
    assert "caching is off" in report.remarks[0].message


def test_two_threads_compile_with_their_own_plugins_options_and_reports():
    @dataclass(frozen=True)
    class Options:
        op: str = "sin"

    def run(gm, ctx):
        return retarget(aten.sin.default, getattr(aten, ctx.options.op).default)(gm, ctx)

    results, start = {}, threading.Barrier(2)

    def work(op):
        swap = plugin(op, Pass("swap", run), plugin_options=lambda: Options)
        start.wait()
        with fxgraft.record() as report:
            results[op] = compiled(model, swap, **{f"{op}.op": op})(X), report

    threads = [threading.Thread(target=work, args=(op,)) for op in ("cos", "tanh")]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for op in ("cos", "tanh"):
        torch.testing.assert_close(results[op][0], getattr(torch, op)(X * 2))
        assert [remark.plugin for remark in results[op][1].remarks] == [op]


def test_a_report_closes_with_its_block():
    x = X.clone().requires_grad_()
    talker = plugin("talker", Pass("talk", lambda gm, ctx: ctx.remark("declined", ctx.phase)))
    with fxgraft.record() as first:
        loss = compiled(model, talker)(x).sum()
    with fxgraft.record() as second:
        loss.backward()
    assert [remark.message for remark in first.remarks] == ["forward"]
    assert [remark.message for remark in second.remarks] == ["backward"]


def test_importing_fxgraft_loads_neither_inductor_nor_a_plugin():
    script = (
        "import sys, fxgraft;"
        "print([m for m in sys.modules if m.startswith(('torch._inductor','triton','fxgraft_'))])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
