"""Writes a symbolic size as Python source."""

from __future__ import annotations

import functools
from typing import Any

from torch.utils._sympy.printers import PythonPrinter


@functools.lru_cache(maxsize=4096)
def as_python(expression: Any) -> str:
    """The source reads the symbols by name, and needs ``math`` and the built-in functions."""
    return PythonPrinter().doprint(expression)
