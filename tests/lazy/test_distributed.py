"""The logits stay lazy under the wrappers that hook or pass on a model's outputs."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fxgraft
from support.lazy import OPTIONS, D, V, computed_for, is_lazy, loss_of, operands, same_as_plain

pytestmark = pytest.mark.usefixtures("no_codegen")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Linear(D, D), torch.nn.Linear(D, V)

    def forward(self, x):
        return self.head(self.body(x).tanh())


@pytest.fixture
def one_rank(tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 1)
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    dist.destroy_process_group()


WRAPPERS = {
    "DDP with unused parameters": partial(DistributedDataParallel, find_unused_parameters=True),
    "FSDP2": lambda model: fully_shard(model, mesh=dist.init_device_mesh("cpu", (1,))),
}


def test_collectives_take_pending_results(one_rank):
    def use(z, y, x, w):
        dist.all_reduce(total := z.detach().sum())
        dist.all_gather(gathered := [torch.empty(3, 8)], z.detach().mean(-1))
        return total, gathered

    assert same_as_plain(use) == []


@pytest.mark.parametrize("name", WRAPPERS)
def test_a_wrapper_stores_no_logits(name, one_rank):
    eager, (x, _, y) = Model(), operands()
    ours = copy.deepcopy(eager)
    ours.forward = torch.compile(ours.forward, backend="fxgraft", options=OPTIONS)
    wrapped = WRAPPERS[name](ours)
    with fxgraft.record() as report:
        for _ in range(2):
            loss_of(eager(x), y).backward()
            loss_of(z := wrapped(x), y).backward()
            assert is_lazy(z)
    assert not computed_for(report)
    for found, expected in zip(ours.parameters(), eager.parameters()):
        gradient = found.grad.full_tensor() if name == "FSDP2" else found.grad
        torch.testing.assert_close(gradient, expected.grad)
