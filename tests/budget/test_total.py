"""``budget.total`` bounds all tensors on the device, and follows what happens to them."""

import logging
import math

import pytest
import torch

import fxgraft
from fxgraft.inductor import census, meters
from fxgraft.measure import MIB, peak_memory
from support.budgets import figures
from support.steps import Stack, by_block, how, whole


def all_tensors():
    device = torch.empty(0).device
    if device.type == "cuda":
        return torch.cuda.memory_allocated()
    return sum(storage.nbytes() for storage in census.storages(census.tensors(), device))


@pytest.mark.gpu(real="the allocator's count")
@pytest.mark.parametrize("cut", [by_block, whole])
def test_the_total_holds_as_state_gradients_and_the_users_tensors_appear(cut):
    x, total = torch.randn(768, 128), all_tensors() + 26 * MIB
    model, totals = Stack(width=128), []  # 4 MiB of weights
    call = cut(model, {"budget.total": total})
    optimizer = torch.optim.Adam(model.parameters(), fused=True)

    def microbatch():
        totals.append(all_tensors() + peak_memory(lambda: call(x).square().mean().backward()))

    with fxgraft.record() as report:
        for step in range(4):
            kept = torch.empty(3 * MIB * (step > 2), dtype=torch.uint8)  # noqa: F841
            microbatch(), microbatch()
            optimizer.step(), optimizer.zero_grad()
    assert max(totals) <= total and not figures(report.remarks, "needed_bytes")
    assert min(totals[4:]) >= total - 4 * MIB


def test_a_total_that_is_too_small_is_named_with_what_was_there_before(caplog):
    model, x = Stack(2, width=128), torch.randn(768, 128)
    before = all_tensors()
    loss = torch.compile(lambda: model(x).sum(), **how({"budget.total": before + MIB}))
    with fxgraft.record() as report, caplog.at_level(logging.WARNING, "fxgraft"):
        peak = peak_memory(lambda: loss().backward())
    [warning] = caplog.messages
    assert "budget.total" in warning and "budget.peak" not in warning and "of weights" in warning
    assert figures(report.remarks, "needed_bytes")[-1] == pytest.approx(before + peak, abs=MIB / 4)


def test_auto_on_a_cpu_is_the_containers_limit_less_the_rest_of_the_process(monkeypatch, tmp_path):
    (limit := tmp_path / "memory.max").write_text(f"{8 << 30}\n")
    monkeypatch.setattr(meters, "_CGROUP_LIMITS", [str(tmp_path / "absent"), str(limit)])
    monkeypatch.setattr(meters.os, "sysconf", {"SC_PHYS_PAGES": 1 << 30, "SC_PAGE_SIZE": 4096}.get)
    meter = meters.meter_of(torch.device("cpu"))
    assert 2 << 30 < meter.room(math.inf)[0] < 8 << 30
    limit.write_text("max\n")
    assert meter.room(math.inf)[0] > 8 << 30


def test_on_cuda_other_processes_and_the_allocators_gaps_are_allowed_for(monkeypatch):
    stats = {"allocated_bytes": {"all": {"current": 500, "peak": 900, "allocated": 2000}}}
    monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", lambda device: stats)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (3000, 8000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1000)
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda device: 1.0)
    meter = meters._make(torch.device("cuda", 0))
    assert meter.room(math.inf) == meter.room(8000) == (3800, 500)
    watch = meters.Watch(meter)
    stats["allocated_bytes"]["all"] |= {"current": 600, "allocated": 2250}
    assert watch.lap() == (600, 600, 750)
    stats["allocated_bytes"]["all"] |= {"peak": 1200, "allocated": 3000}
    assert watch.lap() == (600, 1200, 1200)


@pytest.mark.parametrize("total", ["auto", " Auto ", "4096 gb"])
def test_a_total_with_room_to_spare_changes_nothing(total):
    model, x = Stack(2), torch.randn(512, 32)
    with fxgraft.record() as report:
        torch.compile(lambda: model(x).sum(), **how({"budget.total": total}))().backward()
    assert figures(report.remarks, "seconds") == [0]


@pytest.mark.parametrize("total", [24, "24", "40%", "min", 0, -1])
def test_a_total_that_is_no_size_is_refused(total):
    with pytest.raises(Exception, match="total"):
        torch.compile(torch.sin, **how({"budget.total": total}))(torch.ones(2))
