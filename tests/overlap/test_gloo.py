"""Two real ranks on loopback, with every plugin on. One pair of processes runs all scenarios."""

from pathlib import Path

import pytest
import torch.distributed as dist

from support.overlap import calls_in
from support.ranks import run_ranks


def applied(outcome, plugin):
    return {
        phase
        for name, status, phase, _ in outcome["remarks"]
        if (name, status) == (plugin, "applied")
    }


# One test, so that parallel test workers do not each start a pair.
@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_every_kind_of_parallelism_gives_eagers_gradients(tmp_path):
    # Each rank compares its own gradients with eager's.
    outcomes = run_ranks(Path(__file__).with_name("gloo_rank.py"), tmp_path)

    for name in ("ddp", "ddp_with_small_buckets", "fsdp2"):
        for outcome in outcomes[name]:
            assert applied(outcome, "chunking"), f"the loss is not chunked under {name}"
    for name in (name for name in outcomes if name.startswith("lazy")):
        assert all(applied(outcome, "lazy") for outcome in outcomes[name]), name
    for outcome in outcomes["tensor_parallel"]:
        assert "backward" in applied(outcome, "overlap")
    for outcome in outcomes["sharded_in_the_graph"]:
        assert applied(outcome, "overlap") == {"forward", "backward"}

    plans = [[r for r in each["remarks"] if r[0] == "budget"] for each in outcomes["budgeted"]]
    assert plans[0] == plans[1] and any("planned this" in r[-1] for r in plans[0])

    assert all(applied(outcome, "overlap") for outcome in outcomes["unlike_ranks"])
    first, second = (calls_in(outcome["code"]) for outcome in outcomes["unlike_ranks"])
    assert first != second
    issued = [[c for c in calls if c.startswith("all_")] for calls in (first, second)]
    assert issued == [["all_gather", "all_reduce"] * 4 + ["all_to_all"]] * 2
