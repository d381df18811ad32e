"""Runs the tests marked gpu and the benchmarks on CUDA, within eight minutes."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

SECONDS = 465
WORKERS = str(min(8, os.cpu_count() or 1))
# Each job has a share of the time, and inherits what those before it did not use.
JOBS: dict[str, tuple[float, Sequence[str]]] = {
    "tests": (0.5, ["-m", "pytest", "-q", "-m", "gpu", "--device", "cuda", "-n", WORKERS]),
    "chunking": (0.35, ["benchmarks/chunking.py", "--device", "cuda", "large", "linear", "dpo"]),
    "remat": (0.15, ["benchmarks/remat.py", "transformer", "--device", "cuda"]),
}


def run(jobs: Mapping[str, tuple[float, Sequence[str]]], seconds: float) -> dict[str, str]:
    """Run each job in turn, and say how it ended."""
    outcomes, deadline = {}, time.monotonic()
    for name, (share, arguments) in jobs.items():
        deadline += share * seconds
        print(f"\n== {name}", flush=True)
        command = [sys.executable, "-u", *arguments]
        job = subprocess.Popen(command, cwd=Path(__file__).parents[1], start_new_session=True)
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
        return 0
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    outcomes = run(JOBS, SECONDS)
    print("\n" + "\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    return int(set(outcomes.values()) != {"passed"})


if __name__ == "__main__":
    sys.exit(main())
