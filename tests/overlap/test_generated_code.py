"""Through ``torch.compile``: the order survives Inductor, and so do values, fusion and the cap."""

import uuid

import pytest
import torch
from torch._inductor.fx_passes.control_dependencies import preserve_node_ordering
from torch._inductor.utils import run_and_get_code
from torch.utils._ordered_set import OrderedSet

import fxgraft
from cases.slow_link import ShardedMatmul, SlowLink, exchanged, gathered, ops, reduced, scattered
from fxgraft.measure import peak_memory
from fxgraft.regions import Region
from fxgraft.testing import plugin
from support.overlap import calls_in, generated

aten = torch.ops.aten


@pytest.fixture(autouse=True)
def strict_link(monkeypatch):
    monkeypatch.setattr(SlowLink, "strict", True)


def layers(h, shards):
    for shard in shards:
        h = torch.relu(h @ gathered(shard))
    return h


def layer_inputs(count=4, rows=64):
    return torch.randn(rows, 256), [torch.randn(128, 256) / 16 for _ in range(count)]


def without_kernels(calls):
    return [call for call in calls if not call.startswith("cpp_fused")]


def in_flight(calls):
    """For each kernel, its name and how many transfers are under way."""
    count, seen = 0, []
    for call in calls:
        if call == "wait":
            count -= 1
        elif call in ("all_gather", "reduce_scatter", "all_reduce", "all_to_all"):
            count += 1
        else:
            seen.append((call, count))
    return seen


@pytest.mark.seam
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_prefetch_survives_into_the_generated_code(dynamic):
    inputs = layer_inputs()
    result, (calls,), (remark,) = generated(layers, *inputs, dynamic=dynamic)
    torch.testing.assert_close(result, layers(*inputs))
    assert remark.status == "applied"
    assert in_flight(without_kernels(calls)) == [("mm", 1)] * 3 + [("mm", 0)]


def test_inductor_alone_hides_nothing():
    _, (calls,), _ = generated(layers, *layer_inputs(), options={"disable": ["overlap"]})
    assert in_flight(without_kernels(calls)) == [("mm", 0)] * 4


def test_a_prefetch_takes_only_the_room_that_a_budget_leaves(monkeypatch):
    monkeypatch.setattr(SlowLink, "strict", False)
    inputs, weight = layer_inputs(), 256 * 256 * 4

    def run(budget):
        result, (*_, calls), remarks = generated(layers, *inputs, options={"budget.peak": budget})
        compiled = torch.compile(layers, backend="fxgraft", options={"budget.peak": budget})
        torch.testing.assert_close(compiled(*inputs), result)
        assert peak_memory(lambda: compiled(*inputs)) <= budget
        [figures] = [remark.data for remark in remarks if remark.plugin == "overlap"]
        return max(count for _, count in in_flight(without_kernels(calls))), figures

    assert run(4 * weight)[0] == 1
    ahead, figures = run(int(1.75 * weight))
    assert ahead == 0 and figures["extra_bytes"] <= figures["max_extra_bytes"] < weight


def test_measured_memory_stays_under_the_cap(monkeypatch):
    monkeypatch.setattr(SlowLink, "strict", False)
    inputs, weight = layer_inputs(count=6, rows=256), 256 * 256 * 4

    def long_start(h, shards):
        for _ in range(8):
            h = h @ h
        for shard in shards:
            h = h @ gathered(shard)
        return h

    def peak(**options):
        torch.compiler.reset()
        options = {
            "overlap.latency_us": 0,
            "overlap.tflops": 0.1,
            "overlap.bandwidth_gb_s": 0.15,
        } | options
        compiled = torch.compile(long_start, backend="fxgraft", options=options)
        compiled(*inputs)
        return peak_memory(lambda: compiled(*inputs))

    plain = peak(disable=["overlap"])
    none, one, any_ = (peak(**{"overlap.max_extra_bytes": n * weight}) for n in (0, 1, 100))
    assert none <= plain
    assert none < one <= none + weight < any_


def test_a_training_step_hides_gathers_and_scatters():
    def loss(h, shards):
        for shard in shards:
            h = torch.relu(ShardedMatmul.apply(h, shard))
        return h.sum()

    h, shards = layer_inputs(count=3)
    shards = [shard.requires_grad_() for shard in shards]
    compiled = torch.compile(loss, backend="fxgraft", options={"on_error": "raise"})
    grads, codes = run_and_get_code(lambda: torch.autograd.grad(compiled(h, shards), shards))
    torch.testing.assert_close(grads, torch.autograd.grad(loss(h, shards), shards))
    backward = in_flight(without_kernels(calls_in(codes[1])))
    assert [count > 0 for _, count in backward] == [False, True, True, True, True]


@pytest.mark.parametrize("collective", [scattered, reduced, exchanged])
def test_a_late_wait_survives_into_the_generated_code(collective):
    def fn(x, w):
        return collective(x @ x) @ x, w @ w

    inputs = torch.randn(64, 64), torch.randn(64, 64)
    result, (calls,), _ = generated(fn, *inputs)
    torch.testing.assert_close(result, fn(*inputs))
    # No kernel is generated: the all-reduce is still made in place.
    assert in_flight(calls) == [("mm", 0), ("mm", 1), ("mm", 0)]


def test_pointwise_regions_hide_a_transfer_and_stay_whole():
    def fn(x, w, part):
        total = reduced(part) @ w
        return total, torch.softmax(x.sin().cos(), -1).log()

    inputs = torch.randn(256, 256), torch.randn(64, 64), torch.randn(64, 64)
    _, (plain,), _ = generated(fn, *inputs, options={"disable": ["overlap"]})
    result, (calls,), _ = generated(fn, *inputs)
    torch.testing.assert_close(result, fn(*inputs))
    (hider,) = [name for name, count in in_flight(calls) if count]
    assert all(op in hider for op in ("sin", "cos", "softmax", "log"))
    assert sum("sin" in name or "log" in name for name in calls) == 1
    assert len(calls) <= len(plain) + 1


@pytest.mark.thorough
def test_pinning_adds_no_kernel_to_layers_with_norms_and_residuals():
    def fn(h, shards):
        for shard in shards:
            normed = torch.nn.functional.layer_norm(h, [256])
            h = h + torch.nn.functional.gelu(normed @ gathered(shard))
        return h

    inputs = layer_inputs(count=3)
    _, (plain,), _ = generated(fn, *inputs, options={"disable": ["overlap"]})
    result, (calls,), (remark,) = generated(fn, *inputs)
    torch.testing.assert_close(result, fn(*inputs), rtol=1e-4, atol=1e-4)
    assert remark.status == "applied"
    assert sorted(calls) == sorted(plain)


@pytest.mark.thorough
def test_a_large_kernel_is_not_cut_in_two_to_hide_a_small_transfer():
    def fn(x, scale):
        return x.sin().cos() * reduced(scale.sum())

    _, (calls,), (remark,) = generated(fn, torch.randn(1024, 1024), torch.randn(4))
    assert remark.status == "declined"
    assert any("sin" in name and "mul" in name for name in calls)


def test_a_third_partys_regions_change_the_generated_order():
    def fn(h, w):
        return reduced(h @ h) @ h, w @ w @ w

    def last_two(gm):
        return [Region(gm.graph.find_nodes(op="call_function", target=aten.mm.default)[-2:])]

    inputs = torch.randn(64, 64), torch.randn(64, 64)
    fast = {"overlap.latency_us": 0, "overlap.tflops": 0.001}
    mine = {"plugins": [plugin("mine", detect_regions=last_two)]}
    _, (default,), _ = generated(fn, *inputs, options=fast)
    result, (calls,), _ = generated(fn, *inputs, options=fast | mine)
    torch.testing.assert_close(result, fn(*inputs))
    assert default == ["mm", "all_reduce", "mm", "wait", "mm", "mm"]
    assert calls == ["mm", "all_reduce", "mm", "mm", "wait", "mm"]


def test_nodes_that_other_passes_pinned_or_lowered_are_scheduled():
    def lowered_relu(x):
        return torch._inductor.lowering.lowerings[aten.relu.default](x)

    lowered_relu._inductor_lowering_function = True
    lowered_relu._inductor_lowering_output_metadata_fn = torch.relu

    def meddle(gm, ctx):
        find = gm.graph.find_nodes
        for node in find(op="call_function", target=aten.relu.default):
            node.target = lowered_relu
        matmuls = find(op="call_function", target=aten.mm.default)
        last = find(op="call_function", target=ops.all_gather_into_tensor.default)[-1]
        matmuls[0].append(last)
        pins = {matmuls[1]: OrderedSet(matmuls[:1]), last: OrderedSet(matmuls[:1])}
        preserve_node_ordering(gm.graph, pins)

    other = plugin("other", fxgraft.Pass("meddle", meddle, stage="schedule", before="overlap"))
    inputs = layer_inputs(count=3)
    result, (calls,), (remark,) = generated(layers, *inputs, options={"plugins": [other]})
    torch.testing.assert_close(result, layers(*inputs))
    assert remark.data["collectives"] == 3
    assert in_flight(without_kernels(calls)) == [("mm", 1), ("mm", 1), ("mm", 0)]


@pytest.mark.thorough
def test_a_size_read_from_data_and_a_mutated_input_work():
    def fn(h, shard, mask, count):
        rows = h[mask]
        count.add_(1)
        return (h @ h) @ gathered(shard), rows @ gathered(shard * 2)

    def run(f):
        torch.manual_seed(0)
        count = torch.zeros(1)
        return f(torch.randn(64, 64) / 8, torch.randn(32, 64), torch.rand(64) < 0.5, count), count

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(fn, backend="fxgraft", fullgraph=True)
        with fxgraft.record() as report:
            torch.testing.assert_close(run(compiled), run(fn))
    assert [r.status for r in report.remarks if r.plugin == "overlap"] == ["applied"]


def test_a_cache_hit_keeps_the_order_and_the_report(graph_caches):
    inputs = layer_inputs()
    unique = {"overlap.max_extra_bytes": (1 << 30) + uuid.uuid4().int % (1 << 40)}
    _, cold_calls, (cold,) = generated(layers, *inputs, options=unique)
    _, warm_calls, (warm,) = generated(layers, *inputs, options=unique)
    assert (cold.cached, warm.cached) == (False, True)
    assert (warm_calls, warm.data) == (cold_calls, cold.data)
