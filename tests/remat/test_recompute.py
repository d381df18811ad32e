"""Which nodes are copied, and where the copies go."""

import operator
import sys

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.graph.fakes import evaluate
from support.graphs import trace
from support.tagged import backward, copies, inputs_of, long_step, marked, names, remat, tagged

X = torch.linspace(-1, 1, 6).reshape(2, 3)
STAGES = ("joint", "post_grad", "schedule")


def rematerialized(fn, *inputs, **options):
    """The graph after the joint stage, checked to compute what ``fn`` does."""
    gm = trace(fn, *inputs or [X])
    remat(gm, **options)
    fresh = [[x.clone() for x in inputs or [X]] for _ in range(2)]
    torch.testing.assert_close((gm(*fresh[0]), fresh[0]), (fn(*fresh[1]), fresh[1]))
    return gm


def no_tags(x):
    x.tan()
    with backward():
        return x.cos()


def no_backward(x):
    with tagged():
        x.tan()
        return torch.rand(3) + x


@pytest.mark.parametrize("fn", [no_tags, no_backward])
@pytest.mark.parametrize("strict", [False, True])
def test_a_graph_with_no_tag_or_no_backward_is_untouched(fn, strict):
    gm = trace(fn, X)
    before = [(node, dict(node.meta)) for node in gm.graph.nodes]
    for stage in STAGES:
        assert remat(gm, stage=stage, **{"remat.strict": strict}) == []
    assert [(node, node.meta) for node in gm.graph.nodes] == before


def chain(x):
    with tagged():
        a = x.sin()
        b = a.exp()
        c = b.tanh()
    loss = c.sum()
    with backward():
        g = x.neg()
        g = g * b
        g = g * a
        g = g * c
    return loss, g, b + 1


def test_copies_come_once_each_in_forward_order_just_before_their_first_reader():
    gm = rematerialized(chain)
    assert names(gm)[4:] == [
        *("neg", "sin_recomputed", "exp_recomputed", "mul", "mul_1"),
        *("tanh_recomputed", "mul_2", "add"),
    ]
    assert inputs_of(gm, "tanh_recomputed") == ["exp_recomputed"]
    assert inputs_of(gm, "sum_1") == ["tanh"]
    assert inputs_of(gm, "add") == ["exp"]


def test_the_remark_counts_copies_and_regions():
    (remark,) = remat(trace(chain, X))
    assert (remark.plugin, remark.status) == ("remat", "applied")
    assert remark.data == {"recomputed": 3, "regions": 1}


def test_a_graph_that_autograd_will_partition_is_left_to_the_partitioner():
    gm = trace(chain, X)
    assert remat(gm, phase="joint") == []
    assert copies(gm) == []


@pytest.mark.parametrize("annotation", [{"phase": "backward"}, {"remat_pass_tag": "is_backward"}])
def test_annotations_take_precedence_over_autograds_marks(annotation):
    def step(x):
        with tagged():
            a = x.sin()
        with backward():
            inner = a * 2
        with marked(custom=annotation):
            return inner + a

    gm = rematerialized(step, **{"remat.strict": True})
    assert inputs_of(gm, "mul") == ["sin"]
    assert inputs_of(gm, "add") == ["mul", "sin_recomputed"]


def test_a_value_that_crosses_into_the_next_checkpoint_is_saved():
    def step(x):
        with tagged(0):
            a = x.sin()
            b, _ = a.max(dim=0)
        with tagged(1):
            c = b.exp()
        with backward():
            return c * b * a

    assert copies(rematerialized(step)) == ["exp_recomputed", "sin_recomputed"]


def test_a_checkpoints_output_with_a_backward_hook_is_saved():
    def step(x):
        with tagged():
            a = x.sin()
            with marked(has_backward_hook=True):
                b = a.exp()
        with backward():
            return a * b

    assert copies(rematerialized(step)) == ["sin_recomputed"]


@pytest.mark.parametrize("policy", list(CheckpointPolicy))
def test_selective_policies_are_honoured(policy):
    def step(x):
        with tagged(policy=policy):
            a = x.sin()
        with tagged():
            b = a.exp()
        with backward():
            return a * b

    source = "sin_recomputed" if "RECOMPUTE" in policy.name else "sin"
    assert inputs_of(rematerialized(step), "exp_recomputed") == [source]


def test_the_source_of_a_mutation_in_the_backward_is_saved():
    def step(x, buffer):
        with tagged():
            a, b = x.sin(), x.cos()
        with backward():
            buffer.copy_(a)
            return a * b

    assert copies(rematerialized(step, X, X * 0)) == ["cos_recomputed"]


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x[0], lambda x: x.split(1)[0]])
def test_a_value_whose_input_is_then_mutated_is_saved(alias):
    def step(x):
        with tagged():
            y = x * 2
            z = y.exp()
        alias(x).add_(1)
        with backward():
            return y + 0, z + 0

    gm = rematerialized(step, torch.ones(2, 2))
    assert gm(torch.ones(2, 2))[0].tolist() == [[2, 2], [2, 2]]
    assert copies(gm) == ["exp_recomputed"]


def test_a_mutation_after_the_backward_is_no_obstacle():
    def step(x):
        with tagged():
            y = x * 2
        with backward():
            g = y + 0
        x.sub_(g)
        return g

    assert copies(rematerialized(step)) == ["mul_recomputed"]


def test_a_tagged_in_place_op_runs_once():
    def step(x, counter):
        with tagged():
            counter.add_(1)
            y = x * 2
            y.view(-1).mul_(3)
            z = y.sin()
        with backward():
            return y * z * counter

    gm = trace(step, X, torch.zeros(()))
    declined = [remark.message for remark in remat(gm) if remark.status == "declined"]
    assert any("must run once" in message for message in declined)
    assert copies(rematerialized(step, X, torch.zeros(()))) == ["sin_recomputed"]


def test_a_result_whose_size_depends_on_data_is_saved():
    def step(x):
        with tagged():
            y = x.nonzero() * 2
        with backward():
            return y + 1

    gm = make_fx(step, tracing_mode="symbolic")(X)
    remat(gm)
    assert [name.partition("_")[0] for name in copies(gm)] == ["mul"]
    torch.testing.assert_close(gm(X), step(X))


def two_regions(x):
    with tagged():
        a = x.sin()
    with backward():
        g = a * 2
    stray = g + a
    with backward():
        return stray * a


def test_each_backward_region_has_its_own_recomputation():
    gm = rematerialized(two_regions)
    assert names(gm) == ["sin", "sin_recomputed", "mul", "add", "sin_recomputed_1", "mul_1"]
    assert inputs_of(gm, "add") == ["mul", "sin"]
    assert inputs_of(gm, "mul_1") == ["add", "sin_recomputed_1"]


def test_strict_names_the_count_of_regions_and_the_annotation():
    with pytest.raises(fxgraft.CompileError, match=r'2 disjoint backward.*\{"phase": "backward"\}'):
        remat(trace(two_regions, X), on_error="warn", **{"remat.strict": True})


def test_a_tagged_node_inside_the_backward_is_not_duplicated():
    def step(x):
        with tagged():
            a = x.sin()
        with backward():
            with tagged():
                b = a.exp()
            return b * b.cos()

    assert copies(rematerialized(step)) == ["sin_recomputed"]


def test_a_name_that_is_taken_is_not_used_twice():
    gm = trace(chain, X)
    next(node for node in gm.graph.nodes if node.name == "neg")._rename("sin_recomputed")
    remat(gm)
    assert len(set(names(gm))) == len(names(gm))
    torch.testing.assert_close(gm(X), chain(X))


def test_dead_code_goes_and_getitems_move_up():
    def step(x):
        with tagged():
            a = x.sin()
        values, indices = x.max(dim=0)
        other = x.neg()
        with backward():
            return a * values, indices, other

    gm = trace(step, X)
    for node in gm.graph.find_nodes(op="call_function", target=operator.getitem):
        next(n for n in gm.graph.nodes if n.name == "mul").prepend(node)
    remat(gm)
    assert names(gm) == ["max_1", "getitem", "getitem_1", "neg", "sin_recomputed", "mul"]


def test_a_getitem_stays_below_an_index_that_is_a_node():
    def step(x):
        with tagged():
            a = x.sin()
        index = x.argmax() // 6
        x.cos()
        with backward():
            return a * 2, index

    gm = trace(step, X)
    nodes = {node.name: node for node in gm.graph.nodes}
    with gm.graph.inserting_before(nodes["output"]):
        index = gm.graph.call_function(torch.ops.aten.view.default, (nodes["floor_divide"], [1]))
        row = gm.graph.call_function(operator.getitem, (nodes["sin"], index))
    for node in (index, row):
        evaluate(node)
    nodes["output"].args = ((nodes["mul"], row),)
    remat(gm)
    assert names(gm)[-2:] == [index.name, row.name]
    torch.testing.assert_close(gm(X), (X.sin() * 2, X.sin()[:1]))


def test_a_long_chain_needs_no_recursion():
    gm = long_step(3000, per_checkpoint=1500)
    remat(gm)
    assert len(copies(gm)) == 1500


def test_the_work_of_all_stages_is_linear_in_the_nodes():
    def calls(size):
        gm, count = long_step(size), 0

        def profile(*_):
            nonlocal count
            count += 1

        sys.setprofile(profile)
        try:
            for stage in STAGES:
                remat(gm, stage=stage)
        finally:
            sys.setprofile(None)
        return count

    calls(20)  # imports
    assert calls(1600) < 8.2 * calls(200)
