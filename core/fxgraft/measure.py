"""Measures peak memory and time, for the demo, the benchmarks and the tests."""

from __future__ import annotations

import gc
import itertools
import os
import time
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

__all__ = ["MIB", "best_times", "peak_memory", "seconds"]

MIB = 1 << 20


def peak_memory(run: Callable[[], object], device: str | None = None) -> int:
    """The most bytes that ``run`` holds in tensors at once, beyond those that exist already.

    On a CPU this sums the profiler's allocation events in time order, and repeats exactly.
    ``device`` defaults to torch's default device.
    """
    gc.collect()
    if gpu := _gpu(device):
        torch.cuda.synchronize(gpu)
        torch.cuda.reset_peak_memory_stats(gpu)
        before = torch.cuda.memory_allocated(gpu)
        run()
        return torch.cuda.max_memory_allocated(gpu) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or each use prints a start and a stop line
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        run()
        gc.collect()  # a block freed during a later measurement would count against that one
    events = profiled.profiler.kineto_results.events()  # type: ignore[union-attr]
    changes = sorted((e for e in events if e.name() == "[memory]"), key=lambda e: e.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def seconds(run: Callable[[], object], device: str | None = None) -> float:
    gpu = _gpu(device)
    synchronize = (lambda: torch.cuda.synchronize(gpu)) if gpu else lambda: None
    synchronize()
    start = time.perf_counter()
    run()
    synchronize()
    return time.perf_counter() - start


def best_times(
    contestants: Mapping[str, Callable[[], object]], rounds: int, device: str | None = None
) -> dict[str, float]:
    """Each contestant's best time in seconds. They alternate, so that drift hits all alike."""
    times = [{name: seconds(f, device) for name, f in contestants.items()} for _ in range(rounds)]
    return {name: min(round_[name] for round_ in times) for name in contestants}


def _gpu(device: str | None) -> torch.device | None:
    chosen = torch.device(device or torch.get_default_device())
    return chosen if chosen.type == "cuda" else None
