"""The order that the pass gives a graph, and what it reports."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fxgraft
from cases.slow_link import SlowLink, exchanged, gathered, ops, reduced, scattered
from fxgraft.regions import Region
from fxgraft.testing import plugin
from support.graphs import trace
from support.overlap import ops_of, schedule

MIB = 1 << 20
MM = torch.ops.aten.mm.default


@pytest.fixture(autouse=True)
def strict_link(monkeypatch):
    monkeypatch.setattr(SlowLink, "strict", True)


def layers(h, *shards):
    for shard in shards:
        h = torch.relu(h @ gathered(shard))
    return h


def layer_inputs(rows=512, count=4):
    return [torch.empty(rows, 512), *(torch.empty(256, 512) for _ in range(count))]


def order(gm, *keep):
    return [name for name in ops_of(gm.graph.nodes) if not keep or name in keep]


def test_a_graph_with_no_collective_is_untouched_and_no_plugin_is_asked():
    gm = trace(lambda x: ops.wait_tensor(x).sin().cos() @ x, torch.ones(4, 4))
    nodes = list(gm.graph.nodes)
    assert schedule(gm, plugin("loud", detect_regions=lambda: 1 / 0)) == []
    assert list(gm.graph.nodes) == nodes


def test_each_gather_runs_one_layer_ahead():
    gm = trace(layers, *layer_inputs())
    (remark,) = schedule(gm, latency_us=100, bandwidth_gb_s=0.5, tflops=0.1)
    assert order(gm, "all_gather", "mm") == ["all_gather"] + ["all_gather", "mm"] * 3 + ["mm"]
    transfer = 100 + (MIB / 2) / 500
    assert remark.status == "applied"
    assert remark.data["exposed_before_us"] == pytest.approx(4 * transfer)
    assert remark.data["exposed_after_us"] == pytest.approx(transfer)
    assert remark.data["extra_bytes"] == MIB
    assert "4.6 ms before, 1.1 ms after, for 1 MiB of extra memory (cap 1 GiB)" in remark.message


@pytest.mark.parametrize("latency_us", [0, 1e6])
def test_a_link_that_is_fast_or_slow_holds_only_the_next_weight(latency_us):
    (remark,) = schedule(trace(layers, *layer_inputs(count=8)), latency_us=latency_us)
    assert remark.data["extra_bytes"] == MIB


def test_a_long_transfer_starts_as_many_kernels_early_as_it_needs():
    def fn(h, small, large):
        for _ in range(6):
            h = h @ h
        return h @ gathered(small) @ gathered(large)

    gm = trace(fn, torch.empty(512, 512), torch.empty(256, 512), torch.empty(256, 4096))
    (remark,) = schedule(gm, tflops=0.1)
    assert remark.data["exposed_after_us"] == 0


@pytest.mark.parametrize(
    ("collective", "name", "sent"),
    [
        (gathered, "all_gather", MIB),
        (scattered, "reduce_scatter", MIB / 2),
        (reduced, "all_reduce", MIB),
        (exchanged, "all_to_all", MIB / 2),
    ],
)
@pytest.mark.parametrize("work_first", [True, False])
def test_each_kind_starts_early_and_waits_late(collective, name, sent, work_first):
    def fn(x, w):
        part = x @ x
        other = w @ w if work_first else None
        result = collective(part).sin()
        return result, other if work_first else w @ w

    inputs = torch.randn(512, 512), torch.randn(512, 512)
    gm = trace(fn, *inputs)
    (remark,) = schedule(gm)
    assert order(gm) == ["mm", name, "mm", "wait", "sin"]
    assert remark.data["exposed_before_us"] == pytest.approx(20 + sent / 1000)
    torch.testing.assert_close(gm(*inputs), fn(*inputs))


def test_the_cast_of_a_shard_moves_up_with_its_gather():
    def fn(h, *shards):
        for shard in shards:
            h = h @ gathered(shard * 2)
        return h

    gm = trace(fn, *layer_inputs(count=3))
    schedule(gm)
    assert order(gm, "all_gather", "mm") == ["all_gather"] + ["all_gather", "mm"] * 2 + ["mm"]


def test_a_coalesced_gather_is_one_transfer():
    def fn(h, a, b):
        h = h @ h
        a, b = ops.all_gather_into_tensor_coalesced([a, b], 2, "slow")
        return h @ ops.wait_tensor(a) @ ops.wait_tensor(b)

    gm = trace(fn, *layer_inputs(count=2))
    (remark,) = schedule(gm, tflops=0.1)
    assert order(gm, "mm", "wait")[0] == "mm"
    assert (remark.data["collectives"], remark.data["exposed_after_us"]) == (1, 0)


def test_a_cap_that_allows_nothing_is_reported_and_leaves_the_graph():
    gm = trace(lambda h, a, b: h @ gathered(a) @ gathered(b), *layer_inputs(64, count=2))
    nodes = list(gm.graph.nodes)
    (remark,) = schedule(gm, max_extra_bytes="1KiB")
    assert remark.status == "declined"
    assert "overlap.max_extra_bytes, which is 1 KiB" in remark.message
    assert list(gm.graph.nodes) == nodes


def test_a_chain_with_nothing_to_hide_behind_is_declined():
    (remark,) = schedule(trace(lambda x: reduced(x @ x) @ x, torch.ones(8, 8)))
    assert remark.status == "declined"
    assert "too little independent work" in remark.message
    assert remark.data["exposed_after_us"] == remark.data["exposed_before_us"] > 20


def test_a_collective_that_the_caller_waits_for_is_not_moved():
    def fn(x, w):
        return w @ w, ops.all_gather_into_tensor(x @ x, 2, "slow")

    (remark,) = schedule(trace(fn, torch.ones(64, 64), torch.ones(64, 64)))
    assert remark.status == "declined"
    assert "does not wait for all_gather_into_tensor" in remark.message


def test_inductors_own_scheduler_is_left_to_it():
    with torch._inductor.config.patch(reorder_for_compute_comm_overlap=True):
        (remark,) = schedule(trace(layers, *layer_inputs()))
    assert remark.status == "declined"
    assert "reorder_for_compute_comm_overlap" in remark.message


@pytest.mark.parametrize(
    "options",
    [
        {"latency_us": -1},
        {"bandwidth_gb_s": 0},
        {"tflops": float("nan")},
        {"max_extra_bytes": "lots"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(fxgraft.OptionError, match=next(iter(options))):
        schedule(trace(layers, *layer_inputs()), **options)


def test_a_gather_stays_behind_a_write_to_its_shard():
    def fn(h, shard):
        h = h @ h
        shard[0].add_(h[0])
        full = gathered(shard)
        shard.mul_(3)
        return h @ h, full

    h, shard = torch.randn(64, 64), torch.randn(32, 64)
    gm = trace(fn, h, shard)
    schedule(gm)
    assert order(gm, "add_", "all_gather", "mm", "wait", "mul_") == [
        *("mm", "add_", "all_gather", "mm", "wait", "mul_")
    ]
    torch.testing.assert_close(gm(h, shard.clone()), fn(h, shard.clone()))


@torch.library.custom_op("overlap_tests::exchange", mutates_args=())
def opaque_collective(x: torch.Tensor, group_name: str) -> torch.Tensor:
    return x.clone()


opaque_collective.register_fake(lambda x, group_name: torch.empty_like(x))


def test_no_collective_overtakes_a_custom_op_that_takes_a_group():
    def fn(h, shard):
        return opaque_collective(h @ h, "slow") @ h @ gathered(shard)

    gm = trace(fn, *layer_inputs(count=1))
    schedule(gm)
    assert order(gm) == ["mm", "exchange", "all_gather", "mm", "wait", "mm"]


_library = torch.library.Library("overlap_tests", "FRAGMENT")
_library.define("fence() -> ()")
_library.impl("fence", lambda: None, "CompositeExplicitAutograd")


def test_only_collectives_cross_another_plugins_fence():
    def fn(h, w, shard):
        total = reduced(h @ h) @ h
        return total, w @ w @ gathered(shard * 2)

    gm = trace(fn, torch.empty(64, 64), torch.empty(64, 64), torch.empty(32, 64))
    with gm.graph.inserting_before(gm.graph.find_nodes(op="call_function", target=MM)[2]):
        gm.graph.call_function(torch.ops.overlap_tests.fence.default)
    schedule(gm)
    assert order(gm, "mm", "all_reduce", "all_gather", "fence") == [
        *("mm", "all_reduce", "all_gather", "mm", "fence", "mm", "mm")
    ]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (None, ["sin", "cos", "exp", "log", "wait", "mm"]),
        ([["sin", "cos"], ["exp", "log"]], ["sin", "cos", "wait", "mm", "exp", "log"]),
    ],
    ids=["built-in", "slow regions"],
)
def test_a_third_partys_costs_change_the_schedule(answer, expected):
    def detect_regions(gm):
        nodes = {node.name: node for node in gm.graph.nodes}
        return answer and [Region([nodes[n] for n in names], seconds=1.0) for names in answer]

    def fn(x, y, w):
        return reduced(w @ w) @ w, x.sin().cos(), y.exp().log()

    gm = trace(fn, torch.empty(9999), torch.empty(9999), torch.empty(256, 256))
    schedule(gm, plugin("mine", detect_regions=detect_regions))
    assert order(gm) == ["mm", "all_reduce", *expected]


def test_a_third_partys_region_is_never_split():
    def fn(h, shard):
        h = h @ h @ h
        return h @ gathered(shard)

    def all_matmuls(gm):
        return [Region(gm.graph.find_nodes(op="call_function", target=MM))]

    whole, free = (trace(fn, *layer_inputs(count=1)) for _ in range(2))
    assert schedule(free)[0].status == "applied"
    assert schedule(whole, plugin("mine", detect_regions=all_matmuls))[0].status == "declined"


def test_a_refusal_to_find_regions_still_hides_behind_matmuls():
    refuses = plugin("mine", detect_regions=lambda: fxgraft.Refuse("not on this device"))
    remarks = schedule(trace(layers, *layer_inputs()), refuses)
    assert [(r.plugin, r.status) for r in remarks] == [("mine", "declined"), ("overlap", "applied")]


def test_the_timeline_adds_up_and_is_bounded():
    (remark,) = schedule(trace(layers, *layer_inputs(count=130)))
    for name, timeline in remark.data["timeline"].items():
        busy = sum(span["busy_us"] for span in timeline["compute"])
        assert busy + timeline["exposed_us"] == pytest.approx(timeline["total_us"])
        assert timeline["exposed_us"] == remark.data[f"exposed_{name}_us"]
        assert 0 < len(timeline["compute"]) <= 100
        assert 0 < len(timeline["communication"]) <= 100
    assert len(json.dumps(remark.data)) < 40_000


STEPS = {
    "mm": lambda a, b: a @ b / 8,
    "pointwise": lambda a, b: (a.sin() + b).tanh(),
    "view": lambda a, b: a.permute(1, 0),
    "write": lambda a, b: a.mul_(0.5),
    "random": lambda a, b: a + torch.rand(8, 8),
    "gather": lambda a, b: gathered(a.contiguous()[:4]),
    "scatter": lambda a, b: scattered(torch.cat([a, b])),
    "reduce": lambda a, b: reduced(a.contiguous()),
    "exchange": lambda a, b: exchanged(a.contiguous()),
}
PICK = st.integers(0, 30)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    program=st.lists(st.tuples(st.sampled_from(list(STEPS)), PICK, PICK), min_size=8, max_size=30),
    cap=st.sampled_from([0, 256, 1024, MIB]),
    latency_us=st.sampled_from([0, 0.02, 100]),
    phase=st.sampled_from(["inference", "backward"]),
)
def test_any_program_keeps_its_values_its_collectives_order_and_the_cap(
    program, cap, latency_us, phase
):
    def fn(*inputs):
        values = list(inputs)
        for step, a, b in program:
            values.append(STEPS[step](values[a % len(values)], values[b % len(values)]))
        return values[::3]

    def run(f):
        torch.manual_seed(0)
        inputs = [torch.randn(8, 8) for _ in range(3)]
        return f(*inputs), inputs

    def collectives():
        names = (node.name for node in gm.graph.nodes if "c10d" in str(node.target))
        return [name for name in names if "wait" not in name]

    gm = trace(fn, *(torch.empty(8, 8) for _ in range(3)))
    before = collectives()
    remarks = schedule(gm, phase=phase, max_extra_bytes=cap, latency_us=latency_us)
    assert collectives() == before
    torch.testing.assert_close(run(gm), run(fn))
    for remark in remarks:
        assert remark.data["extra_bytes"] <= cap
        assert remark.data["exposed_after_us"] <= remark.data["exposed_before_us"]


def test_the_example_in_the_docs_keeps_matmuls_with_their_relus():
    page = (Path(__file__).parents[2] / "docs" / "overlap.md").read_text()
    example = {}
    exec(page.split("```python\n")[1].split("model = ")[0], example)
    gm = trace(layers, *layer_inputs())
    (remark,) = schedule(gm, example["epilogues"])
    assert remark.data["regions"] == 4
    assert " ".join(order(gm)).count("mm relu") == 4
