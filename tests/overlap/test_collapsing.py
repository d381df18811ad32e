"""Collapsing regions into modules and expanding them, and the host's check of regions."""

import copy

import pytest
import torch

import fxgraft
from cases.slow_link import gathered
from fxgraft.regions import Region, RegionError, carry_over, collapse, expand
from fxgraft.testing import Host, check_regions, plugin
from support.graphs import trace
from support.overlap import detect, ops_of


def named(gm):
    return {node.name: node for node in gm.graph.nodes}


def region(gm, *names):
    nodes = named(gm)
    return Region([nodes[name] for name in names])


def mixed(x, w):
    a = x.sin()
    b = w.exp().log()
    c = a.cos()
    return ((c @ b).relu() + a).tanh(), c


def test_the_round_trip_keeps_values_names_and_metadata():
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    gm = trace(mixed, *inputs)
    for node in gm.graph.nodes:
        node.meta["custom"] = {"mark": node.name}
    before = {node.name: dict(node.meta) for node in gm.graph.nodes}

    regions = detect(gm)
    calls = collapse(gm, regions)
    assert list(calls.values()) == regions
    assert [call.op for call in calls] == ["call_module"] * 3
    assert ops_of(gm.graph.nodes) == ["getitem", "getitem", "mm"]
    assert all("val" in call.meta for call in calls)
    torch.testing.assert_close(gm(*inputs), mixed(*inputs))

    expand(gm)
    torch.testing.assert_close(gm(*inputs), mixed(*inputs))
    assert not list(gm.children())
    assert named(gm).keys() == before.keys()
    for name, node in named(gm).items():
        assert node.meta.keys() == before[name].keys()
        assert all(node.meta[key] is value for key, value in before[name].items())


def test_collapsing_keeps_a_read_ahead_of_a_write():
    def fn(x):
        a = x * 2
        x.add_(1)
        return a + 1

    x = torch.ones(1)
    assert len(check_regions(Host("overlap"), trace(fn, x), x)) == 1


def test_collapsing_keeps_the_order_of_random_draws():
    def fn(x):
        a = x.sin()
        first = torch.rand(4)
        return a + torch.rand(4), first

    gm = trace(fn, torch.ones(4))
    collapse(gm, [region(gm, "sin", "rand_1", "add")])
    torch.manual_seed(1)
    expected = fn(torch.ones(4))
    torch.manual_seed(1)
    torch.testing.assert_close(gm(torch.ones(4)), expected)


def test_collapsing_twice_gives_no_name_clash():
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    gm = trace(mixed, *inputs)
    gm.region_0 = torch.nn.Identity()
    names = set(named(gm))
    first, *others = detect(gm)
    collapse(gm, [first])
    calls = collapse(gm, others)
    collapse(gm, [Region([next(iter(calls)), named(gm)["mm"]])])
    torch.testing.assert_close(gm(*inputs), mixed(*inputs))

    replacements = expand(gm)
    assert set(named(gm)) == names
    assert all(node in gm.graph.nodes for nodes in replacements.values() for node in nodes)
    assert [name for name, _ in gm.named_children()] == ["region_0"]
    torch.testing.assert_close(gm(*inputs), mixed(*inputs))


def test_a_copy_of_a_collapsed_graph_expands():
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    gm = trace(mixed, *inputs)
    collapse(gm, detect(gm))
    gm = copy.deepcopy(gm)
    expand(gm)
    assert not list(gm.children())
    torch.testing.assert_close(gm(*inputs), mixed(*inputs))


def returns_sin(x, out):
    a = x.sin()
    out.copy_(a.cos())
    return a


def returns_two(x, out):
    a = x.sin()
    return a.cos(), a.exp()


def returns_nothing(x, out):
    out.copy_(x.sin().cos())


@pytest.mark.parametrize(
    ("body", "last"),
    [(returns_sin, ["copy_"]), (returns_two, ["cos", "exp"]), (returns_nothing, ["copy_"])],
)
def test_dependencies_on_a_region_land_on_its_ends_and_never_on_itself(body, last):
    def fn(x, out, w):
        return w @ w, body(x, out), w @ w

    gm = trace(fn, torch.ones(4), torch.ones(4), torch.ones(2, 2))
    (call,) = collapse(gm, detect(gm))
    gm.graph.eliminate_dead_code()
    before, after = named(gm)["mm"], named(gm)["mm_1"]
    own = [user for user in call.users if user.op != "output"]
    dependencies = {call: [before, call, *own], after: [call]} | {user: [call] for user in own}

    carried = carry_over(dependencies, expand(gm))
    by_name = {node.name: [n.name for n in earlier] for node, earlier in carried.items()}
    assert by_name == {"sin": ["mm"], "mm_1": last}

    results = [(f(torch.ones(4), o := torch.ones(4), torch.ones(2, 2)), o) for f in (gm, fn)]
    torch.testing.assert_close(*results)


def test_a_dependency_on_one_result_lands_on_its_value():
    gm = trace(lambda x, w: (returns_two(x, None), w @ w), torch.ones(4), torch.ones(2, 2))
    (call,) = collapse(gm, detect(gm))
    second, mm = list(call.users)[1], named(gm)["mm"]
    assert carry_over({mm: [second]}, expand(gm)) == {mm: [named(gm)["exp"]]}


def test_expanding_leaves_unrelated_nodes_alone():
    def fn(x):
        x @ x
        return x.sin().cos()

    gm = trace(fn, torch.ones(2, 2))
    unused = named(gm)["mm"]
    collapse(gm, detect(gm))
    expand(gm)
    assert named(gm)["mm"] is unused


def test_both_steps_are_logged_for_tlparse(monkeypatch):
    logged = {}

    def record(kind, metadata_fn, payload_fn):
        logged[kind, metadata_fn()["name"]] = payload_fn()

    gm = trace(lambda x: x.sin().cos(), torch.ones(4))
    regions = detect(gm)
    monkeypatch.setattr(torch._logging, "trace_structured", record)
    collapse(gm, regions)
    expand(gm)
    assert {key: "self.region_0(" in text for key, text in logged.items()} == {
        ("artifact", "fxgraft_regions_before_collapse"): False,
        ("artifact", "fxgraft_regions_after_collapse"): True,
        ("artifact", "fxgraft_regions_before_expand"): True,
        ("artifact", "fxgraft_regions_after_expand"): False,
    }


def around_a_write(x, shard):
    a = x.sin()
    b = a.cos()
    x[0].mul_(2)
    return (b @ gathered(shard)).exp() + x


BAD_ANSWERS = {
    "overlap: cos": lambda gm: [region(gm, "sin", "cos"), region(gm, "cos")],
    "cycle: the region cos..exp before mm": lambda gm: [region(gm, "cos", "exp")],
    "cycle: the region sin..add": lambda gm: [region(gm, "sin", "cos", "mm", "exp", "add")],
    "not an op": lambda gm: [region(gm, "x_1", "sin")],
    "never fuses": lambda gm: [region(gm, "wait_tensor", "mm")],
    "not in this graph": lambda gm: [region(copy.deepcopy(gm), "sin")],
    "expected a fxgraft.regions.Region": lambda gm: [[named(gm)["sin"]]],
    "expected a list": lambda gm: region(gm, "sin"),
    "one or more graph nodes": lambda gm: [Region([])],
    "seconds must be": lambda gm: [Region([named(gm)["sin"]], seconds=float("nan"))],
}


@pytest.mark.parametrize("message", BAD_ANSWERS)
def test_the_host_fails_a_plugin_with_bad_regions_and_asks_the_next(message):
    gm = trace(around_a_write, torch.ones(64, 64), torch.ones(32, 64))
    code = gm.code
    with pytest.raises(RegionError, match=message):
        collapse(gm, BAD_ANSWERS[message](gm))
    assert gm.graph.python_code("self").src == code

    bad = plugin("bad", detect_regions=lambda gm: BAD_ANSWERS[message](gm))
    with pytest.warns(fxgraft.PluginWarning, match=message):
        failed, scheduled = Host("overlap", bad, options={"on_error": "warn"}).run(gm, "schedule")
    assert (failed.plugin, failed.status) == ("bad", "failed")
    assert (scheduled.plugin, scheduled.status) == ("overlap", "applied")
    assert scheduled.data["regions"] == 2
