"""The private names of torch that the shields need."""

from __future__ import annotations

from typing import Any

from torch._functorch import config


def backward_inherits_autocast() -> bool:
    """AOTAutograd's default: it traces the backward under the autocast of the forward's caller."""
    return config.backward_pass_autocast == "same_as_forward"


def written_parameters(op: Any) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]
