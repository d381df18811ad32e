"""The checkers of rewrites, remat and regions pass a sound plugin and catch wrong ones."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from cases.whole_steps import Mlp, Stack
from fxgraft.regions import Region
from fxgraft.testing import Host, check_regions, check_remat, check_rewrite, plugin

aten = torch.ops.aten


def swish(x):
    return x * torch.sigmoid(x)


def replacing(replacement):
    rules = fxgraft.PatternSet()
    rules.replace(swish, example=lambda: (torch.empty(4),))(replacement)
    return Host(plugin("mine", match_pattern=lambda node, ctx: rules.match(node, ctx)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_sound_rewrite_passes_and_leaves_the_callers_state_alone(dynamic):
    norm = torch.nn.BatchNorm1d(5)

    class Model(torch.nn.Sequential):
        def forward(self, x):
            return torch.dropout(swish(self[0](x.mul_(2))), 0.5, True)

    x, state = torch.ones(4, 5).cumsum(0), torch.get_rng_state()
    [remark] = check_rewrite(replacing(torch.nn.functional.silu), Model(norm), x, dynamic=dynamic)
    assert remark.data["pattern"] == "swish"
    assert x[0, 0] == 1 and norm.num_batches_tracked == 0 and norm.weight.grad is None
    assert torch.equal(state, torch.get_rng_state())


def test_wrong_values_are_caught():
    with pytest.raises(AssertionError, match="with mine, the result is off by"):
        check_rewrite(replacing(lambda x: x * torch.sigmoid(1.01 * x)), swish, torch.randn(9))


@pytest.mark.parametrize("size", [1.0, 1e-5])
def test_right_values_with_a_wrong_gradient_are_caught(size):
    host = replacing(lambda x: x * torch.sigmoid(x).detach())
    with pytest.raises(AssertionError, match="the gradient of input 0 is off by"):
        check_rewrite(host, lambda x: size * swish(x), torch.randn(9, requires_grad=True))


def test_the_gradient_of_a_tensor_in_a_closure_is_checked():
    host = replacing(lambda x: x * torch.sigmoid(x).detach())
    weight = torch.randn(9, requires_grad=True)
    with pytest.raises(AssertionError, match=r"gradient of a captured \[9\] tensor"):
        check_rewrite(host, lambda x: swish(x * weight), torch.randn(9))


def test_a_pattern_that_does_not_match_fails_with_the_nearest_miss():
    with pytest.raises(AssertionError, match=r"(?s)changed nothing.*swish matched nothing"):
        check_rewrite(replacing(swish), lambda x: x * torch.tanh(x), torch.randn(9))


@pytest.mark.parametrize("stage", ["pre_grad", "joint", "post_grad", "schedule"])
def test_a_wrong_pass_is_caught_at_any_stage(stage):
    def run(gm, ctx):
        for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.tanh.default

    host = Host(plugin("mine", fxgraft.Pass("swap", run, stage=stage)))
    with pytest.raises(AssertionError, match="the result is off by"):
        check_rewrite(host, torch.sin, torch.randn(9, requires_grad=True))


def test_a_pass_that_drops_a_write_to_an_input_is_caught():
    def run(gm, ctx):
        for node in gm.graph.find_nodes(op="call_function", target=aten.copy_.default):
            gm.graph.erase_node(node)

    host = Host(plugin("mine", fxgraft.Pass("drop", run)))
    with pytest.raises(AssertionError, match="input 0 afterwards is off by"):
        check_rewrite(host, lambda x: x.add_(1).sin(), torch.randn(9))


def whole_step(dropout=0.0):
    model = Stack(Mlp(8, dropout) for _ in range(4))
    parameters = list(model.parameters())
    return lambda x: torch.autograd.grad(model(x).square().mean(), parameters)


def recomputing(early=False):
    """Copies the tagged nodes that the backward reads: when needed, or all at its start."""

    def rematerialize(gm):
        backward = [node for node in gm.graph.nodes if node.meta.get("autograd_backward")]
        copies = {}

        def copy(node):
            tagged = node.meta.get("recompute") is CheckpointPolicy.PREFER_RECOMPUTE
            if tagged and node.target is not aten.add.Tensor and node not in copies:
                copies[node] = gm.graph.node_copy(node, copy)
            return copies.get(node, node)

        for node in backward:
            with gm.graph.inserting_before(backward[0] if early else node):
                for source in set(node.all_input_nodes) - set(backward):
                    node.replace_input_with(source, copy(source))
        return gm

    return Host(plugin("mine", rematerialize=rematerialize))


def test_a_sound_remat_passes():
    before, after = check_remat(recomputing(), whole_step(), torch.randn(64, 8))
    assert after < 0.8 * before


def test_a_remat_that_makes_all_its_copies_at_once_is_caught():
    with pytest.raises(AssertionError, match="frees no memory"):
        check_remat(recomputing(early=True), whole_step(), torch.randn(64, 8))


def test_a_remat_that_draws_a_new_dropout_mask_is_caught():
    with pytest.raises(AssertionError, match="is off by"):
        check_remat(recomputing(), whole_step(dropout=0.5), torch.randn(64, 8))


def test_a_policy_that_saves_everything_is_caught():
    hoarder = plugin("mine", checkpoint_policy=lambda: CheckpointPolicy.MUST_SAVE)
    with pytest.raises(AssertionError, match=r"frees no memory|changed nothing"):
        check_remat(Host(hoarder, "remat"), whole_step(), torch.randn(64, 8))


def chain(x, w):
    a = x.sin()
    return (a @ w).relu().exp() + a


def finding(*groups, edit=False):
    def detect_regions(gm):
        nodes = {node.name: node for node in gm.graph.nodes}
        if edit:
            nodes["sin"].target = aten.cos.default
        found = [group.split() for group in groups if set(group.split()) <= nodes.keys()]
        return [Region([nodes[name] for name in names]) for names in found]

    return Host(plugin("mine", detect_regions=detect_regions))


def test_sound_regions_pass_in_the_forward_and_the_backward():
    args = torch.randn(4, 4, requires_grad=True), torch.randn(4, 4)
    regions = check_regions(finding("relu exp add", "le where"), chain, *args)
    assert [len(region.nodes) for region in regions] == [3, 2]


@pytest.mark.parametrize(
    ("host", "message"),
    [
        (finding("sin add"), "would form a cycle"),
        (finding("relu exp", "exp add"), "regions overlap"),
        (finding("relu exp", edit=True), "edits the graph"),
        (finding(), "finds no region"),
    ],
)
def test_wrong_regions_are_caught(host, message):
    with pytest.raises(AssertionError, match=message):
        check_regions(host, chain, torch.randn(4, 4), torch.randn(4, 4))
