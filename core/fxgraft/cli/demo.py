"""``fxgraft demo``: train a language model for a few steps, with Inductor and with fxgraft."""

from __future__ import annotations

import argparse
import gc
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from fxgraft.backend.assembly import StandardHost
from fxgraft.cli.models import HubLM, SmallLM, batches
from fxgraft.errors import FxgraftError
from fxgraft.measure import MIB, peak_memory, seconds
from fxgraft.report import record

Model = SmallLM | HubLM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME", help="a Hugging Face causal LM, or its folder")
    parser.add_argument("--steps", type=_at_least(1), default=8, help="default: %(default)s")
    parser.add_argument("--batch", type=_at_least(1), default=4, help="default: %(default)s")
    parser.add_argument("--tokens", type=_at_least(2), default=512, help="default: %(default)s")
    parser.add_argument("--budget", metavar="PEAK", help="a size such as 64MiB, a share, or min")
    parser.add_argument(
        "--total", metavar="SIZE", help="for all tensors; default: below the peers'"
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number


class Result(NamedTuple):
    peak: int
    """Of all tensors, during a forward and backward."""
    step_peak: int
    seconds: float
    losses: list[float]


def _train(model: Model, data: Tensor, device: str, **how: Any) -> Result:
    """The memory is that of one more step, once the optimizer has its state."""
    compiled = torch.compile(model, **how)
    optimizer = torch.optim.AdamW(model.parameters(), lr=model.learning_rate, fused=True)
    losses, times = [], []

    def forward_and_backward(ids: Tensor) -> None:
        (loss := compiled(ids)).backward()
        losses.append(loss.item())

    for ids in data:
        times.append(seconds(partial(forward_and_backward, ids), device))
        optimizer.step()
        optimizer.zero_grad()
    times.append(seconds(partial(forward_and_backward, data[0]), device))
    optimizer.zero_grad()
    peak = peak_memory(partial(forward_and_backward, data[0]), device)
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *state, data))
    return Result(held + peak, peak, min(times), losses[: len(data)])


def run(args: argparse.Namespace) -> int:
    given = {"budget.peak": args.budget, "budget.total": args.total}
    options = {name: setting for name, setting in given.items() if setting is not None}
    StandardHost(options)  # a bad option fails here, not after Inductor's compile
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise FxgraftError("torch finds no GPU. Use --device cpu.")
    console = Console(highlight=False, markup=False, soft_wrap=True)

    def make() -> Model:
        """One model at a time, since a total counts every tensor of the process."""
        torch.compiler.reset()
        torch.manual_seed(0)
        return (HubLM(args.model, args.tokens) if args.model else SmallLM(args.tokens)).to(device)

    model = make()
    data = batches(model.vocabulary, args.steps, args.batch, args.tokens).to(device)
    size = sum(parameter.numel() for parameter in model.parameters())
    console.print(
        f"Training {args.model or 'a small GPT'} on {device}: {size / 1e6:.0f}M parameters, "
        f"vocabulary {model.vocabulary}, {args.batch} x {args.tokens} tokens a step",
        style="bold",
    )
    results: dict[str, Result] = {}
    with record() as report:
        for name in ("Inductor", "checkpointing", "fxgraft"):
            how: dict[str, Any] = {}
            if name == "checkpointing":
                model.use_checkpoints()
            elif name == "fxgraft":
                options = options or {"budget.total": _below(results["checkpointing"], 4 * size)}
                how = {"backend": "fxgraft", "options": options}
            gc.collect()
            console.print(f"Training with {name}{f', options={options}' * bool(how)} ...")
            with console.status("the first compile takes up to a minute"):
                results[name] = _train(model, data, device, **how)
            model = make()
    for step in range(args.steps):
        losses = "   ".join(f"{name} {r.losses[step]:.4f}" for name, r in results.items())
        console.print(f"step {step + 1}/{args.steps}   loss: {losses}")
    console.print(_comparison(results))
    console.print("Report", style="bold")
    console.print(str(report))
    return 0


def _below(peer: Result, gradients: int) -> str:
    """A card with room for the gradients, and for half of all else in the peer's step."""
    return f"{math.ceil((peer.peak - max(0, peer.step_peak - gradients) / 2) / MIB)}MiB"


def _comparison(results: dict[str, Result]) -> Table:
    table = Table("Forward and backward", "Inductor", "fxgraft", "ratio", "checkpointing")
    for column in table.columns[1:]:
        column.justify = "right"
    rows = [
        ("all tensors", "{:.0f} MiB", [result.peak / MIB for result in results.values()]),
        ("peak memory", "{:.0f} MiB", [result.step_peak / MIB for result in results.values()]),
        ("best step time", "{:.3f} s", [result.seconds for result in results.values()]),
        ("last loss", "{:.4f}", [result.losses[-1] for result in results.values()]),
    ]
    for label, form, (inductor, peer, ours) in rows:
        ratio = f"{ours / inductor:.2f}"
        table.add_row(label, form.format(inductor), form.format(ours), ratio, form.format(peer))
    return table
