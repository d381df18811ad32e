"""The plugin's options."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

import fxgraft


@dataclass(frozen=True)
class Options:
    peak: fxgraft.Bytes | str | None = field(
        default=None,
        metadata={
            "help": "the most that a step allocates: a size, a share such as '40%', or 'min'",
            "unit_below": 100_000,  # one who counts in GiB or MiB stays below this
        },
    )
    total: fxgraft.Bytes | str | None = field(
        default=None,
        metadata={
            "help": "the most that all tensors on the device take: a size, or 'auto' for its own",
            "unit_below": 100_000,
        },
    )

    def __post_init__(self) -> None:
        if isinstance(self.total, str):
            object.__setattr__(self, "total", self.total.strip().lower())
        if self.total == 0 or (isinstance(self.total, str) and self.total != "auto"):
            raise ValueError("total: expected a size such as '24GiB', or 'auto'.")
        if isinstance(self.peak, str):
            object.__setattr__(self, "peak", self.peak.strip().lower())
        if self.peak == 0 or (isinstance(self.peak, str) and self.share is None):
            raise ValueError("expected a size such as '6GiB', a share such as '40%', or 'min'.")

    @property
    def share(self) -> float | None:
        """Of Inductor's peak. It is 0 for "min", and None for a size."""
        if self.peak in ("min", None):
            return 0.0
        percent = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*%", str(self.peak))
        return float(percent[1]) / 100 or None if percent else None
