"""The private names of torch that chunking needs."""

import torch
from torch._subclasses import FakeTensorMode as FakeTensorMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map_only as tree_map_only


def checkpoint_drops_saved_tensors() -> bool:
    """Whether this is the first of the two forwards of ``torch.utils.checkpoint``.

    A selective checkpoint, which is a dispatch mode, may keep what this forward returns.
    """
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    name = getattr(hooks[0], "__qualname__", "") if hooks else ""
    return name.startswith("_checkpoint_hook.") and not is_in_torch_dispatch_mode()
