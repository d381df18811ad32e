"""Whole training steps under bf16 autocast with fused AdamW, beside checkpointing under Inductor.

python benchmarks/fit.py llama      all tensors at the peak, and the time at checkpointing's memory
python benchmarks/fit.py smollm     what a first and a later microbatch allocate
python benchmarks/fit.py simulated  the longest sequence of an 8B Llama with LoRA in 24 GiB
"""

from __future__ import annotations

import argparse
import copy
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as hf

from budget import checkpoint_layers
from fxgraft.measure import MIB, best_times, peak_memory

TOKENS = 1024
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def emulate_matmuls() -> torch.library.Library:
    """For a CPU with no bf16 matmul. NumPy multiplies in fp32, in memory that torch never sees."""
    import numpy as np

    def floats(tensor: torch.Tensor) -> Any:
        if tensor.dtype != torch.bfloat16:
            return tensor.detach().numpy()
        return np.left_shift(tensor.detach().view(torch.int16).numpy(), 16, dtype="i4").view("f4")

    def addmm(bias: Any, a: Any, b: Any, *, beta: Any = 1, alpha: Any = 1, out: Any = None) -> Any:
        product = floats(a) @ floats(b)
        product *= alpha
        if bias is not None and beta:
            product += beta * floats(bias)
        out = a.new_empty(product.shape) if out is None else out
        return out.resize_(product.shape).copy_(torch.from_numpy(product))

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):
        for name in ("mm", "mm.out"):
            library.impl(name, lambda a, b, out=None: addmm(None, a, b, out=out), "CPU")
        for name in ("addmm", "addmm.out"):
            library.impl(name, addmm, "CPU")
        library.impl("addmm_", lambda c, a, b, **scales: addmm(c, a, b, **scales, out=c), "CPU")
    return library


class Run:
    """One contestant. With no ``options`` it is checkpointing under Inductor."""

    def __init__(self, model: Any, options: dict[str, Any] | None, loss_outside: bool) -> None:
        self.model, self._loss_outside = copy.deepcopy(model).train(), loss_outside
        if options is None:
            checkpoint_layers(self.model)
        how = options and {"backend": "fxgraft", "options": {"enable": ["lazy"]} | options}
        self._call = torch.compile(self.model, fullgraph=True, **(how or {}))
        self._ids = torch.randint(model.config.vocab_size, (1, TOKENS))
        self._optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)

    def microbatch(self) -> None:
        ids = self._ids
        with torch.autocast("cpu", torch.bfloat16):
            if self._loss_outside:
                logits = self._call(ids).logits[0, :-1]
                loss = torch.nn.functional.cross_entropy(logits, ids[0, 1:])
                del logits
            else:
                loss = self._call(ids, labels=ids).loss
        loss.backward()

    def step(self, microbatches: int = 1) -> None:
        for _ in range(microbatches):
            self.microbatch()
        self._optimizer.step()
        self._optimizer.zero_grad()

    def total(self, microbatches: int) -> int:
        self.step(microbatches)
        weights = sum(parameter.nbytes for parameter in self.model.parameters())
        return 3 * weights + peak_memory(lambda: self.step(microbatches))


def llama(arguments: argparse.Namespace) -> None:
    config = hf.LlamaConfig(
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=4,
        num_attention_heads=8,
        num_key_value_heads=2,
        vocab_size=16032,
        use_cache=False,
    )
    model = hf.LlamaForCausalLM(config)
    peer, least = (Run(model, o, arguments.loss_outside) for o in (None, {"budget.peak": "min"}))
    for count in (1, 2):
        theirs, ours = peer.total(count), least.total(count)
        print(f"{count} microbatches: checkpointing {theirs / MIB:.0f} MiB, min {ours / MIB:.0f}")
    alone = peak_memory(peer.step)
    given = Run(model, {"budget.peak": alone}, arguments.loss_outside)
    given.step()
    steps: dict[str, Callable[[], object]] = {"peer": peer.step, "given": given.step}
    times = best_times(steps | {"min": least.step}, arguments.rounds)
    print(f"given checkpointing's {alone / MIB:.0f} MiB: {peak_memory(given.step) / MIB:.0f} MiB")
    print(*(f"{name} {s / times['peer']:.2f}" for name, s in times.items()), "of its time")


class Adapted(torch.nn.Module):
    """LoRA of rank 16."""

    def __init__(self, base: torch.nn.Linear) -> None:
        super().__init__()
        self.base, self.down = base, torch.nn.Linear(base.in_features, 16, bias=False)
        self.up = torch.nn.Linear(16, base.out_features, bias=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.up(self.down(x))


def longest(is_ours: bool) -> int:
    """Runs on the simulated device, where memory is allocated and never touched."""
    sizes = {"num_key_value_heads": 8, "intermediate_size": 14336, "vocab_size": 128256}
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(use_cache=False, **sizes)).requires_grad_(False)
        for attention in (layer.self_attn for layer in model.model.layers):
            attention.q_proj, attention.v_proj = map(Adapted, (attention.q_proj, attention.v_proj))
    model = model.to(torch.bfloat16).to_empty(device="cpu").train()
    held = sum(p.nbytes * (3 if p.requires_grad else 1) for p in model.parameters())
    if is_ours:
        model.compile(backend="fxgraft", options={"budget.peak": "min", "enable": ["lazy"]})
    else:
        checkpoint_layers(model)
        torch._functorch.config.graphsafe_rng_functionalization = False  # it has no generators
        model.compile(fullgraph=True)

    def peak(tokens: int) -> int:
        ids = torch.zeros(1, tokens, dtype=torch.int64)
        torch._dynamo.maybe_mark_dynamic(ids, 1)
        model.zero_grad()
        return held + peak_memory(lambda: model(ids, labels=ids).loss.backward(), "cpu")

    tokens = 16384 if is_ours else 4096
    peak(tokens)
    (short, long), limit = map(peak, (tokens, 2 * tokens if is_ours else tokens + 1024)), 24 << 30
    step = tokens if is_ours else 1024
    found = (tokens + (limit - short) * step // (long - short)) // 256 * 256
    while peak(found) > limit:
        found -= 256
    return found


def simulated(arguments: argparse.Namespace) -> None:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support import simulated_gpu

    for name in ("fxgraft", "checkpointing"):
        print(f"{name}: {simulated_gpu.call('fit:longest', name == 'fxgraft')} tokens", flush=True)


def smollm(arguments: argparse.Namespace) -> None:
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32, use_cache=False)
    for name, options in (("min", {"budget.peak": "min"}), ("checkpointing", None)):
        run = Run(model, options, arguments.loss_outside)
        run.microbatch()
        later = peak_memory(run.microbatch)
        run.model.zero_grad()
        first = peak_memory(run.microbatch)
        print(f"{name}: first {first / MIB:.0f} MiB, later {later / MIB:.0f} MiB", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("which", choices=["llama", "smollm", "simulated"])
    parser.add_argument("--emulate", action="store_true", help="multiply in fp32, with NumPy")
    parser.add_argument("--loss-outside", action="store_true", help="of the compiled model")
    parser.add_argument("--rounds", type=int, default=5)
    given_arguments = parser.parse_args()
    torch.set_num_threads(1)
    emulation = emulate_matmuls() if given_arguments.emulate else None
    globals()[given_arguments.which](given_arguments)
