"""Walks the values in nested containers, including those registered with torch."""

from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only
