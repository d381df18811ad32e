"""The options of the ``overlap`` plugin."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from fxgraft import Bytes


@dataclass(frozen=True)
class Options:
    latency_us: float = field(
        default=20.0, metadata={"help": "the fixed cost of each collective, in microseconds"}
    )
    bandwidth_gb_s: float | None = field(
        default=None,
        metadata={"help": "gigabytes a second that a rank can send; None is 1 on a CPU, else 50"},
    )
    max_extra_bytes: Bytes = field(
        default=Bytes(1 << 30),
        metadata={"help": "how far the new order may raise a graph's estimated peak memory"},
    )
    memory_gb_s: float | None = field(
        default=None,
        metadata={"help": "the device's memory bandwidth; None is 20 on a CPU, else the device's"},
    )
    tflops: float | None = field(
        default=None,
        metadata={"help": "the device's matmul speed; None goes by the device and the dtype"},
    )

    def __post_init__(self) -> None:
        if not 0 <= self.latency_us < math.inf:
            raise ValueError("latency_us must be finite and not negative")
        if self.max_extra_bytes < 0:
            raise ValueError("max_extra_bytes must not be negative")
        for name in ("bandwidth_gb_s", "memory_gb_s", "tflops"):
            if (rate := getattr(self, name)) is not None and rate <= 0:
                raise ValueError(f"{name} must be above zero")
