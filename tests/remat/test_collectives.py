"""Unused collectives are dropped by all ranks or by none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from support.graphs import trace
from support.tagged import backward, names, remat, tagged

pytestmark = pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")


def all_reduce(x):
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(x, "sum", "0"))


def test_a_collective_moves_to_the_backward_with_its_wait_and_unused_ones_go():
    def step(x):
        all_reduce(x)
        with tagged():
            y = all_reduce(x)
        with backward():
            return y * 2

    gm = trace(step, torch.ones(4))
    remat(gm)
    assert names(gm) == ["all_reduce_1_recomputed", "wait_tensor_1_recomputed", "mul"]


def one_rank(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)

    def step(x):
        all_reduce(x * 10)
        for_the_first = all_reduce(x)
        with tagged():
            y = all_reduce(x * 2)
        with backward():
            return y + for_the_first if rank == 0 else y + 0

    x = torch.tensor([rank + 1.0])
    gm = trace(step, x)
    statuses = [remark.status for remark in remat(gm)]
    count = sum(name.startswith("all_reduce") for name in names(gm))
    print(json.dumps([count, gm(x).item(), statuses]))
    dist.destroy_process_group()


def test_a_collective_that_one_rank_uses_stays_on_all(tmp_path):
    env = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    if sys.platform == "linux":
        env["GLOO_SOCKET_IFNAME"] = "lo"
    commands = [[sys.executable, __file__, str(rank), str(tmp_path / "store")] for rank in (0, 1)]
    ranks = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE) for command in commands]
    try:
        results = [json.loads(rank.communicate(timeout=600)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert results == [[2, 9.0, ["applied"]], [2, 6.0, ["declined", "applied"]]]


if __name__ == "__main__":
    one_rank(int(sys.argv[1]), sys.argv[2])
