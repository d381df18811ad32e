"""Starts two real ranks on loopback."""

import json
import os
import subprocess
import sys
import time

SECONDS = 600


def run_ranks(script, folder):
    """Returns ``{scenario: [outcome on rank 0, on rank 1]}``. Ranks that hang are killed."""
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
