"""Times overlap on a simulated link, beside Inductor with and without its own overlap scheduler.

    python benchmarks/overlap.py [forward] [pointwise] [latency] [training] [--rounds N]

One thread. Each transfer takes as long as one layer's forward. Times are ratios to Inductor's.
"""

import argparse
import contextlib
import functools
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from fxgraft.measure import MIB, best_times, peak_memory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cases import slow_link
from cases.slow_link import ShardedMatmul, SlowLink, gathered

LAYERS = 8


def forward():
    def model(h, shards):
        for shard in shards:
            h = torch.relu(h @ gathered(shard))
        return h

    return model, torch.randn(512, 2048), [torch.randn(1024, 2048) / 32 for _ in range(LAYERS)]


def pointwise():
    def model(h, shards):
        for shard in shards:
            h = (h * gathered(shard)).sin().exp().log1p().tanh().cos()
        return h

    return model, torch.randn(1024, 2048), [torch.randn(512, 2048) for _ in range(LAYERS)]


def latency():
    """As ``pointwise``, with shards so small that only ``latency_us`` can reveal their cost."""
    model, h, _ = pointwise()
    return model, h, [torch.randn(1024) for _ in range(LAYERS)]


def training():
    def model(h, shards):
        for shard in shards:
            h = torch.relu(ShardedMatmul.apply(h, shard))
        return h.square().mean()

    _, h, shards = forward()
    return model, h, [shard.requires_grad_() for shard in shards]


def step(model, h, shards):
    def run():
        result = model(h, shards)
        return torch.autograd.grad(result, shards) if result.requires_grad else result

    return run


def true_milliseconds(layer, node, override_size=None):
    mm = torch.ops.aten.mm.default
    if node.target is mm or ("c10d" in str(node.target) and "wait" not in str(node.target)):
        return layer * 1e3
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    only_pointwise = not node.graph.find_nodes(op="call_function", target=mm)
    return layer * 1e3 / 6 if is_pointwise and only_pointwise else 0.0


def torch_scheduler(layer):
    """Its estimators need a GPU, so it is told the true times."""
    settings = {
        "enable_overlap_scheduling": True,
        "custom_runtime_estimation": functools.partial(true_milliseconds, layer),
        "compute_estimator": "analytical",
        "pre_bucketing_fsdp_collectives": False,
        "max_memory_increase_gb": 1.0,
    }
    known = torch._inductor.config.aten_distributed_optimizations
    return {
        f"aten_distributed_optimizations.{name}": value
        for name, value in settings.items()
        if hasattr(known, name)
    }


@contextlib.contextmanager
def pretend_to_be_a_cluster():
    """Inductor's scheduler looks up the link among the known groups, and asks for a GPU's speed."""
    world = dist.distributed_c10d._world
    world.pg_group_ranks[slow_link._link] = {0: 0, 1: 1}
    world.pg_map[slow_link._link] = world.pg_map[dist.group.WORLD]
    with contextlib.suppress(ImportError):
        from torch.utils import _runtime_estimation

        _runtime_estimation.get_gpu_dram_gbps = lambda: 20.0
    try:
        yield
    finally:
        del world.pg_group_ranks[slow_link._link], world.pg_map[slow_link._link]


def measure(case, rounds):
    model, h, shards = case()
    torch.compiler.reset()
    SlowLink.seconds = 0.0
    one_layer = torch.compile(model, dynamic=False)
    with torch.no_grad():
        one_layer(h, shards[:1])
        layer = best_times({"layer": lambda: one_layer(h, shards[:1])}, 10)["layer"]

    # A constant, so that the compile cache holds from one run to the next.
    told = {"overlap.latency_us": 30_000.0}
    compilers = {
        "Inductor": {},
        "fxgraft": {"backend": "fxgraft"},
        "fxgraft, latency_us=30000": {"backend": "fxgraft", "options": told},
        "Inductor's overlap scheduler": {"options": torch_scheduler(layer)},
        "Inductor's reordering": {"options": {"reorder_for_compute_comm_overlap": True}},
    }
    expected = step(model, h, shards)()
    runs, failures = {}, {}
    for name, how in compilers.items():
        run = step(torch.compile(model, dynamic=False, **how), h, shards)
        try:
            with pretend_to_be_a_cluster():
                result = run()
        except Exception as error:
            if "fxgraft" in name:
                raise
            failures[name] = str(error).splitlines()[0]
            continue
        torch.testing.assert_close(result, expected, rtol=1e-2, atol=1e-3)
        runs[name] = run

    peaks = {name: peak_memory(run) for name, run in runs.items()}
    SlowLink.seconds = layer
    times = best_times(runs, rounds)
    print(f"{case.__name__}: a transfer takes {layer * 1e3:.1f} ms")
    for name, time in times.items():
        ratio, peak = time / times["Inductor"], peaks[name] / MIB
        print(f"  {name:<30} {time * 1e3:7.0f} ms {ratio:6.2f} {peak:6.0f} MiB")
    for name, reason in failures.items():
        print(f"  {name:<30} does not run: {reason}")


def main():
    cases = {case.__name__: case for case in (forward, pointwise, latency, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(cases))
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    for name in arguments.cases:
        measure(cases[name], arguments.rounds)


if __name__ == "__main__":
    main()
