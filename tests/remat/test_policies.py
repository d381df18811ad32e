"""A plugin overrides the choice to save or recompute one node."""

import pytest
import torch
from torch.utils.checkpoint import CheckpointPolicy

import fxgraft
from fxgraft.testing import plugin
from support.graphs import trace
from support.tagged import aten, backward, copies, inputs_of, remat, tagged

X = torch.linspace(1, 2, 6).reshape(2, 3)


def step(x):
    outside, _ = x.sort()
    x.add_(0)
    with tagged(0):
        a = outside.sin()
        b = a.exp()
    with tagged(1):
        c = b.log()
    loose, _ = c.max(dim=0)
    with backward():
        return a * b * c * loose * outside


def run(op, answer, **options):
    def checkpoint_policy(node):
        return answer if node.target is op else None

    gm = trace(step, X.clone())
    remarks = remat(gm, plugin("mine", checkpoint_policy=checkpoint_policy), **options)
    torch.testing.assert_close(gm(X.clone()), step(X.clone()))
    return gm, [(r.plugin, r.status, r.message) for r in remarks if r.status != "applied"]


def test_a_plugin_saves_a_tagged_node():
    gm, _ = run(aten.sin.default, CheckpointPolicy.MUST_SAVE)
    assert copies(gm) == ["log_recomputed"]


def test_a_plugin_recomputes_a_boundary():
    gm, _ = run(aten.exp.default, CheckpointPolicy.MUST_RECOMPUTE)
    assert inputs_of(gm, "log_recomputed") == ["exp_recomputed"]


def test_a_plugin_recomputes_an_untagged_op_with_its_results():
    gm, _ = run(aten.max.dim, CheckpointPolicy.PREFER_RECOMPUTE)
    assert copies(gm)[-2:] == ["max_1_recomputed", "getitem_2_recomputed"]


def test_an_unsound_answer_is_declined():
    gm, [(who, status, message)] = run(aten.sort.default, CheckpointPolicy.MUST_RECOMPUTE)
    assert (who, status) == ("remat", "declined")
    assert "changed in place" in message
    assert "sort_recomputed" not in copies(gm)


def test_the_plugin_is_shown_the_normalised_policy():
    seen = {}
    spy = plugin("spy", checkpoint_policy=lambda node, policy: seen.update({node.name: policy}))
    remat(trace(step, X.clone()), spy)
    assert seen["sin"] is CheckpointPolicy.PREFER_RECOMPUTE
    assert seen["exp"] is CheckpointPolicy.MUST_SAVE
    assert seen["sort"] is CheckpointPolicy.PREFER_SAVE
    assert "mul" not in seen


def test_a_refusal_keeps_the_default():
    gm, remarks = run(aten.sin.default, fxgraft.Refuse("not mine to say"))
    assert remarks == [("mine", "declined", "not mine to say")]
    assert "sin_recomputed" in copies(gm)


@pytest.mark.parametrize("answer", ["save", True, False])
def test_a_bad_answer_fails_its_plugin_and_the_pass_goes_on(answer):
    with pytest.warns(fxgraft.PluginWarning, match="mine"):
        gm, [(who, status, _)] = run(aten.sin.default, answer, on_error="warn")
    assert (who, status) == ("mine", "failed")
    assert "sin_recomputed" in copies(gm)
