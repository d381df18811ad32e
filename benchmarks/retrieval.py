"""Peak memory beside Inductor's where the large matmul holds scores, and not a vocabulary.

python benchmarks/retrieval.py
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fxgraft.measure import MIB, peak_memory


def contrastive(queries: Tensor, keys: Tensor) -> Tensor:
    scores = F.normalize(queries) @ F.normalize(keys).T / 0.07
    return F.cross_entropy(scores, torch.arange(len(queries)))


def contrastive_both_ways(images: Tensor, texts: Tensor) -> Tensor:
    scores, pairs = F.normalize(images) @ F.normalize(texts).T / 0.07, torch.arange(len(images))
    return F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)


def recommender(users: Tensor, items: Tensor) -> Tensor:
    return F.cross_entropy(users @ items.T, torch.arange(len(users)), label_smoothing=0.1)


def nearest_neighbours(queries: Tensor, points: Tensor) -> Tensor:
    with torch.no_grad():
        return (queries @ points.T).topk(10).indices


ROWS = {
    contrastive: (8192, 8192),
    contrastive_both_ways: (8192, 8192),
    recommender: (2048, 50000),
    nearest_neighbours: (2048, 50000),
}


def step(function: Callable[..., Tensor], inputs: list[Tensor]) -> None:
    if (result := function(*inputs)).requires_grad:
        torch.autograd.grad(result, inputs)


def main() -> None:
    for function, rows in ROWS.items():
        inputs, peaks = [torch.randn(count, 64, requires_grad=True) for count in rows], []
        for backend in ("inductor", "fxgraft"):
            run = partial(step, torch.compile(function, backend=backend), inputs)
            run()
            peaks.append(peak_memory(run) / MIB)
        print(f"{function.__name__:24}{peaks[0]:6.0f}{peaks[1]:6.0f} MiB{peaks[1] / peaks[0]:6.2f}")


if __name__ == "__main__":
    main()
