import copy
import gc
import inspect
import threading
import uuid
import weakref
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.testing._internal.two_tensor import TwoTensor

import fxgraft
from cases.loss_heads import HEADS, TRAPS
from fxgraft import Pass
from fxgraft.testing import plugin
from support.boxed import step
from support.graphs import retarget

aten = torch.ops.aten
CHUNKED = {"verify": True, "chunking.chunk_bytes": 32768}


def model(x, table, ids):
    rows = F.embedding(ids - 1000, table)
    return (rows * x).sin()


def inputs():
    table = torch.randn(7, 4, requires_grad=True)
    return (
        torch.randn(5, 4, requires_grad=True),
        table,
        torch.tensor([1000, 1006, 1003, 1001, 1003]),
    )


def only_in(phase, run):
    return lambda gm, ctx: ctx.phase == phase and run(gm, ctx)


def sin_by_cos(gm, ctx):
    """``cos(x) = sin(x + pi/2)``, and the other way round."""
    shifts = {aten.sin.default: (aten.cos.default, -1), aten.cos.default: (aten.sin.default, 1)}
    for node in [node for node in gm.graph.nodes if node.target in shifts]:
        node.target, sign = shifts[node.target]
        with gm.graph.inserting_before(node):
            moved = gm.graph.call_function(aten.add.Tensor, (node.args[0], sign * torch.pi / 2))
        node.args = (moved,)


SITES = [("pre_grad", "forward"), ("joint", "joint"), ("post_grad", "forward")]
SITES += [("post_grad", "backward"), ("schedule", "forward"), ("schedule", "backward")]


@pytest.mark.usefixtures("no_codegen")
class TestWithoutCodegen:
    @pytest.mark.parametrize(("stage", "phase"), SITES)
    def test_a_wrong_pass_is_caught_at_every_stage(self, stage, phase):
        op = aten.cos.default if phase == "backward" else aten.sin.default
        bad = plugin("bad", Pass("swap", only_in(phase, retarget(op, aten.tanh.default)), stage))
        given = inputs()
        eager = copy.deepcopy(given)
        with pytest.warns(fxgraft.PluginWarning, match="bad.*'swap'.*off by") as warned:
            result, [remark] = step(model, *given, only=[], plugins=[bad], verify=True)
        assert (remark.status, remark.stage, remark.phase) == ("failed", stage, phase)
        assert remark.source == f"{__file__}:{inspect.getsourcelines(model)[1] + 2}"
        assert sum(w.category is fxgraft.PluginWarning for w in warned) == 1
        (expected := model(*eager)).sum().backward()
        torch.testing.assert_close((result, given[1].grad), (expected, eager[1].grad))

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_indices_that_only_the_user_can_supply_reach_every_stage(self, dynamic):
        stages = ("pre_grad", "joint", "post_grad", "schedule")
        good = plugin("good", *(Pass(stage, sin_by_cos, stage) for stage in stages))
        _, remarks = step(model, *inputs(), dynamic=dynamic, only=[], plugins=[good], verify=True)
        assert [remark.status for remark in remarks] == ["applied"] * 6

    def test_a_wrong_gradient_is_caught_before_autograd(self):
        def detach(gm, ctx):
            [node] = gm.graph.find_nodes(op="call_function", target=aten.mul.Tensor)
            with gm.graph.inserting_before(node):
                node.update_arg(1, gm.graph.call_function(aten.detach.default, (node.args[1],)))

        bad = plugin("bad", Pass("detach", detach, "pre_grad"))
        with pytest.warns(fxgraft.PluginWarning, match="the gradient of"):
            step(model, *inputs(), only=[], plugins=[bad], verify=True)

    def test_the_line_is_that_of_the_wrong_edit_among_right_ones(self):
        def several(x):
            x = x.sin()
            x = x.exp()
            return x.cos()

        def edit(gm, ctx):
            sin_by_cos(gm, ctx)
            retarget(aten.exp.default, aten.expm1.default)(gm, ctx)

        bad = plugin("bad", Pass("a", edit))
        with pytest.warns(fxgraft.PluginWarning):
            _, [remark] = step(several, torch.randn(4), only=[], plugins=[bad], verify=True)
        assert remark.source == f"{__file__}:{inspect.getsourcelines(several)[1] + 2}"

    def test_a_subclass_is_checked_by_its_parts_and_its_wrapper_is_said_not_to_be(self):
        stages = ("pre_grad", "joint", "post_grad")
        good = plugin("good", *(Pass(stage, sin_by_cos, stage) for stage in stages))
        x = TwoTensor(torch.randn(4), torch.randn(4)).requires_grad_()
        _, remarks = step(lambda x: x.sin(), x, only=["subclass"], plugins=[good], verify=True)
        assert sum(r.plugin == "good" and r.status == "applied" for r in remarks) >= 3
        assert {r.data["unchecked"] for r in remarks if r.plugin == "fxgraft"} == {"subclass"}

    def test_a_bias_of_zeros_hides_nothing(self):
        bad = plugin("bad", Pass("a", retarget(aten.add.Tensor, aten.sub.Tensor)))
        with pytest.warns(fxgraft.PluginWarning, match="verify found"):
            step(torch.add, torch.randn(4), torch.zeros(4), only=[], plugins=[bad], verify=True)

    def test_a_wrong_change_in_a_body_is_caught(self):
        def branch(x):
            return torch.cond(x.sum() > 0, lambda x: x.sin(), lambda x: x + 1, (x,))

        bad = plugin("bad", Pass("a", retarget(aten.sin.default, aten.cos.default)))
        with pytest.warns(fxgraft.PluginWarning, match="verify found"):
            result, _ = step(branch, torch.ones(4), only=[], plugins=[bad], verify=True)
        torch.testing.assert_close(result, torch.ones(4).sin())

    def test_the_users_tensors_and_draws_are_as_without_it(self):
        stages = ("pre_grad", "joint", "post_grad")
        good = plugin("good", *(Pass(stage, sin_by_cos, stage) for stage in stages))
        outcomes = []
        for verify in (False, True):
            torch.compiler.reset()
            torch.manual_seed(0)
            norm, x, count = torch.nn.BatchNorm1d(4), torch.randn(8, 4), torch.zeros(())
            hooked = []
            norm.weight.register_hook(hooked.append)

            def fn(x, count, norm=norm):
                count.add_(1)
                return F.dropout(norm(x.mul_(2)).sin(), 0.5)

            result, remarks = step(fn, x, count, only=[], plugins=[good], verify=verify)
            assert {remark.status for remark in remarks} == {"applied"}
            outcomes.append((result, x, count, norm.state_dict(), hooked, torch.rand(4)))
        torch.testing.assert_close(*outcomes, rtol=0, atol=0)

    def test_it_adds_no_guard_and_lets_the_inputs_go(self):
        good = plugin("good", Pass("a", sin_by_cos, "joint"), Pass("b", sin_by_cos))
        options = {"only": [], "plugins": [good], "verify": True}
        compiled = torch.compile(
            lambda x: x.sin(), backend="fxgraft", dynamic=True, options=options
        )
        x = torch.randn(5, requires_grad=True)
        compiled(x).sum().backward()
        alive, x = weakref.ref(x), torch.randn(9, requires_grad=True)
        with torch.compiler.set_stance("fail_on_recompile"):
            compiled(x).sum().backward()
        gc.collect()
        assert alive() is None

    @pytest.mark.parametrize(
        "name", ["tied_embedding", "bf16_autocast", "logits_returned", "dynamic_rows", "dpo"]
    )
    def test_chunking_raises_no_false_alarm(self, name):
        module, given = HEADS[name](128, 16, 520)
        _, remarks = step(module, *given, only=["chunking"], **CHUNKED)
        assert [remark.status for remark in remarks] == ["applied"]

    @pytest.mark.parametrize("case", ["bf16", "no valid label", "dropout and mutation"])
    def test_nor_on_awkward_losses(self, case):
        dtype = torch.bfloat16 if case == "bf16" else torch.float32
        x, w = (torch.randn(n, 16, dtype=dtype, requires_grad=True) for n in (128, 520))
        labels = torch.randint(520, (128,)) if case != "no valid label" else torch.full([128], -100)

        def loss(x, w, labels, seen):
            if case == "dropout and mutation":
                seen += 1
                x = F.dropout(x, 0.25)
            return F.cross_entropy(x @ w.T, labels)

        _, remarks = step(loss, x, w, labels, torch.zeros(()), only=["chunking"], **CHUNKED)
        assert [remark.status for remark in remarks] == ["applied"]

    def test_a_wrong_rule_is_blamed_and_not_the_pass_that_trusted_it(self):
        def everything_is_linear(node, scales):
            return next(iter(scales.values())) if node.target is aten.tanh.default else None

        module, given = TRAPS["grad_tanh"](128, 16, 520)
        naive = plugin("naive", propagate_scale=everything_is_linear)
        with pytest.warns(fxgraft.PluginWarning, match="naive.*propagate_scale for aten.tanh"):
            _, remarks = step(module, *given, only=["chunking"], plugins=[naive], **CHUNKED)
        assert (remarks[0].plugin, remarks[0].status) == ("naive", "failed")
        assert (remarks[-1].plugin, remarks[-1].data["strategy"]) == ("chunking", "recompute")


def test_a_verified_chunked_step_gives_eagers_numbers():
    module, given = HEADS["plain_ce"](128, 16, 520)
    eager = copy.deepcopy(module)
    again = plugin("again", Pass("a", retarget(aten.div.Tensor, aten.true_divide.Tensor)))
    loss, remarks = step(module, *given, plugins=[again], **CHUNKED)
    assert {(r.plugin, r.status) for r in remarks} >= {
        ("chunking", "applied"),
        ("again", "applied"),
    }
    assert not any("unchecked" in remark.data for remark in remarks)
    (expected := eager(*given)).backward()
    torch.testing.assert_close((loss, module.proj.weight.grad), (expected, eager.proj.weight.grad))


@pytest.mark.usefixtures("graph_caches")
def test_a_wrong_backward_stays_rolled_back_on_a_cache_hit(tmp_path):
    wrong = only_in("backward", retarget(aten.cos.default, aten.tanh.default))
    options = {"only": [], "plugins": [plugin("bad", Pass("a", wrong))], "verify": True}
    folder = tmp_path / uuid.uuid4().hex  # in the key, so the first compile misses
    for cached, advice in ((False, "Replay it with"), (True, "is gone")):
        torch.compiler.reset()
        x = torch.randn(4, requires_grad=True)
        with pytest.warns(fxgraft.PluginWarning, match=f"(?s)verify found.*{advice}"):
            _, [remark] = step(lambda x: x.sin(), x, reproducer_dir=folder, **options)
        assert remark.cached == cached
        torch.testing.assert_close(x.grad, x.cos())
        Path(remark.data["reproducer"]).unlink(missing_ok=True)


@pytest.mark.gpu(real="tensors on the device, which verify runs on")
def test_gradients_are_checked_on_the_thread_that_holds_the_compile_lock():
    """On autograd's thread for a GPU, an op that compiles a kernel would wait for that lock."""
    seen = set()

    @torch.library.custom_op("verify_tests::noting_its_thread", mutates_args=())
    def noting(x: torch.Tensor) -> torch.Tensor:
        seen.add((threading.get_ident(), torch.autograd.is_multithreading_enabled()))
        return x.clone()

    @torch.library.custom_op("verify_tests::noted_in_its_backward", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    for op in (noting, noted):
        op.register_fake(torch.empty_like)
    noted.register_autograd(lambda ctx, gradient: noting(gradient))
    options = {"verify": True, "plugins": [plugin("good", Pass("a", sin_by_cos, "pre_grad"))]}
    call = torch.compile(lambda x: noted(x).sin(), backend="fxgraft", options=options)
    call(torch.randn(8, requires_grad=True))
    assert seen == {(threading.get_ident(), False)}
