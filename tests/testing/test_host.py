"""The isolated host: what it holds, what it records, and the graphs that it traces."""

import importlib
import subprocess
import sys

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fxgraft
from fxgraft import Pass, Refuse
from fxgraft.answers import STAGES
from fxgraft.testing import Host, plugin

aten = torch.ops.aten


def model(x, w):
    return torch.nn.functional.linear(x, w).softmax(-1).view(-1).sin()


def inputs(grad=True):
    return torch.randn(2, 3, 4), torch.randn(5, 4, requires_grad=grad)


def listing(gm):
    return [(n.format_node(), str(n.meta.get("val"))) for n in gm.graph.nodes]


@pytest.mark.parametrize("grad", [False, True])
def test_a_trace_is_the_graph_that_a_real_compile_gives_the_stage(grad):
    real = {}

    def look(gm, ctx):
        real[ctx.stage, ctx.phase] = listing(gm)

    watcher = plugin("watcher", *(Pass(stage, look, stage=stage) for stage in STAGES))
    options = {"only": [], "plugins": [watcher]}
    out = torch.compile(model, backend="fxgraft", options=options)(*inputs(grad))
    if grad:
        out.sum().backward()
    assert len(real) == (6 if grad else 4)
    for (stage, phase), expected in real.items():
        assert listing(Host().trace(model, *inputs(grad), stage=stage, phase=phase)) == expected


def test_a_trace_runs_nothing_and_keeps_source_lines():
    def bump(x):
        return x.add_(1).sin()

    gm = Host().trace(bump, x := torch.zeros(3))
    assert x.sum() == 0
    [sine] = gm.graph.find_nodes(op="call_function", target=aten.sin.default)
    assert __file__ in sine.meta["stack_trace"]


def test_a_trace_has_symbolic_sizes_only_if_asked():
    for size, dynamic in ((3, False), (4, False), (5, True)):
        gm = Host().trace(torch.sin, torch.ones(size), dynamic=dynamic)
        value = gm.graph.output_node().args[0][0].meta["val"]
        assert isinstance(value.shape[0], torch.SymInt) == dynamic


@pytest.mark.parametrize("stage", STAGES)
def test_a_trace_is_the_whole_graph_and_not_a_body(stage):
    def branches(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (checkpoint_free(x),))

    def checkpoint_free(x):
        return checkpoint(torch.exp, x, use_reentrant=False)

    gm = Host().trace(branches, torch.ones(3, requires_grad=True), stage=stage)
    assert "higher_order.cond" in gm.code


def to_cosine(gm, ctx):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
        node.target = aten.cos.default


def test_plugins_act_before_the_traced_stage_and_not_in_it():
    host = Host(plugin("cosine", Pass("swap", to_cosine, stage="post_grad")))
    assert "aten.cos" in host.trace(torch.sin, torch.ones(3), stage="schedule").code
    gm = host.trace(torch.sin, torch.ones(3), stage="post_grad")
    assert "aten.sin" in gm.code
    assert [remark.status for remark in host.run(gm)] == ["applied"] and "aten.cos" in gm.code


def test_a_traced_graph_is_run_in_its_own_phase():
    host = Host(plugin("teller", Pass("tell", lambda gm, ctx: Refuse(ctx.phase))))
    [remark] = host.run(host.trace(model, *inputs(), phase="backward"))
    assert remark.message == "backward"


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ({"stage": "postgrad"}, "Did you mean 'post_grad'"),
        ({"stage": "joint", "phase": "backward"}, "has no phase"),
        ({"phase": "backward"}, "saw only inference"),
    ],
)
def test_a_graph_that_does_not_exist_is_an_error(where, message):
    with pytest.raises(fxgraft.OptionError, match=message):
        Host().trace(torch.sin, torch.ones(3), **where)


def test_installed_plugins_and_the_environment_stay_out(site, monkeypatch):
    site.install("loud", "raise SystemExit('imported')")
    monkeypatch.setenv("FXGRAFT_OPTIONS", "no_such_option=1")
    host = Host()
    torch.testing.assert_close(host.compile(torch.sin)(torch.ones(3)), torch.ones(3).sin())
    assert host.calls == host.remarks == []


def test_an_installed_module_goes_by_its_entry_point(site):
    source = "import fxgraft\ngraph_passes = fxgraft.hookimpl(lambda: [])"
    host = Host(importlib.import_module(site.install("mine", source).name))
    host.trace(torch.sin, torch.ones(3))
    assert [(call.plugin, call.hook) for call in host.calls] == [("mine", "graph_passes")]


def test_calls_are_recorded_with_their_arguments_answers_and_errors():
    shy = plugin("a", propagate_chunk=lambda splits: None)
    broken = plugin("b", propagate_chunk=lambda: 1 / 0)
    sure = plugin("c", propagate_chunk=lambda node, ctx: fxgraft.Split(0))
    host = Host(shy, broken, sure, options={"on_error": "warn"})
    source, node, _ = host.trace(torch.sin, torch.ones(3), stage="joint").graph.nodes
    with pytest.warns(fxgraft.PluginWarning):
        assert host.ask("propagate_chunk", node=node, splits={source: 0}) == fxgraft.Split(0)
    first, second, third = host.calls
    assert (first.arguments, first.answer, first.accepted) == ({"splits": {source: 0}}, None, False)
    assert isinstance(second.error, ZeroDivisionError)
    assert (third.plugin, third.arguments["node"], third.accepted) == ("c", node, True)


def test_a_failure_raises_and_names_its_cause():
    host = Host(plugin("bad", Pass("divide", lambda gm, ctx: 1 / 0, stage="joint")))
    with pytest.raises(fxgraft.PluginError, match=r"bad failed.*ZeroDivisionError"):
        host.trace(torch.sin, torch.ones(3))


def test_the_fixtures_make_hosts_and_collect_remarks(fxgraft_host, fxgraft_report):
    host = fxgraft_host(plugin("cosine", Pass("swap", to_cosine)))
    assert host.compile(torch.sin)(torch.zeros(1)).item() == 1
    assert fxgraft_report.remarks == host.remarks != []


def test_the_pytest_plugin_loads_neither_torch_nor_fxgraft():
    script = "import sys, _fxgraft_pytest; print({'torch', 'fxgraft'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_the_kit_needs_no_compiler(site, tmp_path):
    script = """
        import torch
        from fxgraft import testing

        def loss(x, w, y):
            return torch.nn.functional.cross_entropy(x.sin().cos() @ w.T, y)

        args = torch.randn(64, 8), torch.randn(200, 8).requires_grad_(), torch.zeros(64).long()
        host = testing.Host("chunking", "patterns", options={"chunking.chunk_bytes": "8KiB"})
        print(testing.check_rewrite(host, loss, *args)[0].status)
        print(bool(testing.check_regions(testing.Host("overlap"), loss, *args)))
    """
    cache = str(tmp_path / "cache")
    output = site.run(script, CXX="/no/such/compiler", PATH="", TORCHINDUCTOR_CACHE_DIR=cache)
    assert output.split() == ["applied", "True"]
