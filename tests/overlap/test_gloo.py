"""Two real ranks on loopback, with every plugin on. One pair of processes runs all scenarios."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from support.overlap import calls_in

SECONDS = 600


def run_ranks(folder):
    """Returns ``{scenario: [outcome on rank 0, on rank 1]}``. Ranks that hang are killed."""
    script = Path(__file__).with_name("gloo_rank.py")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env.pop("FXGRAFT_OPTIONS", None)
    with (folder / "log").open("w") as log:
        ranks = [
            subprocess.Popen([sys.executable, script, str(rank), folder], env=env, stderr=log)
            for rank in range(2)
        ]
    deadline = time.monotonic() + SECONDS
    try:
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            assert time.monotonic() < deadline, f"the ranks hang:\n{(folder / 'log').read_text()}"
            time.sleep(0.2)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert codes == [0, 0], (folder / "log").read_text()
    lines = [(folder / f"rank{rank}.jsonl").read_text().splitlines() for rank in range(2)]
    pairs = ([json.loads(line) for line in pair] for pair in zip(*lines, strict=True))
    return {pair[0]["name"]: pair for pair in pairs}


def applied(outcome, plugin):
    return {
        phase
        for name, status, phase, _ in outcome["remarks"]
        if (name, status) == (plugin, "applied")
    }


# One test, so that parallel test workers do not each start a pair.
@pytest.mark.skipif(not dist.is_available() or not dist.is_gloo_available(), reason="needs gloo")
def test_every_kind_of_parallelism_gives_eagers_gradients(tmp_path):
    outcomes = run_ranks(tmp_path)  # each rank compares its own gradients with eager's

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
    assert plans[0] == plans[1] and any("planned this graph" in r[-1] for r in plans[0])

    assert all(applied(outcome, "overlap") for outcome in outcomes["unlike_ranks"])
    first, second = (calls_in(outcome["code"]) for outcome in outcomes["unlike_ranks"])
    assert first != second
    issued = [[c for c in calls if c.startswith("all_")] for calls in (first, second)]
    assert issued == [["all_gather", "all_reduce"] * 4 + ["all_to_all"]] * 2
