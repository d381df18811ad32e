"""``fxgraft demo``: train a language model for a few steps, with Inductor and with fxgraft."""

from __future__ import annotations

import argparse
import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor

from fxgraft.backend.assembly import StandardHost
from fxgraft.cli.models import HubLM, SmallLM, batches
from fxgraft.errors import FxgraftError
from fxgraft.measure import MIB, peak_memory, seconds
from fxgraft.report import record


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", metavar="NAME", help="a Hugging Face causal LM, or its folder")
    parser.add_argument("--steps", type=_at_least(1), default=8, help="default: %(default)s")
    parser.add_argument("--batch", type=_at_least(1), default=4, help="default: %(default)s")
    parser.add_argument("--tokens", type=_at_least(2), default=512, help="default: %(default)s")
    parser.add_argument("--budget", metavar="PEAK", help="a size such as 64MiB, a share, or min")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")


def _at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}")
        return int(text)

    return whole_number


class Trainer:
    def __init__(
        self,
        model: SmallLM | HubLM,
        backend: str,
        device: str,
        options: dict[str, Any] | None = None,
    ) -> None:
        self.losses: list[float] = []
        self.times: list[float] = []
        self._device = device
        self._compiled = torch.compile(model, backend=backend, options=options)
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=model.learning_rate)

    def dry_run(self, ids: Tensor) -> None:
        self._compiled(ids).backward()
        self._optimizer.zero_grad()

    def step(self, ids: Tensor) -> None:
        def forward_and_backward() -> None:
            loss = self._compiled(ids)
            loss.backward()
            self.losses.append(loss.item())

        self.times.append(seconds(forward_and_backward, self._device))
        self._optimizer.step()
        self._optimizer.zero_grad()


def run(args: argparse.Namespace) -> int:
    options = {} if args.budget is None else {"budget.peak": args.budget}
    StandardHost(options)  # a bad option fails here, not after Inductor's compile
    device = args.device or ("cuda" if torch.cuda.is_available() else "cpu")
    if device == "cuda" and not torch.cuda.is_available():
        raise FxgraftError("torch finds no GPU. Use --device cpu.")
    console = Console(highlight=False, markup=False, soft_wrap=True)
    torch.manual_seed(0)
    model = (HubLM(args.model, args.tokens) if args.model else SmallLM(args.tokens)).to(device)
    data = batches(model.vocabulary, args.steps, args.batch, args.tokens).to(device)
    size = sum(parameter.numel() for parameter in model.parameters())
    console.print(
        f"Training {args.model or 'a small GPT'} on {device}: {size / 1e6:.0f}M parameters, "
        f"vocabulary {model.vocabulary}, {args.batch} x {args.tokens} tokens a step",
        style="bold",
    )

    trainers = {
        "Inductor": Trainer(copy.deepcopy(model), "inductor", device),
        "fxgraft": Trainer(model, "fxgraft", device, options),
    }
    peaks = {}
    with record() as report:
        for name, trainer in trainers.items():
            console.print(f"Compiling with {name} ...")
            with console.status("the first time takes up to a minute"):
                trainer.dry_run(data[0])
                peaks[name] = peak_memory(partial(trainer.dry_run, data[0]), device)
        for step, ids in enumerate(data, start=1):
            for trainer in trainers.values():
                trainer.step(ids)
            losses = "   ".join(f"{name} {t.losses[-1]:.4f}" for name, t in trainers.items())
            console.print(f"step {step}/{args.steps}   loss: {losses}")

    console.print(_comparison(trainers, peaks))
    console.print("Report", style="bold")
    console.print(str(report))
    return 0


def _comparison(trainers: dict[str, Trainer], peaks: dict[str, int]) -> Table:
    table = Table("Forward and backward", *trainers, "ratio")
    for column in table.columns[1:]:
        column.justify = "right"
    rows = [
        ("peak memory", "{:.0f} MiB", [peaks[name] / MIB for name in trainers]),
        ("best step time", "{:.3f} s", [min(t.times) for t in trainers.values()]),
        ("last loss", "{:.4f}", [t.losses[-1] for t in trainers.values()]),
    ]
    for label, form, (inductor, ours) in rows:
        table.add_row(label, form.format(inductor), form.format(ours), f"{ours / inductor:.2f}")
    return table
