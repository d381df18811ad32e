"""Edits to metadata alone, and failures that a plugin reports in a remark."""

import contextlib

import pytest
import torch

import fxgraft
from fxgraft import Pass, Refuse, Scale
from fxgraft.testing import Host, plugin
from support.boxed import step
from support.graphs import retarget

aten = torch.ops.aten
pytestmark = pytest.mark.usefixtures("no_codegen")
X = torch.linspace(0, 1, 6)
EDITS = {
    "new key": lambda node: node.meta.update(mark=1),
    "nested": lambda node: node.meta["custom"]["marks"].append(1),
    "module": lambda node: node.graph.owning_module.meta.update(mark=1),
}
ENDS = {"refuses": lambda: Refuse("no"), "raises": lambda: 1 / 0, "returns None": lambda: None}


def sine(gm):
    return gm.graph.find_nodes(op="call_function", target=aten.sin.default)[0]


def compile_with(*plugins, end):
    """Returns whether a later pass finds a mark, and the remarks of the plugin "marker"."""
    found = []

    def prepare(gm, ctx):
        sine(gm).meta["custom"] = {"marks": []}

    def look(gm, ctx):
        meta = sine(gm).meta
        found.append("mark" in meta or "mark" in gm.meta or bool(meta["custom"]["marks"]))

    frame = plugin("frame", Pass("prepare", prepare, "joint"), Pass("look", look, "schedule"))
    with pytest.warns(fxgraft.PluginWarning) if end == "raises" else contextlib.nullcontext():
        _, remarks = step(lambda x: x.sin(), X, only=[], plugins=[frame, *plugins])
    return found[0], [remark.status for remark in remarks if remark.plugin == "marker"]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize(
    ("end", "status"), [("refuses", "declined"), ("raises", "failed"), ("returns None", "applied")]
)
def test_a_pass_that_edits_only_metadata_is_rolled_back_or_reported(edit, end, status):
    def run(gm, ctx):
        EDITS[edit](sine(gm))
        return ENDS[end]()

    outcome = compile_with(plugin("marker", Pass("mark", run)), end=end)
    assert outcome == (status == "applied", [status])


@pytest.mark.parametrize("hook", ["match_pattern", "propagate_scale"])
@pytest.mark.parametrize("end", ENDS)
def test_what_a_hook_does_to_metadata_is_undone(hook, end):
    def answer(node, ctx):
        if ctx.stage == "post_grad":
            EDITS["new key"](node), EDITS["nested"](node)
            return ENDS[end]()

    def ask(gm, ctx):
        ctx.ask("propagate_scale", node=sine(gm), scales={})

    plugins = plugin("marker", **{hook: answer}), plugin("asker", Pass("ask", ask))
    assert not compile_with(*plugins, end=end)[0]


def accusing(ask):
    def run(gm, ctx):
        if ask:
            ctx.ask("propagate_scale", node=sine(gm), scales={})
        ctx.remark("failed", "it is no good", on_behalf_of="b")

    to_cos = Pass("second", retarget(aten.sin.default, aten.cos.default), after="first")
    b = plugin("b", to_cos, propagate_scale=lambda: Scale("s"))
    return [plugin("a", Pass("first", run)), b]


@pytest.mark.parametrize(
    ("ask", "culprit", "op"), [(False, "a", torch.cos), (True, "b", torch.sin)]
)
def test_a_plugin_can_fail_only_one_that_has_answered_it(ask, culprit, op, tmp_path):
    options = {"only": [], "plugins": accusing(ask), "reproducer_dir": tmp_path}
    with pytest.warns(fxgraft.PluginWarning, match=f"plugin {culprit} failed"):
        result, remarks = step(lambda x: x.sin(), X, **options)
    torch.testing.assert_close(result, op(X))
    [failure] = [remark for remark in remarks if remark.status == "failed"]
    assert failure.plugin == culprit and "replay" in failure.data
    torch.compiler.reset()
    with pytest.raises(Exception, match=f"plugin {culprit} failed"):
        step(lambda x: x.sin(), X, on_error="raise", **options)


def test_a_pass_that_reports_its_own_failure_is_rolled_back():
    def run(gm, ctx):
        retarget(aten.sin.default, aten.cos.default)(gm, ctx)
        ctx.remark("failed", "gave up", step=3)

    host = Host(plugin("quitter", Pass("a", run)), options={"on_error": "warn"})
    with pytest.warns(fxgraft.PluginWarning, match="gave up"):
        torch.testing.assert_close(host.compile(lambda x: x.sin())(X), X.sin())
    assert [(r.status, r.data) for r in host.remarks] == [("failed", {"step": 3})]
