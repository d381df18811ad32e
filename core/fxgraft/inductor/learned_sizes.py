"""Has a generated wrapper report the sizes that it has read out of data, as with ``nonzero``."""

from __future__ import annotations

import re
import threading
from collections.abc import Mapping
from typing import Any

_SYMBOL = re.compile(r"u\d+")
_thread = threading.local()


def report_from(wrapper: Any) -> None:
    """Before the wrapper's lines become code."""
    wrapper.writeline(f"from {__name__} import note as note_sizes")
    wrapper.writeline("note_sizes(locals())")


def is_learned(symbol: str) -> bool:
    return bool(_SYMBOL.fullmatch(symbol))


def note(variables: Mapping[str, Any]) -> None:
    """Cached code calls this, so it must stay where it is."""
    found = ((name, size) for name, size in variables.items() if type(size) is int)
    sizes = vars(_thread).setdefault("sizes", {})
    sizes |= {name: max(size, sizes.get(name, 0)) for name, size in found if is_learned(name)}


def take() -> dict[str, int]:
    """The largest of each that this thread's wrappers have read since the last call."""
    return vars(_thread).pop("sizes", {})
