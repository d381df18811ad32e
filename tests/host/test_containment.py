import pytest
import torch

import fxgraft
from fxgraft import Pass, PluginError, Refuse, Scale
from fxgraft.testing import Host, plugin
from support.graphs import retarget, trace

aten = torch.ops.aten
X = torch.linspace(0, 1, 6).view(2, 3)
WARN = {"on_error": "warn"}


def model(x):
    return x.sin().mul(2).t()


def first(gm, op):
    return gm.graph.find_nodes(op="call_function", target=op)[0]


def raises_halfway(gm, ctx):
    first(gm, aten.sin.default).target = aten.cos.default
    next(iter(gm.graph.nodes))._rename("renamed")
    gm.register_buffer("litter", torch.ones(1))
    ctx.remark("applied", "not for long")
    raise KeyError("halfway")


def uses_before_defining(gm, ctx):
    first(gm, aten.sin.default).prepend(first(gm, aten.mul.Tensor))
    return True


def changes_the_shape_and_keeps_the_old_metadata(gm, ctx):
    node = first(gm, aten.sin.default)
    node.target, node.args = aten.repeat.default, (*node.args, [2, 1])
    return True


def changes_the_dtype_and_forges_the_metadata(gm, ctx):
    node = first(gm, aten.sin.default)
    with gm.graph.inserting_after(node):
        cast = gm.graph.call_function(aten._to_copy.default, node.args, {"dtype": torch.half})
    cast.meta = dict(node.meta)
    node.replace_all_uses_with(cast)
    return False


def calls_an_op_wrongly(gm, ctx):
    node = first(gm, aten.sin.default)
    node.target, node.args = aten.mm.default, node.args * 2
    return True


def drops_the_outputs(gm, ctx):
    gm.graph.output_node().args = ((),)
    return True


def erases_the_output_node(gm, ctx):
    gm.graph.erase_node(gm.graph.output_node())
    return True


def adds_an_input(gm, ctx):
    with gm.graph.inserting_before():
        gm.graph.placeholder("extra")
    return True


def swaps_in_an_empty_graph(gm, ctx):
    gm.graph = torch.fx.Graph()
    return True


FAULTS = [
    (raises_halfway, "KeyError: 'halfway'"),
    (uses_before_defining, "fails lint"),
    (changes_the_shape_and_keeps_the_old_metadata, "from float32[3, 2] to float32[3, 4]"),
    (changes_the_dtype_and_forges_the_metadata, "from float32[3, 2] to float16[3, 2]"),
    (calls_an_op_wrongly, "cannot run"),
    (drops_the_outputs, "number of outputs"),
    (erases_the_output_node, "output node"),
    (adds_an_input, "inputs changed"),
    (swaps_in_an_empty_graph, "output node"),
]


@pytest.mark.parametrize(("fault", "cause"), FAULTS)
def test_a_bad_pass_is_rolled_back_whole_and_the_next_one_runs(fault, cause):
    gm = trace(model, X)
    graph, names = gm.graph, [node.name for node in gm.graph.nodes]
    bad = plugin("bad", Pass("a", fault), Pass("b", lambda gm, ctx: pytest.fail("ran again")))
    good = plugin("good", Pass("c", retarget(aten.mul.Tensor, aten.add.Tensor)))
    with pytest.warns(fxgraft.PluginWarning, match="bad") as warned:
        remarks = Host(bad, good, options=WARN).run(gm)
    assert [(r.plugin, r.status) for r in remarks] == [("bad", "failed"), ("good", "applied")]
    assert cause in remarks[0].message and len(warned) == 1
    assert gm.graph is graph and [node.name for node in graph.nodes] == names
    assert not hasattr(gm, "litter")
    torch.testing.assert_close(gm(X), X.sin().add(2).t())


@pytest.mark.parametrize(("fault", "cause"), FAULTS[:3])
def test_on_error_raise_raises(fault, cause):
    with pytest.raises(PluginError, match="bad") as raised:
        Host(plugin("bad", Pass("a", fault)), options={"on_error": "raise"}).run(trace(model, X))
    assert cause in str(raised.value)


def test_a_shape_that_is_right_only_for_the_example_is_caught():
    def freeze_the_size(gm, ctx):
        node = first(gm, aten.sin.default)
        node.target, node.args = aten.ones.default, ([2, 3],)

    with pytest.warns(fxgraft.PluginWarning, match="output 0 changed"):
        Host(plugin("bad", Pass("a", freeze_the_size)), options=WARN).run(
            trace(model, X, mode="symbolic")
        )


def test_a_pass_need_not_write_metadata_and_may_swap_the_graph():
    def rebuild(gm, ctx):
        graph = torch.fx.Graph()
        x = graph.placeholder(next(iter(gm.graph.nodes)).target)
        graph.output(graph.call_function(aten.permute.default, (x, [1, 0])))
        gm.graph = graph

    gm = trace(model, X)
    held_by_inductor = gm.graph
    [remark] = Host(plugin("new", Pass("rebuild", rebuild)), options=WARN).run(gm)
    assert remark.status == "applied" and gm.graph is held_by_inductor
    assert first(gm, aten.permute.default).meta["val"].shape == (3, 2)
    torch.testing.assert_close(gm(X), X.t())


def test_a_refusing_pass_is_declined_and_undone():
    def refuse(gm, ctx):
        retarget(aten.sin.default, aten.cos.default)(gm, ctx)
        return Refuse("not today")

    gm = trace(model, X)
    [remark] = Host(plugin("shy", Pass("a", refuse)), options=WARN).run(gm)
    assert (remark.status, remark.message) == ("declined", "not today")
    torch.testing.assert_close(gm(X), model(X))


@pytest.mark.parametrize("error", [fxgraft.CompileError("stop"), KeyboardInterrupt()])
def test_a_deliberate_stop_is_not_contained(error):
    def stop(gm, ctx):
        raise error

    with pytest.raises(type(error)):
        Host(plugin("strict", Pass("a", stop)), options=WARN).run(trace(model, X))


def ask(*answerers, hook="propagate_scale", **options):
    """Ask twice from a pass, and return the answers and the remarks."""
    answers = []

    def run(gm, ctx):
        for _ in range(2):
            answers.append(ctx.ask(hook, node=first(gm, aten.sin.default), scales={}))

    plugins = [plugin(f"p{i}", propagate_scale=f) for i, f in enumerate(answerers)]
    return answers, Host(plugin("asker", Pass("a", run)), *plugins, options=WARN | options).run(
        trace(model, X)
    )


def test_the_first_answer_wins_and_none_asks_the_next():
    answers, remarks = ask(lambda: None, lambda node: Scale(node.name), lambda: pytest.fail("late"))
    assert answers[0] == fxgraft.Answer(Scale("sin"), "p1") and not remarks


def test_a_refusal_ends_the_chain_with_a_remark():
    answers, remarks = ask(lambda: Refuse("no"), lambda: Scale("s"))
    assert answers[0].value == Refuse("no")
    assert (remarks[0].plugin, remarks[0].status, remarks[0].message) == ("p0", "declined", "no")


@pytest.mark.parametrize(
    ("bad", "cause"),
    [(lambda: False, "Refuse"), (lambda: 1 / 0, "ZeroDivision"), (lambda: 2.0, "not a Scale")],
)
def test_a_bad_answer_fails_its_plugin_and_not_the_asker(bad, cause):
    with pytest.warns(fxgraft.PluginWarning, match=cause):
        answers, remarks = ask(bad, lambda: Scale("s"))
    assert [answer.plugin for answer in answers] == ["p1", "p1"]
    assert [(r.plugin, r.status) for r in remarks] == [("p0", "failed")]
    with pytest.raises(PluginError, match=r"^plugin p0 failed"):
        ask(bad, on_error="raise")


def test_asking_an_unknown_hook_names_the_nearest():
    with pytest.raises(PluginError, match=r"'propagate_scales'.*'propagate_scale'"):
        ask(hook="propagate_scales", on_error="raise")


def test_observers_see_every_remark_and_a_broken_one_is_dropped():
    seen = []
    plugins = [
        plugin("broken", observe_remark=lambda remark: 1 / 0),
        plugin("watcher", observe_remark=lambda remark: seen.append(remark.plugin)),
        plugin("worker", Pass("a", lambda gm, ctx: True), Pass("b", lambda gm, ctx: True)),
    ]
    with pytest.warns(fxgraft.PluginWarning, match="broken"):
        Host(*plugins, options=WARN).run(trace(model, X))
    assert sorted(seen) == ["broken", "worker", "worker"]
