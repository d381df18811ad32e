"""What fxgraft adds to compile time and run time, beside Inductor, on a small transformer.

python benchmarks/compile_cost.py idle       no plugin applies: cold, warm, and run time
python benchmarks/compile_cost.py chunked    the loss is chunked: cold and warm
python benchmarks/compile_cost.py layers     the host's own time at 3, 10 and 30 layers

A compile is the first forward and backward of a new process, imports included. Cold has an empty
cache folder, but for Inductor's probes of the machine, which any earlier compile leaves there.
"""

from __future__ import annotations

import argparse
import gc
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor, nn

BACKENDS = ("inductor", "fxgraft")
VOCABULARY = {"idle": 512, "chunked": 32768}


class Model(nn.Module):
    """It needs nothing of fxgraft, so that importing that counts as part of the compile."""

    def __init__(self, vocabulary: int, layers: int = 3) -> None:
        super().__init__()
        self.embed, self.head = nn.Embedding(vocabulary, 128), nn.Linear(128, vocabulary, False)
        layer = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(128, 4, 512, **layer) for _ in range(layers))
        )
        self.ids = torch.randint(vocabulary, (4, 128))

    def forward(self) -> Tensor:
        logits = self.head(self.layers(self.embed(self.ids)))
        return nn.functional.cross_entropy(logits.flatten(0, 1), self.ids.flatten())


def first_step(backend: str, vocabulary: int) -> float:
    model, start = Model(vocabulary), time.perf_counter()
    torch.compile(model, backend=backend)().backward()
    return time.perf_counter() - start


def in_new_process(code: str, cache: Path) -> str:
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    command = [sys.executable, "-c", f"from compile_cost import *; print({code})"]
    return subprocess.check_output(command, env=environment, cwd=Path(__file__).parent, text=True)


def first_steps(vocabulary: int, rounds: int) -> None:
    times: dict[tuple[str, str], list[float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        probed = Path(folder, "probed")
        in_new_process("torch.compile(torch.sin)(torch.ones(99))", probed)
        for round_ in range(rounds):
            caches = {b: shutil.copytree(probed, Path(folder, f"{b}{round_}")) for b in BACKENDS}
            for state in ("cold", *["warm"] * 6):
                for backend in BACKENDS:
                    code = f"first_step({backend!r}, {vocabulary})"
                    seconds = float(in_new_process(code, caches[backend]))
                    times.setdefault((state, backend), []).append(seconds)
    for state in ("cold", "warm"):
        show(f"{state} compile", *(min(times[state, backend]) for backend in BACKENDS))


def show(label: str, inductor: float, ours: float) -> None:
    print(f"{label:14} Inductor {inductor:8.4f} s, fxgraft {ours:8.4f} s, {ours / inductor:.3f}")


def run_time() -> None:
    import fxgraft
    from fxgraft.measure import best_times

    model = Model(VOCABULARY["idle"])
    calls = {backend: torch.compile(model, backend=backend) for backend in BACKENDS}
    steps = {name: lambda call=call: call().backward() for name, call in calls.items()}
    with fxgraft.record() as report:
        best_times(steps, 1)
    assert "applied" not in {remark.status for remark in report.remarks}, report
    show("a step", *best_times(steps, 100).values())


def host_time() -> None:
    """The time in the stages and in the cache key, with every built-in on."""
    from fxgraft import testing
    from fxgraft.backend.assembly import StandardHost as Host
    from fxgraft.backend.dry_run import DryRun
    from fxgraft.backend.key import cache_key
    from fxgraft.host.pipeline import Pipeline

    spent = []
    gc.disable()  # or a collection of torch's garbage lands in whichever pass is running

    def timed(fn):
        def run(*args, **kwargs):
            start = time.process_time()
            try:
                return fn(*args, **kwargs)
            finally:
                spent.append(time.process_time() - start)

        return run

    def key(self, gm):
        cache_key(self.host, gm)

    def measure(layers: int, **options: object) -> tuple[float, float]:
        model = Model(VOCABULARY["idle"], layers)
        torch.compiler.reset()
        gc.collect()
        spent.clear()
        start = time.process_time()
        testing.Host(options={"only": None} | options).compile(model)().backward()
        return sum(spent), time.process_time() - start

    with (
        mock.patch.object(Host, "__init__", timed(Host.__init__)),
        mock.patch.object(Pipeline, "run", timed(Pipeline.run)),
        mock.patch.object(DryRun, "_key", timed(key)),
    ):
        chunked = {"chunking.chunk_bytes": "64KiB"}
        measure(1, **chunked)
        for layers in (3, 10, 30):
            (idle, rest), (busy, _) = measure(layers), measure(layers, **chunked)
            shields = idle - measure(layers, disable=["shields"])[0]
            print(
                f"{layers:2} layers: {idle:.3f} s idle, {shields:.3f} s of that in shields, "
                f"{busy:.3f} s chunking, "
                f"beside {rest - idle:.1f} s of torch's own before code generation"
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("which", choices=[*VOCABULARY, "layers"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.which == "layers":
        host_time()
        return
    first_steps(VOCABULARY[args.which], args.rounds)
    if args.which == "idle":
        run_time()


if __name__ == "__main__":
    main()
