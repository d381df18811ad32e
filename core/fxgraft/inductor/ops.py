"""Ops that only compiled graphs hold, and that torch defines in private modules."""

from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor.inductor_prims import fma

__all__ = ["auto_functionalized", "fma"]
