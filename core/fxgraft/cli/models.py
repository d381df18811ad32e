"""The language models that the demo trains, and text for them that needs no download."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from fxgraft.errors import FxgraftError


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.mix(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class SmallLM(nn.Module):
    """A GPT with nothing in it for fxgraft's sake. Takes token ids and returns the loss."""

    vocabulary = 32768
    learning_rate = 3e-3

    def __init__(self, tokens: int, width: int = 128, layers: int = 2) -> None:
        super().__init__()
        self.embed = nn.Embedding(self.vocabulary, width)
        self.positions = nn.Parameter(torch.zeros(tokens, width))
        self.blocks = nn.ModuleList(Block(width, 4) for _ in range(layers))
        self.norm, self._checkpoints = nn.LayerNorm(width), False
        self.head = nn.Linear(width, self.vocabulary, bias=False)

    def use_checkpoints(self) -> None:
        self._checkpoints = True

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embed(ids) + self.positions
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self._checkpoints else block(x)
        logits = self.head(self.norm(x))
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())


class HubLM(nn.Module):
    """A causal language model from Hugging Face, behind the same interface."""

    learning_rate = 5e-5

    def __init__(self, name: str, tokens: int) -> None:
        super().__init__()
        try:
            from transformers import AutoModelForCausalLM
        except ImportError:
            raise FxgraftError("--model needs transformers: pip install transformers") from None
        try:
            model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
            raise FxgraftError(
                f"cannot load {name!r} as a causal language model: {reason}"
            ) from None
        config = model.config.get_text_config()
        if tokens > (most := getattr(config, "max_position_embeddings", tokens)):
            raise FxgraftError(f"{name} takes at most {most} tokens. Lower --tokens.")
        model.loss_type = "ForCausalLM"  # left unset, it logs a warning, which breaks the graph
        self.model = model.eval()  # no dropout, so that both backends see the same numbers
        self.vocabulary = config.vocab_size

    def use_checkpoints(self) -> None:
        """A layer checkpoints only in training mode. Its parts stay out, with no dropout."""
        self.model.gradient_checkpointing_enable()
        for module in self.model.modules():
            module.training = getattr(module, "gradient_checkpointing", False)

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, labels=ids, use_cache=False).loss


def batches(vocabulary: int, count: int, batch: int, tokens: int) -> Tensor:
    """Random text in which word frequencies follow Zipf's law, so there is something to learn."""
    frequencies = 1 / torch.arange(1, vocabulary + 1)
    generator = torch.Generator().manual_seed(0)
    words = torch.multinomial(frequencies, count * batch * tokens, True, generator=generator)
    return words.view(count, batch, tokens)
