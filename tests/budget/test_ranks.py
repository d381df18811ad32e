"""Budgets and lazy logits under FSDP2, DDP and tensor parallelism, on two real ranks."""

from pathlib import Path

import pytest
import torch.distributed as dist

from support.ranks import run_ranks


# One test, so that parallel test workers do not each start a pair.
@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_each_rank_fits_with_eagers_gradients(tmp_path):
    outcomes = run_ranks(Path(__file__).with_name("rank.py"), tmp_path)
    for outcome in (*outcomes["fsdp2"], *outcomes["ddp"]):
        assert max(outcome["peaks"]) <= outcome["budget"] and not outcome["needed"], outcome
        assert outcome["peaks"][-1] >= 0.65 * outcome["budget"], outcome
    for outcome in outcomes["parallel_head"]:
        assert outcome["peak"] < outcome["logits"] / 2 and outcome["stored"], outcome
