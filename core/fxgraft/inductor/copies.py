"""A copy that lasts until the backward. Inductor drops a ``clone``, and reads its source."""

from fxgraft.graph.saving import keep, keep_op

__all__ = ["keep"]

keep_op()  # a saved graph may name it
