"""Which nodes Inductor will fuse."""

from fxgraft.graph.traits import is_fusible

__all__ = ["is_fusible"]
