"""Earlier homes of two names of ``fxgraft.graph``."""

from fxgraft.graph import evaluate, same_size

__all__ = ["evaluate", "same_size"]
