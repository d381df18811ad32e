"""Lazy logits beside Inductor: time with the loss outside, and peak memory in training set-ups.

python benchmarks/lazy.py [speed | SET-UP ...] [--rounds N]
python benchmarks/lazy.py speed --device cuda

The set-ups peft, lightning and trl need those packages.
"""

from __future__ import annotations

import argparse
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fxgraft.measure import MIB, best_times, peak_memory

COMPILES: dict[str, dict[str, Any]] = {
    "Inductor": {},
    "lazy": {"backend": "fxgraft", "options": {"enable": ["lazy"]}},
}
BATCH, LENGTH, WIDTH, VOCABULARY = 4, 512, 64, 16384
SPEED_SIZES = {
    "cpu": (4096, 256, 32768, torch.float32),
    "cuda": (8192, 2048, 128256, torch.bfloat16),
}
Run = Callable[[], object]


def _step(x: Tensor, weight: Tensor, how: str, logs_accuracy: bool = False) -> Run:
    labels = torch.randint(len(weight), (len(x),), device=x.device)
    model = torch.compile(lambda x, weight: F.linear(x.tanh(), weight), **COMPILES[how])

    def run() -> float:
        logits = model(x, weight)
        F.cross_entropy(logits.float(), labels).backward()
        x.grad = weight.grad = None
        return (logits.argmax(-1) == labels).float().mean().item() if logs_accuracy else 0.0

    run()
    return run


def speed(rounds: int, device: str) -> None:
    rows, width, vocabulary, dtype = SPEED_SIZES[device]
    print(f"{rows} x {width} x {vocabulary} in {dtype}, with cross-entropy in eager code")
    x, weight = (torch.randn(n, width, dtype=dtype, device=device) for n in (rows, vocabulary))
    x.requires_grad_(), weight.div_(width**0.5).requires_grad_()
    runs = {how: _step(x, weight, how) for how in COMPILES}
    runs["lazy, accuracy after the backward"] = _step(x, weight, "lazy", logs_accuracy=True)
    logits = x.new_zeros(rows, vocabulary)
    runs["one matmul"] = partial(torch.mm, x.detach(), weight.detach().T, out=logits)
    times = best_times(runs, rounds, device)
    for name, run in runs.items():
        time, ratio = times[name] * 1e3, times[name] / times["Inductor"]
        print(f"{name:36}{peak_memory(run, device) / MIB:7.0f} MiB{time:9.1f} ms{ratio:7.2f}")


def _gpt2() -> Any:
    from transformers import GPT2Config, GPT2LMHeadModel

    sizes = {"vocab_size": VOCABULARY, "n_embd": WIDTH, "n_layer": 1, "n_head": 2}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(use_cache=False, attn_pdrop=0.0, **sizes, **ids))


def _own_loss(model: nn.Module, ids: Tensor) -> Tensor:
    return F.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


def _arguments(folder: str) -> dict[str, Any]:
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    sizes = {"per_device_train_batch_size": BATCH, "max_steps": 2}
    return {"output_dir": folder, "use_cpu": True, **quiet, **sizes}


def loop(how: dict[str, Any], ids: Tensor, folder: str) -> Run:
    (model := _gpt2()).compile(**how)
    optimizer = torch.optim.AdamW(model.parameters())

    def run() -> None:
        _own_loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def trainer(how: dict[str, Any], ids: Tensor, folder: str, adapt: Any = lambda m: m) -> Run:
    from transformers import Trainer, TrainingArguments

    (model := adapt(_gpt2())).compile(**how)
    data = [{"input_ids": row, "labels": row} for row in ids]
    return Trainer(model, TrainingArguments(**_arguments(folder)), train_dataset=data).train


def peft(how: dict[str, Any], ids: Tensor, folder: str) -> Run:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    return trainer(how, ids, folder, lambda model: get_peft_model(model, config))


def lightning(how: dict[str, Any], ids: Tensor, folder: str) -> Run:
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def training_step(self, batch: Tensor) -> Tensor:
            loss = _own_loss(self.model, batch)
            self.log("loss", loss)
            return loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    module = Module()
    module.model = torch.compile(_gpt2(), **how)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    batches = torch.utils.data.DataLoader(list(ids), BATCH)
    return lambda: Trainer(accelerator="cpu", max_steps=2, **quiet).fit(module, batches)


def trl(how: dict[str, Any], ids: Tensor, folder: str) -> Run:
    import pyarrow
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({"end": 0}, "end"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end", pad_token="end")
    (model := _gpt2()).compile(**how)
    config = SFTConfig(bf16=False, gradient_checkpointing=False, **_arguments(folder))
    data = Dataset(pyarrow.table({"input_ids": ids.tolist()}), fingerprint="ids")
    return SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer).train


SET_UPS = {set_up.__name__: set_up for set_up in (loop, trainer, peft, lightning, trl)}


def set_up_peaks(name: str) -> None:
    peaks = {}
    for label, how in COMPILES.items():
        torch.compiler.reset()
        with tempfile.TemporaryDirectory() as folder:
            run = SET_UPS[name](how, torch.randint(1, VOCABULARY, (BATCH, LENGTH)), folder)
            run()
            peaks[label] = peak_memory(run)
    print(f"{name}: " + ", ".join(f"{label} {peak / MIB:.0f} MiB" for label, peak in peaks.items()))


def main() -> None:
    names = ["speed", *SET_UPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(names))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--device", default="cpu", choices=SPEED_SIZES, help="for speed")
    args = parser.parse_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"unknown name {unknown.pop()!r}; choose from {', '.join(names)}")
    if args.device != "cpu" and args.names != ["speed"]:
        parser.error("only speed runs on a GPU")
    for name in args.names or names:
        torch.manual_seed(0)
        if name in SET_UPS:
            set_up_peaks(name)
        else:
            speed(args.rounds, args.device)


if __name__ == "__main__":
    main()
