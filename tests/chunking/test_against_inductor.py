"""With default options: never more memory than Inductor, a true claim, and no needless matmul."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import fxgraft
from cases.loss_heads import HEADS
from fxgraft.measure import MIB, peak_memory
from fxgraft.testing import Host, plugin
from support.losses import OPTIONS, assert_same, matmul_flops, strategies

pytestmark = pytest.mark.filterwarnings("error:fxgraft runs a chunked loss unfused")


def head(rows, width, vocabulary, dtype=torch.float32, requires_grad=True):
    x, weight = torch.randn(*rows, width), torch.randn(vocabulary, width) / width**0.5
    leaves = [t.to(dtype).requires_grad_(requires_grad) for t in (x, weight)]
    return *leaves, torch.randint(vocabulary, rows)


def cross_entropy(x, weight, labels, bias=None):
    return F.cross_entropy(F.linear(x, weight, bias).float(), labels)


def step(fn, inputs, upstream=-2.5):
    outputs = fn(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    leaves = [t for t in inputs if t.requires_grad]
    if not leaves:
        return outputs
    return outputs, torch.autograd.grad(outputs[0], leaves, torch.full_like(outputs[0], upstream))


class Outcome(NamedTuple):
    peak: int
    flops: int
    report: fxgraft.Report


def both(fn, inputs, tolerance=2e-5, around=lambda call: call, **how):
    """Inductor's outcome and ours, after checking our values, our peak and our claim."""
    outcomes = []
    for backend in ("inductor", "fxgraft"):
        call = around(torch.compile(fn, backend=backend, **how))
        with fxgraft.record() as report:
            found = step(call, inputs)
        run = lambda call=call: step(call, inputs)  # noqa: E731
        outcomes.append(Outcome(peak_memory(run), matmul_flops(run), report))
    assert_same(found, step(around(fn), inputs), tolerance)
    theirs, ours = outcomes
    assert ours.peak <= 1.001 * theirs.peak
    return theirs, ours


def assert_true_claim(theirs, ours):
    claimed = sum(remark.data.get("saved_bytes", 0) for remark in ours.report.remarks)
    assert claimed == pytest.approx(theirs.peak - ours.peak, abs=0.1 * theirs.peak)


def test_16_bit_weights_with_twice_as_many_rows_as_width_still_save():
    theirs, ours = both(cross_entropy, head((256,), 128, 65536, torch.bfloat16), 1e-2)
    assert_true_claim(theirs, ours)


@pytest.mark.thorough
def test_a_wide_16_bit_head_takes_at_most_085_of_inductors_memory():
    theirs, ours = both(cross_entropy, head((1024,), 512, 16032, torch.bfloat16), 1e-2)
    assert ours.peak <= 0.85 * theirs.peak and strategies(ours.report) == ["deferred scale"]
    assert_true_claim(theirs, ours)


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "expected"),
    [
        (4096, 4096, torch.bfloat16, []),
        (8192, 4096, torch.bfloat16, ["deferred scale"]),
        (4096, 4096, torch.float32, ["deferred scale"]),
        (2048, 4096, torch.float32, ["recompute"]),
        (128, 4096, torch.float32, []),
    ],
)
def test_the_strategy_follows_the_ratio_of_rows_to_width(rows, width, dtype, expected):
    def stop(gm, ctx):
        raise fxgraft.CompileError("it need not run")

    x, weight = (torch.empty(n, width, dtype=dtype, requires_grad=True) for n in (rows, 128256))
    host = Host("chunking", plugin("stop", fxgraft.Pass("stop", stop, "joint", after=["chunking"])))
    with fxgraft.record() as report, pytest.raises(Exception, match="need not run"):
        host.compile(cross_entropy)(x, weight, torch.zeros(rows).long())
    assert strategies(report) == expected
    assert expected or f"with {rows} rows" in report.remarks[0].message


def test_a_biased_head_holds_one_chunk_and_claims_what_it_saves():
    inputs = *head((512,), 16, 100_000), torch.randn(100_000, requires_grad=True)
    theirs, ours = both(cross_entropy, inputs)
    assert ours.peak <= 0.35 * theirs.peak
    assert_true_claim(theirs, ours)


@pytest.mark.parametrize(
    "name",
    [
        "logits_returned",
        *(
            pytest.param(name, marks=pytest.mark.thorough)
            for name in ("dpo", "shifted_logits", "label_smoothing", "hf_llama", "bf16_autocast")
        ),
    ],
)
def test_the_claimed_saving_is_the_measured_one(name):
    module, inputs = HEADS[name](1024, 32, 8208)
    leaves = [*module.parameters()]
    outcomes = both(lambda *all_: module(*all_[len(leaves) :]), (*leaves, *inputs), 3e-2)
    assert_true_claim(*outcomes)


def next_token(h, weight, labels):
    z = (h @ weight.T)[:, -1].float()
    return z.log_softmax(-1), z.argmax(-1), z.topk(5).values, z


@pytest.mark.parametrize(
    ("dtype", "training"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
def test_next_token_scores_are_sliced_before_their_matmul(dtype, training):
    theirs, ours = both(next_token, head((4, 256), 16, 8192, dtype, training), 1e-4)
    assert ours.peak <= 0.3 * theirs.peak and ours.flops * 256 == theirs.flops
    assert_true_claim(theirs, ours)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "pick",
    [
        lambda z: z[:, -3:],
        lambda z: z.float()[1, ::4, :],
        lambda z: z.flatten(0, 1)[5:9],
        lambda z: z[:2, 0].double(),
        lambda z: z[:, -1, :7],
    ],
)
def test_any_small_slice_of_the_rows_moves_ahead_of_the_matmul(pick, dynamic):
    def fn(h, weight, labels, bias):
        return pick(F.linear(h, weight, bias)).logsumexp(-1).square().sum()

    call = Host(options=OPTIONS).compile(fn, dynamic=dynamic)
    with fxgraft.record() as report:
        for length in (16, 21) if dynamic else (16,):
            inputs = *head((4, length), 8, 136), torch.randn(136, requires_grad=True)
            assert_same(step(call, inputs), step(fn, inputs))
    assert strategies(report)[0] == "slice first"


def test_a_hidden_layer_with_a_statistic_gets_no_extra_matmul():
    def fn(x, weight, labels):
        z = F.gelu(x @ weight.T)
        return z, z.abs().mean()

    theirs, ours = both(fn, head((2048,), 16, 4096))
    assert ours.flops == theirs.flops and "hidden layer" in ours.report.remarks[0].message


def test_eight_small_losses_hold_no_weight_gradient_each():
    def eight_times(call):
        return lambda x, w, y: sum(call(a, w, b) for a, b in zip(x.clone(), y))

    both(cross_entropy, head((8, 32), 256, 8192), around=eight_times, dynamic=True)


def test_a_dynamic_graph_is_planned_again_only_where_the_answer_changes():
    call, found = Host("chunking").compile(cross_entropy, dynamic=True), []
    counters.clear()
    for rows in (20, 40, 2000, 1100, 5000, 12):
        with fxgraft.record() as report:
            inputs = head((rows,), 128, 4096)
            assert_same(step(call, inputs), step(cross_entropy, inputs))
        found.append([remark.status for remark in report.remarks])
    assert found == [["declined"], [], ["applied"], [], [], []]
    assert counters["stats"]["unique_graphs"] == 1


def test_a_cached_choice_for_other_sizes_is_not_taken(graph_caches):
    def statuses(rows):
        torch.compiler.reset()
        with fxgraft.record() as report:
            step(torch.compile(cross_entropy, **how), head((rows,), 128, 4096))
        return [remark.status for remark in report.remarks if remark.plugin == "chunking"]

    how = {"backend": "fxgraft", "dynamic": True}
    assert [*map(statuses, (2000, 20, 2000))] == [["applied"], ["declined"], ["applied"]]


def test_a_range_that_the_user_has_promised_gets_no_guard():
    inputs = head((2000,), 128, 4096)
    for tensor in inputs[::2]:
        torch._dynamo.mark_dynamic(tensor, 0, min=2, max=4096)
    with fxgraft.record() as report:
        assert_same(
            step(Host("chunking").compile(cross_entropy), inputs), step(cross_entropy, inputs)
        )
    assert strategies(report) == ["deferred scale"]


def checkpointed(call, **how):
    return lambda *inputs: checkpoint(call, *inputs, use_reentrant=False, **how)


@pytest.mark.seam
def test_a_checkpoint_around_the_compiled_loss_takes_four_matmuls():
    theirs, ours = both(cross_entropy, head((1024,), 16, 8192), around=checkpointed)
    assert ours.flops == theirs.flops == 4 * 2 * 1024 * 16 * 8192 and strategies(ours.report)


def test_a_selective_checkpoint_that_saves_the_loop_gets_its_gradients():
    def contexts():
        return create_selective_checkpoint_contexts(
            lambda ctx, op, *args, **kwargs: (
                CheckpointPolicy.MUST_SAVE
                if "loop" in str(op)
                else CheckpointPolicy.PREFER_RECOMPUTE
            ),
            allow_cache_entry_mutation=True,
        )

    inputs = head((64,), 8, 136)
    call = checkpointed(Host(options=OPTIONS).compile(cross_entropy), context_fn=contexts)
    assert_same(step(call, inputs), step(cross_entropy, inputs))


@pytest.mark.parametrize("budget", [0.0, 0.3])
def test_a_memory_budget_takes_no_more_matmuls_than_under_inductor(budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        theirs, ours = both(cross_entropy, head((1024,), 16, 8192))
    assert ours.flops <= theirs.flops and ours.peak <= 12 * MIB
