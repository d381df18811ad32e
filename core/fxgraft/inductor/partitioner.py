"""What torch's partitioner goes by: the nodes' tags, and ``activation_memory_budget``."""

from fxgraft.graph.partition import activation_budget, set_activation_budget, will_recompute

__all__ = ["activation_budget", "set_activation_budget", "will_recompute"]
