"""One of two gloo ranks, whose batches differ in length. It prints its figures as JSON.

python rank.py RANK FOLDER
"""

import copy
import datetime
import json
import sys
from pathlib import Path

import torch
import torch._functorch.config
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

import fxgraft
from fxgraft.measure import MIB, peak_memory

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.budgets import figures
from support.losses import assert_same
from support.steps import Stack, by_block, how, whole

WIDTH, BUDGET = 128, 16 * MIB


def batch(rank, step):
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randn((1024, 640)[rank], WIDTH, generator=generator)


def gradients(model):
    return [
        p.grad.full_tensor() if isinstance(p.grad, DTensor) else p.grad for p in model.parameters()
    ]


def train(rank, model, call, eager):
    peaks = []
    with fxgraft.record() as report:
        for step in range(4):
            model.zero_grad(), eager.zero_grad()
            x = batch(rank, step)
            peaks.append(peak_memory(lambda: call(x).square().mean().backward()))  # noqa: B023
            (sum(eager(batch(r, step)).square().mean() for r in range(2)) / 2).backward()
            assert_same(gradients(model), gradients(eager), 1e-4)
    return {"peaks": peaks, "needed": figures(report.remarks, "needed_bytes"), "budget": BUDGET}


def fsdp2(rank, mesh):
    eager = Stack(width=WIDTH)
    model = by_block(copy.deepcopy(eager), {"budget.peak": BUDGET})
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return train(rank, model, model, eager)


def ddp(rank, mesh):
    eager = Stack(width=WIDTH)
    model = nn.parallel.DistributedDataParallel(copy.deepcopy(eager), bucket_cap_mb=2)
    return train(rank, model, whole(model, {"budget.peak": BUDGET}), eager)


def parallel_head(rank, mesh):
    """The vocabulary does not divide evenly, and some labels are ignored."""
    eager = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 16383))
    style = ColwiseParallel(output_layouts=Shard(-1), use_local_output=False)
    model = parallelize_module(copy.deepcopy(eager), mesh, {"2": style})
    call = torch.compile(model, **how({"enable": ["lazy"]}))
    x, labels = torch.randn(4, 512, 32), torch.randint(16383, (4, 511))
    labels[0, :99], every = -100, torch.randint(16383, (4 * 512,))

    def summed(logits):
        return F.cross_entropy(logits.flatten(0, 1), every, reduction="sum")

    def step(call):
        with loss_parallel():
            logits = call(x)
            loss = F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels.flatten())
            (-2.5 * loss).backward()
        return logits, loss

    with fxgraft.record() as report:
        (logits, loss), expected = step(call), step(eager)
        assert isinstance(logits, DTensor) and logits.shape == expected[0].shape
        assert_same([loss.full_tensor(), *gradients(model)], [expected[1], *gradients(eager)], 1e-4)
        peak = peak_memory(lambda: step(call))
        assert not figures(report.remarks, "op"), str(report)
        eager.zero_grad()
        summed(eager(x)).backward()
        compiled = torch.compile(summed)
        for loss_of in (summed, compiled, compiled):
            model.zero_grad()
            with loss_parallel():
                (hooked := call(x)).register_hook(lambda gradient: None)  # as FSDP2 does
                loss_of(hooked).backward()
            assert_same(gradients(model), gradients(eager), 1e-4)
            assert bool(figures(report.remarks, "op")) == (loss_of is compiled), str(report)
        assert_same(logits.full_tensor(), expected[0], 1e-4)
    return {
        "peak": peak,
        "logits": expected[0].nbytes // 2,
        "stored": figures(report.remarks, "op"),
    }


def main(rank, folder, *names):
    store, limit = dist.FileStore(f"{folder}/store", 2), datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
    torch._functorch.config.enable_autograd_cache = False  # its key lacks a shard's own size
    mesh = dist.init_device_mesh("cpu", (2,))
    with Path(folder, f"rank{rank}.jsonl").open("w") as file:
        for scenario in (fsdp2, ddp, parallel_head):
            if not names or scenario.__name__ in names:
                torch.manual_seed(0)
                torch.compiler.reset()
                print(
                    json.dumps({"name": scenario.__name__} | scenario(rank, mesh)),
                    file=file,
                    flush=True,
                )
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
