"""Process groups, and the tensors that a collective has yet to fill."""

import sys
from typing import Any

import torch


def group_named(name: Any) -> Any:
    return torch.distributed.distributed_c10d._resolve_process_group(name)


def is_async(value: Any) -> bool:
    """Whether it is the result of an async collective, and so has ``trigger_wait``."""
    # Until this module is loaded there are no async collectives, and some builds lack it.
    module = sys.modules.get("torch.distributed._functional_collectives")
    return module is not None and isinstance(value, module.AsyncCollectiveTensor)
