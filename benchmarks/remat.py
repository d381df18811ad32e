"""Checkpointing in whole-step graphs, beside eager checkpointing and torch's own pass.

python benchmarks/remat.py blocks        peak memory of 12 checkpointed blocks
python benchmarks/remat.py transformer   memory and time of a training step
python benchmarks/remat.py scaling       the pass's own time, up to 100,000 nodes
"""

from __future__ import annotations

import argparse
import copy
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import fxgraft
from fxgraft.measure import MIB, best_times, peak_memory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cases import whole_steps as cases
from support.tagged import long_step, remat

Step = Callable[..., Any]
# For each device: the vocabulary, the width, the length of a sequence, and the dtype.
TRANSFORMERS = {"cpu": (8192, 256, 256, torch.float32), "cuda": (32768, 1024, 2048, torch.bfloat16)}


def compiled(step: Step, *plugins: str, **inductor: Any) -> Step:
    options = {"only": plugins, "on_error": "raise", "inductor": inductor}
    return torch.compile(step, backend="fxgraft", fullgraph=True, dynamic=False, options=options)


def torchs_pass(step: Step, *inputs: torch.Tensor, **inductor: Any) -> Step | None:
    """The step compiled by plain Inductor, or None if torch's pass raises on it."""
    run = torch.compile(step, fullgraph=True, dynamic=False, options=inductor)
    try:
        run(*inputs)
    except torch._dynamo.exc.BackendCompilerFailed:
        return None
    return run


def blocks() -> None:
    width = 64
    table: dict[str, tuple[Callable[[], torch.nn.Module], int, dict[str, bool]]] = {
        "MLP": (partial(cases.Mlp, width), 1, {}),
        "MLP with dropout": (partial(cases.Mlp, width, 0.1), 1, {}),
        "the same, fallback_random": (partial(cases.Mlp, width, 0.1), 1, {"fallback_random": True}),
        "attention": (partial(cases.Attention, width), 1, {}),
        "MLP, 2 microbatches": (partial(cases.Mlp, width), 2, {}),
        "MLP, 3 microbatches": (partial(cases.Mlp, width), 3, {}),
    }
    print(f"{'peak MiB':28}{'eager':>8}{'torch':>8}{'remat':>8}{'of eager':>10}")
    for name, (block, microbatches, inductor) in table.items():
        torch.compiler.reset()
        step = cases.gradients_step(cases.Stack(block() for _ in range(12)), microbatches)
        x = torch.randn(6, 64, width)
        ours = compiled(step, "remat", **inductor)
        ours(x)
        theirs = torchs_pass(step, x, **inductor)
        eager, mine = (peak_memory(partial(run, x)) / MIB for run in (step, ours))
        peer = f"{peak_memory(partial(theirs, x)) / MIB:.2f}" if theirs else "raises"
        print(f"{name:28}{eager:8.2f}{peer:>8}{mine:8.2f}{mine / eager:10.2f}", flush=True)


def transformer(rounds: int, device: str) -> None:
    vocabulary, width, length, dtype = TRANSFORMERS[device]
    print(f"6 layers of width {width}, vocabulary {vocabulary}, 8 x {length} tokens, {dtype}")
    with torch.device(device):
        model = cases.Transformer(vocabulary, width, depth=6).to(dtype)
        inputs = torch.randint(vocabulary, (2, 8, length)).unbind()

    def fresh() -> Step:
        return cases.training_step(copy.deepcopy(model))

    steps = {
        "eager": fresh(),
        "torch's pass": torchs_pass(fresh(), *inputs),
        "remat": compiled(fresh(), "remat"),
        "remat and chunking": compiled(fresh(), "remat", "chunking"),
    }
    runs = {name: partial(step, *inputs) for name, step in steps.items() if step}
    with fxgraft.record() as report:
        for name, run in runs.items():
            if name != "torch's pass":  # so that all have taken one step
                run()
    print(report)
    losses = {name: run().item() for name, run in runs.items()}
    peaks = {name: peak_memory(run, device) / MIB for name, run in runs.items()}
    times = best_times(runs, rounds, device)
    print(f"{'':20}{'loss':>9}{'peak MiB':>10}{'of eager':>10}{'ms':>8}{'of eager':>10}")
    for name in steps:
        if name not in runs:
            print(f"{name:20}{'raises':>9}")
            continue
        memory = f"{peaks[name]:10.1f}{peaks[name] / peaks['eager']:10.2f}"
        speed = f"{times[name] * 1e3:8.1f}{times[name] / times['eager']:10.2f}"
        print(f"{name:20}{losses[name]:9.5f}{memory}{speed}")


def scaling() -> None:
    print(f"{'nodes':>8}{'seconds':>9}{'us a node':>11}   all three stages, with the host's checks")
    for size in (1_000, 10_000, 100_000):
        gm = long_step(size)
        count, start = len(gm.graph.nodes), time.process_time()
        for stage in ("joint", "post_grad", "schedule"):
            remat(gm, stage=stage)
        seconds = time.process_time() - start
        print(f"{count:8}{seconds:9.2f}{seconds / count * 1e6:11.0f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("which", choices=["blocks", "transformer", "scaling"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--device", default="cpu", choices=TRANSFORMERS, help="for transformer")
    arguments = parser.parse_args()
    torch._dynamo.config.trace_autograd_ops = True
    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads")
    if arguments.which == "transformer":
        transformer(arguments.rounds, arguments.device)
    else:
        {"blocks": blocks, "scaling": scaling}[arguments.which]()
