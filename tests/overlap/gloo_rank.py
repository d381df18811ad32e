"""One of two gloo ranks. Runs every scenario, and writes each one's outcome as a line of JSON.

python gloo_rank.py RANK FOLDER [SCENARIO ...]
"""

import copy
import datetime
import json
import sys
import traceback
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import fxgraft

ops = torch.ops._c10d_functional
WIDTH, VOCABULARY, ROWS = 32, 8192, 128  # the head fills a bucket of 1 MiB
OPTIONS = {"on_error": "raise", "chunking.chunk_bytes": "1MiB"}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.down(self.up(x).relu())), labels)


def batch(seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(ROWS, WIDTH, generator=generator)
    return x, torch.randint(VOCABULARY, (ROWS,), generator=generator)


def compiled(fn, **options):
    return torch.compile(fn, backend="fxgraft", options=OPTIONS | options)


def check_gradients(model, reference, seeds):
    """Against one eager process that sees the batches of all these seeds."""
    (sum(reference(*batch(seed)) for seed in seeds) / len(seeds)).backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        grad = actual.grad.full_tensor() if isinstance(actual.grad, DTensor) else actual.grad
        torch.testing.assert_close(grad, expected.grad)


def ddp(rank, **settings):
    model = Model()
    reference = copy.deepcopy(model)
    replica = nn.parallel.DistributedDataParallel(model, **settings)
    compiled(replica)(*batch(rank)).backward()
    check_gradients(model, reference, [0, 1])


def ddp_with_small_buckets(rank):
    """Dynamo cuts the graph at the buckets' edges, here just before the head."""
    ddp(rank, bucket_cap_mb=1)


def fsdp2(rank):
    model = Model()
    reference = copy.deepcopy(model)
    mesh = init_device_mesh("cpu", (2,))
    for module in (model.up, model.down, model):
        fully_shard(module, mesh=mesh)
    compiled(model)(*batch(rank)).backward()
    check_gradients(model, reference, [0, 1])


class ReturnsLogits(Model):
    def forward(self, x):
        return self.head(self.down(self.up(x).relu()))


def with_lazy_logits(rank, parallel):
    model, reference = ReturnsLogits(), Model()
    reference.load_state_dict(model.state_dict())
    x, labels = batch(rank)
    forward = compiled(parallel(model), **{"lazy.min_bytes": "1MiB"})
    for _ in range(2):  # DDP checks at the second step that the first reduced every gradient
        model.zero_grad()
        F.cross_entropy(forward(x), labels).backward()
    check_gradients(model, reference, [0, 1])


def lazy_ddp(rank):
    with_lazy_logits(rank, nn.parallel.DistributedDataParallel)


def lazy_ddp_with_small_buckets(rank):
    with_lazy_logits(rank, partial(nn.parallel.DistributedDataParallel, bucket_cap_mb=1))


def lazy_ddp_with_unused_parameters(rank):
    with_lazy_logits(
        rank, partial(nn.parallel.DistributedDataParallel, find_unused_parameters=True)
    )


def lazy_fsdp2(rank):
    with_lazy_logits(rank, partial(fully_shard, mesh=init_device_mesh("cpu", (2,))))


def tensor_parallel(rank):
    model = Model()
    reference = copy.deepcopy(model)
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    x, labels = batch(0)
    compiled(model)(x.requires_grad_(), labels).backward()
    expected = x.detach().requires_grad_()
    torch.testing.assert_close(
        x.grad, torch.autograd.grad(reference(expected, labels), expected)[0]
    )
    check_gradients(model, reference, [0])


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, shard, group):
        ctx.group = group
        return ops.wait_tensor(ops.all_gather_into_tensor(shard, 2, group))

    @staticmethod
    def backward(ctx, grad):
        summed = ops.reduce_scatter_tensor(grad.contiguous(), "sum", 2, ctx.group)
        return ops.wait_tensor(summed) / 2, None


def sharded_in_the_graph(rank):
    group = dist.group.WORLD.group_name
    reference = Model()
    shards = [p.detach().chunk(2)[rank].clone().requires_grad_() for p in reference.parameters()]

    def loss(x, labels):
        up, down, head = shards
        h = F.linear(F.linear(x, Gather.apply(up, group)).relu(), Gather.apply(down, group))
        return F.cross_entropy(F.linear(h, Gather.apply(head, group)), labels)

    compiled(loss)(*batch(rank)).backward()
    (sum(reference(*batch(seed)) for seed in (0, 1)) / 2).backward()
    for shard, whole in zip(shards, reference.parameters()):
        torch.testing.assert_close(shard.grad, whole.grad.chunk(2)[rank])


def unlike_ranks(rank):
    """The ranks differ in shapes, in the link that they assume and in memory to spare."""
    group = dist.group.WORLD.group_name

    def fn(h, side, shards):
        totals = []
        for shard in shards:
            h = h @ ops.wait_tensor(ops.all_gather_into_tensor(shard, 2, group))
            totals.append(ops.wait_tensor(ops.all_reduce(h.T @ h, "sum", group)))
            side = side @ side
        mixed = ops.wait_tensor(ops.all_to_all_single(shards[0], [8, 8], [8, 8], group))
        return h, side, totals, mixed

    torch.manual_seed(rank)
    h, shards = torch.randn([2, 4096][rank], 32) / 64, [torch.randn(16, 32) / 6 for _ in range(4)]
    side = torch.randn([(256, 256), (8, 8)][rank]) / 16
    options = [
        {"overlap.latency_us": 500.0, "overlap.max_extra_bytes": "300KiB"},
        {"overlap.latency_us": 1.0},
    ][rank]
    result, (code,) = run_and_get_code(compiled(fn, **options), h, side, shards)
    torch.testing.assert_close(result, fn(h, side, shards))
    return code


def budgeted(rank):
    """The ranks' data differ, and so do the hashes of their objects."""
    model, group = Model(), dist.group.WORLD.group_name
    reference = copy.deepcopy(model)

    def loss(model, x, labels):
        return model(x + ops.wait_tensor(ops.all_reduce(x, "sum", group)), labels)

    compiled(loss, **{"budget.peak": "min"})(model, *batch(rank)).backward()
    loss(reference, *batch(rank)).backward()
    for ours, theirs in zip(model.parameters(), reference.parameters()):
        torch.testing.assert_close(ours.grad, theirs.grad)


SCENARIOS = [
    ddp,
    ddp_with_small_buckets,
    fsdp2,
    lazy_ddp,
    lazy_ddp_with_small_buckets,
    lazy_ddp_with_unused_parameters,
    lazy_fsdp2,
    tensor_parallel,
    sharded_in_the_graph,
    unlike_ranks,
    budgeted,
]


def main(rank, folder, chosen):
    torch.set_num_threads(1)
    torch._inductor.config.fx_graph_cache = False
    torch._functorch.config.enable_autograd_cache = False
    store = dist.FileStore(str(folder / "store"), 2)
    timeout = datetime.timedelta(seconds=300)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    for scenario in SCENARIOS:
        if chosen and scenario.__name__ not in chosen:
            continue
        torch.compiler.reset()
        torch.manual_seed(0)
        outcome = {"name": scenario.__name__, "error": None}
        with fxgraft.record() as report:
            try:
                outcome["code"] = scenario(rank)
            except Exception:
                outcome["error"] = traceback.format_exc()
        outcome["remarks"] = [[r.plugin, r.status, r.phase, r.message] for r in report.remarks]
        with (folder / f"rank{rank}.jsonl").open("a") as file:
            print(json.dumps(outcome), file=file)
        if outcome["error"]:
            sys.exit(outcome["error"])  # the ranks may be out of step now
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
