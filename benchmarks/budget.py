"""Memory against time under ``budget.peak``, beside Inductor's own ways to save memory.

python benchmarks/budget.py llama             the four budgets, and the peers
python benchmarks/budget.py vit resnet t5     40% of Inductor's peak
python benchmarks/budget.py planning          the time to plan 80 layers
"""

from __future__ import annotations

import argparse
import collections
import copy
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._functorch import config

from fxgraft.backend.pieces import cutting, fitting
from fxgraft.backend.trials import Trials
from fxgraft.measure import MIB, best_times, peak_memory
from fxgraft.planner import chains
from fxgraft.planner.planning import Planning

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cases.trained_models import MODELS

Step = Callable[[], None]


def compiled(model: Any, batch: dict[str, Any], share: float = 1.0, **how: Any) -> Step:
    """A step that has run once. ``share`` is torch's ``activation_memory_budget``."""

    def loss() -> torch.Tensor:
        return model(**batch).loss

    loss.__code__ = loss.__code__.replace()  # Dynamo keeps its compiles on the code
    run = torch.compile(loss, **{"dynamic": False} | how)

    def step() -> None:
        run().backward()
        model.zero_grad()

    with config.patch(activation_memory_budget=share):
        step()
    return step


def checkpoint_layers(model: Any) -> None:
    """With neither of the side effects for which Dynamo would leave the model uncompiled."""
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.disable_input_require_grads()
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def budget(peak: str) -> dict[str, Any]:
    return {"backend": "fxgraft", "options": {"budget.peak": peak, "on_error": "raise"}}


def compare(name: str, rounds: int) -> None:
    model, batch = MODELS[name]()
    steps = {"Inductor": compiled(model.train(), batch)}
    if name == "llama":
        checkpointed = copy.deepcopy(model)
        checkpoint_layers(checkpointed)
        steps["activation_memory_budget=0.2"] = compiled(model, batch, 0.2)
        steps["gradient_checkpointing_enable()"] = compiled(checkpointed, batch, fullgraph=True)
        steps["fxgraft"] = compiled(model, batch, backend="fxgraft")
    for peak in ["520MiB", "330MiB", "200MiB", "140MiB"] if name == "llama" else ["40%"]:
        steps[f"budget {peak}"] = compiled(model, batch, **budget(peak))
    peaks = {label: peak_memory(step) for label, step in steps.items()}
    times = best_times(steps, rounds)
    print(f"\n{name:34}{'MiB':>8}{'share':>8}{'time':>8}   Inductor: {times['Inductor']:.2f} s")
    for label in steps:
        share, ratio = peaks[label] / peaks["Inductor"], times[label] / times["Inductor"]
        print(f"{label:34}{peaks[label] / MIB:8.0f}{share:8.2f}{ratio:8.2f}", flush=True)


def planning(peak: str) -> None:
    """CPU seconds of the planner itself, and of all that a budget adds to a compile in pieces."""
    model, batch = MODELS["llama"](layers=80, tokens=64)
    spent = collections.Counter[str]()

    def timed(label: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            start = time.process_time()
            try:
                return function(*args, **kwargs)
            finally:
                spent[label] += time.process_time() - start

        return run

    with (
        torch._inductor.config.patch(fx_graph_cache=False),
        config.patch(enable_autograd_cache=False),
        mock.patch.object(Planning, "run", timed("planning", Planning.run)),
        mock.patch.object(fitting, "allot", timed("planning", fitting.allot)),
        mock.patch.object(chains, "joined", timed("planning", chains.joined)),
        mock.patch.object(cutting, "cut", timed("cutting", cutting.cut)),
        mock.patch.object(Trials, "ladder", timed("ladders, traced", Trials.ladder)),
        mock.patch.object(Trials, "of_inductor", timed("Inductor's peak", Trials.of_inductor)),
    ):
        timed("the first step", compiled)(model, batch, **budget(peak))
    print("\n".join(f"{label:20}{seconds:6.1f} s" for label, seconds in spent.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="+", choices=[*MODELS, "planning"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peak", default="min", help="for planning")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for case in arguments.cases:
        torch.manual_seed(0)
        planning(arguments.peak) if case == "planning" else compare(case, arguments.rounds)
