"""The exception that ends an attempt to chunk a loss."""

from __future__ import annotations

from torch.fx import Node


class Declined(Exception):
    """This loss cannot be chunked, or not in the way that was being tried."""

    def __init__(self, reason: str, node: Node | None = None, by: str | None = None) -> None:
        """``by`` names the plugin whose rule refused, if one did."""
        super().__init__(reason)
        self.reason, self.node, self.by = reason, node, by
