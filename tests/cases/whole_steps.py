"""Training steps with checkpointed blocks, written to be traced as one graph."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint


class Mlp(nn.Module):
    def __init__(self, width, dropout=0.0):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.dropout = dropout

    def branch(self, x):
        return self.down(F.dropout(F.gelu(self.up(x)), self.dropout))

    def forward(self, x):
        return x + self.branch(x)


class Attention(nn.Module):
    def __init__(self, width, heads=4):
        super().__init__()
        self.norm, self.heads = nn.LayerNorm(width), heads
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention, self.norm, self.mlp = Attention(width), nn.LayerNorm(width), Mlp(width)

    def forward(self, x):
        x = self.attention(x)
        return x + self.mlp.branch(self.norm(x))


class Stack(nn.Module):
    def __init__(self, blocks, **checkpoint_options):
        super().__init__()
        self.blocks, self.options = nn.ModuleList(blocks), checkpoint_options

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False, **self.options)
        return x


class Transformer(nn.Module):
    def __init__(self, vocabulary, width, depth):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.layers = Stack(Layer(width) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, tokens, labels):
        logits = self.head(self.norm(self.layers(self.embedding(tokens))))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def gradients_step(model, microbatches=1):
    """A step that calls ``backward()`` on each microbatch, and returns the summed gradients."""
    parameters = list(model.parameters())

    def step(x):
        for part in x.chunk(microbatches):
            model(part).square().mean().backward()
        gradients = [parameter.grad for parameter in parameters]
        for parameter in parameters:
            parameter.grad = None
        return gradients

    return step


def training_step(model, rate=0.01):
    """A step of a language model, with its SGD update. It returns the loss."""
    parameters = list(model.parameters())

    def step(tokens, labels):
        loss = model(tokens, labels)
        gradients = torch.autograd.grad(loss, parameters)
        with torch.no_grad():
            for parameter, gradient in zip(parameters, gradients):
                parameter.sub_(gradient, alpha=rate)
        return loss.detach()

    return step
