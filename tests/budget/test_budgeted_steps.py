"""A step under ``budget.peak``: eager's values, and a measured peak within the budget."""

import logging

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed import _functional_collectives as functional_collectives
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint

import fxgraft
from cases.trained_models import MODELS
from fxgraft import graph
from fxgraft.graph.kernels import kernels_of
from fxgraft.inductor.draws import is_seeded
from fxgraft.measure import MIB, peak_memory
from fxgraft.testing import plugin
from support.losses import assert_same

aten = torch.ops.aten
LAYERS, ROWS, WIDTH = 6, 2048, 32


def layers(extra=lambda: torch.nn.Identity()):
    def block():
        up, down = torch.nn.Linear(WIDTH, 4 * WIDTH), torch.nn.Linear(4 * WIDTH, WIDTH)
        return torch.nn.Sequential(up, torch.nn.GELU(), down, extra())

    return torch.nn.Sequential(*(block() for _ in range(LAYERS)))


def training(model, peak=None, **options):
    """A function of the input that returns the loss and the gradients."""

    def loss(x):
        for block in model:
            x = x + block(x)
        return x.square().mean()

    if peak is not None:
        torch.compiler.reset()
        options |= {"budget.peak": peak, "on_error": "raise"}
        dynamic = options.pop("dynamic", None)
        loss = torch.compile(loss, backend="fxgraft", options=options, dynamic=dynamic)
    return lambda x: (result := loss(x), torch.autograd.grad(result, [*model.parameters()]))


def plan_of(report):
    return next(remark.data for remark in report.remarks if "peak_bytes" in remark.data)


def test_the_measured_peak_fits_the_budget_and_falls_with_it():
    model, x, peaks = layers(), torch.randn(ROWS, WIDTH), []
    expected = training(model)(x)
    for budget in (10 * MIB, 5 * MIB):
        step = training(model, budget)
        assert_same(step(x), expected)
        peaks.append(peak_memory(lambda: step(x)))  # noqa: B023
        assert peaks[-1] <= budget
    assert peaks[1] < peaks[0] < peak_memory(lambda: training(model)(x))


def test_no_plan_grows_as_the_budget_falls(no_codegen):
    model, x, plans = layers(), torch.randn(ROWS, WIDTH), []
    for share in ("100%", "70%", "45%", "min"):
        with fxgraft.record() as report:
            training(model, share)(x)
        plans.append(plan_of(report))
    peaks, times = ([plan[key] for plan in plans] for key in ("peak_bytes", "seconds"))
    assert peaks == sorted(peaks, reverse=True) and times[0] < times[-1]
    assert all(plan["peak_bytes"] <= plan["budget_bytes"] for plan in plans[:-1])


def test_if_nothing_fits_the_smallest_plan_runs_and_says_what_it_needs(no_codegen, caplog):
    model, x = layers(), torch.randn(ROWS, WIDTH)
    with fxgraft.record() as report, caplog.at_level(logging.WARNING, "fxgraft"):
        assert_same(training(model, "3KiB")(x), training(model)(x))
    [remark] = [remark for remark in report.remarks if "needed_bytes" in remark.data]
    assert f"[{ROWS}, {WIDTH}] from" in remark.message and caplog.text.count("nothing fits") == 1


def test_the_smallest_plan_takes_no_smaller_tiles_than_its_peak_needs():
    """The weight's gradient is most of this peak."""
    x, labels = torch.randn(256, 4096), torch.randint(8192, (256,))
    weight = torch.randn(8192, 4096, requires_grad=True)
    options = {"budget.peak": "min", "on_error": "raise"}
    with fxgraft.record() as report:
        loss = lambda: F.cross_entropy(x @ weight.T, labels)  # noqa: E731
        torch.compile(loss, backend="fxgraft", options=options)()
    [chunks] = [remark.data for remark in report.remarks if "chunk_rows" in remark.data]
    assert chunks["chunk_rows"] >= 32
    assert plan_of(report)["peak_bytes"] < 1.05 * weight.nbytes


def test_dropout_and_batch_norm_give_eagers_values():
    def run(peak, **options):
        torch.manual_seed(0)
        model = layers(lambda: torch.nn.Sequential(torch.nn.BatchNorm1d(WIDTH), torch.nn.Dropout()))
        loss, gradients = training(model[:2], peak, **options)(torch.randn(ROWS, WIDTH))
        return loss, gradients, [*model.buffers()]

    with fxgraft.record() as report:
        actual = run("min", inductor={"fallback_random": True}, disable=["layers"])
    torch.testing.assert_close(actual, run(None), atol=1e-5, rtol=1e-3)
    assert plan_of(report)["recomputed"]


def test_a_whole_step_graph_fits_too():
    model, x = layers(), torch.randn(ROWS, WIDTH)

    def whole(x):
        loss, gradients = training(model)(x)
        return loss.detach(), gradients

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        options = {"budget.peak": "6MiB", "on_error": "raise"}
        step = torch.compile(whole, backend="fxgraft", fullgraph=True, options=options)
        assert_same(step(x), whole(x))
        assert peak_memory(lambda: step(x)) <= 6 * MIB


def in_bf16(saved):
    def offer(node):
        def cast(dtype):
            return lambda editor, value: editor.cast(value, dtype)

        def apply():
            graph.save_as(node, cast(torch.bfloat16), cast(torch.float32))

        return fxgraft.Offer("compress", [node], graph.nbytes(node) // 2, 1e-7, apply)

    return [offer(n) for n in saved if graph.is_tensor(n) and graph.value(n).dtype == torch.float32]


def test_a_third_party_may_offer_to_save_in_bf16():
    model, x = layers(), torch.randn(ROWS, WIDTH)
    plugins = [plugin("halves", memory_offers=in_bf16)]
    step = training(model, 10 * MIB, plugins=plugins, disable=["remat", "chunking"])
    with fxgraft.record() as report:
        assert_same(step(x), training(model)(x), 1e-2)
    assert "halves's offers to compress" in str(report)
    assert peak_memory(lambda: step(x)) <= 10 * MIB


def test_a_policy_is_asked_in_ordinary_training(no_codegen):
    def everything(node):
        return CheckpointPolicy.MUST_RECOMPUTE

    def saved_bytes(**options):
        sizes, loss = [], lambda x: F.gelu(F.gelu(x @ weight) @ weight.T).sum()
        torch.compiler.reset()
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: sizes.append(t.nbytes) or t, lambda t: t
        ):
            result = torch.compile(loss, backend="fxgraft", options=options)(x)
        assert_same(torch.autograd.grad(result, weight), torch.autograd.grad(loss(x), weight))
        return sum(sizes)

    x, weight = torch.randn(256, 8), torch.randn(8, 64, requires_grad=True)
    least = saved_bytes(plugins=[plugin("all", checkpoint_policy=everything)])
    assert least < x.nbytes * 2 < saved_bytes()


@pytest.mark.parametrize("peak", ["0", "lots", "0%", "-5%"])
def test_a_bad_budget_is_refused(peak):
    with pytest.raises(fxgraft.OptionError, match="budget"):
        fxgraft.inductor_config({"budget.peak": peak})


def test_a_convolution_with_pooling_takes_no_more_than_its_plan():
    def block(channels):
        return (
            torch.nn.Conv2d(channels, 16, 3, padding=1),
            torch.nn.BatchNorm2d(16),
            torch.nn.ReLU(),
        )

    model = torch.nn.Sequential(*block(3), torch.nn.MaxPool2d(3, 2, 1), *block(16))
    x, options = torch.randn(16, 3, 64, 64), {"budget.peak": "min", "on_error": "raise"}
    loss = lambda: model(x).square().mean()  # noqa: E731
    compiled = torch.compile(loss, backend="fxgraft", options=options)

    def step(loss):
        return torch.autograd.grad(loss(), [model[0].weight, model[4].weight])

    with fxgraft.record() as report:
        assert_same(step(compiled), step(loss), 1e-3)
    assert peak_memory(lambda: step(compiled)) <= plan_of(report)["peak_bytes"]


@pytest.mark.thorough
def test_a_convnext_in_parts_stays_within_its_plan():
    model, batch = MODELS["convnext"](layers=1)
    loss = lambda: model(**batch).loss  # noqa: E731
    options = {"budget.peak": "min", "on_error": "raise"}
    compiled = torch.compile(loss, backend="fxgraft", options=options)

    def step(loss):
        return torch.autograd.grad(loss(), [*model.parameters()])

    with fxgraft.record() as report:
        assert_same(step(compiled), step(loss), 1e-3)
    assert any("parts" in remark.data for remark in report.remarks)
    assert peak_memory(lambda: step(compiled)) <= plan_of(report)["peak_bytes"]


def test_a_users_checkpoint_and_a_changed_input_give_eagers_values(no_codegen):
    model, recomputed = layers(), []

    def loss(x, total):
        for index, block in enumerate(model):
            x = x + (checkpoint(block, x, use_reentrant=False) if index % 2 else block(x))
            x = x * (1 + total.clone() / 100)
            total += 1
        return x.square().mean()

    def run(loss):
        result = loss(x, total := torch.zeros(WIDTH))
        return result, total, torch.autograd.grad(result, [*model.parameters()])

    def count(gm, ctx):
        products = [n for n in gm.graph.nodes if n.target is aten.addmm.default]
        recomputed.extend([len(products)] * (ctx.phase == "backward"))

    x, counter = torch.randn(ROWS, WIDTH), plugin("count", fxgraft.Pass("count", count))
    for peak in ("1GiB", "min"):
        torch.compiler.reset()
        options = {"budget.peak": peak, "on_error": "raise", "plugins": [counter]}
        assert_same(run(torch.compile(loss, backend="fxgraft", options=options)), run(loss))
    assert recomputed[0] == LAYERS // 2  # with room to spare, the checkpoints still recompute


def test_a_collective_runs_once_whatever_the_budget(no_codegen):
    model, seen = layers(), {}

    def loss(x):
        for block in model:
            x = x + functional_collectives.all_reduce(x.detach(), "sum", dist.group.WORLD) * block(
                x
            )
        return x.square().mean()

    def count(gm, ctx):
        seen[ctx.phase] = [*map(graph.collective_kind, gm.graph.nodes)].count("all_reduce")

    options = {"budget.peak": "min", "on_error": "raise"}
    options["plugins"] = [plugin("count", fxgraft.Pass("count", count))]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        x, compiled = (
            torch.randn(ROWS, WIDTH),
            torch.compile(loss, backend="fxgraft", options=options),
        )
        assert_same(*(torch.autograd.grad(f(x), [*model.parameters()]) for f in (compiled, loss)))
    finally:
        dist.destroy_process_group()
    assert seen == {"forward": LAYERS, "backward": 0}


def test_a_dropout_mask_is_drawn_once_for_all_its_readers(no_codegen):
    model, draws = layers(lambda: torch.nn.Dropout(0.5)), {}

    def count(gm, ctx):
        draws[ctx.phase] = sum(map(is_seeded, gm.graph.nodes))

    counter = plugin("count", fxgraft.Pass("count", count, after=("budget",)))
    training(model, "min", plugins=[counter])(torch.randn(ROWS, WIDTH))
    assert draws["forward"] == LAYERS and draws["backward"] <= LAYERS


def test_a_lookup_that_is_broadcast_gets_a_kernel_of_its_own():
    def scores(x, segments, positions):
        return (x * (segments[positions][:, None] == segments[None])).sum(1)

    gm = make_fx(scores)(torch.randn(64, 64), torch.arange(64), torch.arange(64))
    kernels = [kernel.node.target for kernel in kernels_of([*gm.graph.nodes], "planned")]
    assert kernels == [aten.index.Tensor, aten.sum.dim_IntList, "output"]
