"""Writes graphs to torch's structured trace (``TORCH_TRACE``), which tlparse displays."""

from __future__ import annotations

import torch
from torch.fx import GraphModule

__all__ = ["log_graph"]


def log_graph(name: str, gm: GraphModule) -> None:
    """Log ``gm`` as the artifact ``name``. It costs nothing unless a trace is being taken."""

    def text() -> str:
        return gm.print_readable(print_output=False, include_stride=True, include_device=True)

    torch._logging.trace_structured(
        "artifact", metadata_fn=lambda: {"name": name, "encoding": "string"}, payload_fn=text
    )
