"""Tells torch's own tools about generated code: Dynamo to leave it, structured logs to show it."""

from __future__ import annotations

import types

import torch
from torch._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy


def hide_from_dynamo(code: types.CodeType) -> None:
    """A backward that starts inside a compiled function runs with Dynamo watching every frame."""
    set_code_exec_strategy(code, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


def log_source(name: str, text: str) -> None:
    """Add an artifact to the ``TORCH_TRACE`` log, where tlparse lists it under its compile."""
    torch._logging.trace_structured(
        "artifact",
        metadata_fn=lambda: {"name": name, "encoding": "string"},
        payload_fn=lambda: text,
    )
