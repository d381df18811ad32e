"""Fake tensors, and the modes that run ops on them."""

import torch
from torch._dispatch.python import enable_python_dispatcher as enable_python_dispatcher
from torch._guards import detect_fake_mode as detect_fake_mode
from torch._subclasses import FakeTensor as FakeTensor
from torch._subclasses import FakeTensorMode as FakeTensorMode


def is_faking() -> bool:
    """Whether a fake mode is entered. ``detect_fake_mode`` also finds that of a running compile."""
    return torch._guards.active_fake_mode() is not None
