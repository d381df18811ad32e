"""A plugin declares hooks of its own, and states its pattern sets."""

import pytest
import torch

import fxgraft
from fxgraft import Answer, Arg, CallFunction, Pass, PatternSet, PluginError, Refuse
from fxgraft.backend.assembly import StandardHost
from fxgraft.host.pipeline import Pipeline
from fxgraft.testing import Host, plugin
from support.graphs import trace

aten = torch.ops.aten
WARN = {"on_error": "warn"}


class Specs:
    @fxgraft.hookspec
    def bid(self, node, limit, ctx):
        """What would you give for this node?"""


def auction(*bidders, how="ask_all", **options):
    """Returns what the pass was told, and the remarks. The declaring plugin sorts last."""
    told = []

    def run(gm, ctx):
        told.append(getattr(ctx, how)("bid", node=list(gm.graph.nodes)[1], limit=5))

    plugins = [plugin(f"p{i}", bid=bidder) for i, bidder in enumerate(bidders)]
    seller = plugin("seller", Pass("sell", run), plugin_hooks=lambda: Specs)
    remarks = Host(*plugins, seller, options=options).run(trace(torch.sin, torch.ones(2)))
    return told[0], [(remark.plugin, remark.status) for remark in remarks]


BIDDERS = (lambda: None, lambda limit: limit - 1, lambda: Refuse("no"), lambda ctx: ctx.stage)


def test_a_pass_collects_every_answer_in_order():
    told, remarks = auction(*BIDDERS, lambda: False)
    values = {"p1": 4, "p2": Refuse("no"), "p3": "post_grad", "p4": False}
    assert told == [Answer(value, name) for name, value in values.items()]
    assert remarks == [("p2", "declined")]


def test_or_only_the_first():
    assert auction(*BIDDERS, how="ask") == (Answer(4, "p1"), [])


def test_an_implementation_that_raises_is_contained():
    with pytest.warns(fxgraft.PluginWarning, match="p0.*ZeroDivisionError"):
        assert auction(lambda: 1 / 0, lambda: 2, **WARN) == ([Answer(2, "p1")], [("p0", "failed")])


def test_an_implementation_is_checked_against_the_declaration():
    with pytest.raises(PluginError, match=r"'p0'.*bid\(node, limit, ctx\) has no argument 'price'"):
        auction(lambda price: 1)


def test_without_its_declarer_a_hook_is_unknown_unless_it_is_optional():
    with pytest.raises(PluginError, match="unknown hook 'bid'"):
        StandardHost({"only": [], "plugins": [plugin("lone", bid=lambda: 1)]})
    lone = plugin("lone")
    lone.bid = fxgraft.hookimpl(optionalhook=True)(lambda: 1)
    assert [p.name for p in StandardHost({"only": [], "plugins": [lone]}).plugins] == ["lone"]


def test_a_hook_cannot_be_declared_twice():
    twins = [plugin(name, plugin_hooks=lambda: Specs) for name in "ab"]
    with pytest.raises(PluginError, match=r"'b'.*'bid', which exists already"):
        StandardHost({"only": [], "plugins": twins})


def test_a_declaration_with_no_spec_fails_its_plugin():
    with pytest.raises(PluginError, match=r"empty failed.*no function marked"):
        Host(plugin("empty", plugin_hooks=lambda: object)).run(trace(torch.sin, torch.ones(2)))


def sine_to_cosine():
    rules = PatternSet()
    rules.replace(CallFunction(aten.sin.default, Arg()), name="swap")(lambda x: x.cos())
    return rules


def test_stated_sets_are_matched_with_no_hook_of_the_plugins_own():
    rules, x = sine_to_cosine(), torch.rand(3)
    host = Host(plugin("mine", pattern_sets=lambda: [rules]), options={"require_patterns": "swap"})
    torch.testing.assert_close(host.compile(lambda x: x.sin())(x), x.cos())


def test_a_stated_set_spares_the_retrace_where_the_host_could_not_find_it():
    hidden = iter([sine_to_cosine()] * 1000)
    hook = {"match_pattern": lambda node, ctx: next(hidden).match(node, ctx)}

    def retraces(**more):
        host = StandardHost({"only": [], "plugins": [plugin("mine", **hook, **more)]})
        return bool(Pipeline(host).steps["pre_grad"])

    assert retraces() and not retraces(pattern_sets=lambda: [next(hidden)])
