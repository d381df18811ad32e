"""Language-model heads at their real sizes, beside Inductor, Liger and the three matmuls alone.

python benchmarks/heads.py [HEAD ...]               on CUDA: memory, time and error
python benchmarks/heads.py --simulated [HEAD ...]   with no GPU: the memory of the same CUDA code
"""

from __future__ import annotations

import argparse
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fxgraft
from fxgraft.measure import MIB, best_times, peak_memory


@dataclass(frozen=True)
class Head:
    rows: int = 8192
    width: int = 4096
    vocabulary: int = 128256
    ignored: float = 0.0
    returns_logits: bool = False
    autocast: bool = False
    """fp32 weights under bf16 autocast, instead of bf16 weights."""
    budget: str | None = None

    def loss(self, x: Tensor, weight: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast):
            logits = F.linear(x, weight)
        loss = F.cross_entropy(logits.float(), labels)
        return (loss, logits) if self.returns_logits else (loss,)

    def inputs(self, device: str) -> tuple[Tensor, Tensor, Tensor]:
        dtype = torch.float32 if self.autocast else torch.bfloat16
        x, weight = (
            torch.empty(count, self.width, dtype=dtype, device=device)
            for count in (self.rows, self.vocabulary)
        )
        if device != "cpu":  # the simulated device reads no values
            x.normal_(), weight.normal_(std=self.width**-0.5)
        labels = torch.randint(self.vocabulary, (self.rows,), device=device)
        labels[torch.rand(self.rows, device=device) < self.ignored] = -100
        return x.requires_grad_(), weight.requires_grad_(), labels


HEADS = {
    "8b-4096": Head(rows=4096),
    "8b": Head(),
    "8b-logits": Head(returns_logits=True),
    "8b-ignored": Head(ignored=0.6),
    "8b-autocast": Head(autocast=True),
    "8b-budget": Head(budget="1500MiB"),
    "8b-32768": Head(rows=32768),
    "1b": Head(width=2048),
    "gpt2": Head(width=768, vocabulary=50257),
}


def contestants(head: Head, with_liger: bool) -> dict[str, Callable[..., Any]]:
    def ours(**options: Any) -> Callable[..., Any]:
        options |= {"on_error": "raise", "chunking.advice": False}
        return torch.compile(head.loss, backend="fxgraft", dynamic=False, options=options)

    found = {"Inductor": torch.compile(head.loss, dynamic=False), "fxgraft": ours()}
    if head.budget:
        found["fxgraft"] = ours(**{"budget.peak": head.budget})
    if head.returns_logits:
        found["fxgraft, lazy"] = ours(enable=["lazy"])
    elif with_liger and not head.autocast:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss as Liger

        for name, dtype in {"Liger": None, "Liger, fp32 sum": torch.float32}.items():
            found[name] = lambda x, w, y, loss=Liger(accum_dtype=dtype): (loss(w, x, y),)  # noqa: B008
    return found


def stepping(fn: Callable[..., Any], inputs: tuple[Tensor, ...]) -> Callable[[], Any]:
    def step() -> Any:
        outputs = fn(*inputs)  # held through the backward, as a training loop holds them
        return torch.autograd.grad(outputs[0], inputs[:2])

    return step


def warm_up(name: str, step: Callable[[], Any]) -> int:
    """Returns the bytes that fxgraft claims to save."""
    with fxgraft.record() as report:
        step()
    if name.startswith("fxgraft") and not any(r.plugin == "chunking" for r in report.remarks):
        raise SystemExit(f"fxgraft is not in use: chunking has no remark in {report}")
    return sum(remark.data.get("saved_bytes", 0) for remark in report.remarks)


def three_matmuls(x: Tensor, weight: Tensor) -> Callable[[], object]:
    x, weight = x.detach().bfloat16(), weight.detach().bfloat16()
    weight = F.pad(weight, (0, 0, 0, -len(weight) % 64))
    logits, dx, dw = x @ weight.T, torch.empty_like(x), torch.empty_like(weight)
    products = ((x, weight.T, logits), (logits, weight, dx), (logits.T, x, dw))
    return lambda: [torch.mm(left, right, out=out) for left, right, out in products]


def error(gradients: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> float:
    return max(((g.float() - e).norm() / e.norm()).item() for g, e in zip(gradients, expected))


def on_cuda(head: Head, rounds: int) -> None:
    inputs = head.inputs("cuda")
    exact = tuple(t.detach().float().requires_grad_() for t in inputs[:2])
    sample = replace(head, autocast=False)
    expected = stepping(sample.loss, (*exact, inputs[2]))() if head.rows <= 8192 else None
    del exact
    has_liger = importlib.util.find_spec("liger_kernel") is not None
    steps = {name: stepping(fn, inputs) for name, fn in contestants(head, has_liger).items()}
    claims = {name: warm_up(name, step) for name, step in steps.items()}
    times = best_times(steps | {"three matmuls": three_matmuls(*inputs[:2])}, rounds, "cuda")
    print(f"  {'':18}{'ms':>8}{'ratio':>7}{'peak MiB':>10}{'claimed':>9}{'error to fp32':>15}")
    for name, time in times.items():
        line = f"  {name:18}{time * 1e3:8.2f}{time / times['Inductor']:7.2f}"
        if name in steps:
            line += f"{peak_memory(steps[name], 'cuda') / MIB:10.0f}{claims[name] / MIB:9.0f}"
            line += f"{error(steps[name](), expected):15.2e}" if expected else ""
        print(line, flush=True)


def simulated_peaks(names: list[str]) -> dict[str, dict[str, tuple[int, int]]]:
    """Runs on the simulated device. For each head and contestant: its peak, and its claim."""
    found: dict[str, dict[str, tuple[int, int]]] = {}
    for name in names:
        torch.compiler.reset()
        inputs = HEADS[name].inputs("cpu")
        for who, fn in contestants(HEADS[name], with_liger=False).items():
            claim = warm_up(who, step := stepping(fn, inputs))
            found.setdefault(name, {})[who] = peak_memory(step, "cpu"), claim
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="*", metavar="HEAD", help=", ".join(HEADS))
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    if unknown := set(args.heads) - set(HEADS):
        parser.error(f"unknown head {unknown.pop()!r}; choose from {', '.join(HEADS)}")
    names = args.heads or list(HEADS)
    if args.simulated:
        sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
        from support import simulated_gpu

        print(f"A simulated H100, torch {torch.__version__}: peak MiB, and the claimed saving")
        for name, peaks in simulated_gpu.call("heads:simulated_peaks", names).items():
            for who, (peak, claim) in peaks.items():
                print(f"  {name:14}{who:16}{peak / MIB:8.0f}{claim / MIB:8.0f}")
        return
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in names:
        torch.manual_seed(0)
        torch.compiler.reset()
        print(f"\n{name}: {HEADS[name]}")
        on_cuda(HEADS[name], args.rounds)


if __name__ == "__main__":
    main()
