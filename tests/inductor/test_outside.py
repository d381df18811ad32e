"""Plugins outside the backend, and Inductor's passes inside it."""

import uuid

import pytest
import torch
import torch.nn.functional as F
from torch._inductor import pattern_matcher
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx.experimental.proxy_tensor import make_fx

import fxgraft
from fxgraft.testing import plugin
from support.boxed import step
from support.graphs import retarget
from support.patterns import matches, norm_example, one_rule, rms_norm, serving

aten = torch.ops.aten


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.linear = torch.nn.Parameter(torch.randn(8)), torch.nn.Linear(8, 8)

    def forward(self, x):
        return rms_norm(self.linear(x).sin(), self.weight, 1e-5)


def builtin_norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


def norms(replacement=builtin_norm):
    return serving(one_rule(rms_norm, replacement, example=norm_example))


def exported(model):
    rows = {"x": {0: torch.export.Dim("rows", max=64)}}
    return torch.export.export(model, (torch.randn(3, 8),), dynamic_shapes=rows)


def test_a_transformed_program_goes_through_aot_inductor_with_dynamic_shapes(tmp_path):
    model = Block()
    program = exported(model)
    before = program.graph_module.code
    with fxgraft.record() as report:
        new = fxgraft.transform(program, {"plugins": [norms()], "on_error": "raise"})
    assert matches(report.remarks) == 1 and program.graph_module.code == before
    assert "rms_norm" in new.graph_module.code and "rsqrt" not in new.graph_module.code
    assert {"joint", "schedule"} <= {remark.data.get("stage") for remark in report.remarks}
    path = torch._inductor.aoti_compile_and_package(new, package_path=str(tmp_path / "m.pt2"))
    loaded = torch._inductor.aoti_load_package(path)
    for rows in (2, 17):
        torch.testing.assert_close(loaded(x := torch.randn(rows, 8)), model(x))


@pytest.mark.parametrize(
    "capture",
    [
        lambda model, x: make_fx(model)(x),
        lambda model, x: exported(model).module(),
        lambda model, x: exported(model).run_decompositions().module(),
    ],
)
def test_a_graph_module_comes_back_as_a_new_one(capture):
    model, x = Block(), torch.randn(3, 8)
    gm = capture(model, x)
    with fxgraft.record() as report:
        new = fxgraft.transform(gm, {"plugins": [norms()], "on_error": "raise", "verify": True})
    assert matches(report.remarks, "rms_norm") == 1 and "rsqrt" in gm.code
    torch.testing.assert_close(new(x), model(x))


def test_a_post_grad_pass_runs_only_on_a_decomposed_program():
    swap = plugin("swap", fxgraft.Pass("swap", retarget(aten.sin.default, aten.cos.default)))
    program = exported(Block())
    with fxgraft.record() as report:
        assert "aten.sin" in fxgraft.transform(program, {"plugins": [swap]}).graph_module.code
    assert any(r.plugin == "swap" and "run_decompositions" in r.message for r in report.remarks)
    new = fxgraft.transform(program.run_decompositions(), {"plugins": [swap]})
    assert "aten.cos" in new.graph_module.code
    plain = fxgraft.transform(program.run_decompositions())
    keys = [p.graph_module.meta["fxgraft_cache_key"] for p in (new, plain)]
    assert all(keys) and keys[0] != keys[1]


def test_a_program_takes_a_new_constant_and_survives_a_broken_plugin(tmp_path):
    def scale(gm, ctx):
        [node] = gm.graph.find_nodes(op="call_function", target=aten.sin.default)
        gm.register_buffer("one", torch.ones(8))
        with gm.graph.inserting_before(node):
            node.args = (gm.graph.call_function(torch.mul, (*node.args, gm.graph.get_attr("one"))),)

    plugins = [norms(lambda x, w, eps: x[0]), plugin("one", fxgraft.Pass("one", scale, "pre_grad"))]
    model, x = Block(), torch.randn(5, 8)
    with pytest.warns(fxgraft.PluginWarning, match="acme failed"):
        new = fxgraft.transform(exported(model), {"plugins": plugins})
    assert len(new.constants) == 1
    torch.export.save(new, tmp_path / "saved.pt2")
    torch.testing.assert_close(torch.export.load(tmp_path / "saved.pt2").module()(x), model(x))


def test_a_call_of_python_code_does_not_get_into_a_program():
    def sine(x):
        return torch.from_numpy(x.numpy()).sin() if type(x) is torch.Tensor else x.sin()

    swap = plugin("swap", fxgraft.Pass("swap", retarget(aten.sin.default, sine), "pre_grad"))
    model, x = Block(), torch.randn(5, 8)
    with pytest.warns(fxgraft.PluginWarning, match="cannot hold a call of .*sine.*custom_op"):
        new = fxgraft.transform(exported(model), {"plugins": [swap]})
    assert all(isinstance(n.target, (str, torch._ops.OpOverload)) for n in new.graph.nodes)
    torch.testing.assert_close(new.module()(x), model(x))


def test_bad_input_gets_a_clear_error():
    with pytest.raises(fxgraft.FxgraftError, match="not a Block"):
        fxgraft.transform(Block())
    with pytest.raises(fxgraft.FxgraftError, match="no shapes"):
        fxgraft.transform(torch.fx.symbolic_trace(torch.nn.ReLU()))
    with pytest.raises(fxgraft.OptionError, match="chunk_bytes"):
        fxgraft.inductor_config({"chunking.chunk_byte": 1})


@pytest.mark.seam
def test_inductor_config_runs_each_stage_and_replays_remarks_from_the_cache(graph_caches):
    def note(gm, ctx):
        ctx.remark("info", f"{ctx.stage} {ctx.phase}")

    passes = [fxgraft.Pass(stage, note, stage) for stage in ("joint", "post_grad", "schedule")]
    sites = plugin("sites", *passes, salt=uuid.uuid4().hex)
    settings = fxgraft.inductor_config({"plugins": [norms(), sites], "on_error": "raise"})
    model, x = Block(), torch.randn(3, 8)
    expected = torch.autograd.grad(model(x).sum(), model.weight)
    for is_cached in (False, True):
        torch.compiler.reset()
        with fxgraft.record() as report:
            loss = torch.compile(model, options=settings)(x).sum()
            torch.testing.assert_close(torch.autograd.grad(loss, model.weight), expected)
        assert matches(report.remarks, "rms_norm") == 1
        assert [(r.message, r.cached) for r in report.remarks if r.plugin == "sites"] == [
            (site, is_cached)
            for site in (
                "joint joint",
                *("post_grad forward", "schedule forward"),
                *("post_grad backward", "schedule backward"),
            )
        ]
        assert any(remark.data.get("hook") == "codegen_wrapper" for remark in report.remarks)


def test_inductor_config_chunks_a_loss_and_rewrites_a_body_once(no_codegen):
    def loss(x, norm, weight, labels):
        h = torch.utils.checkpoint.checkpoint(rms_norm, x, norm, 1e-5, use_reentrant=False)
        return F.cross_entropy(h @ weight.T, labels)

    weight = torch.randn(512, 8, requires_grad=True)
    inputs = torch.randn(256, 8), torch.randn(8), weight, torch.randint(512, (256,))
    options = {"plugins": [norms()], "chunking.chunk_bytes": "32KiB", "on_error": "raise"}
    with fxgraft.record() as report:
        result = torch.compile(loss, options=fxgraft.inductor_config(options))(*inputs)
        actual = torch.autograd.grad(result, weight)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(*inputs), weight))
    assert matches(report.remarks, "rms_norm") == 1
    assert any(remark.data.get("strategy") for remark in report.remarks)


class Swap(CustomGraphPass):
    def __init__(self, new, key):
        self._new, self._key = new, key

    def __call__(self, graph):
        for node in graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = self._new

    def uuid(self):
        return self._key


def test_a_custom_graph_pass_is_reported_and_keyed_by_its_uuid(graph_caches):
    x, first, second = torch.randn(8), uuid.uuid4().bytes, uuid.uuid4().bytes
    for op, key, is_cached in [
        (aten.cos, first, False),
        (aten.cos, first, True),
        (aten.tanh, second, False),
    ]:
        torch.compiler.reset()
        result, [remark] = step(lambda x: x.sin(), x, plugins=[Swap(op.default, key)])
        torch.testing.assert_close(result, op(x))
        assert (remark.plugin, remark.status, remark.cached) == ("Swap", "applied", is_cached)


def test_torch_passes_are_contained_and_numbered(no_codegen):
    def patterns(op):
        found = pattern_matcher.PatternMatcherPass()
        pattern = pattern_matcher.CallFunction(op, pattern_matcher.Arg())

        @pattern_matcher.register_graph_pattern(pattern, pass_dict=found)
        def replace(match, x):
            match.replace_by_example(lambda x: (x - torch.pi / 2).cos(), [x])

        return found

    plugins = [
        Swap(aten.sum.default, "bad"),
        patterns(aten.tan.default),
        patterns(aten.sin.default),
    ]
    with pytest.warns(fxgraft.PluginWarning, match="Broken failed"):
        plugins[0].fxgraft_name = "Broken"
        result, remarks = step(lambda x: x.sin(), x := torch.randn(8), plugins=plugins)
    torch.testing.assert_close(result, x.sin())
    assert [(r.plugin, r.status) for r in remarks if r.stage == "post_grad"] == [
        ("Broken", "failed"),
        ("PatternMatcherPass", "declined"),
        ("PatternMatcherPass_2", "applied"),
    ]
    assert any("caching is off, because it has no uuid()" in r.message for r in remarks)
