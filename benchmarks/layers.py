"""What ``layers`` saves, beside plain Inductor and beside compiling each block by hand.

python benchmarks/layers.py llama       the cold first step and a later one, for 32 layers
python benchmarks/layers.py linears     a later step and a second microbatch, for 16 linears
python benchmarks/layers.py families    the pieces and the compile time of ten architectures

A compile's time is the CPU seconds of its own process, so the C++ compiler's are left out.
"""

from __future__ import annotations

import argparse
import copy
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import fxgraft
from fxgraft.measure import MIB, best_times, peak_memory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cases import real_models, trained_models

OPTIONS = {"layers": {"enable": ["layers"]}, "budget min": {"budget.peak": "min"}}
CONTESTANTS = ["Inductor", "by hand", *OPTIONS]


def compiled(name: str, model: nn.Module, blocks: Callable[[Any], Any]) -> nn.Module:
    """A compiled copy. By hand, each of its ``blocks`` is compiled and the rest runs eagerly."""
    model = copy.deepcopy(model)
    if name == "by hand":
        layers = blocks(model)
        for index, block in enumerate(layers):
            layers[index] = torch.compile(block)
        return model
    how = {"backend": "fxgraft", "options": OPTIONS[name]} if name in OPTIONS else {}
    return torch.compile(model, **how)


def llama_step(name: str) -> Callable[[], None]:
    torch.manual_seed(0)
    model, batch = trained_models.llama(layers=32, tokens=64)
    call = compiled(name, model, lambda model: model.model.layers)

    def step() -> None:
        call(**batch).loss.backward()
        call.zero_grad()

    return step


def cpu_seconds(run: Callable[[], object]) -> float:
    start = time.process_time()
    run()
    return time.process_time() - start


def in_new_process(code: str, cache: Path) -> str:
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", f"from layers import *; torch.set_num_threads(1); {code}"]
    return subprocess.check_output(command, env=environment, cwd=Path(__file__).parent, text=True)


def later_steps(steps: dict[str, Callable[[], object]], rounds: int) -> None:
    best_times(steps, 2)
    times = best_times(steps, rounds)
    for name, seconds in times.items():
        print(f"a later step, {name:12}{seconds:8.4f} s{seconds / times['Inductor']:8.2f}")


def llama() -> None:
    """Each starts with an empty cache folder, but for Inductor's probes of the machine."""
    with tempfile.TemporaryDirectory() as folder:
        probed, cache, cold = Path(folder, "probed"), Path(folder, "cache"), {}
        in_new_process("torch.compile(torch.sin)(torch.ones(99))", probed)
        for name in CONTESTANTS:
            shutil.copytree(probed, cache)
            cold[name] = float(in_new_process(f"print(cpu_seconds(llama_step({name!r})))", cache))
            print(
                f"cold, {name:12}{cold[name]:8.1f} s{cold[name] / cold['Inductor']:8.2f}",
                flush=True,
            )
            shutil.copytree(cache, Path(folder, "warm"), dirs_exist_ok=True)
            shutil.rmtree(cache)
        Path(folder, "warm").rename(cache)
        code = "later_steps({name: llama_step(name) for name in CONTESTANTS}, 15)"
        print(in_new_process(code, cache), end="")


def linears() -> None:
    def steps(width: int, rows: int, hook: Any = None) -> dict[str, Callable[[], object]]:
        torch.compiler.reset()
        model, x = (
            nn.Sequential(*(nn.Linear(width, width) for _ in range(16))),
            torch.randn(rows, width),
        )
        calls = {name: compiled(name, model, lambda m: m) for name in CONTESTANTS[:3]} | {
            "eager": model
        }
        for parameter in (p for call in calls.values() for p in call.parameters() if hook):
            parameter.register_post_accumulate_grad_hook(hook)
        return {name: lambda call=call: call(x).sum().backward() for name, call in calls.items()}

    def descend(parameter: torch.Tensor) -> None:
        parameter.data.sub_(parameter.grad, alpha=1e-3)
        parameter.grad = None

    later_steps(steps(256, 512), 100)
    for label, hook in (("a second microbatch", None), ("SGD in hooks", descend)):
        for name, step in steps(1024, 32, hook).items():
            step()
            print(f"{label}, {name:12}{peak_memory(step) / MIB:8.1f} MiB")


def families() -> None:
    def first_step(name: str) -> tuple[float, Any]:
        torch.compiler.reset()
        call = model if name == "eager" else compiled(name, model, list)
        seconds = cpu_seconds(lambda: call(**batch).loss.backward())
        return seconds, [parameter.grad for parameter in call.parameters()]

    torch.compile(torch.sin, backend="fxgraft")(torch.ones(99))  # the imports
    torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    print(f"{'':10}pieces  distinct  Inductor, s  layers, s  ratio")
    for family, (build, make_batch) in real_models.MODELS.items():
        model, batch = build(layers=6).train(), make_batch(3, 14)
        with fxgraft.record() as report:
            (plain, _), (ours, gradients) = first_step("Inductor"), first_step("layers")
        torch.testing.assert_close(gradients, first_step("eager")[1], rtol=2e-3, atol=2e-3)
        [cut] = [remark.data for remark in report.remarks if "pieces" in remark.data]
        counts = f"{family:10}{cut['pieces']:6}{cut['distinct']:10}"
        print(f"{counts}{plain:13.1f}{ours:11.1f}{ours / plain:7.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("which", choices=["llama", "linears", "families"])
    torch.set_num_threads(1)
    globals()[parser.parse_args().which]()
