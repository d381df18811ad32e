"""The exception that ends an attempt to chunk a loss."""

from __future__ import annotations

from torch.fx import Node


def as_text(size: int) -> str:
    """A number of bytes, for a reason or a remark."""
    return f"{size / 2**20:.1f} MiB" if abs(size) >= 2**20 else f"{size / 1024:.0f} KiB"


class Declined(Exception):
    """This loss cannot be chunked, or not in the way that was being tried."""

    def __init__(self, reason: str, node: Node | None = None, by: str | None = None) -> None:
        """``by`` names the plugin whose rule refused, if one did."""
        super().__init__(reason)
        self.reason, self.node, self.by = reason, node, by
