"""The plugin's options."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import fxgraft


@dataclass(frozen=True)
class Options:
    chunk_bytes: fxgraft.Bytes | None = field(
        default=None,
        metadata={"help": "cap on one chunk of the large tensor; None picks one for the shape"},
    )
    strategy: Literal["auto", "deferred", "recompute"] = field(
        default="auto",
        metadata={"help": "auto defers the scale where that is sound, and else recomputes"},
    )
    skip_rows: bool = field(
        default=True,
        metadata={"help": "leave out rows that add nothing; on a GPU it takes one synchronisation"},
    )
    advice: bool = field(
        default=True,
        metadata={"help": "log one line if large logits leave a graph or enter one"},
    )

    def __post_init__(self) -> None:
        if self.chunk_bytes is not None and self.chunk_bytes <= 0:
            raise ValueError("chunk_bytes must be positive")
