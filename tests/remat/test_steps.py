"""Whole steps through torch.compile: eager's gradients, in at most eager's memory."""

import copy
import re
import uuid
from functools import partial

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fxgraft
from cases.whole_steps import Attention, Mlp, Stack, Transformer, gradients_step, training_step
from fxgraft.measure import peak_memory
from fxgraft.testing import plugin

WIDTH = 32


def compiled(step, **options):
    options = {"on_error": "raise"} | options
    return torch.compile(step, backend="fxgraft", fullgraph=True, options=options)


def seeded(run, *inputs):
    torch.manual_seed(1)
    return run(*inputs)


def assert_as_eager(step, *inputs, same_draws=True, **options):
    ours = compiled(step, **options)
    ours(*inputs)
    if same_draws:
        result, expected = seeded(ours, *inputs), seeded(step, *inputs)
        torch.testing.assert_close(result, expected, atol=1e-5, rtol=1e-3)
    peaks = [peak_memory(partial(run, *inputs), str(inputs[0].device)) for run in (ours, step)]
    assert peaks[0] <= peaks[1]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("block", "microbatches", "options"),
    [
        pytest.param(Mlp, 1, {}, id="mlp", marks=pytest.mark.thorough),
        pytest.param(
            partial(Mlp, dropout=0.1),
            1,
            {"same_draws": False},
            id="dropout",
            marks=pytest.mark.thorough,
        ),
        pytest.param(
            partial(Mlp, dropout=0.1),
            1,
            {"inductor.fallback_random": True},
            id="eager dropout",
            marks=pytest.mark.thorough,
        ),
        pytest.param(Attention, 1, {}, id="attention", marks=pytest.mark.thorough),
        pytest.param(Mlp, 2, {}, id="two microbatches"),
        pytest.param(Mlp, 3, {}, id="three microbatches", marks=pytest.mark.thorough),
    ],
)
def test_twelve_blocks(block, microbatches, options):
    step = gradients_step(Stack(block(64) for _ in range(12)), microbatches)
    x = torch.randn(6, 64, 64)
    torch.set_default_device(None)  # under one, Dynamo does not trace backward()
    assert_as_eager(step, x, **options)


@pytest.mark.seam
def test_a_selective_checkpoint_that_saves_its_matmuls():
    keep = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
    step = gradients_step(Stack((Mlp(WIDTH) for _ in range(4)), context_fn=keep))
    x = torch.randn(2, 128, WIDTH)
    _, (code,) = run_and_get_code(compiled(step), x)
    assert code.count("extern_kernels.addmm(") == 8
    assert_as_eager(step, x)


@pytest.mark.thorough
def test_gradients_that_add_to_existing_ones_are_not_all_held():
    model, x = Stack(Mlp(WIDTH) for _ in range(6)), torch.randn(16, WIDTH)
    twin = copy.deepcopy(model)

    def step(model):
        model(x).square().mean().backward()

    ours, eager = partial(compiled(step), model), partial(step, twin)
    step(model), eager(), ours(), eager()
    assert peak_memory(ours) <= peak_memory(eager)
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, twin)))


@pytest.mark.thorough
def test_two_backward_calls_in_a_row_each_recompute():
    model = Stack(Mlp(WIDTH) for _ in range(4))
    parameters = list(model.parameters())

    def step(x):
        y = model(x)
        first, second = y.square().mean(), y.mean()
        return (
            torch.autograd.grad(first, parameters, retain_graph=True),
            torch.autograd.grad(second, parameters),
        )

    assert_as_eager(step, torch.randn(2, 128, WIDTH))


def test_a_gradient_penalty():
    weights = [(torch.randn(8, 8) / 3).requires_grad_() for _ in range(2)]

    def step(x):
        y = x
        for weight in weights:
            y = checkpoint(lambda y, w: (y @ w).tanh().sin(), y, weight, use_reentrant=False)
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(y.mean() + slope.square().sum(), weights)

    x = torch.randn(4, 8, requires_grad=True)
    with fxgraft.record() as report:
        torch.testing.assert_close(compiled(step)(x), step(x))
    assert any(remark.data.get("recomputed") for remark in report.remarks)


@pytest.mark.thorough
def test_an_auxiliary_loss_on_each_block_does_not_recompute_all_at_once():
    blocks = [Mlp(WIDTH) for _ in range(8)]
    parameters = [parameter for block in blocks for parameter in block.parameters()]

    def with_score(block, x):
        y = block(x)
        return y, y.sum(-1)

    def step(x):
        scores = []
        for block in blocks:
            x, score = checkpoint(with_score, block, x, use_reentrant=False)
            scores.append(score)
        return torch.autograd.grad(sum(score.square().mean() for score in scores), parameters)

    assert_as_eager(step, torch.randn(2, 128, WIDTH) / 10)


def test_running_statistics_and_an_in_place_op_in_a_checkpoint_apply_once():
    block = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.ReLU(True))
    twin, x = copy.deepcopy(block), torch.randn(16, 8)
    result = compiled(gradients_step(Stack([block])))(x)
    torch.testing.assert_close(result, gradients_step(twin)(x))
    torch.testing.assert_close(block.state_dict(), twin.state_dict())


def annotated_step(weights):
    def block(x, weight):
        return (x @ weight).sin().exp().cos() * 2

    def step(x):
        for weight in weights:
            x = checkpoint(block, x, weight, use_reentrant=False)
        loss = x.sum()
        with torch.fx.traceback.annotate({"phase": "backward"}):
            return loss.detach(), torch.autograd.grad(loss, weights)

    return step


def kernels(code):
    """The generated calls in order: "k" for a fused kernel, "m" for a matmul."""
    calls = re.findall(r"^ +(cpp_fused|extern_kernels)", code, re.MULTILINE)
    return "".join("k" if call == "cpp_fused" else "m" for call in calls)


def test_each_recomputation_stays_late_and_fuses_with_its_backward():
    step = annotated_step([torch.randn(16, 16, requires_grad=True) for _ in range(3)])
    run = compiled(step, **{"remat.strict": True})
    _, (code,) = run_and_get_code(run, torch.randn(64, 16))
    assert kernels(code) == "mk" * 3 + "mkmm" * 2 + "mkm"


def test_pins_leave_alone_what_another_pass_has_moved_and_pinned():
    from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering

    def prefetch(gm, ctx):
        products = gm.graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
        first, *_, last = [node for node in products if "_recomputed" in node.name]
        first.prepend(last)
        preserve_node_ordering(gm.graph, {first: [last]})

    step = annotated_step([(torch.randn(16, 16) / 4).requires_grad_() for _ in range(3)])
    other = plugin("other", fxgraft.Pass("prefetch", prefetch, stage="schedule"))
    x = torch.randn(64, 16)
    result, (code,) = run_and_get_code(compiled(step, plugins=[other]), x)
    torch.testing.assert_close(result, step(x), atol=1e-3, rtol=1e-3)
    assert kernels(code) == "mk" * 3 + "m" + "mkmm" * 2 + "km"


def test_a_cached_step_keeps_its_draws_and_its_remarks(graph_caches):
    model = Stack([Mlp(WIDTH, dropout=uuid.uuid4().int % 10**9 / 4e9 + 0.1)])
    step, x = gradients_step(model), torch.randn(2, 128, WIDTH)
    for cached in (False, True):
        torch.compiler.reset()
        with fxgraft.record() as report:
            result = seeded(compiled(step, **{"inductor.fallback_random": True}), x)
        torch.testing.assert_close(result, seeded(step, x))
        assert {r.cached for r in report.remarks if r.plugin == "remat"} == {cached}


@pytest.mark.thorough
def test_a_transformer_step_trains_as_eager_and_chunking_cuts_its_loss():
    vocabulary, rows = 4096, 512
    model = Transformer(vocabulary, WIDTH, depth=2)
    inputs = torch.randint(vocabulary, (2, 4, rows // 4)).unbind()
    models = [model, copy.deepcopy(model), copy.deepcopy(model)]
    eager, alone, chunked = map(training_step, models)
    alone = compiled(alone, only=["remat"])
    chunked = compiled(chunked, **{"chunking.chunk_bytes": "1MiB"})
    runs = [partial(step, *inputs) for step in (eager, alone, chunked)]
    losses = [run() for run in runs]
    peaks = [peak_memory(run) for run in runs]
    for loss, trained in zip(losses[1:], models[1:]):
        torch.testing.assert_close((loss, trained.state_dict()), (losses[0], model.state_dict()))
    assert peaks[2] < rows * vocabulary * 4 < peaks[1] <= peaks[0]
