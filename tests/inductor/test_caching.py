import collections
import inspect
import json
import types
import uuid

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

import fxgraft

PLUGIN = """
    import os
    from dataclasses import dataclass
    import torch, fxgraft
    from .helper import FACTOR

    RAN = []

    @dataclass(frozen=True)
    class Options:
        extra: int = 1
        fail_in: str = ""

    @fxgraft.hookimpl
    def plugin_options():
        return Options

    def run(gm, ctx):
        RAN.append(ctx.phase)
        if ctx.options.fail_in == ctx.phase:
            raise RuntimeError("on purpose")
        for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.mul.Tensor):
            if ctx.stage == "joint" and node.args[1] == 2:
                node.update_arg(1, FACTOR * ctx.options.extra)
        return True

    @fxgraft.hookimpl
    def graph_passes():
        return [fxgraft.Pass("a", run, "joint"), fxgraft.Pass("b", run, "post_grad")]
"""

SCRIPT = """
    import json, torch, fxgraft, plugin_scaler
    from torch._dynamo.utils import counters

    def model(x):
        return (x * 2).sin()

    x = torch.zeros(4, requires_grad=True)
    with fxgraft.record() as report:
        torch.compile(model, backend="fxgraft")(x).sum().backward()
    print(json.dumps({
        "grad": x.grad[0].item(),
        "ran": plugin_scaler.RAN,
        "remarks": [[r.status, r.phase, r.source.rpartition(":")[2]] for r in report.remarks],
        "cached": [r.cached for r in report.remarks],
        "counters": counters["inductor"] + counters["aot_autograd"],
    }))
"""


@pytest.fixture
def scaler(site):
    package = site.install("scaler", PLUGIN)
    (package / "helper.py").write_text(f"FACTOR = 3  # {uuid.uuid4()}")
    return package


def model(x):
    return (x * 2).sin()


def step(fn=model, **options):
    """Compile afresh, as a new process would. Returns the gradient and the remarks."""
    torch.compiler.reset()
    counters.clear()
    x = torch.zeros(4, requires_grad=True)
    with fxgraft.record() as report:
        torch.compile(fn, backend="fxgraft", options=options)(x).sum().backward()
    return x.grad[0].item(), report.remarks


def hit():
    return counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_a_second_process_runs_no_pass_and_an_edited_helper_misses(site, scaler):
    cold = json.loads(site.run(SCRIPT))
    assert (cold["grad"], cold["ran"]) == (3, ["joint", "forward", "backward"])
    assert cold["cached"] == [False] * 3

    warm = json.loads(site.run("\n\n" + SCRIPT))  # the model moves down two lines
    assert (warm["grad"], warm["ran"], warm["cached"]) == (3, [], [True] * 3)
    assert warm["remarks"] == [[*rest, str(int(line) + 2)] for *rest, line in cold["remarks"]]
    assert warm["counters"]["autograd_cache_hit"] == 1
    assert warm["counters"]["fxgraph_cache_hit"] == 2
    assert not any("fxgraft" in name for name in warm["counters"] | cold["counters"])

    (scaler / "helper.py").write_text(f"FACTOR = 5  # {uuid.uuid4()}")
    assert json.loads(site.run(SCRIPT))["grad"] == 5


@pytest.mark.seam
@pytest.mark.usefixtures("graph_caches")
class TestInOneProcess:
    def test_an_option_or_a_data_file_misses(self, scaler):
        assert step()[0] == 3 and not hit()
        assert step(**{"scaler.extra": "1"})[0] == 3 and hit()
        assert step(**{"scaler.extra": 2})[0] == 6 and not hit()
        (scaler / "table.json").write_text("{}")
        assert step()[0] == 3 and not hit()

    @pytest.mark.parametrize("phase", ["joint", "backward"])
    def test_a_failure_is_reported_and_warned_of_on_a_hit(self, scaler, phase):
        runs = []
        for _ in range(2):
            with pytest.warns(fxgraft.PluginWarning, match="scaler.*on purpose"):
                runs.append(step(**{"scaler.fail_in": phase})[1])
        cold, warm = ([(r.status, r.phase, r.message, r.source) for r in run] for run in runs)
        assert hit() and warm == cold and cold[-1][:2] == ("failed", phase)
        assert all(remark.cached for remark in runs[1])

    def test_an_fx_hit_under_an_autograd_miss_reports_each_remark_once(self, scaler):
        with torch._functorch.config.patch(enable_autograd_cache=False):
            step()
            remarks = step()[1]
        expected = [("joint", False), ("forward", True), ("backward", True)]
        assert [(remark.phase, remark.cached) for remark in remarks] == expected

    def test_a_changed_annotation_misses(self, scaler):
        def annotated(label):
            def fn(x):
                with torch.fx.traceback.annotate({"label": label}):
                    return model(x)

            return fn

        hits = []
        for label in "aab":
            step(annotated(label))
            hits.append(hit())
        assert hits == [False, True, False]

    def test_a_changed_module_or_function_name_misses(self, scaler):
        class Part(torch.nn.Module):
            def forward(self, x):
                return model(x)

        def named(name):
            return torch.nn.Sequential(collections.OrderedDict({name: Part()}))

        def calling(name):
            inner = types.FunctionType(model.__code__.replace(co_name=name), globals())
            return lambda x: inner(x)

        for build in (named, calling):
            hits = []
            for name in "aab":
                step(build(name))
                hits.append(hit())
            assert hits == [False, True, False]

    def test_the_users_own_pass_is_in_the_key(self, scaler):
        class Own(CustomGraphPass):
            def __init__(self, version):
                self.version = version

            def __call__(self, graph):
                pass

            def uuid(self):
                return self.version

        hits = []
        for own in (Own(1), Own(1), Own(2), Own(None), Own(None), id, id):
            with config.patch(post_grad_custom_pre_pass=own):
                step()
            hits.append(hit())
        assert hits == [False, True, False, False, False, False, False]

    def test_a_plugin_with_no_source_turns_caching_off_with_a_remark(self):
        module = types.ModuleType("typed_in")
        exec("import fxgraft\n@fxgraft.hookimpl\ndef graph_passes(): return []", vars(module))
        for _ in range(2):
            [remark] = step(plugins=[module])[1]
            assert not hit() and remark.plugin == "typed_in" and "caching is off" in remark.message

    def test_an_import_failure_is_reported_on_a_hit(self, site, scaler):
        site.install("broken", "import no_such_module")
        for _ in range(2):
            with pytest.warns(fxgraft.PluginWarning, match="no_such_module"):
                remarks = step()[1]
            assert (remarks[0].plugin, remarks[0].status) == ("broken", "failed")
        assert hit()
        assert remarks[0].source == f"{__file__}:{inspect.getsourcelines(model)[1] + 1}"
