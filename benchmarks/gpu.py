"""Runs the tests marked gpu and the benchmarks on CUDA, within nine minutes.

It runs from a bare checkout on the installed torch, with no pip and no network. It needs pytest,
pytest-xdist and pytest-timeout, and what fxgraft depends on.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence

import torch
from bare import CHECKOUT, environment

SECONDS = 520
IN_PARALLEL = ["-n", str(min(14, os.cpu_count() or 1)), "--dist", "worksteal"]
# The random programs are one test, which no number of workers would shorten.
SHORTER = {"FXGRAFT_PROGRAMS": "8"}
# Each job has a share of the time, and inherits what those before it did not use.
JOBS: dict[str, tuple[float, Sequence[str]]] = {
    "tests": (0.45, ["-m", "pytest", "-q", "-m", "gpu", "--device", "cuda", *IN_PARALLEL]),
    "heads": (0.35, ["benchmarks/heads.py"]),
    "lazy": (0.05, ["benchmarks/lazy.py", "speed", "--device", "cuda"]),
    "remat": (0.15, ["benchmarks/remat.py", "transformer", "--device", "cuda"]),
}
# If the backend cannot load, it falls back to Inductor with only a warning.
IS_IN_USE = """
import torch, fxgraft

with fxgraft.record() as report:
    loss = torch.compile(lambda x, w: (x @ w.T).logsumexp(-1).sum(), backend="fxgraft")
    loss(torch.randn(4096, 16, device=DEVICE), torch.randn(8192, 16, device=DEVICE))
if not any(remark.status == "applied" for remark in report.remarks):
    raise SystemExit(f"fxgraft is not in use: it chunked no loss. {report}")
"""


def is_in_use(variables: Mapping[str, str], device: str = "cuda") -> bool:
    script = IS_IN_USE.replace("DEVICE", repr(device))
    return subprocess.call([sys.executable, "-c", script], env=variables) == 0


def run(
    jobs: Mapping[str, tuple[float, Sequence[str]]], seconds: float, variables: Mapping[str, str]
) -> dict[str, str]:
    """Run each job in turn, and say how it ended."""
    outcomes, deadline = {}, time.monotonic()
    for name, (share, arguments) in jobs.items():
        deadline += share * seconds
        print(f"\n== {name}", flush=True)
        command = [sys.executable, "-u", *arguments]
        job = subprocess.Popen(command, cwd=CHECKOUT, env=variables, start_new_session=True)
        try:
            outcomes[name] = "failed" if job.wait(deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            outcomes[name] = "ran out of time"
        finally:
            if job.poll() is None:
                os.killpg(job.pid, signal.SIGKILL)  # with its workers, which hold GPU memory
                job.wait()
    return outcomes


def main() -> int:
    if not torch.cuda.is_available():
        why = "finds no CUDA device" if torch.version.cuda else "is built without CUDA"
        print(f"There is no GPU to use: torch {torch.__version__} {why}. Nothing was run.")
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with environment() as variables:
        if not is_in_use(variables):
            return 1
        outcomes = run(JOBS, SECONDS, SHORTER | variables)
    print("\n" + "\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
