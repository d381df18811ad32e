"""How the host drives match_pattern: order, checks of the answers, and the report."""

import uuid

import pytest
import torch

import fxgraft
from fxgraft import Arg, CallFunction, PatternSet, Refuse
from fxgraft.backend.assembly import StandardHost
from fxgraft.host.instruments import Site
from fxgraft.host.pipeline import Pipeline
from fxgraft.inductor import matmuls
from fxgraft.testing import Host, plugin
from support.graphs import trace
from support.patterns import (
    PreGrad,
    check_against_eager,
    matches,
    norm_rules,
    one_rule,
    rms_norm,
    serving,
)

aten = torch.ops.aten
X = torch.linspace(0.1, 1, 6).view(2, 3)


def chain(*ops):
    """The pattern of these unary ops, the outermost first."""
    return CallFunction(ops[0], chain(*ops[1:]) if ops[1:] else Arg())


def sweep(fn, *sets, inputs=(X,), stage="post_grad", **options):
    gm = trace(fn, *inputs)
    plugins = [serving(rules, f"p{index}") for index, rules in enumerate(sets)]
    return gm, Host(*plugins, options=options).run(gm, stage)


def test_sweeps_go_in_order_then_later_nodes_first_then_rules_as_defined():
    rules, tried = PatternSet(), []
    for name, number in (("late", 2), ("first", 1), ("second", 1), ("early", 0)):
        check = lambda match, name=name: tried.append((name, match.node.name))  # noqa: E731
        rules.replace(chain(aten.sin), check=check, sweep=number, name=name)(torch.sin)
    sweep(lambda x: x.sin().cos().sin(), rules)
    assert tried == [
        *[("early", "sin_1"), ("early", "sin")],
        *[("first", "sin_1"), ("second", "sin_1"), ("first", "sin"), ("second", "sin")],
        *[("late", "sin_1"), ("late", "sin")],
    ]


def test_matches_and_nodes_are_counted_and_metadata_is_recomputed():
    rules = one_rule(chain(aten.exp, aten.log), lambda x: x.sum(0) * 0 + x, name="cancel")
    gm, [remark] = sweep(lambda x: x.log().exp().sin().log().exp(), rules)
    assert (remark.plugin, remark.message) == ("p0", "cancel: 2 matches, 4 nodes replaced")
    assert remark.data == {"pattern": "cancel", "matches": 2, "nodes": 4}
    sums = gm.graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)
    assert [node.meta["val"].shape for node in sums] == [(3,), (3,)]
    torch.testing.assert_close(gm(X), X.sin())


def test_rules_that_undo_or_feed_each_other_end():
    rules = PatternSet()
    for number in (0, 1, 2):
        rules.replace(chain(aten.sin), sweep=number)(lambda x: (x - torch.pi / 2).cos())
        rules.replace(chain(aten.cos), sweep=number)(lambda x: (x + torch.pi / 2).sin())
    gm, remarks = sweep(torch.sin, rules)
    assert matches(remarks) == 3
    torch.testing.assert_close(gm(X), X.sin())


@pytest.mark.parametrize("small", [aten.exp, aten.log], ids=str)
def test_a_small_pattern_that_starves_a_larger_one_is_reported(small):
    greedy = one_rule(chain(small), lambda x: small(x * 1) + 0, sweep=0, name="small")
    large = one_rule(chain(aten.exp, aten.log), torch.clone, name="large")
    _, [applied, starved] = sweep(lambda x: x.log().exp(), greedy, large)
    assert (applied.plugin, starved.plugin, starved.status) == ("p0", "p1", "declined")
    assert "large matched nothing: it was starved by the smaller pattern 'small'" in starved.message


def test_a_traced_pattern_is_reported_as_starved_too():
    rules = one_rule(torch.rsqrt, lambda x: x.log().mul(-0.5).exp(), example=[X], sweep=0)
    backend = PreGrad(serving(rules, "greedy"), norm_rules())
    check_against_eager(lambda x: rms_norm(x, x[0], 1e-3), backend, X)
    assert "starved by the smaller pattern 'rsqrt' of plugin 'greedy'" in backend.why_not


def test_each_pattern_that_matched_nothing_gets_its_nearest_miss():
    rules = one_rule(chain(aten.exp, aten.sin, aten.log), torch.clone, name="near")
    rules.replace(chain(aten.tanh), name="absent")(torch.tanh)
    rules.replace(chain(aten.exp), name="picky", check=lambda m: Refuse("too small"))(torch.exp)
    _, remarks = sweep(lambda x: x.cos().sin().exp().exp(), rules)
    assert [remark.message for remark in remarks] == [
        "near matched nothing: expected log, found cos",
        "absent matched nothing: the graph has no tanh on plain tensors",
        "picky matched nothing: too small",
    ]


@pytest.mark.parametrize(
    ("replacement", "expected"),
    [
        (lambda x: x.sum(0), r"returns float32\[3\] in place of float32\[2, 3\]"),
        (lambda x: x.double(), "returns float64"),
        (lambda x: x.view(6).view(2, 3), "aliases an input"),
        (lambda x: x.mul_(2) + 0, "changes an input in place"),
        (lambda x: (x + 0, x + 0), "2 values in place of 1"),
        (lambda x: x.nonsense(), "raised AttributeError"),
    ],
)
@pytest.mark.parametrize("stage", ["pre_grad", "post_grad"])
def test_a_bad_replacement_is_rejected_naming_the_plugin(replacement, expected, stage):
    bad = one_rule(chain(aten.neg, aten.neg), replacement, stage=stage, name="bad")
    bad.replace(chain(aten.cos), stage=stage)(lambda x: x * 0)
    good = one_rule(chain(aten.exp, aten.log), torch.clone, stage=stage)
    with pytest.warns(fxgraft.PluginWarning, match=f"p0 failed.*'bad'.*{expected}"):
        gm, remarks = sweep(
            lambda x: x.neg().neg().cos().log().exp(), bad, good, stage=stage, on_error="warn"
        )
    assert [(r.plugin, r.status) for r in remarks] == [("p0", "failed"), ("p1", "applied")]
    torch.testing.assert_close(gm(X), X.cos())


def test_a_replacement_that_returns_its_input_leaves_its_metadata_alone():
    gm = trace(lambda x: x.neg().neg().sin(), X)
    source, *_ = gm.graph.nodes
    source.meta["stack_trace"] = "its own"
    before = dict(source.meta)
    Host(serving(one_rule(chain(aten.neg, aten.neg), lambda x: x))).run(gm)
    assert [node.op for node in gm.graph.nodes] == ["placeholder", "call_function", "output"]
    assert source.meta.keys() == before.keys()
    assert all(source.meta[key] is before[key] for key in before)


def test_a_graph_output_never_becomes_an_alias_of_an_input():
    gm, _ = sweep(lambda x: x.neg().neg(), one_rule(chain(aten.neg, aten.neg), lambda x: x))
    assert gm(X).data_ptr() != X.data_ptr()


def test_a_replacement_may_work_in_place_on_its_own_tensors_and_hold_constants():
    def replacement(x):
        return (x * torch.tensor([1.0, 1.0, 1.0])).add_(x)

    gm, remarks = sweep(lambda x: x * 2, one_rule(CallFunction(aten.mul, Arg(), 2), replacement))
    assert matches(remarks) == 1 and "add_.Tensor" not in gm.code
    torch.testing.assert_close(gm(X), X * 2)


def test_a_root_with_several_results_is_replaced_item_by_item():
    pattern = CallFunction(aten.var_mean.correction, Arg(), Arg(), correction=Arg())
    rules = one_rule(pattern, lambda x, dim, correction: (x.var(dim), x.mean(dim)))
    gm, _ = sweep(lambda x: torch.mul(*torch.var_mean(x, 1)), rules)
    assert "var_mean" not in gm.code
    torch.testing.assert_close(gm(X), X.var(1) * X.mean(1))


def test_a_hook_may_build_its_own_answers_and_a_refusal_ends_the_chain():
    def match_pattern(node, ctx):
        if node.target is aten.cos.default:
            return Refuse("cosines are mine")
        if ctx.sweep == 0 and (match := chain(aten.sin).match(node)):
            return fxgraft.Replacement(match, torch.tanh)

    gm = trace(lambda x: x.sin().cos(), X)
    later = serving(one_rule(chain(aten.cos), torch.exp), "z")
    remarks = Host(plugin("own", match_pattern=match_pattern), later).run(gm)
    torch.testing.assert_close(gm(X), X.tanh().cos())
    assert [r.message for r in remarks if r.plugin == "own"] == [
        "tanh: 1 match, 1 node replaced",
        "cosines are mine",
    ]


@pytest.mark.parametrize("answer", [False, "yes"])
def test_an_answer_of_the_wrong_kind_fails_the_plugin(answer):
    with pytest.raises(fxgraft.PluginError, match=f"wrong.*returned {answer!r}"):
        hook = plugin("wrong", match_pattern=lambda node: answer)
        Host(hook).run(trace(torch.sin, X))


def test_a_required_pattern_that_misses_stops_the_compile():
    rules = one_rule(chain(aten.exp, aten.log), torch.clone, name="cancel")
    assert matches(sweep(lambda x: x.log().exp(), rules, require_patterns="p0.cancel")[1]) == 1
    with pytest.raises(fxgraft.CompileError, match=r"'cancel'.*expected log, found sin"):
        sweep(lambda x: x.sin().exp(), rules, require_patterns=["cancel"])
    with pytest.raises(fxgraft.OptionError, match="Did you mean 'cancel'"):
        sweep(torch.sin, rules, require_patterns=["cancle"])


@pytest.mark.thorough
def test_a_required_pattern_may_match_in_the_backward_alone():
    rules = one_rule(chain(aten.cos), torch.cos, name="cosine")
    options = {"plugins": [serving(rules)], "require_patterns": ["cosine"]}
    x = X.clone().requires_grad_()
    torch.compile(torch.sin, backend="fxgraft", options=options)(x).sum().backward()
    torch.testing.assert_close(x.grad, X.cos())
    with pytest.raises(Exception, match="required pattern 'cosine'"):
        torch.compile(torch.neg, backend="fxgraft", options=options)(x).sum().backward()


def test_a_match_in_one_branch_is_no_miss_in_the_other():
    def model(x):
        return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x.log().exp(), (x,))

    rules = one_rule(chain(aten.exp, aten.log), torch.clone, name="cancel")
    options = {"plugins": [serving(rules)], "require_patterns": ["cancel"]}
    with fxgraft.record() as report:
        torch.testing.assert_close(torch.compile(model, backend="fxgraft", options=options)(-X), -X)
    assert [remark.status for remark in report.remarks] == ["applied"]


def test_a_lowering_is_given_inductor_ir():
    rules, given = PatternSet(), []

    @rules.lower(CallFunction(aten.mul, chain(aten.sin), fxgraft.KeywordArg("scale")))
    def scaled_cosine(x, *, scale):
        given.append((type(x).__name__, scale))
        return matmuls.lower(aten.mul.Tensor, matmuls.lower(aten.cos.default, x), scale)

    options = {"plugins": [serving(rules)]}
    result = torch.compile(lambda x: x.sin() * 3, backend="fxgraft", options=options)(X)
    torch.testing.assert_close(result, X.cos() * 3)
    assert given == [("TensorBox", 3)]


@pytest.mark.parametrize(
    ("handler", "expected"),
    [(lambda x: 1 / 0, "ZeroDivisionError"), (lambda x: None, "None in place of float32")],
)
def test_a_lowering_that_fails_gives_way_to_the_ops_that_it_matched(
    handler, expected, graph_caches
):
    rules = PatternSet()
    rules.lower(chain(aten.cos, aten.sin), name=uuid.uuid4().hex)(handler)
    for cached in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(
            lambda x: x.sin().cos(), backend="fxgraft", options={"plugins": [serving(rules)]}
        )
        with fxgraft.record() as report, pytest.warns(fxgraft.PluginWarning, match=expected):
            torch.testing.assert_close(compiled(X), X.sin().cos())
        assert (report.remarks[-1].status, report.remarks[-1].cached) == ("failed", cached)


def test_only_rules_for_pre_grad_cost_a_retrace():
    def retraces(*plugins):
        pipeline = Pipeline(StandardHost({"only": ["patterns"], "plugins": plugins}))
        return pipeline.wants(Site("pre_grad", "forward"), torch.fx.symbolic_trace(lambda x: x + 1))

    class Holder:
        def __init__(self, rules):
            self.sets = [rules]

        @fxgraft.hookimpl
        def match_pattern(self, node, ctx):
            return self.sets[0].match(node, ctx)

    structural = one_rule(chain(aten.sin), torch.sin)
    assert not retraces() and not retraces(serving(structural), Holder(structural))
    assert retraces(serving(norm_rules())) and retraces(Holder(norm_rules()))


ACME = """
import torch
import fxgraft

@torch.library.custom_op("vendor::rms_norm", mutates_args=())
def op(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    print("kernel", eps)
    return rms_norm(x, weight, eps)

op.register_fake(lambda x, weight, eps: torch.empty_like(x))

def rms_norm(x, weight, eps: float):
    return weight * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps))

rules = fxgraft.PatternSet()

@rules.replace(rms_norm, example=lambda: (torch.empty(2, 4, 8), torch.empty(8), 1e-6))
def fused(x, weight, eps):
    return torch.ops.vendor.rms_norm(x, weight, eps)

@fxgraft.hookimpl
def match_pattern(node, ctx):
    return rules.match(node, ctx)
"""
SCRIPT = """
import torch, fxgraft
from torch._dynamo.utils import counters

def model(x, w, eps):
    return w * x / (x.square().mean(1, keepdim=True) + eps).sqrt()

x, w = torch.randn(3, 8), torch.randn(8)
compiled = torch.compile(model, backend="fxgraft", options={"disable": "patterns"}, dynamic=True)
with fxgraft.record() as report:
    torch.testing.assert_close(compiled(x, w, 0.25), model(x, w, 0.25))
hits = counters["aot_autograd"]["autograd_cache_hit"]
print([(r.plugin, r.message) for r in report.remarks], hits)
"""


@pytest.mark.thorough
def test_an_installed_plugin_needs_nothing_but_its_rules_and_hits_the_cache(site):
    site.install("acme", f"{ACME}# {uuid.uuid4()}")
    remarks = "[('acme', 'rms_norm: 1 match, 6 nodes replaced')]"
    assert [site.run(SCRIPT) for _ in range(2)] == [f"kernel 0.25\n{remarks} {n}\n" for n in (0, 1)]
