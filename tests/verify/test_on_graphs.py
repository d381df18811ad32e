import logging
import random

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode

import fxgraft
from fxgraft import Pass
from fxgraft.graph.frozen import Freezer
from fxgraft.testing import Host, plugin
from fxgraft.verify import rounding
from support.graphs import retarget, trace

aten = torch.ops.aten
VERIFY = {"verify": True, "on_error": "warn"}
X = torch.linspace(-1, 1, 64).view(8, 8)


def becomes(fn, *inputs):
    """A pass body that swaps the whole graph for that of ``fn``."""

    def run(gm, ctx):
        graph = trace(fn, *inputs).graph
        for new, old in zip(*(g.find_nodes(op="placeholder") for g in (graph, gm.graph))):
            new.target = old.target
        gm.graph = graph

    return run


def verified(old, new, *inputs):
    gm = trace(old, *inputs)
    swap = plugin("swap", Pass("a", becomes(new, *inputs)))
    return gm, Host(swap, options=VERIFY).run(gm)


@torch.library.custom_op("verify_tests::unsteady", mutates_args=())
def unsteady(x: torch.Tensor) -> torch.Tensor:
    return x + random.SystemRandom().random()


@torch.library.custom_op("verify_tests::python_random", mutates_args=())
def python_random(x: torch.Tensor) -> torch.Tensor:
    return x + random.random()


for op in (unsteady, python_random):
    op.register_fake(torch.empty_like)

WRONG = {
    "a tenth of a percent": (lambda x: x * 2, lambda x: x * 2.002),
    "one element": (lambda x: x * 2, lambda x: (x * 2).select_scatter(x[0] * 0, 0, 3)),
    "beside a large mask": (
        lambda x: x.masked_fill(x.triu() != 0, -1e9),
        lambda x: (x * 1.01).masked_fill(x.triu() != 0, -1e9),
    ),
    "tiny numbers": (lambda x: x * 1e-12, lambda x: x * 2e-12),
    "a loss of precision": (lambda x: x @ x, lambda x: (x.bfloat16() @ x.bfloat16()).float()),
    "bf16": (lambda x: x.bfloat16().sin() * 2, lambda x: x.bfloat16().sin() * 2.5),
    "integers": (lambda x: x.argmax(0), lambda x: x.argmin(0)),
    "new NaNs": (lambda x: x.abs(), lambda x: x.sqrt().square()),
    "a dropped mutation": (lambda x: x.add_(1) * 2, lambda x: (x + 1) * 2),
    "a second draw": (
        lambda x: (r := torch.rand_like(x)) * x + r,
        lambda x: torch.rand_like(x) * x + torch.rand_like(x),
    ),
    "an index out of range": (lambda x: x[torch.arange(2)], lambda x: x[torch.arange(2) + 8]),
}
RIGHT = {
    "reassociated": (lambda x: (x @ x) @ x, lambda x: x @ (x @ x)),
    "a result that is all rounding": (
        lambda x: (x * 2, (x - x.mean(0)).sum(0)),
        lambda x: (x * 2, x.sum(0) - x.mean(0) * 8 + x.sum(0) * 1e-7),
    ),
    "bf16 rounded once": (
        lambda x: ((h := x.bfloat16()) @ h + h).softmax(1).float(),
        lambda x: torch.addmm(h := x.bfloat16(), h, h).softmax(1).float(),
    ),
    "NaNs in both": (lambda x: x.log() * 2, lambda x: x.log() + x.log()),
    "infinities in both": (lambda x: x.relu().log() * 2, lambda x: x.relu().square().log()),
    "draws": (lambda x: torch.rand_like(x) * 2, lambda x: (r := torch.rand_like(x)) + r),
    "draws in Python": (lambda x: python_random(x) * 2, lambda x: python_random(x) / 0.5),
    "mutation": (lambda x: x.add_(1) * 2, lambda x: x.sub_(-1) * 2),
    "uninitialised memory": (
        lambda x: (torch.empty_like(x), x * 2),
        lambda x: (torch.empty_like(x), x + x),
    ),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_wrong_change_is_rolled_back(case):
    old, new = WRONG[case]
    with pytest.warns(fxgraft.PluginWarning, match="swap.*'a' was rolled back: verify found"):
        gm, [remark] = verified(old, new, X.clone())
    assert remark.status == "failed"
    assert [n.target for n in gm.graph.nodes] == [n.target for n in trace(old, X).graph.nodes]


@pytest.mark.parametrize("case", RIGHT)
def test_a_right_change_stands_and_draws_no_number(case):
    states = torch.get_rng_state(), random.getstate()
    _, remarks = verified(*RIGHT[case], X.clone())
    assert [remark.status for remark in remarks] == ["applied"]
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


def test_the_size_of_the_error_is_given():
    with pytest.warns(fxgraft.PluginWarning, match="output 0 is off by up to 0.5 "):
        _, [remark] = verified(lambda x: x + 1, lambda x: x + 1.5, X)
    assert remark.data["mismatch"]["absolute_error"] == pytest.approx(0.5)


def test_a_wrong_change_stands_without_the_option():
    swap = plugin("swap", Pass("a", retarget(aten.sin.default, aten.cos.default)))
    assert [r.status for r in Host(swap).run(trace(lambda x: x.sin(), X))] == ["applied"]


def test_generated_indices_are_valid_and_differ():
    ids = torch.zeros(32, dtype=torch.long)
    _, [remark] = verified(lambda w, i: w[i] * 2, lambda w, i: (w * 2)[i], X[:3], ids)
    assert remark.status == "applied"
    with pytest.warns(fxgraft.PluginWarning, match="verify found"):
        verified(lambda w, i: w[i], lambda w, i: w[i * 0], X[:3], ids)


@pytest.mark.parametrize(
    ("old", "reason"),
    [
        (lambda x: unsteady(x) * 2, "differs between two runs"),
        (lambda x: (x * torch.nan) * 2, "every output is NaN"),
        (lambda x: x[torch.arange(8) + 8] * 2, "the graph before it raised IndexError"),
    ],
)
def test_what_cannot_be_checked_stands_and_is_said(old, reason, caplog):
    with caplog.at_level(logging.WARNING, "fxgraft"):
        _, remarks = verified(old, lambda x: old(x) + 0, X)
    assert [(r.plugin, r.status) for r in remarks] == [("fxgraft", "declined"), ("swap", "applied")]
    assert reason in remarks[0].message and "pass 'a' of plugin 'swap'" in caplog.text


@pytest.mark.parametrize(("op", "status"), [("sin", "applied"), ("cos", "failed")])
@pytest.mark.filterwarnings("ignore::fxgraft.PluginWarning")
def test_a_lowering_is_compiled_and_checked(op, status):
    from torch._inductor.lowering import lowerings

    def lowering(x):
        return lowerings[getattr(aten, op).default](x)

    lowering._inductor_lowering_function = True
    lowers = plugin("lowers", Pass("a", retarget(aten.sin.default, lowering)))
    remarks = Host(lowers, options=VERIFY).run(trace(lambda x: x.sin() + 1, X))
    assert [remark.status for remark in remarks] == [status]


class TestOnOneRankOfTwo:
    @pytest.fixture(autouse=True)
    def group(self):
        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        yield
        dist.destroy_process_group()

    @staticmethod
    def summed(x):
        ops = torch.ops._c10d_functional
        return ops.wait_tensor(ops.all_reduce(x, "sum", dist.group.WORLD.group_name))

    def test_a_change_around_a_collective_is_checked_and_nothing_is_sent(self, monkeypatch):
        from fxgraft.verify import execution

        ran = []

        class Watch(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                ran.append(op.namespace)
                return op(*args, **(kwargs or {}))

        def watched(*args, results=execution.Runner.results, **kwargs):
            with Watch():
                return results(*args, **kwargs)

        monkeypatch.setattr(execution.Runner, "results", watched)
        _, [remark] = verified(lambda x: self.summed(x) * 2, lambda x: self.summed(x * 2), X)
        assert remark.status == "applied"
        with pytest.warns(fxgraft.PluginWarning, match="verify found"):
            verified(lambda x: self.summed(x) + 1, lambda x: self.summed(x + 1), X)
        assert "aten" in ran and not any("c10d" in namespace for namespace in ran)

    def test_a_custom_op_is_not_run_since_it_may_hide_one(self):
        _, remarks = verified(lambda x: python_random(x), lambda x: python_random(x) + 0, X)
        assert "python_random" in remarks[0].message and "single process" in remarks[0].message


def uses_tf32(fn, *shapes, device="cuda"):
    gm = trace(fn, *map(torch.ones, shapes))
    with torch._subclasses.FakeTensorMode():
        for node in gm.graph.nodes:
            node.meta["val"] = torch.empty(4, device=device)
    return rounding.uses_tf32(Freezer()(gm).calls)


def test_tf32_set_in_the_newer_way_widens_the_tolerance_on_cuda(monkeypatch):
    assert not uses_tf32(torch.mm, (4, 4), (4, 4))
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    assert uses_tf32(torch.mm, (4, 4), (4, 4))
    assert not uses_tf32(torch.mm, (4, 4), (4, 4), device="cpu")


def test_a_convolution_on_cuda_uses_tf32_unless_that_is_turned_off(monkeypatch):
    convolution = (lambda x, w: torch.conv1d(x, w)), (1, 4, 4), (4, 4, 1)
    assert uses_tf32(*convolution)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    assert not uses_tf32(*convolution)


@pytest.mark.gpu(real="tensors on the device, which verify runs on")
@pytest.mark.parametrize("step", [1, -1], ids=["from a convolution", "to a convolution"])
def test_a_convolution_and_its_matmul_agree_within_the_devices_precision(step):
    def convolution(x, w):
        return torch.conv2d(x, w[..., None, None], None, 2)

    def matmul(x, w):
        return (w @ x[..., ::2, ::2].flatten(2)).unflatten(2, (16, 16))

    inputs = torch.randn(8, 128, 32, 32), torch.randn(128, 128)
    _, remarks = verified(*(convolution, matmul)[::step], *inputs)
    assert [remark.status for remark in remarks] == ["applied"]
