"""Rules of several plugins on one graph, and what quantisers and observers need."""

import pytest
import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

import fxgraft
from fxgraft.testing import Host, plugin
from support.boxed import step
from support.patterns import (
    PreGrad,
    check_against_eager,
    fused_norm,
    matches,
    norm_example,
    norm_rules,
    one_rule,
    rms_norm,
    serving,
)

aten = torch.ops.aten
X, W = torch.randn(3, 8), torch.randn(8, 8)


def add_norm(x, residual, weight, eps):
    return rms_norm(x + residual, weight, eps)


def linear_rule(replacement, **kwargs):
    example = lambda: (torch.empty(2, 4), torch.empty(3, 4))  # noqa: E731
    return one_rule(
        lambda x, w: F.linear(x, w), replacement, example=example, name="linear", **kwargs
    )


@pytest.mark.parametrize("name", ["a", "z"])
def test_the_larger_match_wins_whatever_the_names(name):
    large = one_rule(
        add_norm,
        lambda x, residual, w, eps: fused_norm(x + residual, w, eps),
        example=lambda: (torch.empty(2, 4, 8), *norm_example()),
    )
    backend = PreGrad(serving(large, name), serving(norm_rules(), "m"))
    check_against_eager(lambda x: add_norm(x, x.sin(), x[0], 1e-3), backend, X)
    assert matches(backend.remarks, "add_norm") == backend.matches == 1
    assert f"the pattern 'add_norm' of plugin '{name}' took its nodes" in backend.why_not


def test_a_declared_order_beats_size():
    small, large = (
        serving(one_rule(f, g, example=[X]), name)
        for name, f, g in [
            ("small", torch.exp, lambda x: 2 ** (x * 1.4426950408889634)),
            ("large", lambda x: x.sin().exp(), lambda x: x.sin().exp() + 0),
        ]
    )
    small.fxgraft_before = ["large"]
    backend = check_against_eager(lambda x: x.sin().exp(), PreGrad(small, large), X)
    assert [r.plugin for r in backend.remarks if r.status == "applied"] == ["small"]


def test_what_a_rule_makes_is_offered_to_the_other_plugins():
    fuse = one_rule(
        lambda x, a, b: F.linear(x, a) * F.linear(x, b),
        lambda x, a, b: torch.mul(*F.linear(x, torch.cat([a, b])).chunk(2, -1)),
        example=lambda: (torch.empty(2, 4), torch.empty(3, 4), torch.empty(3, 4)),
        name="fuse",
    )
    backend = PreGrad(serving(fuse, "fuse"), serving(linear_rule(lambda x, w: x @ w.T), "quant"))
    check_against_eager(lambda x, a, b: F.linear(x, a) * F.linear(x, b), backend, X, W, W + 1)
    assert (matches(backend.remarks, "fuse"), matches(backend.remarks, "linear")) == (1, 1)


def test_plugins_that_undo_each_other_end():
    there = one_rule(torch.sin, lambda x: (x - torch.pi / 2).cos(), example=[X])
    back = one_rule(torch.cos, lambda x: (x + torch.pi / 2).sin(), example=[X])
    backend = PreGrad(serving(there, "there"), serving(back, "back"))
    assert check_against_eager(lambda x: x.sin(), backend, X).matches == 2


def test_a_linear_pattern_meets_batched_scores_in_silence(capfd):
    backend = PreGrad(linear_rule(lambda x, w: x @ w.T))
    check_against_eager(lambda q: q @ q.cos().transpose(-1, -2), backend, torch.randn(2, 3, 4))
    assert backend.matches == 0 and "Traceback" not in capfd.readouterr().err + backend.why_not


@pytest.mark.parametrize("pattern", range(2))
@pytest.mark.parametrize("model", range(2))
def test_a_chunk_and_two_slices_are_one_spelling(pattern, model):
    def by_chunk(x):
        a, b = x.chunk(2, -1)
        return torch.cat([-b, a], -1)

    def by_slices(x):
        half = x.shape[-1] // 2
        return torch.cat([-x[..., half:], x[..., :half]], -1)

    spellings = by_chunk, by_slices
    rules = one_rule(spellings[pattern], by_chunk, example=[torch.empty(2, 4)])
    assert check_against_eager(spellings[model], PreGrad(rules), X).matches == 1


def test_a_linear_pattern_matches_conv1d():
    layer, example = Conv1D(6, 8), [torch.empty(2, 4), torch.empty(3, 4), torch.empty(3)]
    rules = one_rule(
        lambda x, w, b: F.linear(x, w, b), lambda x, w, b: x @ w.T + b, example=example
    )
    assert check_against_eager(layer, PreGrad(rules), torch.randn(2, 3, 8)).matches == 1


class Stack(torch.nn.Module):
    def __init__(self):
        super().__init__()
        linears = [torch.nn.Linear(8, 8, bias=False) for _ in range(4)]
        self.layers = torch.nn.ModuleList(linears[:2])
        self.heads = torch.nn.ModuleDict({"a": torch.nn.Sequential(*linears[2:])})

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)
        return self.heads["a"](x)


@pytest.mark.parametrize("stage", ["pre_grad", "post_grad"])
def test_a_module_path_is_a_name_of_named_modules(stage, no_codegen):
    def note(gm, ctx):
        for node in gm.graph.nodes:
            if node.target in (aten.linear.default, aten.mm.default) and ctx.phase != "backward":
                ctx.remark("info", ctx.module_path(node), node)

    _, remarks = step(Stack(), X, plugins=[plugin("paths", fxgraft.Pass("note", note, stage))])
    expected = [name for name, m in Stack().named_modules() if isinstance(m, torch.nn.Linear)]
    assert [r.message for r in remarks if r.status == "info"] == expected


class Sliced(Stack):
    def forward(self, x):
        for layer in self.layers[1:]:
            x = x + layer(x)
        return self.heads["a"][1:](x)


@pytest.mark.parametrize("how", ["compile", "export"])
def test_a_module_path_survives_a_slice_of_its_container(how, no_codegen):
    def note(gm, ctx):
        for node in gm.graph.find_nodes(op="call_function", target=aten.linear.default):
            ctx.remark("info", ctx.module_path(node), node)

    plugins = [plugin("paths", fxgraft.Pass("note", note, "pre_grad"))]
    with fxgraft.record() as report:
        if how == "export":
            fxgraft.transform(torch.export.export(Sliced(), (X,)), {"plugins": plugins})
        else:
            torch.compile(Sliced(), backend="fxgraft", options={"plugins": plugins})(X)
    paths = [r.message for r in report.remarks if (r.plugin, r.status) == ("paths", "info")]
    assert paths == ["layers.1", "heads.a.1"]


def test_a_match_knows_its_modules_though_its_root_is_outside_them():
    seen, example = [], [torch.empty(2, 4), torch.empty(3, 4), torch.empty(3)]
    rules = one_rule(
        lambda x, w, b: F.linear(x, w, b),
        F.linear,
        example=example,
        check=lambda match: bool(seen.append(match.modules)),
    )
    check_against_eager(Stack(), PreGrad(rules), X)
    assert {"layers.0", "layers.1"} <= {name for modules in seen for name in modules}


@pytest.mark.parametrize(
    ("error", "other", "failed"), [(1.01, 1.0, []), (1.2, 1.0, ["lossy"]), (1.01, 1.01, ["exact"])]
)
@pytest.mark.filterwarnings("ignore::fxgraft.PluginWarning")
def test_verify_allows_a_lossy_rule_its_tolerance_and_no_other(error, other, failed):
    lossy = serving(linear_rule(lambda x, w: x @ w.T * error, tolerance=0.05), "lossy")
    exact = serving(one_rule(torch.sin, lambda x: x.sin() * other, example=[X]), "exact")
    host = Host(lossy, exact, options={"verify": True, "on_error": "warn"})
    host.compile(lambda x, w: F.linear(x.sin(), w))(X, W)
    assert [remark.plugin for remark in host.remarks if remark.status == "failed"] == failed


observed = []


@torch.library.custom_op("together_tests::watch", mutates_args=())
def watch(x: torch.Tensor, label: str) -> None:
    observed.append((label, x.clone()))


watch.register_fake(lambda x, label: None)


@pytest.mark.seam
@pytest.mark.parametrize("stage", ["pre_grad", "joint", "post_grad", "schedule"])
def test_an_observer_runs_once_in_each_step(stage):
    def insert(gm, ctx):
        for node in gm.graph.find_nodes(op="call_function", target=aten.tanh.default):
            with gm.graph.inserting_after(node):
                gm.graph.call_function(torch.ops.together_tests.watch.default, (node, "tanh"))

    observed.clear()
    watcher = plugin("watcher", fxgraft.Pass("watch", insert, stage))
    x = X.clone().requires_grad_()
    step(lambda x: (x.tanh() @ W).sum(), x, plugins=[watcher], on_error="raise")
    [(label, value)] = observed
    assert label == "tanh"
    torch.testing.assert_close(value, x.tanh())


def test_a_miss_names_the_rule_that_took_its_op():
    taker = one_rule(torch.tanh, lambda x: 2 * (2 * x).sigmoid() - 1, example=[X], sweep=0)
    late = one_rule(lambda x: x.exp().tanh(), torch.clone, example=[X], name="late")
    backend = PreGrad(serving(taker, "taker"), late)
    check_against_eager(lambda x: x.sin().tanh(), backend, X)
    assert "no tanh is left after the pattern 'tanh' of plugin 'taker'" in backend.why_not


def test_a_miss_does_not_point_at_code_of_another_kind():
    def attention(q, k, v, scale):
        return (q @ k.transpose(-2, -1) * scale).softmax(-1) @ v

    rules = one_rule(attention, attention, example=[*torch.empty(3, 2, 4, 8), 0.3])
    backend = PreGrad(rules)
    check_against_eager(lambda x, w: rms_norm(x, w[0], 1e-3) @ w, backend, X, W)
    assert "the graph has no" in backend.why_not and "softmax" in backend.why_not
