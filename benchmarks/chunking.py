"""Peak memory and time of chunked losses, beside eager PyTorch, Inductor and torch's own chunkers.

python benchmarks/chunking.py [WORKLOAD ...] [--rounds N] [--device cuda]
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft.inductor import onednn
from fxgraft.measure import MIB, best_times, peak_memory
from fxgraft_chunking.runtime import matmuls


@dataclass
class Workload:
    fn: Callable[..., Any]
    """Returns the loss, or a tuple that starts with it."""
    inputs: tuple[Any, ...]
    leaves: list[Tensor]
    peers: dict[str, Callable[..., Any]] = field(default_factory=dict)
    floor: Callable[[], object] | None = None

    def step(self, fn: Callable[..., Any]) -> tuple[Tensor, ...]:
        outputs = fn(*self.inputs)  # held through the backward, as a training loop holds them
        loss = outputs[0] if isinstance(outputs, tuple) else outputs
        return torch.autograd.grad(loss, self.leaves)


def _head(rows: int, width: int, vocabulary: int) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(rows, width, requires_grad=True)
    weight = (torch.randn(vocabulary, width) / width**0.5).requires_grad_()
    return x, weight, torch.randint(vocabulary, (rows,))


def _cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), labels)


def _upcast_cross_entropy(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), labels)


def _auto_chunker(fn: Callable[..., Any], chunks: int) -> Callable[..., Any]:
    options: dict[str, Any] = {"auto_chunker.enable": True, "auto_chunker.num_chunk": chunks}
    return torch.compile(fn, options=options)


def _three_matmuls(x: Tensor, weight: Tensor, labels: Tensor) -> Callable[[], object]:
    """The floor on time: whole matmuls by the default library, into buffers that exist."""
    x, weight = x.detach(), weight.detach()
    logits, dx, dw = x @ weight.T, torch.empty_like(x), torch.empty_like(weight)
    products = ((x, weight.T, logits), (logits, weight, dx), (logits.T, x, dw))
    return lambda: [torch.mm(left, right, out=out) for left, right, out in products]


def linear() -> Workload:
    """Linear + cross-entropy, 4096 x 256 x 32768, fp32."""
    inputs = _head(4096, 256, 32768)
    peers = {f"auto-chunker, {n} chunks": _auto_chunker(_cross_entropy, n) for n in (8, 32)}
    if hasattr(F, "linear_cross_entropy"):
        options = torch.nn.LinearCrossEntropyOptions()
        peers["F.linear_cross_entropy"] = lambda *a: F.linear_cross_entropy(*a, options=options)
    return Workload(_cross_entropy, inputs, list(inputs[:2]), peers, _three_matmuls(*inputs))


def ignored() -> Workload:
    """The same with 60% of the labels ignored."""
    inputs = _head(4096, 256, 32768)
    inputs[2][torch.rand(4096) < 0.6] = -100
    return Workload(_cross_entropy, inputs, list(inputs[:2]))


def autocast() -> Workload:
    """The same under bf16 autocast."""
    inputs = _head(4096, 256, 32768)
    fn = torch.autocast(inputs[0].device.type, dtype=torch.bfloat16)(_cross_entropy)
    return Workload(lambda *args: fn(*args), inputs, list(inputs[:2]))


def bf16(rows: int = 4096, vocabulary: int = 32768) -> Workload:
    """The same with bf16 weights, and logits upcast for the loss."""
    x, weight, labels = _head(rows, 256, vocabulary)
    leaves = [t.detach().bfloat16().requires_grad_() for t in (x, weight)]
    return Workload(_upcast_cross_entropy, (*leaves, labels), leaves)


def dpo() -> Workload:
    """A DPO loss over 8 sequences of 512 tokens, width 256, vocabulary 32768, fp32."""

    def loss(x: Tensor, weight: Tensor, labels: Tensor, reference: Tensor) -> Tensor:
        log_probs = F.linear(x.view(8, 512, -1), weight).log_softmax(-1)
        per_token = log_probs.gather(-1, labels.view(8, 512, 1)).squeeze(-1)
        chosen, rejected = (per_token.sum(-1) - reference).chunk(2)
        return -F.logsigmoid(0.01 * (chosen - rejected)).mean()

    inputs = _head(4096, 256, 32768)
    return Workload(loss, (*inputs, torch.randn(8)), list(inputs[:2]))


def _distilgpt2(with_logits: bool) -> Workload:
    from transformers import AutoModelForCausalLM

    no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **no_dropout).train()
    model.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph

    def fn(ids: Tensor) -> Any:
        output = model(input_ids=ids, labels=ids, use_cache=False)
        return (output.loss, output.logits) if with_logits else output.loss

    ids = torch.randint(model.config.vocab_size, (4, 512))
    return Workload(fn, (ids,), list(model.parameters()))


def distilgpt2() -> Workload:
    """distilgpt2, 4 x 512 tokens, fp32, returning the loss."""
    workload = _distilgpt2(with_logits=False)
    workload.peers["auto-chunker, 4 chunks"] = _auto_chunker(workload.fn, 4)
    return workload


def distilgpt2_logits() -> Workload:
    """distilgpt2, 4 x 512 tokens, fp32, returning the loss and the logits."""
    return _distilgpt2(with_logits=True)


def compare(workload: Workload, rounds: int, device: str, with_peers: bool) -> None:
    contestants = {"eager": workload.fn, "inductor": torch.compile(workload.fn)}
    contestants |= workload.peers if with_peers else {}
    options = {"on_error": "raise"}
    contestants["fxgraft"] = torch.compile(workload.fn, backend="fxgraft", options=options)
    expected = workload.step(workload.fn)
    steps, errors = {}, {}
    for name, fn in contestants.items():
        try:
            gradients = workload.step(fn)
        except Exception as error:
            if name not in workload.peers:
                raise
            print(f"  {name} fails: {str(error).splitlines()[0]}")
            continue
        pairs = [(g.float(), e.float()) for g, e in zip(gradients, expected)]
        errors[name] = (
            sum((g - e).norm() ** 2 for g, e in pairs) / sum(e.norm() ** 2 for _, e in pairs)
        ) ** 0.5
        steps[name] = lambda fn=fn: workload.step(fn)
    peaks = {name: peak_memory(step, device) for name, step in steps.items()}
    floor = {"the three matmuls alone": workload.floor} if workload.floor else {}
    times = best_times(steps | floor, rounds, device)
    print(f"  {'':26}{'peak MiB':>9}{'ratio':>7}{'seconds':>9}{'ratio':>7}{'gradient error':>16}")
    for name in steps:
        print(
            f"  {name:26}{peaks[name] / MIB:9.1f}{peaks[name] / peaks['inductor']:7.2f}"
            f"{times[name]:9.3f}{times[name] / times['inductor']:7.2f}{errors[name]:16.1e}"
        )
    for name in floor:
        print(f"  {name:42}{times[name]:9.3f}{times[name] / times['inductor']:7.2f}")


def scaling(rounds: int, device: str) -> None:
    """Linear + cross-entropy at 2048 and at 20480 rows, width 256, vocabulary 32768."""
    steps, extra = {}, {}
    for rows in (2048, 20480):
        inputs = _head(rows, 256, 32768)
        workload = Workload(_cross_entropy, inputs, list(inputs[:2]))
        compiled = torch.compile(_cross_entropy, backend="fxgraft", dynamic=False)
        step = steps[f"{rows} rows"] = lambda w=workload, fn=compiled: w.step(fn)
        gradient_bytes = sum(gradient.nbytes for gradient in step())
        extra[f"{rows} rows"] = peak_memory(step, device) - gradient_bytes
    times = best_times(steps, rounds, device)
    for name, time in times.items():
        print(
            f"  {name:12}{extra[name] / MIB:6.1f} MiB beyond inputs and gradients,"
            f"{time:7.3f} s, ratio {time / min(times.values()):.2f}"
        )


def _by_path(path: str, step: Callable[[], object]) -> Callable[[], object]:
    """``step``, with each matmul of its loop on this path instead of the measured one."""
    return mock.patch.object(matmuls, "fastest", lambda kind, ways: path)(step)


def paths(rounds: int, device: str) -> None:
    """Heads of 4096 x 256 x 32768, and the dense one on each of the CPU's matmul paths."""
    heads = {"dense": linear(), "60% ignored": ignored()}
    if device != "cpu" or onednn.is_native(torch.bfloat16):
        heads["pure bf16"] = bf16()
    else:  # Inductor's step would take over a minute
        heads["pure bf16, 1024 x 8192"] = bf16(1024, 8192)
    print(f"  {'':24}{'':18}{'peak MiB':>9}{'seconds':>9}{'ratio':>7}")
    for name, head in heads.items():
        torch.compiler.reset()
        ours = torch.compile(head.fn, backend="fxgraft", options={"on_error": "raise"})
        steps: dict[str, Callable[[], object]] = {
            "inductor": partial(head.step, torch.compile(head.fn)),
            "fxgraft": partial(head.step, ours),
        }
        for step in steps.values():
            step()
        if name == "dense" and device == "cpu":
            steps |= {f"  all by {p}": _by_path(p, steps["fxgraft"]) for p in ("torch", "onednn")}
        peaks = {label: peak_memory(step, device) for label, step in steps.items()}
        times = best_times(steps, rounds if name == "dense" else min(rounds, 3), device)
        for label, time in times.items():
            ratio = time / times["inductor"]
            print(f"  {name:24}{label:18}{peaks[label] / MIB:9.1f}{time:9.3f}{ratio:7.2f}")


SERIES = {"scaling": scaling, "paths": paths}
WORKLOADS = {
    f.__name__: f for f in (linear, ignored, autocast, bf16, dpo, distilgpt2, distilgpt2_logits)
}


def main() -> None:
    names = [*WORKLOADS, *SERIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--no-peers", action="store_true", help="only eager and Inductor")
    args = parser.parse_args()
    if unknown := set(args.workloads) - set(names):
        parser.error(f"unknown workload {unknown.pop()!r}; choose from {', '.join(names)}")
    if args.device != "cpu":
        torch.set_default_device(args.device)
    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads")
    for name in args.workloads or names:
        torch.manual_seed(0)
        torch.compiler.reset()
        print(f"\n{(WORKLOADS | SERIES)[name].__doc__}")
        if name in SERIES:
            SERIES[name](args.rounds, args.device)
        else:
            compare(WORKLOADS[name](), args.rounds, args.device, not args.no_peers)


if __name__ == "__main__":
    main()
