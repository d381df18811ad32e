"""The checkers of scale and chunk rules pass a sound rule and catch each unsound one."""

import pytest
import torch

from fxgraft import Refuse, Scale, Split
from fxgraft.testing import Host, check_chunk_rule, check_scale_rule, plugin

aten = torch.ops.aten


def scaling(rule=lambda scales: next(iter(scales.values()))):
    return Host(plugin("mine", propagate_scale=rule))


def chunking(rule):
    return Host(plugin("mine", propagate_chunk=rule))


def randn(count=1, **kwargs):
    return [torch.randn(4, 4, **kwargs) for _ in range(count)]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_sound_scale_rule_passes(dtype):
    answers = check_scale_rule(scaling(), aten.cumsum.default, *randn(dtype=dtype), 1)
    assert [call.answer for call in answers] == [Scale("s"), Scale("s", nonnegative=True)]


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        (aten.exp.default, randn(), "s = 0.25"),
        (aten.relu.default, randn(), r"s = -2.5.*nonnegative"),
        (aten.amax.default, [*randn(), [1]], "s = -2.5"),
        (aten.mul.Tensor, randn(2), "from 'self' and 'other' through aten.mul"),
        (aten.add.Tensor, randn(2), "from 'self' through aten.add"),
        (aten.add.Tensor, [*randn(), 1e-6], "s = 0.0"),
        (aten.exp.default, [x - 20 for x in randn()], "off by"),
        (aten.argmax.default, randn(), "not a float"),
    ],
)
def test_an_unsound_scale_rule_is_caught(op, args, message):
    with pytest.raises(AssertionError, match=message):
        check_scale_rule(scaling(), op, *args)


def test_a_rule_may_hold_for_nonnegative_factors_alone():
    def rule(scales):
        [scale] = scales.values()
        return scale if scale.nonnegative else Refuse("it may be negative")

    answers = check_scale_rule(scaling(rule), aten.relu.default, *randn())
    assert [call.accepted for call in answers] == [False, True]


def test_a_factor_that_no_input_carries_is_caught():
    with pytest.raises(AssertionError, match="which no input carries"):
        check_scale_rule(scaling(lambda: Scale("t")), aten.neg.default, *randn())


def test_every_op_of_a_function_is_tried():
    with pytest.raises(AssertionError, match=r"aten\.tanh"):
        check_scale_rule(scaling(), lambda x, *, k: (-x * k).tanh(), *randn(), kwargs={"k": 2})


def same_dimension(splits):
    return Split(next(iter(splits.values())))


def matmul_rule(join):
    def rule(node, splits):
        a, b = node.args
        answers = [({a: 0}, Split(0)), ({b: 1}, Split(1)), ({a: 1}, Split(join, {b: 0}))]
        return next((answer for question, answer in answers if question == splits), None)

    return rule


def test_a_sound_chunk_rule_passes():
    answers = check_chunk_rule(chunking(matmul_rule("sum")), aten.mm.default, *randn(2))
    assert [call.answer.output for call in answers] == [0, "sum", 1]


def test_a_size_argument_follows_the_slice():
    def rule(splits):
        return Split(next(iter(splits.values())) + 1)

    assert check_chunk_rule(chunking(rule), aten.expand.default, *randn(), [3, 4, 4])


@pytest.mark.parametrize(
    ("rule", "op", "args", "message"),
    [
        (same_dimension, aten._softmax.default, [*randn(), 1, False], "'self' along 1.*off by"),
        (same_dimension, aten.flip.default, [*randn(), [0]], "'self' along 0"),
        (same_dimension, aten.t.default, randn(), "cannot be run and joined"),
        (same_dimension, aten.add.Tensor, randn(2), "cannot be run and joined"),
        (same_dimension, aten.sort.default, randn(), "has 2 results"),
        (lambda: Split("sum"), aten.mean.default, randn(), "off by"),
        (matmul_rule("amax"), aten.mm.default, randn(2), "output 'amax'"),
        (lambda node: Split(0, {node: 0}), aten.neg.default, randn(), "not a tensor input"),
        (lambda node: Split(0, {node.args[0]: 2}), aten.neg.default, randn(), "hold the rows"),
    ],
)
def test_an_unsound_chunk_rule_is_caught(rule, op, args, message):
    with pytest.raises(AssertionError, match=message):
        check_chunk_rule(chunking(rule), op, *args)


def test_a_rule_that_overlooks_a_second_sliced_input_is_caught():
    def rule(node, splits):
        return Split(0) if splits.get(node.args[0]) == 0 else None

    with pytest.raises(AssertionError, match="'self' along 0 and 'mat2' along 0"):
        check_chunk_rule(chunking(rule), aten.mm.default, *randn(2))


@pytest.mark.parametrize("check", [check_scale_rule, check_chunk_rule])
def test_a_plugin_that_accepts_nothing_does_not_pass_on_the_word_of_another(check):
    silent = plugin("mine", propagate_scale=lambda: None, propagate_chunk=lambda: None)
    host = Host(silent, "chunking")
    with pytest.raises(AssertionError, match="mine accepts no"):
        check(host, aten.neg.default, *randn())
    answers = check(host, aten.neg.default, *randn(), must_accept=False)
    assert {call.plugin for call in answers} == {"chunking"}
