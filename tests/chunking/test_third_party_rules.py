import importlib
import inspect

import pytest
import torch
import torch.nn.functional as F

import fxgraft
from cases.loss_heads import Head, _batched
from fxgraft.testing import Host, plugin
from support.losses import DIM, OPTIONS, ROWS, VOCAB, assert_matches_eager, strategies


@torch.library.custom_op("chunk_test::squash", mutates_args=())
def squash(z: torch.Tensor) -> torch.Tensor:
    return z / (1 + z.abs())


@torch.library.custom_op("chunk_test::squash_backward", mutates_args=())
def squash_backward(grad: torch.Tensor, z: torch.Tensor) -> torch.Tensor:
    return grad / (1 + z.abs()) ** 2


squash.register_fake(lambda z: torch.empty_like(z))
squash_backward.register_fake(lambda grad, z: torch.empty_like(z))
squash.register_autograd(
    lambda ctx, grad: squash_backward(grad, *ctx.saved_tensors),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)

RULES = """
    import fxgraft

    @fxgraft.hookimpl
    def propagate_chunk(node, splits):
        if str(node.target).startswith("chunk_test."):
            dim = next(iter(splits.values()))
            return fxgraft.Split(dim, dict.fromkeys(node.all_input_nodes, dim))

    @fxgraft.hookimpl
    def propagate_scale(node, scales):
        if str(node.target) == "chunk_test.squash_backward.default" and [*scales] == [node.args[0]]:
            return scales[node.args[0]]
"""


def loss(z, y):
    z = squash(z)
    return F.cross_entropy(z.flatten(0, 1), y.flatten())


def report_with(**options):
    module, inputs = Head(DIM, VOCAB, loss), _batched(ROWS, DIM, VOCAB)
    with fxgraft.record() as report:
        assert_matches_eager(
            "fp32", module, inputs, Host(options=OPTIONS | options).compile(module)
        )
    return report


def test_an_unknown_op_is_declined_with_its_name_its_line_and_the_hook_to_write():
    [remark] = report_with().remarks
    assert remark.status == "declined"
    assert "chunk_test.squash" in remark.message and "propagate_chunk" in remark.message
    assert remark.source == f"{__file__}:{inspect.getsourcelines(loss)[1] + 1}"


def test_rules_from_an_entry_point_get_the_loss_chunked(site):
    site.install("squash", RULES)
    assert strategies(report_with(only=None)) == ["deferred scale"]


def test_a_chunk_rule_alone_gets_it_recomputed(site):
    rules = importlib.import_module(site.install("squash", RULES).name)
    report = report_with(plugins=[plugin("half", propagate_chunk=rules.propagate_chunk)])
    assert strategies(report) == ["recompute"]
    assert "squash_backward" in report.remarks[0].message
    assert "propagate_scale" in report.remarks[0].message


def test_a_third_party_can_overrule_a_built_in_rule():
    veto = plugin("veto", propagate_scale=lambda: fxgraft.Refuse("not on my watch"))
    module, inputs = Head(DIM, VOCAB, lambda z, y: z.square().mean()), _batched(ROWS, DIM, VOCAB)
    with fxgraft.record() as report:
        Host(options=OPTIONS | {"plugins": [veto]}).compile(module)(*inputs)
    assert (report.remarks[0].plugin, report.remarks[0].status) == ("veto", "declined")
    assert "not on my watch" in report.remarks[0].message and strategies(report) == ["recompute"]


def test_a_rule_that_names_the_wrong_dimension_fails_its_own_plugin():
    wrong = plugin("wrong", propagate_chunk=lambda: fxgraft.Split(7))
    with pytest.warns(fxgraft.PluginWarning, match="wrong.*dimension 7"):
        report = report_with(plugins=[wrong], on_error="warn")
    assert [(r.plugin, r.status) for r in report.remarks] == [
        ("wrong", "failed"),
        ("chunking", "declined"),
    ]
