"""Earlier homes of the helpers for symbolic sizes, which are in ``fxgraft.graph``."""

from fxgraft.graph import size_hint, size_key
from fxgraft.graph.editor import SizeNodes

__all__ = ["SizeNodes", "size_hint", "size_key"]
