"""Measures a step's peak memory, to set beside the estimate that ``fxgraft explain`` prints.

fxgraft explain benchmarks/memory_estimate.py
"""

import torch

from fxgraft.cli.models import SmallLM, batches
from fxgraft.measure import peak_memory


def measure(backend: str) -> int:
    torch.compiler.reset()
    model = SmallLM(tokens=256)
    ids = batches(model.vocabulary, count=1, batch=4, tokens=256)[0]
    compiled = torch.compile(model, backend=backend)

    def step() -> None:
        compiled(ids).backward()
        model.zero_grad()

    step()
    return peak_memory(step)


if __name__ == "__main__":
    for backend in ("inductor", "fxgraft"):
        print(f"measured peak with {backend}: {measure(backend) / 2**20:.1f} MiB")
