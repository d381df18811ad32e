"""Models unlike a transformer at 40% of Inductor's peak, some beside a loop written by hand.

python benchmarks/families.py [NAME ...]
python benchmarks/families.py --long 8192 16384     a small Llama at "min", by how it is masked
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from fxgraft.measure import MIB, best_times, peak_memory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from cases.families import FAMILIES

PARTS = 8
BY_HAND = {"unet2d": ("x", "y"), "nerf": ("p", "y"), "pinn_func": ("x",)}
"""The variables of each loss that hold its rows."""
Step = Callable[[], None]


def stepping(module: torch.nn.Module, loss: Callable[[], Any], **how: Any) -> Step:
    compiled = torch.compile(loss, **how)

    def step() -> None:
        if (result := compiled()).requires_grad:
            result.backward()
            module.zero_grad()

    step()
    return step


def copied(loss: Any, **variables: Any) -> Any:
    """A function with code of its own, for Dynamo, and with other values for these variables."""
    cells = dict(zip(loss.__code__.co_freevars, loss.__closure__))
    cells |= {name: type(cells[name])(value) for name, value in variables.items()}
    return type(loss)(loss.__code__.replace(), loss.__globals__, closure=tuple(cells.values()))


def by_hand(module: torch.nn.Module, loss: Any, names: tuple[str, ...]) -> Step:
    """Each part's backward follows its forward at once, so nothing runs twice."""
    cells = dict(zip(loss.__code__.co_freevars, loss.__closure__))
    rows = {name: cells[name].cell_contents.chunk(PARTS) for name in names}
    own = copied(loss, **dict.fromkeys(names))
    cells, compiled = dict(zip(own.__code__.co_freevars, own.__closure__)), torch.compile(own)

    def step() -> None:
        for index in range(PARTS):
            for name in names:
                cells[name].cell_contents = rows[name][index]
            (compiled() / PARTS).backward()
        module.zero_grad()

    step()
    return step


def compare(name: str, rounds: int) -> None:
    module, loss = FAMILIES[name]()
    options = {"budget.peak": "40%", "on_error": "raise"}
    steps = {"Inductor": stepping(module, copied(loss))}
    steps["fxgraft"] = stepping(module, copied(loss), backend="fxgraft", options=options)
    if name in BY_HAND:
        steps["by hand"] = by_hand(module, loss, BY_HAND[name])
    times = best_times(steps, rounds)
    cells = (
        f"{label} {peak_memory(step) / MIB:.1f} MiB {times[label] / times['Inductor']:.2f}"
        for label, step in steps.items()
    )
    print(f"{name:14}", *cells, sep="   ", flush=True)


def long(tokens: int, masks: list[str]) -> None:
    import transformers as hf

    sizes = {"hidden_size": 64, "intermediate_size": 224, "num_attention_heads": 2}
    config = hf.LlamaConfig(num_hidden_layers=2, vocab_size=4096, use_cache=False, **sizes)
    model, ids = hf.LlamaForCausalLM(config), torch.randint(4096, (1, tokens))
    places = torch.arange(tokens)[None]
    given = {"none": {}, "padded": {"attention_mask": (places < tokens - 100).long()}}
    given["packed"] = {"position_ids": places % 1500}
    for name in masks:
        torch.compiler.reset()
        options = {"budget.peak": "min", "enable": ["lazy"]}
        compiled = torch.compile(model, backend="fxgraft", options=options)

        def step(compiled: Any = compiled, name: str = name) -> None:
            F.cross_entropy(compiled(ids, **given[name]).logits[0], ids[0]).backward()
            model.zero_grad()

        step()
        print(f"{tokens} tokens, {name}: {peak_memory(step) / MIB:.1f} MiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(FAMILIES))
    parser.add_argument("--long", nargs="+", type=int, default=[], metavar="TOKENS")
    parser.add_argument("--masks", nargs="+", default=["none", "padded", "packed"])
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for count in arguments.long:
        long(count, arguments.masks)
    for family in arguments.names or ([] if arguments.long else FAMILIES):
        torch.manual_seed(0)
        torch.compiler.reset()
        with torch._dynamo.config.patch(
            capture_dynamic_output_shape_ops=False, capture_scalar_outputs=False
        ):
            compare(family, arguments.rounds)
