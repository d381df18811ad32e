"""Switches of the grad and autocast state, and the calls that stand for them in Dynamo's graphs."""

from contextlib import AbstractContextManager
from typing import Any

import torch


def sets_grad_mode(target: Any) -> bool:
    return target is torch._C._set_grad_enabled


def enters_autocast(target: Any) -> bool:
    return target is torch.amp.autocast_mode._enter_autocast


def exits_autocast(target: Any) -> bool:
    return target is torch.amp.autocast_mode._exit_autocast


def without_autocast() -> AbstractContextManager[Any]:
    """Turns it off on every device."""
    return torch._C._DisableAutocast()
